// Handing the device arrays of a call to the staging hooks.
#pragma once

#include "binding/capture.hpp"
#include "binding/endpoint.hpp"

namespace tw {

void stage_slowly(Endpoint& self, Operation& operation, Hold& hold, PyObject* stream);

// Call it between capturing an operation's values and starting it. `stream` may be null.
inline void stage(Endpoint& self, Operation& operation, Hold& hold, PyObject* stream) {
  if (hold.on_device() != nullptr) [[unlikely]] {
    stage_slowly(self, operation, hold, stream);
  }
}

// For a blocking send: a small value is downloaded here and now, so that it can be buffered.
void stage_or_download(Endpoint& self, Operation& send, Hold& hold, PyObject* stream,
                       int64_t timeout_ns);

// Where the arrays of a new value go, for `decode`. Null if the call left that open.
inline nb::object placement_of(PyObject* device, PyObject* stream) {
  if (or_none(device).is_none() && or_none(stream).is_none()) [[likely]] {
    return {};
  }
  return staging_hooks().placement(or_none(device), or_none(stream));
}

void add_staging_type(nb::module_& module);

}  // namespace tw
