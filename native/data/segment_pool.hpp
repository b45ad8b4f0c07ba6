// Mappings that no array in this process uses. Other processes may still hold their memory.
// It is a part of the recycler, whose mutex guards it. What leaves is moved to the caller's list,
// which needs no memory, and lets the caller unmap it after the unlock.
#pragma once

#include <list>

#include "data/segment.hpp"

namespace tw {

class SegmentPool {
 public:
  struct Idle {
    std::shared_ptr<Segment> segment;
    uint64_t kept_in_period;
  };
  using List = std::list<Idle>;

  size_t kept_bytes() const { return kept_bytes_; }
  bool empty() const { return idle_.empty(); }

  // Takes the one element of `list`, and puts there the oldest ones for which it has no more room.
  void keep(List& list, size_t limit_bytes);
  // These two return a segment that they have made the caller a holder of, or null.
  std::shared_ptr<Segment> take_unheld(size_t size);
  std::shared_ptr<Segment> take_named(uint64_t id);

  void evict_oldest(List& evicted);
  void evict_older_than(uint64_t period, List& evicted);

 private:
  std::shared_ptr<Segment> take(List::iterator idle);

  List idle_;  // oldest first
  size_t kept_bytes_ = 0;
};

}  // namespace tw
