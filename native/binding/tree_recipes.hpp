// The plan and the buffers for `all_reduce` of a tree or a number. Python makes a recipe for each
// description, so a later tree of that form runs no Python for its arrays. The GIL guards the
// cache.
#pragma once

#include "binding/request.hpp"

namespace tw {

// Whether it is anything other than one array.
bool is_tree(PyObject* x);

// Captures `x`, and gives the call its plan, its buffers and its result. `op` may be null.
void prepare_tree(Endpoint& self, CollectiveCall& call, Hold& hold, PyObject* x, PyObject* op);

}  // namespace tw
