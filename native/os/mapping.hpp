// Mapped memory. Each range has one owner, which unmaps it. Pages cost nothing until they are
// touched.
#pragma once

#include <cstddef>
#include <utility>

#include "os/descriptor.hpp"

namespace tw {

inline constexpr size_t kHugePage = size_t{2} << 20;

// Nameless shared memory of a fixed size, so that no holder can make another's mapping fault.
Descriptor create_shared_memory(const char* label, size_t nbytes);

class Mapping {
 public:
  Mapping() = default;
  Mapping(Mapping&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), size_(std::exchange(other.size_, 0)) {}
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Mapping();

  // Private memory, on huge pages where it is large enough. Throws std::bad_alloc.
  static Mapping anonymous(size_t nbytes);
  // Address space that will probably never be used. Empty if there is none to be had.
  static Mapping untouched(size_t nbytes) noexcept;
  // The whole of what `create_shared_memory` made.
  static Mapping shared(const Descriptor& memory);

  char* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  Mapping(char* data, size_t size) : data_(data), size_(size) {}

  char* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace tw
