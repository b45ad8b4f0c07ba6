#pragma once

#include "binding/objects.hpp"
#include "data/fit.hpp"
#include "protocol/message.hpp"

namespace tw {

// The Python value of a stored message. Large arrays share the message's memory; if this fails,
// the message is still whole.
nb::object decode(const Message& message, nb::handle placement,
                  Building building = Building::kOrRaise);

// The tree of a message that has filled a buffer, with the buffer's `arrays` in it. Without an
// arrangement, the buffer's own `description` is as good as the message's.
nb::object decode_filled(ByteView description, const Arrangement* arrangement, nb::handle arrays,
                         Building building = Building::kOrRaise);

// The dict key, or the tuple of them, that a description starts with.
nb::object decode_key(ByteView description);

}  // namespace tw
