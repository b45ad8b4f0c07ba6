// The order that the contract promises, by linear search, for one receiving rank.
//
// Which sender serves a receive from ANY depends on timing, so that much is taken from the run.
// All else follows: receives are served in the order posted, each with the oldest message of that
// sender which it accepts, and a withdrawn send counts for nothing.
#pragma once

#include <algorithm>
#include <list>
#include <optional>

#include "protocol/address.hpp"

namespace tw::test {

class ReferenceMatcher {
 public:
  struct Sent {
    uint32_t id;
    Address from;
  };

  static bool fits(const Address& wanted, const Address& from) {
    if (wanted.context != from.context) return false;
    if (wanted.peer != kAny && wanted.peer != from.peer) return false;
    return wanted.tag == kAny || wanted.tag == from.tag;
  }

  // Each sender's messages in the order sent.
  void add(Sent sent) { unreceived_.push_back(sent); }

  std::optional<uint32_t> take(Address wanted, int sender) {
    const auto found = std::ranges::find_if(unreceived_, [&](const Sent& sent) {
      return sent.from.peer == sender && fits(wanted, sent.from);
    });
    if (found == unreceived_.end()) return std::nullopt;
    const uint32_t id = found->id;
    unreceived_.erase(found);
    return id;
  }

  const std::list<Sent>& unreceived() const { return unreceived_; }

 private:
  std::list<Sent> unreceived_;
};

}  // namespace tw::test
