// The bytes that an array's elements occupy, and whether two arrays share any.
#pragma once

#include "binding/arrays.hpp"

namespace tw {

struct Footprint {
  // The array must not be empty. For a take, this is all of its array.
  explicit Footprint(const ArrayView& view);
  // For a take, one for each slice. Otherwise just one.
  static std::vector<Footprint> exactly(const ArrayView& view);

  // Exact: two columns of a matrix do not overlap. It may run Python.
  bool overlaps(const Footprint& other) const;

  uintptr_t lowest;
  uintptr_t highest;
  // Its bytes lie within teeth that are `width` wide, and start every `period` from `lowest` on.
  // The period is 0 if there is just one.
  size_t period = 0;
  size_t width;
  nb::object strided = nb::none();  // (address, shape, strides, item size), unless it has no gaps

 private:
  Footprint(const ArrayView& view, const char* data, std::span<const int64_t> shape);
};

}  // namespace tw
