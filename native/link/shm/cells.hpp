// Buffers for stream data, which pass back and forth between the two ends of a link.
//
// A store to a line that another core has just read must first win the line back, and that costs
// more than the copy. So whoever reads a cell keeps it, and fills it for its own next message while
// the lines are still in its cache. What a side holds beyond its share goes back by a bit mask.
#pragma once

#include <sys/mman.h>

#include <utility>

#include "data/bytes.hpp"
#include "os/containers.hpp"

namespace tw {

inline constexpr size_t kCellBytes = size_t{64} << 10;
inline constexpr size_t kMaxCells = 64;

// In shared memory: the cells that were given back to one side.
struct alignas(128) ReturnedCells {
  std::array<std::atomic<uint64_t>, kMaxCells / 64> bits;
};

class Cells {
 public:
  struct Taken {
    uint32_t index;
    bool read_here;         // last of all, so that writing to it is cheap
    bool is_blank = false;  // it has no pages
  };

  // The `first` side starts with the lower half.
  Cells(char* memory, size_t count, bool first, ReturnedCells& ours, ReturnedCells& theirs)
      : memory_(memory), count_(count), ours_(ours), theirs_(theirs) {
    for (size_t index = 0; index < count / 2; ++index) {
      held_.push_front({static_cast<uint32_t>(first ? index : count / 2 + index), false, true});
    }
  }

  size_t most_held_bytes() const { return (count_ - count_ / 4) * kCellBytes; }
  char* data(uint32_t index) const {
    require(index < count_, "there is no such cell");
    return memory_ + index * kCellBytes;
  }

  bool has(size_t cells) {
    if (held_.size() < cells) collect();
    return held_.size() >= cells;
  }
  // Only after `has`.
  Taken take() {
    const Taken cell = held_.back();
    held_.pop_back();
    was_used_ = true;
    return cell;
  }
  void keep(uint32_t index) {
    held_.push_back({index, true});
    was_used_ = true;
    if (held_.size() * kCellBytes <= most_held_bytes()) return;
    const uint32_t oldest = held_.front().index;
    held_.pop_front();
    theirs_.bits[oldest / 64].fetch_or(uint64_t{1} << oldest % 64, std::memory_order_release);
  }
  // Frees the pages of the cells that this side holds, unless any was used since the last call.
  void blank_if_idle() {
    if (std::exchange(was_used_, false)) return;
    collect();
    for (Taken& cell : held_) {
      if (!std::exchange(cell.is_blank, true)) madvise(data(cell.index), kCellBytes, MADV_REMOVE);
    }
  }

 private:
  void collect() {
    for (size_t word = 0; word * 64 < count_; ++word) {
      if (ours_.bits[word].load(std::memory_order_relaxed) == 0) continue;
      uint64_t bits = ours_.bits[word].exchange(0, std::memory_order_acquire);
      for (; bits != 0; bits &= bits - 1) {
        const size_t index = word * 64 + static_cast<size_t>(std::countr_zero(bits));
        if (index < count_) held_.push_front({static_cast<uint32_t>(index), false});
      }
    }
  }

  char* memory_;
  size_t count_;
  ReturnedCells& ours_;
  ReturnedCells& theirs_;
  SureDeque<Taken> held_;  // the most recently read is last
  bool was_used_ = false;
};

}  // namespace tw
