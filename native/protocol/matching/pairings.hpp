// A receive that is paired with a message may yet lose it. This keeps that from reordering
// messages.
//
// An offer without a slot (TCP) may be withdrawn until its sender reads our kGo, so its pairing is
// provisional. So is any pairing whose message the receive of an earlier provisional one would take
// if that were undone. Such a follower is confirmed after its leaders, or undone with them.
//
// A final pairing breaks only if its sender is lost. Its receive may then wait again, unless it is
// overtaken: a later receive has taken a message that it accepts.
#pragma once

#include "protocol/matching/matcher.hpp"

namespace tw {

// Parts these messages from their receives, and returns those in the order posted.
Operations take_receives(const Messages& messages);

class Pairings {
 public:
  bool empty() const { return provisional_.empty() && breakable_count_ == 0; }
  size_t provisional_count() const { return provisional_.size(); }

  // For a message that has just got its receive. False if the pairing is final.
  bool hold_if_unsure(Message& message);
  // Its sender has accepted. Returns the pairings that are now final, leaders first.
  Messages confirm(Message& message);
  // Forgets a provisional pairing, and all others too if any follows it. Returns their messages.
  Messages release(Message& message);
  Messages release_all();

  // The message of a receive that may be withdrawn, as it waits only for another sender; or null.
  Message* held_up(const Operation& receive) const;
  // Senders have no order among each other, so among like receives a message that is sure to come
  // may pass those that are not. If this one can, forgets the pairings of those receives and
  // returns their messages in the new order.
  Messages release_to_let_pass(const Message& message, const Matcher& matcher);

  // A final pairing begins and ends. `end` is false if the receive was overtaken.
  void begin(const Message& message);
  bool end(Operation& receive);
  // This receive keeps its message.
  void overtake_with(const Operation& receive);
  // So do all of these that are finally paired, except with a broken message.
  void overtake_with_all_but(const Messages& broken, const Operations& pending);

 private:
  using Index = ReceiveIndex<Operation::kPairedHook>;

  struct Provisional {
    Message* message;
    SureVector<const Operation*> leaders;  // the last of each address, which follows the others
    Messages followers;
    bool follows_another_sender = false;
  };

  bool can_move(const Message& message) const;
  Message* forget(const Operation& receive);

  SureHashMap<const Operation*, Provisional> provisional_;
  Index unsure_;     // the receives of `provisional_`
  Index breakable_;  // those of final pairings whose payload is under way, until overtaken
  size_t breakable_count_ = 0;
  uint64_t newest_for_any_tag_ = 0;  // the sequence of a message that a wildcard tag has taken
};

}  // namespace tw
