// A fresh allocation costs more in page faults than filling it does, so freed receive memory is
// kept for the next receive: within a limit, and only while it is being reused.
// One recycler serves the process. Its own mutex guards it.
#pragma once

#include <cstdint>

#include "data/memory.hpp"
#include "os/containers.hpp"

namespace tw {

class Recycler {
 public:
  static Recycler& instance();

  // At least `nbytes`, which returns here when it is dropped. Throws std::bad_alloc.
  std::shared_ptr<Memory> allocate(size_t nbytes);

  // Each engine attaches while it runs. With none there is nobody to trim, so nothing is kept.
  void attach(size_t limit_bytes);
  void detach();
  // Frees what has lain unused for a second or more.
  void trim(int64_t now);
  size_t kept_bytes();

  // Calls `map`, and if that finds no memory, frees all that is kept and calls it again.
  template <class Map>
  auto making_room(Map map) {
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

  void keep(Mapping mapping) noexcept;
  bool free_all();
  Spares take_older_than(uint64_t period);

  std::mutex mutex_;
  Spares spares_;
  size_t kept_bytes_ = 0;
  size_t limit_bytes_ = 0;
  size_t share_bytes_ = SIZE_MAX;  // of what the process may map
  int engines_ = 0;
  uint64_t period_ = 1;
  int64_t period_start_ = 0;
};

}  // namespace tw
