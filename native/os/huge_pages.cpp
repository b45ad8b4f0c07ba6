#include "os/huge_pages.hpp"

#include <fcntl.h>

#include <algorithm>
#include <cstdint>
#include <tuple>

#include "os/mapping.hpp"

namespace tw {
namespace {

constexpr int kCollapse = 25;                          // MADV_COLLAPSE, since Linux 6.1
constexpr size_t kMovedPerFilling = size_t{32} << 20;  // it delays the message
constexpr unsigned kFillingsBeforeMove = 2;

// The kernel would collapse pages even where the administrator has turned huge ones off.
bool are_allowed() {
  static const bool kAllowed = [] {
    const Descriptor file(
        open("/sys/kernel/mm/transparent_hugepage/enabled", O_RDONLY | O_CLOEXEC));
    std::array<char, 128> choices{};
    return read(file.get(), choices.data(), choices.size() - 1) > 0 &&
           std::string_view(choices.data()).find("[never]") == std::string_view::npos;
  }();
  return kAllowed;
}

size_t lead_of(const char* data) { return -reinterpret_cast<uintptr_t>(data) % kHugePage; }

size_t bytes_in_whole_pages(const char* data, size_t nbytes) {
  return (nbytes - lead_of(data)) / kHugePage * kHugePage;
}

}  // namespace

size_t give_huge_pages(char* data, size_t nbytes) {
  size_t given = 0;
  for (; given + kHugePage <= nbytes && are_allowed(); given += kHugePage) {
    // Shared memory gets none at a fault, on most systems, and a range with no page is not
    // collapsed.
    std::ignore = char{*static_cast<volatile char*>(data + given)};
    if (madvise(data + given, kHugePage, kCollapse) != 0) break;
  }
  return given;
}

HugePages::Buffer* HugePages::find(const char* data, size_t nbytes) {
  auto* buffer = std::ranges::find_if(
      recent_, [&](const Buffer& one) { return one.data == data && one.nbytes == nbytes; });
  return buffer == recent_.end() ? nullptr : buffer;
}

bool HugePages::note_filling(char* data, size_t nbytes) {
  if (nbytes < 2 * kHugePage || !are_allowed()) return false;
  Buffer* buffer = find(data, nbytes);
  if (buffer == nullptr) {
    buffer = &recent_[oldest_++ % recent_.size()];
    *buffer = {.data = data, .nbytes = nbytes};
  }
  const size_t whole = bytes_in_whole_pages(data, nbytes);
  if (buffer->moved_bytes == whole || buffer->fillings++ < kFillingsBeforeMove) return false;
  buffer->due_bytes = std::min(whole, buffer->moved_bytes + kMovedPerFilling);
  return true;
}

bool HugePages::move_a_page(char* data, size_t nbytes) {
  Buffer* buffer = nbytes < 2 * kHugePage ? nullptr : find(data, nbytes);
  if (buffer == nullptr || buffer->moved_bytes >= buffer->due_bytes) return false;
  const bool moved = madvise(data + lead_of(data) + buffer->moved_bytes, kHugePage, kCollapse) == 0;
  // One refusal is enough.
  buffer->moved_bytes =
      moved ? buffer->moved_bytes + kHugePage : bytes_in_whole_pages(data, nbytes);
  return true;
}

}  // namespace tw
