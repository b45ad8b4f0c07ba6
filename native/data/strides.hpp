// The walk, in C order, over an array that is not contiguous. Neighbouring axes are merged, and
// the innermost bytes that lie side by side form a run.
#pragma once

#include "data/small_vector.hpp"

namespace tw {

// The slices that are walked along one axis, instead of all. Each index must be in range.
struct Picks {
  size_t axis = SIZE_MAX;
  std::span<const int64_t> indices;
};

class Strides {
 public:
  // `steps` are in bytes. The walk must not be empty. It borrows the indices of `picks`.
  Strides(std::span<const int64_t> shape, std::span<const int64_t> steps, size_t itemsize,
          const Picks& picks = {});

  bool contiguous() const { return axes_.empty(); }
  // False only if no two elements can share memory, unless an index is picked twice.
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
    int64_t reach;                   // from the array's first slice to its last
    const int64_t* picks = nullptr;  // `extent` of them

    int64_t offset_of(int64_t place) const {
      return (picks != nullptr ? picks[place] : place) * step;
    }
  };

  template <bool kGather>
  void walk(char* first, size_t offset, char* flat, size_t nbytes) const;

  SmallVector<Axis, 4> axes_;  // innermost first
  size_t run_bytes_;
};

}  // namespace tw
