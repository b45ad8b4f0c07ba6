// `_core.Plan`, as Python builds it.
#pragma once

#include "binding/overlap.hpp"

namespace tw {

// A plan outlives its Python object if the cache drops that while it runs.
// Not a nanobind class: those abort the process if there is no memory to register an instance.
struct PlanHandle {
  PyObject base;
  std::shared_ptr<const Plan> plan;
  InPlace in_place;
};

// Raises TypeError if it is no plan.
const PlanHandle& handle_of(PyObject* object);

}  // namespace tw
