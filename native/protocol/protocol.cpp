#include "protocol/protocol.hpp"

namespace tw {
namespace {

using Kind = Operation::Kind;

bool belongs_to_collective(const Operation& operation) {
  return operation.kind != Kind::kCollective && operation.address.context % 2 == 1;
}

}  // namespace

std::shared_ptr<Group> Protocol::join(uint64_t context, std::vector<int> members) {
  const std::shared_ptr<Group>& group = roster.group(context);
  group->members = std::move(members);
  group->rank_of.assign(roster.peers.size(), -1);
  for (size_t rank = 0; rank < group->members.size(); ++rank) {
    group->rank_of[static_cast<size_t>(group->members[rank])] = static_cast<int>(rank);
  }
  if (closing_all_ && group->state == Group::State::kOpen) group->state = Group::State::kClosing;
  return group;
}

void Protocol::start(Operation& operation) {
  if (operation.staging != nullptr) [[unlikely]] {
    ++ledger.staged;
    operation.staging->operation = &operation;
    operation.staging->enter(Staging::Stage::kRunning);
  }
  if (operation.group->state != Group::State::kOpen) {
    ledger.begin(operation);
    ledger.finish(operation, Outcome::kClosed);
  } else if (operation.kind == Kind::kCollective) {
    collectives.start(static_cast<Collective&>(operation));
  } else {
    Exchange::start(operation);
  }
}

void Protocol::withdraw(Operation& operation, Outcome outcome) {
  if (operation.finished()) return;
  if (operation.staging != nullptr && operation.staging->is_held_back()) return;
  if (operation.kind == Kind::kCollective) {
    collectives.abandon(static_cast<Collective&>(operation), outcome);
  } else {
    Exchange::withdraw(operation, outcome);
  }
}

void Protocol::publish(Staging& staging, size_t nbytes) {
  if (staging.operation == nullptr) return;
  staging.ready = nbytes;
  if (staging.operation->kind == Kind::kSend) outbox.resume(*staging.operation);
}

void Protocol::release(Staging& staging) {
  if (staging.is_held_back()) ledger.finish(*staging.operation, staging.reached);
}

// Lets an upload begin while the rest of its payload is still on the way.
void Protocol::note_arrival(int peer, uint32_t stream, size_t nbytes) {
  const Message* message = inbox.fetcher().find(peer, stream);
  if (message == nullptr || !message->into_buffer) return;
  const Operation& receive = *message->receive;
  if (receive.staging == nullptr || receive.reordered) return;
  receive.staging->note_arrival(message->fetch->landed + nbytes);
}

void Protocol::on_frame(int peer, ByteView frame) {
  if (Reader(frame).get<FrameType>() <= FrameType::kOffer) [[likely]] {
    return inbox.on_envelope(peer, frame);
  }
  Reader reader(frame);
  const auto head = reader.get<Control>();
  switch (head.type) {
    case FrameType::kWithdraw: return inbox.on_withdraw(peer, head.id);
    case FrameType::kAccept: return inbox.on_accept(peer, head.id);
    case FrameType::kPushed: return inbox.fetcher().on_pushed(peer, head.id, head.number != 0);
    case FrameType::kPages: return inbox.fetcher().on_pages(peer, head.id, head.number);
    case FrameType::kForget: return inbox.fetcher().on_forget(peer, head.number);
    case FrameType::kGo: return outbox.on_go(peer, head, reader.rest());
    case FrameType::kDone: return outbox.on_done(peer, head.id);
    case FrameType::kCredit: return outbox.on_credit(peer, head.number);
    case FrameType::kLeave: return on_leave(peer, head.number);
    case FrameType::kCheck:
    case FrameType::kAbort: {
      const auto verdict = reader.get<Verdict>();
      if (roster.has_left(head.number)) return;
      Group& group = *roster.group(head.number);
      if (head.type == FrameType::kAbort)
        return collectives.on_abort(group, verdict, reader.rest());
      return collectives.on_check(peer, group, verdict, reader.rest());
    }
    default: throw Malformed("unknown kind of frame");
  }
}

void Protocol::mark_gone(int peer, const std::string& because) {
  if (roster[peer].gone()) return;
  roster[peer].gone_order = ++roster.departures;
  roster[peer].gone_because = because;
}

void Protocol::on_leave(int peer, uint64_t context) {
  if (context == kAllGroups) {
    roster[peer].said_goodbye = true;
    mark_gone(peer, "it closed its communicator or exited");
    return fail_what_needs_the_gone();
  }
  const std::shared_ptr<Group> group = roster.group(context);
  if (!group->has_left(peer)) group->leavers.push_back(peer);
  ++roster.departures;
  ledger.note_change();
  if (group->pending > 0) fail_what_needs_the_gone();
  forget_if_deserted(*group);
}

void Protocol::fail_what_needs_the_gone() {
  ledger.note_change();
  for (Operation* operation : ledger.pending()) {
    const int peer = operation->address.peer;
    if (operation->kind == Kind::kReceive) {
      inbox.fail_if_hopeless(*operation);
    } else if (operation->kind == Kind::kSend && roster.is_gone(*operation->group, peer)) {
      operation->detail = roster.why_gone(peer);
      outbox.withdraw(*operation, Outcome::kPeerLost);
    }
  }
}

// Until every member has left, frames may come for the group, and must be known as unwanted.
void Protocol::forget_if_deserted(const Group& group) {
  if (group.state == Group::State::kLeft && roster.all_others_gone(group)) {
    roster.groups.erase(uint64_t{group.context});
  }
}

void Protocol::end_link(int peer, Outcome outcome, bool peer_has_stopped) {
  outbox.lose(peer, outcome);
  inbox.lose(peer, outcome, peer_has_stopped);
  roster[peer].link = nullptr;
}

void Protocol::lose(int peer, const std::string& because, bool peer_has_stopped) {
  mark_gone(peer, because);
  end_link(peer, Outcome::kPeerLost, peer_has_stopped);
  fail_what_needs_the_gone();
  std::erase_if(roster.groups, [&](const auto& entry) {
    return entry.second->state == Group::State::kLeft && roster.all_others_gone(*entry.second);
  });
}

// The users' own operations. Finishing one of these never frees another.
std::vector<Operation*> Protocol::pending_in(const Group* group) const {
  if (group != nullptr && group->pending == 0) return {};
  std::vector<Operation*> pending = ledger.pending();
  std::erase_if(pending, [&](const Operation* operation) {
    return belongs_to_collective(*operation) || (group != nullptr && operation->group != group);
  });
  return pending;
}

void Protocol::begin_close(Group* group) {
  const auto shut = [](Group& one) { one.state = std::max(one.state, Group::State::kClosing); };
  if (group != nullptr) {
    shut(*group);
  } else {
    closing_all_ = true;
    for (const auto& [context, one] : roster.groups) shut(*one);
  }
  ledger.note_change();
  for (Operation* operation : pending_in(group)) {
    if (operation->kind == Kind::kReceive || !operation->detached) {
      withdraw(*operation, Outcome::kClosed);
    }
  }
}

bool Protocol::try_leave(Group* group) {
  if (roster.left_all || (group != nullptr && group->state == Group::State::kLeft)) return true;
  if (group == nullptr ? collectives.is_running() : group->lane && !group->lane->queue.empty()) {
    return false;
  }
  roster.left_any = true;
  for (int peer = 0; peer < static_cast<int>(roster.peers.size()); ++peer) {
    if (peer == roster.rank) continue;
    if (group == nullptr) {
      roster[peer].tell(FrameType::kLeave, 0, kAllGroups);
    } else if (group->rank_of[static_cast<size_t>(peer)] >= 0) {
      roster[peer].tell(FrameType::kLeave, 0, group->context);
    }
  }
  if (group == nullptr) {
    roster.left_all = true;
    for (const auto& [context, one] : roster.groups) one->state = Group::State::kLeft;
  } else {
    group->state = Group::State::kLeft;
  }
  for (Operation* operation : pending_in(group)) {
    // Nobody is left to receive what this rank sent to itself.
    if (operation->address.peer == roster.rank) withdraw(*operation, Outcome::kClosed);
  }
  inbox.drop_unwanted();
  if (group != nullptr) forget_if_deserted(*group);
  return true;
}

bool Protocol::is_settled(const Group* group) const {
  return group == nullptr ? !ledger.any_pending() : group->pending == 0;
}

std::vector<Address> Protocol::end_close(Group* group) {
  std::vector<Address> given_up;
  for (Operation* operation : pending_in(group)) {
    const Address address = operation->address;
    const bool sends = operation->kind == Kind::kSend;
    withdraw(*operation, Outcome::kClosed);
    // A group's committed transfers go on after it has closed.
    if (sends && (group == nullptr || operation->finished())) given_up.push_back(address);
  }
  try_leave(group);
  if (group != nullptr) return given_up;
  for (int peer = 0; peer < static_cast<int>(roster.peers.size()); ++peer) {
    if (roster[peer].link != nullptr) end_link(peer, Outcome::kClosed, false);
  }
  for (Operation* operation : ledger.pending()) {
    if (operation->kind == Kind::kReceive) inbox.withdraw(*operation, Outcome::kClosed);
  }
  while (advance()) {
  }
  for (Operation* operation : ledger.pending()) {
    if (operation->staging != nullptr && operation->staging->is_held_back()) {
      ledger.finish(*operation, Outcome::kClosed);
    }
  }
  inbox.drop_unwanted();
  return given_up;
}

}  // namespace tw
