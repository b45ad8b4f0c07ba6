// The offers that no receive has matched and that have not been taken in.
// Guarded by the engine's lock.
#pragma once

#include <optional>

#include "protocol/transfer/flow_control.hpp"

namespace tw {

class Offers {
 public:
  using Entry = std::pair<size_t, Message*>;  // with what taking it in would cost

  explicit Offers(PeerSlots& slots) : held_bytes_(slots) {}

  void add(Message& message) {
    by_cost_.insert(entry_of(message));
    held_bytes_[message.address.peer] += offer_cost(message.description.size());
  }
  // It need not be here.
  void remove(Message& message) {
    const int peer = message.address.peer;
    const Entry entry = entry_of(message);
    if (by_cost_.erase(entry) == 0 && set_aside_.erase({peer, entry}) == 0) return;
    held_bytes_[peer] -= offer_cost(message.description.size());
    reconsider(peer);
  }
  size_t held_bytes(int peer) const { return held_bytes_[peer]; }

  // The cheapest that comes after this one, and is not set aside.
  std::optional<Entry> after(const Entry& entry = {0, nullptr}) const {
    const auto next = by_cost_.upper_bound(entry);
    return next != by_cost_.end() ? std::optional(*next) : std::nullopt;
  }
  // Its sender has used up its share of the budget.
  void set_aside(const Entry& entry) {
    by_cost_.erase(entry);
    set_aside_.emplace(entry.second->address.peer, entry);
  }
  // Some of that share may be free again.
  void reconsider(int peer) {
    if (set_aside_.empty()) return;
    const auto cheapest = set_aside_.lower_bound(std::pair(peer, Entry(0, nullptr)));
    if (cheapest == set_aside_.end() || cheapest->first != peer) return;
    by_cost_.insert(cheapest->second);
    set_aside_.erase(cheapest);
  }

 private:
  static Entry entry_of(Message& message) {
    return {holding_cost(message.description.size(), message.nbytes), &message};
  }

  SureSet<Entry> by_cost_;
  SureSet<std::pair<int, Entry>> set_aside_;
  PerPeer<size_t> held_bytes_;
};

}  // namespace tw
