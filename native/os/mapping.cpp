#include "os/mapping.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <cstdint>

namespace tw {
namespace {

char* map(size_t nbytes, int flags, int fd, size_t offset = 0, char* place = nullptr) {
  void* data = mmap(place, nbytes, PROT_READ | PROT_WRITE, flags, fd, static_cast<off_t>(offset));
  if (data == MAP_FAILED) {
    // Under `mlockall` a shortage is EAGAIN.
    if (errno == ENOMEM || errno == EAGAIN || fd < 0) throw std::bad_alloc();
    throw_errno("mmap");
  }
  return static_cast<char*>(data);
}

size_t size_of(const Descriptor& memory) {
  struct stat status{};
  if (fstat(memory.get(), &status) != 0) throw_errno("fstat");
  return static_cast<size_t>(status.st_size);
}

}  // namespace

Descriptor create_shared_memory(const char* label, size_t nbytes) {
  Descriptor memory(memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING), "memfd_create");
  if (ftruncate(memory.get(), static_cast<off_t>(nbytes)) != 0) throw_errno("ftruncate");
  if (fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) throw_errno("fcntl");
  return memory;
}

Mapping Mapping::aligned(size_t nbytes, int flags, int fd, size_t offset) {
  if (nbytes < kHugePage) return {map(nbytes, flags, fd, offset), nbytes};
  const auto page = static_cast<size_t>(getpagesize());
  nbytes = (nbytes + page - 1) / page * page;
  char* loose =
      map(nbytes + kHugePage, MAP_PRIVATE | MAP_ANONYMOUS | (fd < 0 ? 0 : MAP_NORESERVE), -1);
  const size_t lead = (offset - reinterpret_cast<uintptr_t>(loose)) % kHugePage;
  if (lead > 0) munmap(loose, lead);
  munmap(loose + lead + nbytes, kHugePage - lead);
  Mapping mapping(loose + lead, nbytes);
  if (fd >= 0) map(nbytes, flags | MAP_FIXED, fd, offset, mapping.data());
  madvise(mapping.data(), nbytes, MADV_HUGEPAGE);
  return mapping;
}

Mapping Mapping::anonymous(size_t nbytes) {
  return aligned(nbytes, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

Mapping Mapping::untouched(size_t nbytes) noexcept {
  void* data = mmap(nullptr, nbytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return data == MAP_FAILED ? Mapping() : Mapping(static_cast<char*>(data), nbytes);
}

Mapping Mapping::shared(const Descriptor& memory) {
  const size_t nbytes = size_of(memory);
  char* data = map(nbytes, MAP_SHARED, memory.get());
  if (nbytes >= kHugePage) madvise(data, nbytes, MADV_HUGEPAGE);
  return {data, nbytes};
}

Mapping Mapping::shared_aligned(const Descriptor& memory) {
  return aligned(size_of(memory), MAP_SHARED, memory.get(), 0);
}

Mapping Mapping::copy_on_write(const Descriptor& memory, size_t offset, size_t nbytes) {
  return aligned(nbytes, MAP_PRIVATE | MAP_NORESERVE, memory.get(), offset);
}

}  // namespace tw
