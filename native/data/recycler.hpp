// A fresh allocation costs more in page faults than filling it does, so freed receive memory and
// shared segments are kept for the next array: within one limit, and only while they are reused.
// One recycler serves the process. Its own mutex guards it.
#pragma once

#include <cstdint>

#include "data/memory.hpp"
#include "data/segment_pool.hpp"
#include "os/containers.hpp"

namespace tw {

class Recycler {
 public:
  static Recycler& instance();

  // At least `nbytes`, which returns here when it is dropped. Throws std::bad_alloc.
  std::shared_ptr<Memory> allocate(size_t nbytes);

  // Eight sizes for each doubling, so that arrays of similar size share memory.
  static size_t size_class(size_t nbytes);

  void keep_segment(std::shared_ptr<Segment> segment) noexcept;
  // These two return a segment that they have made the caller a holder of, or null. The first finds
  // one that this process made and no process holds.
  std::shared_ptr<Segment> take_unheld_segment(size_t size);
  std::shared_ptr<Segment> take_segment(uint64_t id);
  // Frees up to `count`, for their descriptors. False if it freed none.
  bool free_segments(int64_t count);

  // Each engine attaches while it runs. With none there is nobody to trim, so nothing is kept.
  void attach(size_t limit_bytes);
  void detach();
  // Frees what has lain unused for a second or more.
  void trim(int64_t now);
  size_t kept_bytes();

  // Calls `map`, and if that finds no memory, frees all that is kept and calls it again.
  template <class Map>
  auto making_room(Map map) {
    note_address_space();
    try {
      return map();
    } catch (const std::bad_alloc&) {
      if (!free_all()) throw;
    }
    return map();
  }

  std::mutex& mutex() { return mutex_; }  // held across a fork

 private:
  class Block;
  struct Spare {
    Mapping mapping;
    uint64_t kept_in_period;
  };
  using Spares = std::multimap<size_t, Spare, std::less<>,
                               Allocator<std::pair<const size_t, Spare>, Need::kMayFail>>;

  // Declared before the lock, so that it is unmapped after the unlock.
  struct Evicted {
    Spares spares;
    SegmentPool::List segments;
  };

  size_t limit() const { return engines_ == 0 ? 0 : std::min(limit_bytes_, share_bytes_); }
  size_t total_bytes() const { return spare_bytes_ + segments_.kept_bytes(); }
  void note_address_space();
  void keep(Mapping mapping) noexcept;
  bool free_all();
  void evict(Spares::iterator spare, Evicted& evicted);
  void evict_older_than(uint64_t period, Evicted& evicted);

  std::mutex mutex_;
  Spares spares_;
  size_t spare_bytes_ = 0;
  SegmentPool segments_;
  size_t limit_bytes_ = 0;
  size_t share_bytes_ = SIZE_MAX;  // of what the process may map
  int engines_ = 0;
  uint64_t period_ = 1;
  int64_t period_start_ = 0;
};

}  // namespace tw
