#include "os/huge_pages.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <string>

namespace tw {
namespace {

constexpr int kCollapse = 25;  // MADV_COLLAPSE, since Linux 6.1
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kMovedAtOnce = size_t{32} << 20;  // it is a copy, and holds up other messages
constexpr unsigned kFillingsBeforeMove = 2;

// The kernel would collapse pages even where the administrator has turned huge ones off.
bool are_allowed() {
  static const bool kAllowed = [] {
    std::string choices;
    std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), choices);
    return !choices.empty() && choices.find("[never]") == std::string::npos;
  }();
  return kAllowed;
}

}  // namespace

void HugePages::note_filling(char* data, size_t nbytes) {
  if (nbytes < 2 * kHugePage) return;
  auto* buffer = std::ranges::find_if(
      recent_, [&](const Buffer& one) { return one.data == data && one.nbytes == nbytes; });
  if (buffer == recent_.end()) {
    buffer = &recent_[oldest_++ % recent_.size()];
    *buffer = {.data = data, .nbytes = nbytes};
  }
  const size_t lead = -reinterpret_cast<uintptr_t>(data) % kHugePage;
  const size_t whole = (nbytes - lead) / kHugePage * kHugePage;
  if (buffer->moved_bytes == whole || buffer->fillings++ < kFillingsBeforeMove) return;
  const size_t part = std::min(kMovedAtOnce, whole - buffer->moved_bytes);
  const bool moved =
      are_allowed() && madvise(data + lead + buffer->moved_bytes, part, kCollapse) == 0;
  buffer->moved_bytes = moved ? buffer->moved_bytes + part : whole;  // one refusal is enough
}

}  // namespace tw
