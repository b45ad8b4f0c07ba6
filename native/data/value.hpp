// Something to send, or to receive into. It points into the caller's memory.
#pragma once

#include "data/bytes.hpp"
#include "data/layout.hpp"
#include "data/pages.hpp"

namespace tw {

// A contiguous leaf that lies in memory which other ranks can map.
struct SharedLeaf {
  size_t region;
  std::shared_ptr<Pages> pages;
};

struct Value {
  Bytes description;
  Layout layout;  // one region for each leaf
  std::vector<SharedLeaf> shared;
};

}  // namespace tw
