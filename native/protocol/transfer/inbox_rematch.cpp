// The part of the inbox that settles provisional pairings, and matches anew when a pairing is
// undone: its sender withdraws or is lost, or its receive gives up. See "Withdrawing" in
// docs/maintainers/protocol.md.
#include <ranges>

#include "protocol/transfer/inbox.hpp"

namespace tw {
namespace {

using Stage = Message::Stage;

// Parts these messages from their receives, and returns those in the order posted.
Operations take_receives(const Messages& messages) {
  Operations receives;
  for (Message* message : messages) {
    if (message->receive == nullptr) continue;
    receives.push_back(std::exchange(message->receive, nullptr));
    receives.back()->detail.clear();
  }
  std::ranges::sort(receives, {}, &Operation::sequence);
  return receives;
}

}  // namespace

// A provisional message passes to an earlier receive if it may, and otherwise waits in storage.
void Inbox::pass_or_wait(Message& message) {
  const Messages messages = provisional_.undo_to_let_pass(message, matcher_);
  if (messages.empty()) return keep_moving(message);
  const Operations receives = take_receives(messages);
  for (size_t index = 0; index < messages.size(); ++index) {
    Message& one = *messages[index];
    if (bind(*receives[index], one, {})) keep_moving(one);
  }
}

void Inbox::on_accept(int peer, uint32_t id) {
  Message* message = fetcher_.find(peer, id);
  require(message != nullptr && message->stage == Stage::kAsked && !message->is_void,
          "an answer came unasked");
  message->stage = Stage::kCommitted;
  ++frames_since_void_;
  if (!message->provisional) return keep_moving(*message);
  const Messages confirmed = provisional_.confirm(*message);
  if (confirmed.empty()) return pass_or_wait(*message);
  for (const Message* one : confirmed) make_final(*one);
  for (Message* one : confirmed) deliver(*one);
}

void Inbox::on_withdraw(int peer, uint32_t id) {
  Message* message = fetcher_.find(peer, id);
  if (message == nullptr) return;
  require(message->stage == Stage::kOffered || message->stage == Stage::kAsked,
          "a committed send was withdrawn");
  if (!message->provisional) return drop(*message);
  // It stays paired for now, just as if this frame were still on its way.
  message->is_void = true;
  if (!std::exchange(has_void_pairings_, true)) frames_since_void_ = frames_seen_ = 0;
  ++frames_since_void_;
}

// Matching again takes time in proportion to the provisional pairings. So while frames keep coming
// it waits for as many of them, and a run of withdrawals takes linear time in all.
void Inbox::match_again_if_due() {
  const bool quiet = std::exchange(frames_seen_, frames_since_void_) == frames_since_void_;
  if (!quiet && frames_since_void_ < provisional_.size()) return;
  has_void_pairings_ = false;
  match_again(provisional_.undo_all());
}

// Pairs the oldest message that stands in this one's way, or else this one. Some receive must be
// posted that accepts it.
void Inbox::pair_oldest(Message* message) {
  for (;;) {
    Operation& receive = *matcher_.first_receive(message->address);
    Message* oldest = matcher_.first_message(receive.address);
    if (oldest == message) return void(pair(receive, *message));
    message = oldest;
  }
}

// Unlike a new message, it may find a freed receive that an older, unexpected one is due to.
void Inbox::arrive_again(Message& message) {
  message.came_back = true;
  while (Operation* receive = matcher_.first_receive(message.address)) {
    Message* unexpected = matcher_.first_message(receive->address);
    if (unexpected != nullptr && unexpected->sequence < message.sequence) {
      pair_oldest(unexpected);
    } else if (receive->group->state == Group::State::kLeft &&
               receive->matched_sequence != message.sequence) {
      // Leaving dropped the unexpected messages, so any but the one that it had might skip one.
      matcher_.remove(*receive);
      operations_.finish(*receive, Outcome::kClosed);
    } else if (pair(*receive, message) != Pairing::kReceiveFailed) {
      return;
    }
  }
  arrive(message);
}

// Frees the receives of these messages, and matches as though the void ones had never come.
void Inbox::match_again(Messages unpaired) {
  Operations receives = take_receives(unpaired);
  std::erase_if(receives, [&](Operation* receive) {
    if (!receive->unwanted) return false;
    operations_.finish(*receive, Outcome::kCancelled);
    return true;
  });
  std::erase_if(unpaired, [&](Message* message) {
    if (!message->is_void) return false;
    drop(*message);
    return true;
  });
  std::ranges::sort(unpaired, {}, &Message::sequence);
  // The last first, so that each goes to the front of its queue.
  for (Operation* receive : std::views::reverse(receives)) matcher_.add(*receive);
  for (Message* message : unpaired) arrive_again(*message);
  for (const Operation* receive : receives) {
    while (Matcher::is_posted(*receive)) {
      Message* unexpected = matcher_.first_message(receive->address);
      if (unexpected == nullptr) break;
      pair_oldest(unexpected);
    }
  }
  for (Operation* receive : receives) {
    // A close passed over it while it was paired. A collective goes on during a close.
    const bool closed = receive->group->state != Group::State::kOpen &&
                        receive->address.context == receive->group->context;
    if (closed && Matcher::is_posted(*receive)) withdraw(*receive, Outcome::kClosed);
    fail_if_hopeless(*receive);
  }
}

// Ends the receive of a provisional pairing. Its message goes to the next.
void Inbox::leave_pairing(Message& message, Outcome outcome) {
  Messages unpaired = provisional_.undo(message);
  operations_.finish(*std::exchange(message.receive, nullptr), outcome);
  match_again(std::move(unpaired));
}

uint64_t Inbox::disown(Operation& receive, Outcome outcome) {
  if (Message* message = provisional_.message_of(receive)) {
    const uint64_t sequence = message->sequence;
    leave_pairing(*message, outcome);
    return sequence;
  }
  Message* message = fetcher_.find(receive.matched.peer, receive.transfer_id);
  if (message == nullptr || message->receive != &receive) return 0;
  if (message->into_buffer && !fetcher_.take_target_away(*message)) return 0;
  const uint64_t sequence = message->sequence;
  final_.remove(receive);
  message->receive = nullptr;
  message->into_buffer = false;
  message->came_back = true;
  operations_.finish(receive, outcome);
  arrive(*message);
  return sequence;
}

// A receive overtakes others as it completes. These are the ones that are still going to.
void Inbox::note_overtaking(const Messages& broken) {
  SureSet<const Operation*> bereft;
  for (const Message* message : broken) bereft.insert(message->receive);
  for (const Operation* one : operations_.pending()) {
    if (one->kind == Kind::kReceive && !Matcher::is_posted(*one) &&
        provisional_.message_of(*one) == nullptr && !bereft.contains(one)) {
      final_.overtake_with(*one);
    }
  }
}

void Inbox::lose(int peer, Outcome outcome, bool peer_has_stopped) {
  const Messages broken = fetcher_.lose(peer);
  for (Message* message : broken) message->is_void = true;
  note_overtaking(broken);
  Messages unpaired;
  for (Message* message : broken) {
    message->peer_may_write = !peer_has_stopped && Fetcher::peer_may_write(*message);
    if (message->provisional) continue;
    unpaired.push_back(message);
    Operation* receive = message->receive;
    if (receive == nullptr) continue;
    receive->wrote_partly = message->into_buffer && message->fetch->touched_target;
    // Where it can, a receive goes back to waiting: another message may serve it.
    if (final_.remove(*receive) && !receive->wrote_partly) continue;
    // One client's loss is no reason for a server's receive to fail.
    if (serves(receive->address) && outcome == Outcome::kPeerLost) {
      operations_.renew(*receive);
      continue;
    }
    message->receive = nullptr;
    receive->peer_may_write = receive->wrote_partly && message->peer_may_write;
    receive->detail = peers_.why_gone(peer);
    if (receive->wrote_partly) receive->detail += "; the buffer may be partly written";
    operations_.finish(*receive, outcome);
  }
  std::ranges::copy(provisional_.undo_all(), std::back_inserter(unpaired));
  match_again(std::move(unpaired));
}

}  // namespace tw
