// A fresh allocation costs more in page faults than filling it does, so freed receive memory is
// kept for the next receive: within a limit, and only while it is being reused.
// One recycler serves the process. Its own mutex guards it.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "data/memory.hpp"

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

  std::mutex& mutex() { return mutex_; }  // held across a fork

 private:
  class Block;
  struct Spare {
    Mapping mapping;
    uint64_t kept_in_period;
  };
  using Spares = std::multimap<size_t, Spare>;

  void keep(Mapping mapping);
  Spares take_older_than(uint64_t period);

  std::mutex mutex_;
  Spares spares_;
  size_t kept_bytes_ = 0;
  size_t limit_bytes_ = 0;
  int engines_ = 0;
  uint64_t period_ = 1;
  int64_t period_start_ = 0;
};

}  // namespace tw
