// Memory that a received array keeps alive. Any thread may drop the last reference.
#pragma once

#include "os/mapping.hpp"

namespace tw {

class Memory {
 public:
  virtual ~Memory() = default;

  char* data() const { return data_; }
  size_t size() const { return size_; }

 protected:
  Memory(char* data, size_t size) : data_(data), size_(size) {}

 private:
  char* data_;
  size_t size_;
};

}  // namespace tw
