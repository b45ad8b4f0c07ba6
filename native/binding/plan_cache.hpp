// Finds the plan and the buffers for a call of a collective. Python checks the arguments and plans
// the first call of a kind; a later one that is like it runs no Python. The GIL guards the cache.
#pragma once

#include "binding/collective_forms.hpp"
#include "binding/endpoint.hpp"

namespace tw {

struct Planned {
  Planned() {}  // NOLINT(modernize-use-equals-default): that would clear it first

  nb::object plan;
  SmallVector<PyObject*, 8> buffers;
  std::array<nb::object, 2> keepers;  // of the buffers that are not themselves arguments
  nb::object finish;                  // makes the result; null if the form says how
};

// `arguments` has one for each of the form's parameters, null where it was left out.
void find_plan(Endpoint& self, const Form& form, std::span<PyObject* const> arguments,
               PyObject* stream, Planned& planned);

}  // namespace tw
