// Whom a message is from, or what a receive asks for; only the latter may use kAny.
#pragma once

#include <compare>
#include <cstdint>

namespace tw {

inline constexpr int kAny = -1;
// Published versions travel here, in every group. A message that no receive awaits is dropped.
inline constexpr uint64_t kPublicationContext = UINT64_MAX - 5;

struct Address {
  uint64_t context = 0;
  int64_t tag = 0;
  int peer = 0;  // a rank in the world

  auto operator<=>(const Address&) const = default;
};

}  // namespace tw
