// The pairings that may yet be undone. docs/maintainers/protocol.md has their states, and says why
// nothing simpler will do. Guarded by the engine's lock.
//
// A pairing is here while its message is kAsked, or while it has a leader: a pairing that is here,
// whose receive is older and would take this one's message if it lost its own. No buffer is written
// and no receive finishes with a message until its pairing has left.
#pragma once

#include "protocol/matching/matcher.hpp"

namespace tw {

class ProvisionalPairings {
 public:
  bool empty() const { return pairings_.empty(); }
  size_t size() const { return pairings_.size(); }
  // Null unless this receive's pairing is here.
  Message* message_of(const Operation& receive) const;

  // For a message that has just got its receive. False if the pairing is final at once.
  bool try_add(Message& message);
  // Its sender has accepted. Returns the pairings that this makes final, leaders first.
  Messages confirm(Message& message);
  // Call for every pairing that becomes final, whether or not it was ever here.
  void note_final(const Message& message);

  // These three return the messages of the pairings that they remove, each still with its receive.
  // One that has a leader or a follower takes all others with it.
  Messages undo(Message& message);
  Messages undo_all();
  // Senders have no order among each other, so among like receives a message that is sure to come
  // may pass those that are not. Returns them in their new order, or none if this one cannot pass.
  Messages undo_to_let_pass(const Message& message, const Matcher& matcher);

  bool has_followers(const Message& message) const {
    return !pairings_.at(message.receive).followers.empty();
  }
  // Removes one that has none, and leaves its leaders as they are.
  void undo_alone(Message& message);

  // Whether it is sure to come, waits for another sender, and may be taken from its receive.
  bool is_held_up(const Message& message) const;

 private:
  using Index = ReceiveIndex<Operation::kPairedHook>;

  struct Pairing {
    Message* message;
    SureVector<const Operation*> leaders;  // the last of each address, which follows the others
    Messages followers;
    bool follows_another_sender = false;
  };

  Message* remove(const Operation& receive);
  bool can_move(const Message& message) const;
  Messages rivals_of(const Operation& receive) const;

  SureHashMap<const Operation*, Pairing> pairings_;
  Index receives_;                   // the keys of `pairings_`
  uint64_t newest_for_any_tag_ = 0;  // the sequence of a message that a wildcard tag has taken
};

}  // namespace tw
