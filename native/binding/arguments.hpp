// Reading the arguments of the calls that run for every message.
#pragma once

#include "binding/python.hpp"
#include "os/clock.hpp"
#include "protocol/address.hpp"
#include "protocol/peer_table.hpp"

namespace tw {

// A call as CPython's vectorcall protocol passes it.
struct Call {
  PyObject* const* arguments;
  Py_ssize_t positional;
  PyObject* keywords;
};

struct Signature {
  const char* function;
  size_t required;
  size_t positional;  // the rest are keyword-only
};

void bind_slowly(const Call& call, const Signature& signature, std::span<const char* const> names,
                 std::span<PyObject*> values);

// One value for each name; null where none was given.
template <size_t kCount>
std::array<PyObject*, kCount> bind(const Call& call, const Signature& signature,
                                   const char* const (&names)[kCount]) {
  std::array<PyObject*, kCount> values{};
  const auto given = static_cast<size_t>(call.positional);
  if (call.keywords == nullptr && given >= signature.required && given <= signature.positional) {
    for (size_t index = 0; index < given; ++index) values[index] = call.arguments[index];
  } else {
    bind_slowly(call, signature, names, values);
  }
  return values;
}

inline nb::handle or_none(PyObject* argument) { return argument != nullptr ? argument : Py_None; }

// These return ranks in the world. A source may be kAny, and is so when it is left out.
int destination_of(PyObject* rank, const Group& group);
int source_of(PyObject* rank, const Group& group);
int64_t tag_of(PyObject* tag, bool may_be_any);
int64_t timeout_ns_of(PyObject* seconds, int64_t default_ns);
// The way back: None for no limit.
nb::object seconds_of(int64_t timeout_ns);

}  // namespace tw
