// The part of the inbox that keeps one client from holding up a server. Its receives take the
// clients in turn, and part with a message that is slow to arrive. See "Servers" in
// docs/maintainers/architecture.md.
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

// Whether `receive`, which has `later`, would have had `slow` if that were waiting.
bool relies_on(const Operation& receive, const Message& later, const Message& slow) {
  return slow.receive != nullptr && slow.receive->sequence < receive.sequence &&
         slow.address.peer == later.address.peer && accepts(receive, slow);
}

}  // namespace

[[gnu::noinline]] void Inbox::check_clients_limits(const Message& message) const {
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
  message->is_traffic = false;
  put_back(std::move(message));
}

size_t Inbox::discard_leftovers() {
  Messages leftovers = matcher_.unexpected();
  std::erase_if(leftovers, [&](const Message* one) { return peers_[one->address.peer].link; });
  for (Message* message : leftovers) drop(*message);
  return leftovers.size();
}

void Inbox::free_orphans(int client) {
  for (const Message* message : orphans_[client]) delete message;
  orphans_.erase(client);
}

bool Inbox::is_ready(const Message& message) const {
  return !message.lags && !(intake_.is_busy() && Intake::would_join(message));
}

// Failing one that is ready, one that has begun.
[[gnu::noinline]] Message* Inbox::next_in_turn(const Address& receive, int except_peer) {
  Message* fallback = nullptr;
  for (const auto& [ticket, peer] : matcher_.turns().line_for(receive)) {
    if (peer == except_peer) continue;
    Message* first = matcher_.first_message({receive.context, receive.tag, peer});
    if (is_ready(*first)) return first;
    if (fallback == nullptr || (first->lags && !fallback->lags)) fallback = first;
  }
  return fallback;
}

[[gnu::noinline]] void Inbox::watch_arrival(Message& message) {
  const Operation& receive = *message.receive;
  for (auto& [other, arrival] : arriving_) {
    const Operation* earlier = other->receive;
    arrival.is_overtaken |=
        earlier != nullptr && earlier->sequence < receive.sequence && accepts(*earlier, message);
  }
  const bool is_whole = message.stage == Message::Stage::kStored && !message.provisional;
  if (is_whole || arriving_.size() >= kMostWatched) {
    message.keeps_its_receive |= !is_whole;
    return keep_earlier_ones(message, receive);
  }
  arriving_[&message] = {.is_overdue = message.lags};
  has_new_arrivals_ = true;
}

// `receive` will not give this message back.
[[gnu::noinline]] void Inbox::keep_earlier_ones(const Message& message, const Operation& receive) {
  for (auto& [other, arrival] : arriving_) {
    other->keeps_its_receive |= relies_on(receive, message, *other);
  }
}

bool Inbox::can_part(const Message& message, bool despite_order) const {
  if (message.receive == nullptr || message.into_buffer || message.is_void) return false;
  const auto follows = [&](const auto& entry) {
    const Message& later = *entry.first;
    return later.receive != nullptr && relies_on(*later.receive, later, message);
  };
  return despite_order || (!message.keeps_its_receive && std::ranges::none_of(arriving_, follows));
}

bool Inbox::withdraw_from_slow_arrival(Operation& receive, Outcome outcome) {
  const auto found = std::ranges::find(arriving_, &receive,
                                       [](const auto& entry) { return entry.first->receive; });
  // After a close, nothing receives it.
  const bool closes = outcome == Outcome::kClosed;
  if (found == arriving_.end() || !(closes || found->second.is_overdue)) return false;
  Message& message = *found->first;
  if (!can_part(message, closes)) return false;
  message.lags = message.stage != Message::Stage::kStored;
  disown(receive, outcome);
  return receive.finished();
}

int64_t Inbox::relieve_receives(int64_t now) {
  std::erase_if(arriving_, [](const auto& entry) { return entry.first->receive == nullptr; });
  has_new_arrivals_ = false;
  int64_t due = intake_.judge(now);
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
  if (has_void_pairings_ || !serves(slow.receive->address)) return false;
  if (slow.provisional && provisional_.has_followers(slow)) return false;
  Operation& receive = *slow.receive;
  if (receive.unwanted || receive.group->state != Group::State::kOpen) return false;
  Message* other = next_in_turn(receive.address, slow.address.peer);
  if (other == nullptr || !is_ready(*other) || !can_part(slow)) return false;
  if (Intake::would_join(*other)) intake_.add(*other);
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
