#pragma once

#include "binding/python.hpp"
#include "protocol/message.hpp"

namespace tw {

// The Python value of a stored message. Large arrays share the message's memory; if this fails,
// the message is still whole.
nb::object decode(const Message& message, nb::handle placement);

// The dict key, or the tuple of them, that a description starts with.
nb::object decode_key(ByteView description);

}  // namespace tw
