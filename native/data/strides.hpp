// The walk, in C order, over an array that is not contiguous. Neighbouring axes are merged, and
// the innermost bytes that lie side by side form a run.
#pragma once

#include "data/small_vector.hpp"

namespace tw {

class Strides {
 public:
  // `steps` are in bytes. The array must not be empty.
  Strides(std::span<const int64_t> shape, std::span<const int64_t> steps, size_t itemsize);

  bool contiguous() const { return axes_.empty(); }
  // False only if no two elements can share memory.
  bool may_overlap_itself() const;
  // The bytes spanned, relative to the first element: [lowest, highest).
  int64_t lowest() const;
  int64_t highest() const;

  // Copy bytes [offset, offset + nbytes) of the walk that starts at `first`.
  void gather(const char* first, size_t offset, char* to, size_t nbytes) const;
  void scatter(char* first, size_t offset, const char* from, size_t nbytes) const;

 private:
  struct Axis {
    int64_t extent;
    int64_t step;
  };

  template <bool kGather>
  void walk(char* first, size_t offset, char* flat, size_t nbytes) const;

  SmallVector<Axis, 4> axes_;  // innermost first
  size_t run_bytes_;
};

}  // namespace tw
