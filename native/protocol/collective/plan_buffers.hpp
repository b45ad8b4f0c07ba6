// The memory that one run of a plan works on: the caller's values, those that arrive, and scratch.
// Guarded by the engine's lock.
#pragma once

#include "protocol/plan.hpp"

namespace tw {

// A range of a payload.
struct Range {
  const Layout& layout;
  size_t offset;
  size_t nbytes;
};

// A value, or just its description, packed into plain bytes: `prefix`, and then `payload`.
struct PackedValue {
  SmallVector<char, 64> prefix;
  Range payload;
};

class PlanBuffers {
 public:
  // Takes its scratch memory from `spare` if that will do, and leaves it there when it ends.
  // Throws std::bad_alloc.
  PlanBuffers(Collective& collective, std::unique_ptr<Storage>& spare);
  PlanBuffers(const PlanBuffers&) = delete;
  PlanBuffers& operator=(const PlanBuffers&) = delete;
  ~PlanBuffers();

  const Layout& layout_of(int buffer) const;
  Range range(const Slice& slice, size_t repeat) const {
    const Layout& layout = layout_of(slice.buffer);
    const size_t offset = slice.offset + repeat * slice.stride;
    if (!collective_.plan->has_head || slice.buffer == Slice::kScratch) [[likely]] {
      return {layout, offset, slice.nbytes};
    }
    const size_t start = std::min(offset, layout.nbytes());
    return {layout, start, std::min(slice.nbytes, layout.nbytes() - start)};
  }
  // Null unless the range is one run in memory that other ranks can map.
  const std::shared_ptr<Pages>* pages_of(int buffer, const Range& range) const;
  // A peer may still write to the scratch memory, so it must never be freed.
  void abandon_scratch() { std::ignore = scratch_.release(); }

  // All below may throw std::bad_alloc.
  void describe_whole(int buffer, Value& value) const;
  size_t packed_bytes(int buffer) const;
  // A head has its payload only if that is small.
  PackedValue pack(int buffer, bool as_head) const;
  // Returns a packed `Misfit`, or nothing if the value fits. Throws Malformed.
  std::string unpack(int buffer, ByteView packed, bool as_head);
  // Whether the payload of buffer 0 travels after its head.
  bool payload_follows() const;

 private:
  ByteView description_of(int buffer) const;

  Collective& collective_;
  std::unique_ptr<Storage>& spare_;
  std::unique_ptr<Storage> scratch_;
  // A tree that is filled is passed on as its sender described it.
  Bytes sent_description_;
};

void describe_bytes(Bytes& description, size_t nbytes);

// One piece of a kReduce, or of a kDivide by `divisor`, whose operands are all `out`.
void reduce_ranges(const Reducer& reducer, const Range& out, const Range& left, const Range& right,
                   int divisor = 0);

}  // namespace tw
