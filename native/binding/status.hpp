#pragma once

#include "binding/python.hpp"
#include "protocol/operation.hpp"

namespace tw {

void add_status_type(nb::module_& module);

// `source` is a rank in the group.
nb::object make_status(int source, int64_t tag, size_t nbytes, ByteView description);
// Of the message that a receive met.
nb::object status_of(const Operation& receive);

// The same in two steps, of which the second cannot run out of memory: a message that has filled a
// buffer cannot go back to waiting.
// If that is a tree, with this list of `arrays`, the status takes over the receive's arrangement.
nb::object blank_status(const Value& buffer, nb::handle arrays);
nb::object filled(nb::object status, Operation& receive);

}  // namespace tw
