// What publishers and subscribers agree on. See "Publishing" in docs/maintainers/architecture.md.
#pragma once

#include "protocol/transfer/point_to_point.hpp"

namespace tw {

// Of one rank, at one other.
inline constexpr size_t kMaxSubscriptions = 16384;
inline constexpr size_t kMaxReasonBytes = 1024;

struct Topic {
  uint64_t context = 0;  // of a group
  uint64_t name = 0;     // a hash

  auto operator<=>(const Topic&) const = default;
};

enum class Ending : uint8_t { kNone, kClosed, kFailed };

// The body of kNotice. The reason for a failure follows.
struct Notice {
  Ending ending = Ending::kNone;
  uint8_t is_final = 0;  // or else it came after the end, and will hear of the next publisher
};

// Where a subscription's nth delivery goes, if it is a message. No message goes to the 0th, which
// is for the receives that wait for a change.
inline Address address_of_delivery(int peer, uint32_t subscription, uint64_t nth) {
  constexpr uint64_t kTags = 1 << 16;
  const uint64_t low = nth == 0 ? 0 : 1 + nth % (kTags - 1);
  return {kPublicationContext, static_cast<int64_t>(subscription * kTags + low), peer};
}

// A send or a receive that no caller owns.
struct OwnTransfer : Operation {
  using Operation::Operation;

  void aim(std::shared_ptr<Group> in, const Address& to, Operations& ended) {
    group = in.get();
    kept_group = std::move(in);
    address = to;
    detached = true;
    ends_in = &ended;
  }

  std::shared_ptr<Group> kept_group;
};

}  // namespace tw
