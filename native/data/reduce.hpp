// Element-wise arithmetic for the collectives. It has no state, so any thread may call it.
#pragma once

#include <cstddef>
#include <string_view>

namespace tw {

// The kernels for one dtype and op. Counts are in elements, and pointers may be unaligned.
struct Reducer {
  size_t itemsize;
  // `out` may equal `left` or `right`, but may not overlap them in any other way.
  void (*combine)(char* out, const char* left, const char* right, size_t count);
  // Ends a mean, whose `combine` is a sum. Null for every other op.
  void (*divide)(char* data, size_t count, int divisor);
};

// `dtype` is a NumPy or ml_dtypes name. Throws std::invalid_argument for an unsupported pair.
Reducer find_reducer(std::string_view dtype, std::string_view op);

}  // namespace tw
