#include "protocol/matching/pairings.hpp"

#include <algorithm>

namespace tw {
namespace {

// Rearranging takes time in proportion to the provisional pairings. Past this many, they just wait.
constexpr size_t kWorthRearranging = 256;

bool is_asked(const Message& message) { return message.stage == Message::Stage::kAsked; }

bool may_share_a_message(const Address& one, const Address& other) {
  return one.context == other.context &&
         (one.tag == other.tag || one.tag == kAny || other.tag == kAny);
}

// A receive with a `detail` discards a misfit.
bool fits_as_it_is(const Operation& receive) {
  return receive.detail.empty() && !receive.reordered;
}

// Whether each would do for the other's message, with no new fitting.
bool are_alike(const Operation& one, const Operation& other) {
  return one.address == other.address && one.fit == other.fit && fits_as_it_is(one) &&
         fits_as_it_is(other) && view(one.value.description) == view(other.value.description);
}

}  // namespace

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

bool Pairings::hold_if_unsure(Message& message) {
  if (provisional_.empty() && !is_asked(message)) return false;
  Operation& receive = *message.receive;
  Provisional pairing{.message = &message, .leaders = {}, .followers = {}};
  for (int form = 0; form < kForms; ++form) {
    const Operation* first = unsure_.first_of_form(message.address, form);
    if (first == nullptr || first->sequence > receive.sequence) continue;
    pairing.leaders.push_back(&Index::last_like(*first));
    Provisional& leader = provisional_.at(pairing.leaders.back());
    leader.followers.push_back(&message);
    pairing.follows_another_sender |=
        leader.follows_another_sender || leader.message->address.peer != message.address.peer;
  }
  if (pairing.leaders.empty() && !is_asked(message)) return false;
  provisional_.emplace(&receive, std::move(pairing));
  unsure_.add(receive);
  message.provisional = true;
  return true;
}

Message* Pairings::forget(const Operation& receive) {
  Message* message = provisional_.extract(&receive).mapped().message;
  unsure_.remove(*message->receive);
  message->provisional = false;
  return message;
}

Messages Pairings::confirm(Message& message) {
  if (!provisional_.at(message.receive).leaders.empty()) return {};
  Messages confirmed{&message};
  for (size_t next = 0; next < confirmed.size(); ++next) {
    const Operation* receive = confirmed[next]->receive;
    for (Message* follower : provisional_.at(receive).followers) {
      SureVector<const Operation*>& leaders = provisional_.at(follower->receive).leaders;
      std::erase(leaders, receive);
      if (leaders.empty() && !is_asked(*follower)) confirmed.push_back(follower);
    }
    forget(*receive);
  }
  return confirmed;
}

Messages Pairings::release(Message& message) {
  const Provisional& pairing = provisional_.at(message.receive);
  if (!pairing.followers.empty() || !pairing.leaders.empty()) return release_all();
  return {forget(*message.receive)};
}

Messages Pairings::release_all() {
  Messages messages;
  while (!provisional_.empty()) messages.push_back(forget(*provisional_.begin()->first));
  return messages;
}

// A receive with a wildcard tag that took a later message relied on this one's staying in place.
bool Pairings::can_move(const Message& message) const {
  return message.sequence > newest_for_any_tag_ && provisional_.size() <= kWorthRearranging;
}

Message* Pairings::held_up(const Operation& receive) const {
  const auto found = provisional_.find(&receive);
  if (found == provisional_.end() || !found->second.follows_another_sender) return nullptr;
  Message* message = found->second.message;
  return !is_asked(*message) && can_move(*message) ? message : nullptr;
}

Messages Pairings::release_to_let_pass(const Message& message, const Matcher& matcher) {
  if (held_up(*message.receive) == nullptr) return {};
  Messages related;
  for (const auto& [receive, pairing] : provisional_) {
    if (!may_share_a_message(receive->address, message.receive->address)) continue;
    if (!are_alike(*receive, *message.receive) || !can_move(*pairing.message)) return {};
    related.push_back(pairing.message);
  }
  std::ranges::sort(related, {}, [](const Message* one) { return one->receive->sequence; });

  Messages sure;
  Messages unsure;
  SureVector<int> undecided_senders;
  for (Message* one : related) {
    const bool behind = std::ranges::count(undecided_senders, one->address.peer) > 0;
    if (!behind && is_asked(*one)) undecided_senders.push_back(one->address.peer);
    (behind || is_asked(*one) ? unsure : sure).push_back(one);
  }
  const auto would_pass_a_posted_receive = [&](const Message* one) {
    const Operation* posted = matcher.first_receive(one->address);
    return posted != nullptr && posted->sequence < related.back()->receive->sequence;
  };
  if (sure.empty() || std::ranges::any_of(unsure, would_pass_a_posted_receive)) return {};
  for (const Message* one : related) forget(*one->receive);
  sure.insert(sure.end(), unsure.begin(), unsure.end());
  return sure;
}

void Pairings::begin(const Message& message) {
  if (message.receive->address.tag == kAny) {
    newest_for_any_tag_ = std::max(newest_for_any_tag_, message.sequence);
  }
  if (message.stage == Message::Stage::kStored) return;
  breakable_.add(*message.receive);
  ++breakable_count_;
}

bool Pairings::end(Operation& receive) {
  if (!breakable_.remove(receive)) return false;
  --breakable_count_;
  return true;
}

void Pairings::overtake_with(const Operation& receive) {
  while (breakable_count_ > 0) {
    Operation* earlier = breakable_.first(receive.matched);
    if (earlier == nullptr || earlier->sequence >= receive.sequence) return;
    end(*earlier);
  }
}

void Pairings::overtake_with_all_but(const Messages& broken, const Operations& pending) {
  SureSet<const Operation*> bereft;
  for (const Message* message : broken) bereft.insert(message->receive);
  for (const Operation* one : pending) {
    if (one->kind == Operation::Kind::kReceive && !Matcher::is_posted(*one) &&
        !provisional_.contains(one) && !bereft.contains(one)) {
      overtake_with(*one);
    }
  }
}

}  // namespace tw
