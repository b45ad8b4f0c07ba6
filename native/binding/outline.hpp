// The form of a tree that was captured to be combined, for Python to plan with.
#pragma once

#include "binding/python.hpp"
#include "data/bytes.hpp"

namespace tw {

// As `_core.pyi` declares it.
nb::object outline(ByteView description);

}  // namespace tw
