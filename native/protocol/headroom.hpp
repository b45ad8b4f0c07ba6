// What makes the protocol safe from a shortage of memory. Work comes in at few places: an operation
// starts, a message or news of a group arrives, a group is joined. Each is first admitted, and
// allocates all that grows with a value's size, and only then changes a table. From there on the
// work uses `Sure` containers, or has a way that needs no memory, such as streaming a payload.
// Guarded by the engine's lock.
#pragma once

#include <algorithm>

#include "os/reserve.hpp"

namespace tw {

class Headroom {
 public:
  // These throw std::bad_alloc unless one more item could be seen through with no heap at all.
  // Calls are refused first: what is already under way may need the frames behind an arrival.
  void admit_call() { admit_below(covered_ - covered_ / 4); }
  void admit_arrival() { admit_below(covered_); }

  // Operations, messages, and the members of open groups.
  void add(size_t items = 1) { items_ += items; }
  void remove(size_t items = 1) { items_ -= items; }

  // Call now and then.
  void trim() {
    if (covered_ > kFewestItems && items_ < covered_ / 4) cover(std::max(kFewestItems, 2 * items_));
    Reserve::replenish();
  }

 private:
  static constexpr size_t kFewestItems = 2048;
  static constexpr size_t kBytesPerItem = 1024;
  static constexpr size_t kBytesForFrames = size_t{4} << 20;  // one buffered message's backlog

  static size_t bytes_for(size_t items) { return kBytesForFrames + items * kBytesPerItem; }
  void admit_below(size_t most) {
    if (items_ >= most) [[unlikely]] {
      cover(2 * items_);
    }
    if (!Reserve::is_whole()) [[unlikely]] {
      throw std::bad_alloc();
    }
  }
  [[gnu::noinline]] void cover(size_t items) {
    reservation_.resize(bytes_for(items));
    covered_ = items;
  }

  size_t items_ = 0;
  size_t covered_ = kFewestItems;
  Reservation reservation_{bytes_for(kFewestItems)};
};

}  // namespace tw
