#include "protocol/matching/provisional_pairings.hpp"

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
  return receive.detail.empty() && !receive.arrangement;
}

// Whether each would do for the other's message, with no new fitting.
bool are_alike(const Operation& one, const Operation& other) {
  return one.address == other.address && one.fit == other.fit && fits_as_it_is(one) &&
         fits_as_it_is(other) && view(one.value.description) == view(other.value.description);
}

}  // namespace

Message* ProvisionalPairings::message_of(const Operation& receive) const {
  const auto found = pairings_.find(&receive);
  return found != pairings_.end() ? found->second.message : nullptr;
}

bool ProvisionalPairings::try_add(Message& message) {
  if (empty() && !is_asked(message)) return false;
  Operation& receive = *message.receive;
  Pairing pairing{.message = &message, .leaders = {}, .followers = {}};
  for (int form = 0; form < kForms; ++form) {
    const Operation* first = receives_.first_of_form(message.address, form);
    if (first == nullptr || first->sequence > receive.sequence) continue;
    pairing.leaders.push_back(&Index::last_like(*first));
    Pairing& leader = pairings_.at(pairing.leaders.back());
    leader.followers.push_back(&message);
    pairing.follows_another_sender |=
        leader.follows_another_sender || leader.message->address.peer != message.address.peer;
  }
  if (pairing.leaders.empty() && !is_asked(message)) return false;
  pairings_.emplace(&receive, std::move(pairing));
  receives_.add(receive);
  message.provisional = true;
  return true;
}

Message* ProvisionalPairings::remove(const Operation& receive) {
  Message* message = pairings_.extract(&receive).mapped().message;
  receives_.remove(*message->receive);
  message->provisional = false;
  return message;
}

Messages ProvisionalPairings::confirm(Message& message) {
  if (!pairings_.at(message.receive).leaders.empty()) return {};
  Messages confirmed{&message};
  for (size_t next = 0; next < confirmed.size(); ++next) {
    const Operation* receive = confirmed[next]->receive;
    for (Message* follower : pairings_.at(receive).followers) {
      SureVector<const Operation*>& leaders = pairings_.at(follower->receive).leaders;
      std::erase(leaders, receive);
      if (leaders.empty() && !is_asked(*follower)) confirmed.push_back(follower);
    }
    remove(*receive);
  }
  return confirmed;
}

Messages ProvisionalPairings::undo(Message& message) {
  const Pairing& pairing = pairings_.at(message.receive);
  if (!pairing.followers.empty() || !pairing.leaders.empty()) return undo_all();
  return {remove(*message.receive)};
}

void ProvisionalPairings::undo_alone(Message& message) {
  for (const Operation* leader : pairings_.at(message.receive).leaders) {
    std::erase(pairings_.at(leader).followers, &message);
  }
  remove(*message.receive);
}

Messages ProvisionalPairings::undo_all() {
  Messages messages;
  while (!empty()) messages.push_back(remove(*pairings_.begin()->first));
  return messages;
}

void ProvisionalPairings::note_final(const Message& message) {
  if (message.receive->address.tag != kAny) return;
  newest_for_any_tag_ = std::max(newest_for_any_tag_, message.sequence);
}

// A receive with a wildcard tag that took a later message relied on this one's staying in place.
bool ProvisionalPairings::can_move(const Message& message) const {
  return message.sequence > newest_for_any_tag_ && size() <= kWorthRearranging;
}

bool ProvisionalPairings::is_held_up(const Message& message) const {
  return pairings_.at(message.receive).follows_another_sender && !is_asked(message) &&
         can_move(message);
}

// The messages of the receives that compete with this one, itself included, in the order posted.
// None unless all of those could trade their messages.
Messages ProvisionalPairings::rivals_of(const Operation& receive) const {
  Messages rivals;
  for (const auto& [other, pairing] : pairings_) {
    if (!may_share_a_message(other->address, receive.address)) continue;
    if (!are_alike(*other, receive) || !can_move(*pairing.message)) return {};
    rivals.push_back(pairing.message);
  }
  std::ranges::sort(rivals, {}, [](const Message* one) { return one->receive->sequence; });
  return rivals;
}

Messages ProvisionalPairings::undo_to_let_pass(const Message& message, const Matcher& matcher) {
  if (!is_held_up(message)) return {};
  const Messages rivals = rivals_of(*message.receive);
  Messages sure;
  Messages unsure;  // all of a sender's from its first unanswered offer on, to keep their order
  SureSet<int> undecided_senders;
  for (Message* one : rivals) {
    if (is_asked(*one)) undecided_senders.insert(one->address.peer);
    (undecided_senders.contains(one->address.peer) ? unsure : sure).push_back(one);
  }
  // The unsure move to later receives, which must not come after one that is posted for them.
  const auto would_pass_a_posted_receive = [&](const Message* one) {
    const Operation* posted = matcher.first_receive(one->address);
    return posted != nullptr && posted->sequence < rivals.back()->receive->sequence;
  };
  if (sure.empty() || std::ranges::any_of(unsure, would_pass_a_posted_receive)) return {};
  for (const Message* one : rivals) remove(*one->receive);
  sure.insert(sure.end(), unsure.begin(), unsure.end());
  return sure;
}

}  // namespace tw
