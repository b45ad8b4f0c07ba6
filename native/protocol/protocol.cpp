#include "protocol/protocol.hpp"

#include <numeric>

namespace tw {

std::shared_ptr<Group> Protocol::join(uint64_t context, std::vector<int> members) {
  std::vector<int> by_world_rank(members.size());
  std::iota(by_world_rank.begin(), by_world_rank.end(), 0);
  std::ranges::sort(by_world_rank, {},
                    [&](int rank) { return members[static_cast<size_t>(rank)]; });
  operations.headroom.admit_call();
  const std::shared_ptr<Group>& group = peers.group(context);
  if (group->state != Group::State::kLeft) operations.headroom.add(members.size());
  group->members = std::move(members);
  group->by_world_rank = std::move(by_world_rank);
  if (peers.star.end != Star::End::kNone && is_star_context(context)) {
    group->star_size = &peers.size;
    if (peers.is_server()) stars_.push_back(group);
  }
  if (group->introduced_by >= 0) --peers[std::exchange(group->introduced_by, -1)].unjoined_groups;
  if (closing_all_ && group->state == Group::State::kOpen) group->state = Group::State::kClosing;
  if (peers.departures > 0) fail_if_unplannable(*group);
  return group;
}

void Protocol::start(Operation& operation) {
  if (operation.group->state != Group::State::kOpen) {
    start_in_closed_group(operation);
  } else if (operation.kind == Kind::kCollective) {
    collectives.start(static_cast<Collective&>(operation));
  } else if (operation.belongs_to_publication() && operation.message) {
    inbox.start_with_own_message(operation);
  } else {
    const bool accepts = operation.address.context == kAdmissionContext;
    PointToPoint::start(operation);
    if (accepts) announce_clients();
  }
}

void Protocol::start_in_closed_group(Operation& operation) {
  if (operation.kind == Kind::kReceive && operation.group->receives() &&
      !operation.belongs_to_publication()) {
    PointToPoint::start(operation);
    if (Matcher::is_posted(operation)) inbox.withdraw(operation, Outcome::kClosed);
    return;
  }
  operations.begin(operation);
  operations.finish(operation, Outcome::kClosed);
}

void Protocol::withdraw(Operation& operation, Outcome outcome) {
  if (operation.finished()) return;
  if (operation.staging != nullptr && operation.staging->is_held_back()) return;
  if (operation.kind == Kind::kCollective) {
    collectives.abandon(static_cast<Collective&>(operation), outcome);
  } else {
    PointToPoint::withdraw(operation, outcome);
  }
}

void Protocol::publish(Staging& staging, size_t nbytes) {
  if (staging.operation == nullptr) return;
  staging.ready = nbytes;
  Operation& operation = *staging.operation;
  if (operation.kind == Kind::kCollective) return collectives.resume(*operation.group);
  if (operation.kind == Kind::kSend) outbox.resume(operation);
}

void Protocol::release(Staging& staging) {
  if (staging.is_held_back()) operations.finish(*staging.operation, staging.reached);
}

// Lets an upload begin while the rest of its payload is still on the way.
void Protocol::note_arrival(int peer, uint32_t stream, size_t nbytes) {
  const Message* message = inbox.fetcher().find(peer, stream);
  if (message == nullptr || !message->into_buffer) return;
  const Operation& receive = *message->receive;
  if (receive.staging == nullptr || receive.arrangement) return;
  receive.staging->note_arrival(message->fetch->landed + nbytes);
}

void Protocol::on_frame(int peer, ByteView frame) {
  const auto type = Reader(frame).get<FrameType>();
  if (type <= FrameType::kOffer) [[likely]] {
    return inbox.on_envelope(peer, frame);
  }
  Reader reader(frame);
  if (type == FrameType::kPost) {
    const auto post = reader.get<PostHead>();
    const bool is_wanted = !peers.has_left(post.context | 1, peer);
    return collectives.on_post(peer, is_wanted ? group_in_frame(peer, post.context).get() : nullptr,
                               post);
  }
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
    case FrameType::kLeave: return on_leave(peer, head.number, reader.rest());
    case FrameType::kAdmit: return on_admit(peer);
    case FrameType::kCrowded: return on_crowded(head.number != 0);
    case FrameType::kRegroup:
    case FrameType::kPassed: return on_regroup(peer, head, reader.rest());
    case FrameType::kExpel: return on_expel(peer);
    case FrameType::kSubscribe:
      return publishers.on_subscribe(peer, head.id, {head.number, reader.get<uint64_t>()});
    case FrameType::kAsk:
      return publishers.on_ask(peer, head.id, head.number, reader.get<uint8_t>() != 0);
    case FrameType::kUnsubscribe: return publishers.on_unsubscribe(peer, head.id);
    case FrameType::kNotice:
      return subscribers.on_notice(peer, head.id, head.number, reader.rest());
    case FrameType::kVersion:
      return subscribers.on_version(peer, head.id, head.number, reader.get<uint8_t>() != 0);
    case FrameType::kRoom: return collectives.on_room();
    case FrameType::kShow:
    case FrameType::kSeen:
    case FrameType::kHide: return collectives.posts().shown.on_frame(peer, head);
    case FrameType::kCheck:
    case FrameType::kRollCall:
    case FrameType::kPresence:
    case FrameType::kAbort: {
      const auto about = reader.get<CollectiveHead>();
      if (peers.has_left(head.number, peer)) return;
      return collectives.on_frame(peer, head.type, *group_in_frame(peer, head.number), about,
                                  reader.rest());
    }
    default: throw Malformed("unknown kind of frame");
  }
}

const std::shared_ptr<Group>& Protocol::group_in_frame(int peer, uint64_t context) {
  if (const auto found = peers.groups.find(context); found != peers.groups.end()) {
    return found->second;
  }
  operations.headroom.admit_arrival();
  if (!peers.is_our_client(peer)) return peers.group(context);
  require(context % 2 == 0, "a group has no such context");
  require(peers[peer].unjoined_groups < kMaxUnjoinedGroups,
          "it used too many groups that the server never made");
  ++peers[peer].unjoined_groups;
  peers.group(context)->introduced_by = peer;
  return peers.group(context);
}

void Protocol::mark_gone(int peer, std::string_view because) {
  if (peers[peer].gone()) return;
  peers[peer].gone_order = ++peers.departures;
  peers[peer].gone_because = because;
  const std::shared_ptr<Group>& job = peers.regrouping.job;
  if (job && job->rank_of(peer) >= 0) peers.regrouping.note_loss(peer);
}

void Protocol::on_leave(int peer, uint64_t context, ByteView reason) {
  if (context == kAllGroups) {
    peers[peer].said_goodbye = true;
    mark_gone(peer,
              reason.empty() ? "it closed its communicator or exited" : reason.substr(0, 1024));
    return fail_what_needs_the_gone();
  }
  const std::shared_ptr<Group> group = group_in_frame(peer, context);
  if (!group->has_left(peer)) group->leavers.push_back(peer);
  ++peers.departures;
  fail_what_needs_the_gone(group.get());
  forget_if_deserted(*group);
}

void Protocol::fail_what_needs_the_gone(const Group* group) {
  operations.note_change();
  for (Operation* operation : operations.pending(group)) {
    const int peer = operation->address.peer;
    if (operation->kind == Kind::kCollective) {
      collectives.resume(*operation->group);
    } else if (operation->kind == Kind::kReceive) {
      inbox.fail_if_hopeless(*operation);
    } else if (peers.is_deaf(*operation->group, peer, operation->detached)) {
      const Group& its = *operation->group;
      operation->detail = peers.why_silent(its, peers.cause_of_silence(its, peer));
      outbox.withdraw(*operation, Outcome::kPeerLost);
    }
  }
}

// Until every member has left, frames may come for the group, and must be known as unwanted.
void Protocol::forget_if_deserted(const Group& group) {
  if (group.state == Group::State::kLeft && peers.all_others_gone(group)) {
    peers.groups.erase(uint64_t{group.context});
  }
}

void Protocol::end_link(int peer, Outcome outcome, bool peer_has_stopped) {
  outbox.lose(peer, outcome);
  inbox.lose(peer, outcome, peer_has_stopped);
  collectives.posts().lose(peer, peer_has_stopped);
  publishers.lose(peer);
  peers[peer].link = nullptr;
}

void Protocol::lose(int peer, std::string_view because, bool peer_has_stopped) {
  mark_gone(peer, because);
  end_link(peer, Outcome::kPeerLost, peer_has_stopped);
  fail_what_needs_the_gone();
  std::erase_if(peers.groups, [&](const auto& entry) {
    return entry.second->state == Group::State::kLeft && peers.all_others_gone(*entry.second);
  });
  if (peers.is_server()) note_departure(peer);
}

void Protocol::give_up_waiting_for(int peer) {
  for (Operation* operation : pending_in(nullptr)) {
    if (operation->detached || operation->group->rank_of(peer) < 0) continue;
    const int needed = operation->kind == Kind::kCollective ? kAny : operation->address.peer;
    if (needed != peer && needed != kAny) continue;
    withdraw(*operation, Outcome::kNoMemory);
    // Its payload, or the sender's answer, is behind the record that found no memory.
    const bool is_stuck = operation->kind == Kind::kReceive && !operation->finished() &&
                          operation->staging == nullptr && operation->matched.peer == peer;
    if (is_stuck) inbox.disown(*operation, Outcome::kNoMemory);
  }
}

// The users' own operations. Finishing one of these never frees another.
Operations Protocol::pending_in(const Group* group) const {
  Operations pending = operations.pending(group);
  std::erase_if(pending, [](const Operation* one) { return one->belongs_to_collective(); });
  return pending;
}

void Protocol::begin_close(Group* group) {
  publishers.leave(group);
  subscribers.leave(group);
  const auto shut = [](Group& one) { one.state = std::max(one.state, Group::State::kClosing); };
  if (group != nullptr) {
    shut(*group);
  } else {
    closing_all_ = true;
    for (const auto& [context, one] : peers.groups) shut(*one);
  }
  withdraw_waiting_calls(group);
}

void Protocol::withdraw_waiting_calls(const Group* group) {
  operations.note_change();
  Operations pending = pending_in(group);
  // A message that a server's receive gives back must find no later one.
  if (peers.is_server()) std::ranges::sort(pending, std::greater(), &Operation::sequence);
  for (Operation* operation : pending) {
    if (operation->kind == Kind::kReceive || !operation->detached || operation->ends_at_close) {
      withdraw(*operation, Outcome::kClosed);
    }
  }
}

bool Protocol::try_leave(Group* group) {
  if (peers.left_all || (group != nullptr && group->state == Group::State::kLeft)) return true;
  if (group == nullptr ? collectives.is_running() : has_collective_pending(*group)) {
    return false;
  }
  if (outbox.holds_back(group)) return false;  // the server would stop waiting for those
  peers.left_any = true;
  const auto say_goodbye = [&](int peer) {
    const uint64_t context = group == nullptr ? kAllGroups : group->context;
    if (peer != peers.rank) peers[peer].send_control(FrameType::kLeave, 0, context);
  };
  const auto leave = [&](Group& one) {
    collectives.leave(one);
    one.state = Group::State::kLeft;
  };
  if (group == nullptr || group->takes_clients()) {
    for (const Peer& peer : peers.entries) say_goodbye(peer.rank);
  }
  if (group == nullptr) {
    peers.left_all = true;
    for (const auto& [context, one] : peers.groups) leave(*one);
  } else {
    std::ranges::for_each(group->members, say_goodbye);
    leave(*group);
    operations.headroom.remove(group->members.size());
  }
  for (Operation* operation : pending_in(group)) {
    // Nobody is left to receive what this rank sent to itself.
    if (operation->address.peer == peers.rank) withdraw(*operation, Outcome::kClosed);
  }
  inbox.drop_unwanted(group);
  if (group != nullptr) forget_if_deserted(*group);
  return true;
}

bool Protocol::is_settled(const Group* group) const {
  return group == nullptr ? !operations.any_pending() : group->is_idle();
}

SureVector<Address> Protocol::end_close(Group* group) {
  SureVector<Address> given_up;
  for (Operation* operation : pending_in(group)) {
    const Address address = operation->address;
    const bool sends = operation->kind == Kind::kSend;
    // No request keeps a group open for its publisher's last version.
    if (sends && group != nullptr && operation->belongs_to_publication()) continue;
    withdraw(*operation, Outcome::kClosed);
    // A group's committed transfers go on after it has closed.
    if (sends && (group == nullptr || operation->finished())) given_up.push_back(address);
  }
  try_leave(group);
  if (group != nullptr) return given_up;
  for (const Peer& peer : peers.entries) {
    if (peer.link != nullptr) end_link(peer.rank, Outcome::kClosed, false);
  }
  for (Operation* operation : operations.pending()) {
    if (operation->kind == Kind::kReceive) inbox.withdraw(*operation, Outcome::kClosed);
  }
  while (advance()) {
  }
  for (Operation* operation : operations.pending()) {
    if (operation->staging != nullptr && operation->staging->is_held_back()) {
      operations.finish(*operation, Outcome::kClosed);
    }
  }
  if (peers.left_all) inbox.drop_unwanted(nullptr);
  collectives.free_memory();
  publishers.free_memory();
  return given_up;
}

}  // namespace tw
