// Memory that a received array keeps alive. Any thread may drop the last reference.
#pragma once

#include "os/mapping.hpp"

namespace tw {

class Memory {
 public:
  virtual ~Memory() = default;

  char* data() const { return mapping_.data(); }
  size_t size() const { return mapping_.size(); }

 protected:
  explicit Memory(Mapping mapping) : mapping_(std::move(mapping)) {}

  Mapping mapping_;
};

}  // namespace tw
