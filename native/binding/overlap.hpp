// Arrays of one collective that share memory. The result is what separate copies would give.
#pragma once

#include "binding/python.hpp"
#include "protocol/plan.hpp"

namespace tw {

// This rank's own part of an input and of an output, which a plan allows to be the same memory.
struct InPlace {
  Slice input;
  Slice output;
};

// Raises ValueError if two outputs overlap. Inputs that overlap an output are first copied aside,
// by a plan that takes the place of the collective's. `arrays` is the tuple that was captured.
// The staging hooks check arrays on a GPU, which are seen here only through copies, their mirrors.
void separate_buffers(Collective& collective, const InPlace& in_place,
                      std::span<PyObject* const> arrays);

}  // namespace tw
