// Arrays that occur more than once in a tree. The GIL guards all of this.
#pragma once

#include "binding/capture.hpp"

namespace tw {

// The number of an array, and that of the first one with the same elements in the same order.
using Tie = std::pair<size_t, size_t>;

// The numbers of the arrays that have elements.
std::vector<size_t> with_elements(const Layout& layout);

// Sorted. Raises ValueError if two arrays overlap in another way. `by_address` is what
// `with_elements` gave. It is sorted here, which the next call saves if the arrays have not moved.
std::vector<Tie> find_ties(const Value& tree, const Hold& hold, std::span<size_t> by_address);

}  // namespace tw
