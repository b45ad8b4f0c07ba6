// Mapped memory. Each range has one owner, which unmaps it. Pages cost nothing until touched.
#pragma once

#include <sys/mman.h>

#include "os/descriptor.hpp"

namespace tw {

inline constexpr size_t kHugePage = size_t{2} << 20;

// Nameless shared memory of a fixed size, so that no holder can make another's mapping fault.
Descriptor create_shared_memory(const char* label, size_t nbytes);

class Mapping {
 public:
  Mapping() = default;

  // Private memory, on huge pages where it is large enough. Throws std::bad_alloc.
  static Mapping anonymous(size_t nbytes);
  // Address space that will probably never be used. Empty if there is none to be had.
  static Mapping untouched(size_t nbytes) noexcept;
  // The whole of what `create_shared_memory` made.
  static Mapping shared(const Descriptor& memory);
  static Mapping shared_aligned(const Descriptor& memory);
  // A part of it, from the start of a page. What is written there stays in this mapping.
  static Mapping copy_on_write(const Descriptor& memory, size_t offset, size_t nbytes);

  char* data() const { return data_.get(); }
  size_t size() const { return data_.get_deleter().size; }

 private:
  // So that huge pages can be mapped whole.
  static Mapping aligned(size_t nbytes, int flags, int fd, size_t offset);

  struct Unmap {
    size_t size;
    void operator()(char* data) const { munmap(data, size); }
  };

  Mapping(char* data, size_t size) : data_(data, Unmap{size}) {}

  std::unique_ptr<char, Unmap> data_;
};

}  // namespace tw
