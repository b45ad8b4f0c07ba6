// The order in which a server's receives from any rank serve its clients: one message of each in
// turn, so that a client with thousands waiting delays another by one. Guarded by the engine's
// lock.
#pragma once

#include <ranges>

#include "protocol/matching/receive_index.hpp"

namespace tw {

class Turns {
 public:
  // A message begins or ends its wait.
  [[gnu::noinline]] void add(const Address& message) {
    for (const Address& key : keys_of(message)) {
      Sender& sender = senders_[key];
      if (sender.messages++ == 0) sender.place = lines_.emplace(ticket_for(key), key.peer).first;
    }
  }
  [[gnu::noinline]] void remove(const Address& message) {
    for (const Address& key : keys_of(message)) {
      const auto sender = senders_.find(key);
      if (--sender->second.messages > 0) {
        send_to_back(key, sender->second);
      } else {
        lines_.erase(sender->second.place);
        senders_.erase(sender);
      }
    }
  }
  // It has had its turn, though it could not be received.
  void pass(const Address& message) {
    for (const Address& key : keys_of(message)) {
      const auto sender = senders_.find(key);
      if (sender != senders_.end()) send_to_back(key, sender->second);
    }
  }

  // The senders that have a message waiting for this receive.
  auto line_for(const Address& receive) const {
    return std::ranges::subrange(
        lines_.lower_bound(Ticket(receive.context, receive.tag, 0)),
        lines_.upper_bound(Ticket(receive.context, receive.tag, UINT64_MAX)));
  }

 private:
  using Ticket =
      std::tuple<uint64_t, int64_t, uint64_t>;  // a context, a tag, a place in their line
  using Lines = SureMap<Ticket, int>;
  struct Sender {
    size_t messages = 0;
    Lines::iterator place;
  };

  static std::array<Address, 2> keys_of(const Address& message) {
    return {message, {.context = message.context, .tag = kAny, .peer = message.peer}};
  }
  Ticket ticket_for(const Address& key) { return {key.context, key.tag, ++tickets_}; }
  void send_to_back(const Address& key, Sender& sender) {
    auto node = lines_.extract(sender.place);
    node.key() = ticket_for(key);
    sender.place = lines_.insert(std::move(node)).position;
  }

  Lines lines_;
  SureMap<Address, Sender> senders_;
  uint64_t tickets_ = 0;
};

}  // namespace tw
