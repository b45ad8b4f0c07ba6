// The part of the inbox that keeps one client from holding up a server. Its receives take the
// clients in turn, and part with a message that is slow to arrive. See "Servers" in
// docs/architecture.md.
#include "data/description.hpp"
#include "os/clock.hpp"
#include "protocol/transfer/inbox.hpp"

namespace tw {
namespace {

constexpr int64_t kPatience = 2 * kMillisecond;
constexpr size_t kMostWatched = 256;  // each new pairing looks at them all

bool accepts(const Operation& receive, const Message& message) {
  return in_form(message.address, form_of(receive.address)) == receive.address;
}

bool can_part(const Message& message) {
  return message.receive != nullptr && !message.into_buffer && !message.keeps_its_receive &&
         !message.is_void;
}

}  // namespace

void Inbox::check_clients_limits(const Message& message) const {
  const size_t description_bytes = message.description.size();
  require(message.nbytes <= peers_.star.max_message_bytes &&
              description_bytes <= kMaxClientDescriptionBytes,
          "a message is larger than the server's max_message_bytes allows");
  require(message.stage != Message::Stage::kOffered ||
              offers_.held_bytes(message.address.peer) + offer_cost(description_bytes) <=
                  kMaxOfferedBytes,
          "it made too many offers");
}

void Inbox::announce(const Address& from, int64_t number) {
  operations_.headroom.admit_arrival();
  auto message = std::make_unique<Message>();
  message->address = from;
  message->sequence = ++arrivals_;
  put(message->description, NodeType::kInt);
  put(message->description, number);
  message->storage.allocate(view(message->description), 0);
  put_back(std::move(message));  // which keeps it out of the traffic
}

// One that lags comes last.
Message* Inbox::next_in_turn(const Address& receive, int except_peer) {
  Message* lagging = nullptr;
  for (const auto& [ticket, peer] : matcher_.turns().line_for(receive)) {
    if (peer == except_peer) continue;
    Message* first = matcher_.first_message({receive.context, receive.tag, peer});
    if (!first->lags) return first;
    if (lagging == nullptr) lagging = first;
  }
  return lagging;
}

void Inbox::watch_arrival(Message& message) {
  const Operation& receive = *message.receive;
  for (auto& [other, arrival] : arriving_) {
    const Operation* earlier = other->receive;
    if (earlier == nullptr || earlier->sequence >= receive.sequence) continue;
    // Either way, a sender's messages would be received out of order.
    arrival.is_overtaken |= accepts(*earlier, message);
    other->keeps_its_receive |=
        other->address.peer == message.address.peer && accepts(receive, *other);
  }
  if (message.stage == Message::Stage::kStored && !message.provisional) return;
  if (arriving_.size() < kMostWatched) {
    arriving_[&message] = {};
  } else {
    message.keeps_its_receive = true;
  }
}

bool Inbox::withdraw_from_slow_arrival(Operation& receive, Outcome outcome) {
  const auto found = std::ranges::find(arriving_, &receive,
                                       [](const auto& entry) { return entry.first->receive; });
  if (found == arriving_.end() || !can_part(*found->first)) return false;
  if (!found->second.is_overdue && outcome != Outcome::kClosed) return false;
  Message& message = *found->first;
  message.lags = message.stage != Message::Stage::kStored;
  disown(receive, outcome);
  return receive.finished();
}

int64_t Inbox::relieve_receives(int64_t now) {
  std::erase_if(arriving_, [](const auto& entry) { return entry.first->receive == nullptr; });
  int64_t due = kNever;
  for (auto& [message, arrival] : arriving_) {
    if (arrival.since_ns == 0) arrival.since_ns = now;
    arrival.is_overdue = message->lags || now >= arrival.since_ns + kPatience;
    if (!arrival.is_overdue) {
      due = std::min(due, arrival.since_ns + kPatience);
    } else if (!arrival.is_overtaken && try_another_sender(*message)) {
      return now;  // and `arriving_` has changed
    }
  }
  return due;
}

bool Inbox::try_another_sender(Message& slow) {
  if (!can_part(slow) || has_void_pairings_ || !serves(slow.receive->address)) return false;
  if (slow.provisional && provisional_.has_followers(slow)) return false;
  Operation& receive = *slow.receive;
  if (receive.unwanted || receive.group->state != Group::State::kOpen) return false;
  Message* other = next_in_turn(receive.address, slow.address.peer);
  if (other == nullptr || other->lags) return false;
  // First, since the receive must not be left to find a later message of the slow sender.
  if (!commit(*other)) {
    drop(*other);
    return true;
  }
  slow.provisional ? provisional_.undo_alone(slow) : void(final_.remove(receive));
  slow.receive = nullptr;
  slow.lags = slow.stage != Message::Stage::kStored;
  receive.detail.clear();
  if (pair(receive, *other) == Pairing::kReceiveFailed) keep_moving(*other);
  arrive_again(slow);
  return true;
}

}  // namespace tw
