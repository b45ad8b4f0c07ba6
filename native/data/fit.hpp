// Whether a message may be written into a buffer. Nothing is written until all of it is checked.
#pragma once

#include "data/value.hpp"

namespace tw {

// The looser rules serve the adapters, and hold for single arrays only.
enum class Fit : uint8_t {
  kExact,      // the same dtype and shape, or a flat array on either side
  kSameCount,  // the same dtype and count, or uint8 on either side and as many bytes
  kAtMost,     // any array with no more bytes than the buffer
};

// Where a message differs from a buffer. It is packed into the one string that an operation keeps.
struct Misfit {
  ByteView text;      // the rest, in words
  ByteView path;      // the description of a tuple of keys and indices
  ByteView sent;      // what the message has there; empty if it lacks the last key
  ByteView expected;  // the same for the buffer

  std::string pack() const;
  static Misfit unpack(ByteView packed);
};

// Where a message goes in a buffer that has its arrays in another order, or has plain leaves.
struct Arrangement {
  static constexpr size_t kNotInBuffer = SIZE_MAX;

  Layout layout;
  Bytes description;           // the message's
  std::vector<size_t> places;  // for each of its leaves, the number of the buffer's array
  Bytes plain;                 // the payload of those that have none
};

struct Fitting {
  std::string misfit;                        // a packed `Misfit`; empty if the message fits
  std::unique_ptr<Arrangement> arrangement;  // null if the buffer's own layout will do
};

// `sent` must have passed `check_description`.
Fitting fit(Fit rule, ByteView sent, const Value& buffer);

}  // namespace tw
