#pragma once

#include "binding/python.hpp"
#include "data/fit.hpp"
#include "protocol/message.hpp"

namespace tw {

// What becomes of an object whose class refuses it.
enum class IfRefused : bool { kRaise, kLeaveUnregistered };

// The Python value of a stored message. Large arrays share the message's memory; if this fails,
// the message is still whole.
nb::object decode(const Message& message, nb::handle placement,
                  IfRefused refused = IfRefused::kRaise);

// The tree of a message that has filled a buffer, with the buffer's `arrays` in it. Without an
// arrangement, the buffer's own `description` is as good as the message's.
nb::object decode_filled(ByteView description, const Arrangement* arrangement, nb::handle arrays,
                         IfRefused refused = IfRefused::kRaise);

// The dict key, or the tuple of them, that a description starts with.
nb::object decode_key(ByteView description);

// Whether a registered class has refused its part of a value.
bool is_refusal(const nb::python_error& error);

}  // namespace tw
