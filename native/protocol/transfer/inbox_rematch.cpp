// The part of the inbox that settles provisional pairings, and matches anew when a pairing is
// undone: its sender withdraws or is lost, or its receive gives up. See pairings.hpp.
#include <ranges>

#include "protocol/transfer/inbox.hpp"

namespace tw {

using Stage = Message::Stage;

// True if the message was paired anew, and may be gone.
bool Inbox::let_pass(const Message& message) {
  const Messages messages = pairings_.release_to_let_pass(message, matcher_);
  const Operations receives = take_receives(messages);
  for (size_t index = 0; index < messages.size(); ++index) {
    Message& one = *messages[index];
    if (bind(*receives[index], one, {})) keep_moving(one);
  }
  return !messages.empty();
}

void Inbox::on_accept(int peer, uint32_t id) {
  Message* message = fetcher_.find(peer, id);
  require(message != nullptr && message->stage == Stage::kAsked && !message->is_void,
          "an answer came unasked");
  message->stage = Stage::kCommitted;
  ++news_;
  if (message->provisional) {
    const Messages confirmed = pairings_.confirm(*message);
    for (const Message* one : confirmed) pairings_.begin(*one);
    for (Message* one : confirmed) deliver(*one);
    if (!confirmed.empty() || let_pass(*message)) return;
  }
  keep_moving(*message);
}

void Inbox::on_withdraw(int peer, uint32_t id) {
  Message* message = fetcher_.find(peer, id);
  if (message == nullptr) return;
  require(message->stage == Stage::kOffered || message->stage == Stage::kAsked,
          "a committed send was withdrawn");
  if (!message->provisional) return drop(*message);
  // It stays paired for now, just as if this frame were still on its way.
  message->is_void = true;
  if (!std::exchange(has_void_pairings_, true)) news_ = news_seen_ = 0;
  ++news_;
}

// Matching again takes time in proportion to the provisional pairings. So while frames keep coming
// it waits for as many of them, and a run of withdrawals takes linear time in all.
void Inbox::match_again_if_due() {
  const bool quiet = std::exchange(news_seen_, news_) == news_;
  if (!quiet && news_ < pairings_.provisional_count()) return;
  has_void_pairings_ = false;
  match_again(pairings_.release_all());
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

// Unlike a new message, it may find a freed receive that an older, waiting one is due to.
void Inbox::arrive_again(Message& message) {
  message.came_back = true;
  while (Operation* receive = matcher_.first_receive(message.address)) {
    Message* waiting = matcher_.first_message(receive->address);
    if (waiting != nullptr && waiting->sequence < message.sequence) {
      pair_oldest(waiting);
    } else if (receive->group->state == Group::State::kLeft &&
               receive->matched_sequence != message.sequence) {
      // Leaving dropped the waiting messages, so any but the one that it had might skip one.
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
      Message* waiting = matcher_.first_message(receive->address);
      if (waiting == nullptr) break;
      pair_oldest(waiting);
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

uint64_t Inbox::disown(Operation& receive, Outcome outcome) {
  Message* message = fetcher_.find(receive.matched.peer, receive.transfer_id);
  if (message != nullptr && message->receive != &receive) message = nullptr;
  if (message != nullptr && !message->provisional) {
    if (message->into_buffer && !fetcher_.take_target_away(*message)) return 0;
    const uint64_t sequence = message->sequence;
    pairings_.end(receive);
    message->receive = nullptr;
    message->into_buffer = false;
    message->came_back = true;
    operations_.finish(receive, outcome);
    arrive(*message);
    return sequence;
  }
  // The fetcher does not know a message that is whole, and only follows a provisional one.
  Messages unpaired = message != nullptr ? pairings_.release(*message) : pairings_.release_all();
  uint64_t sequence = 0;
  if (const auto own = std::ranges::find(unpaired, &receive, &Message::receive);
      own != unpaired.end()) {
    sequence = (*own)->sequence;
    (*own)->receive = nullptr;
    operations_.finish(receive, outcome);
  }
  match_again(std::move(unpaired));
  return sequence;
}

void Inbox::lose(int peer, Outcome outcome, bool peer_has_stopped) {
  const Messages broken = fetcher_.lose(peer);
  for (Message* message : broken) message->is_void = true;
  pairings_.overtake_with_all_but(broken, operations_.pending());
  Messages unpaired;
  for (Message* message : broken) {
    message->peer_may_write = !peer_has_stopped && Fetcher::peer_may_write(*message);
    if (message->provisional) continue;
    unpaired.push_back(message);
    Operation* receive = message->receive;
    if (receive == nullptr) continue;
    receive->wrote_partly = message->into_buffer && message->fetch->touched_target;
    // Where it can, a receive goes back to waiting: another message may serve it.
    if (pairings_.end(*receive) && !receive->wrote_partly) continue;
    message->receive = nullptr;
    receive->peer_may_write = receive->wrote_partly && message->peer_may_write;
    receive->detail = peers_.why_gone(peer);
    if (receive->wrote_partly) receive->detail += "; the buffer may be partly written";
    operations_.finish(*receive, outcome);
  }
  std::ranges::copy(pairings_.release_all(), std::back_inserter(unpaired));
  match_again(std::move(unpaired));
}

}  // namespace tw
