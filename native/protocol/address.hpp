#pragma once

#include <compare>
#include <cstdint>

namespace tw {

inline constexpr int kAny = -1;

// Whom a message is from, or what a receive asks for; only the latter may use kAny.
struct Address {
  uint64_t context = 0;
  int64_t tag = 0;
  int peer = 0;  // a rank in the world

  bool operator==(const Address&) const = default;
  auto operator<=>(const Address&) const = default;
  bool accepts(const Address& message) const {
    return context == message.context && (tag == kAny || tag == message.tag) &&
           (peer == kAny || peer == message.peer);
  }
};

}  // namespace tw
