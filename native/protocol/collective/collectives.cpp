#include "protocol/collective/collectives.hpp"

#include "os/clock.hpp"

namespace tw {
namespace {

constexpr int64_t kStallDelay = 20 * kMillisecond;

bool is_doomed(const CollectiveQueue& queue, const Collective& collective) {
  return queue.failure && collective.number >= queue.failure->from_number;
}

bool is_held_by_stray(const CollectiveQueue& queue) {
  return queue.inquiry && !queue.inquiry->roll_call;
}

bool awaits_download(const Collective& collective) {
  return collective.staging != nullptr && collective.staging->ready != Staging::kEverything;
}

// One that is doomed keeps trying, since a transfer can become withdrawable without finishing.
bool can_advance(const CollectiveQueue& queue) {
  const Collective& first = *queue.first();
  if (is_doomed(queue, first)) return true;
  return queue.run ? !is_held_by_stray(queue) && queue.run->can_advance() : !awaits_download(first);
}

}  // namespace

void Collectives::begin_run(CollectiveQueue& queue, Collective& collective) {
  queue.run = std::make_unique<PlanRun>(context_, collective, queue.posts);
  if (std::exchange(queue.signalled_tag, kAny) == queue.run->tag()) queue.run->skip_signals();
  moved_.add(*collective.group);  // its very first step may stall
  if (!queue.area_is_stuck) return;
  posts().area.reclaim();
  const auto is_ours = [&](const Area::Hold& hold) {
    return hold.context == collective.group->context;
  };
  queue.area_is_stuck = std::ranges::any_of(posts().area.holds(), is_ours);
  if (queue.area_is_stuck) queue.run->lose_patience();
}

void Collectives::start(Collective& collective) {
  p2p_.operations.headroom.admit_call();
  Group& group = *collective.group;
  CollectiveQueue& queue = queue_of(group);
  collective.number = queue.next_number;
  if (queue.first() == nullptr && !queue.failure && !awaits_download(collective)) {
    begin_run(queue, collective);
  }
  const std::shared_ptr<const std::string>& call = collective.plan->call;
  queue.note_call(call);
  p2p_.operations.begin(collective);
  std::erase_if(queue.early, [&](const Call& theirs) {
    if (theirs.number == collective.number) {
      compare(group, theirs, *call, collective.plan->contents);
    }
    return theirs.number <= collective.number;
  });
  queue.pending.insert(collective, CollectiveQueue::kHook);
  if (queue.first() != queue.last()) return fail_the_queued(queue);
  ++running_;
  take_turn(group);
}

void Collectives::free_memory() {
  if (is_running()) return;
  posts().detach_areas();
  context_.spare_scratch.reset();
}

void Collectives::resume(Group& group) {
  if (has_collective_pending(group)) p2p_.operations.ready_groups.add(group);
}

// What this rank says when it ends a collective for a reason of its own.
Collectives::Failure Collectives::own_failure(const Collective& collective, Outcome outcome) const {
  const int rank = p2p_.peers.rank;
  const char* event = " was interrupted in ";
  if (outcome == Outcome::kTimedOut) event = " timed out in ";
  if (outcome == Outcome::kClosed) event = " closed in ";
  if (outcome == Outcome::kNoMemory) event = " ran out of memory in ";
  return {collective.number, outcome, rank,
          text_of(collective.group->name_of(rank), event, *collective.plan->call)};
}

void Collectives::abandon(Collective& collective, Outcome outcome) {
  Group& group = *collective.group;
  if (outcome == Outcome::kTimedOut && !is_doomed(*group.collectives, collective)) {
    call_the_roll(group, own_failure(collective, outcome));
  } else {
    fail(group, own_failure(collective, outcome));
  }
  advance();
}

void Collectives::fail_after(const Collective& collective) {
  Group& group = *collective.group;
  const int rank = p2p_.peers.rank;
  fail(group,
       {collective.number + 1, Outcome::kInterrupted, rank,
        text_of(group.name_of(rank), " could not take the result of ", *collective.plan->call)});
}

void Collectives::fail_from_next(Group& group, Outcome outcome, int rank, ByteView reason) {
  CollectiveQueue& queue = queue_of(group);
  fail(group, {queue.next_number, outcome, rank, Text(reason)});
  // One that was only heard of may not have reached all.
  tell_of(group, *queue.failure);  // NOLINT(bugprone-unchecked-optional-access)
}

void Collectives::fail_all(Group& group) {
  Failure failure{0, Outcome::kClosed, p2p_.peers.rank,
                  Text("regroup() has replaced the communicator"), true};
  fail(group, std::move(failure));
}

void Collectives::tell(const Group& group, int peer, FrameType type, const CollectiveHead& about,
                       ByteView text) {
  if (peer == p2p_.peers.rank || p2p_.peers.is_gone(group, peer)) return;
  const Peer& other = p2p_.peers[peer];
  if (other.link == nullptr) return;  // this rank has closed
  other.send_control(type, 0, group.context,
                     text_of(bytes_of(about), text.substr(0, kLongestText)));
  other.link->wake_peer();
}

void Collectives::tell_of(const Group& group, Failure& failure) {
  if (std::exchange(failure.is_told, true) || group.state == Group::State::kLeft) return;
  const CollectiveHead about{failure.from_number, failure.rank,
                             static_cast<uint32_t>(failure.outcome)};
  for (const int peer : group.members) tell(group, peer, FrameType::kAbort, about, failure.reason);
}

void Collectives::fail(Group& group, Failure failure, bool tell_others) {
  CollectiveQueue& queue = queue_of(group);
  resume(group);
  if (group.state == Group::State::kOpen && !group.members.empty()) {
    Regrouping& regrouping = p2p_.peers.regrouping;
    regrouping.is_disturbed = true;
    if (failure.outcome == Outcome::kPeerLost) regrouping.note_loss(failure.rank);
  }
  if (queue.failure && queue.failure->from_number <= failure.from_number) return;
  if (tell_others) tell_of(group, failure);
  if (queue.inquiry && queue.inquiry->failure.from_number >= failure.from_number) {
    queue.inquiry.reset();
  }
  queue.failure = std::move(failure);
  fail_the_queued(queue);
  drop_useless_posts(queue);
}

// They would take up their senders' areas for good.
void Collectives::drop_useless_posts(CollectiveQueue& queue) {
  if (queue.failure && queue.first() == nullptr &&
      queue.next_number >= queue.failure->from_number) {
    posts().drop_all(queue.posts);
  }
}

void Collectives::on_post(int peer, Group* group, const PostHead& head) {
  if (group == nullptr) {
    PostQueues unwanted;
    posts().on_post(peer, unwanted, head);
    return posts().drop_all(unwanted);
  }
  CollectiveQueue& queue = queue_of(*group);
  posts().on_post(peer, queue.posts, head);
  resume(*group);
  drop_useless_posts(queue);
}

void Collectives::on_room() {
  while (Group* group = awaiting_readers_.front()) {
    awaiting_readers_.remove(*group);
    resume(*group);
  }
}

// Those that have not begun need not wait for their turn to fail.
void Collectives::fail_the_queued(CollectiveQueue& queue) {
  while (queue.first() != queue.last() && is_doomed(queue, *queue.last())) {
    Collective& last = *queue.last();
    queue.pending.remove(last, CollectiveQueue::kHook);
    finish_failed(queue, last);
  }
}

void Collectives::on_frame(int peer, FrameType type, Group& group, const CollectiveHead& about,
                           ByteView text) {
  switch (type) {
    case FrameType::kCheck: return on_check(peer, group, about, text);
    case FrameType::kRollCall: {
      on_check(peer, group, about, text);
      const bool has_entered =
          group.collectives && group.collectives->next_number > about.collective;
      return tell(group, peer, FrameType::kPresence, {about.collective, 0, has_entered});
    }
    case FrameType::kPresence: return on_presence(peer, group, about);
    default: return on_abort(group, about, text);
  }
}

void Collectives::on_abort(Group& group, const CollectiveHead& about, ByteView reason) {
  auto outcome = static_cast<Outcome>(about.outcome);
  // It may name a newcomer that this rank has yet to hear of.
  const bool may_exist = about.rank < p2p_.peers.size || p2p_.peers.star.end == Star::End::kNone;
  require(outcome > Outcome::kDone && outcome <= Outcome::kNoMemory && about.rank >= 0 && may_exist,
          "an abort makes no sense");
  if (outcome == Outcome::kClosed) outcome = Outcome::kPeerLost;
  if (outcome == Outcome::kNoMemory) outcome = Outcome::kInterrupted;
  fail(group, {about.collective, outcome, about.rank, Text(reason)}, false);
}

// A rank that died without a word is the likelier cause than one that left because of it.
int Collectives::first_lost(const Group& group, int needed) const {
  const PeerTable& peers = p2p_.peers;
  const auto died = [&](int rank) { return peers[rank].gone() && !peers[rank].said_goodbye; };
  int first = needed;
  for (const int member : group.members) {
    if (died(member) && (!died(first) || peers[member].gone_order < peers[first].gone_order)) {
      first = member;
    }
  }
  return first;
}

void Collectives::fail_from(Group& group, const PlanRun::Fault& fault) {
  const Collective& collective = *group.collectives->first();
  const std::string& call = *collective.plan->call;
  Failure failure{collective.number, fault.outcome, p2p_.peers.rank, {}};
  const Text us = group.name_of(failure.rank);
  if (failure.outcome == Outcome::kPeerLost) {
    failure.rank = first_lost(group, p2p_.peers.cause_of_silence(group, fault.peer));
    failure.reason = text_of(group.name_of(failure.rank), " was lost in ", call, ": ",
                             p2p_.peers.why_silent(group, failure.rank));
  } else if (failure.outcome == Outcome::kMismatch) {
    failure.reason = text_of("in ", call, ", from ", group.name_of(fault.peer), " to ", us, ": ",
                             Misfit::unpack(fault.misfit).text);
  } else {
    const bool starved = failure.outcome == Outcome::kNoMemory;
    failure.reason = text_of(us, starved ? " ran out of memory in " : " closed in ", call);
  }
  fail(group, std::move(failure));
}

void Collectives::finish_failed(CollectiveQueue& queue, Collective& collective) {
  Failure& failure = *queue.failure;  // NOLINT(bugprone-unchecked-optional-access)
  // The rank that told us may have died, or lost a link, before it told those that wait for us.
  tell_of(*collective.group, failure);
  collective.matched.peer = failure.rank;
  collective.detail = failure.reason;
  if (collective.number > failure.from_number) {
    collective.detail = text_of(
        *collective.plan->call,
        " cannot run, because an earlier collective of this communicator failed: ", failure.reason);
  }
  p2p_.operations.finish(collective, failure.outcome);
}

bool Collectives::advance(Group& group) {
  CollectiveQueue& queue = *group.collectives;
  Collective& collective = *queue.first();
  if (!is_doomed(queue, collective)) {
    if (awaits_download(collective) || is_held_by_stray(queue)) return false;
    try {
      if (!queue.run) begin_run(queue, collective);
      const PlanRun::State state = queue.run->advance();
      if (state == PlanRun::State::kWaiting) return false;
      stalled_.remove(group);
      moved_.add(group);
      if (state == PlanRun::State::kMoved) return true;
      if (state == PlanRun::State::kFailed) {
        fail_from(group, queue.run->fault());
      } else if (state == PlanRun::State::kMetStray) {
        inquires_into_stray(group, queue.run->tag());
        return true;
      } else if (inquires_into_stray(group)) {
        return true;
      }
    } catch (const std::bad_alloc&) {
      fail(group, own_failure(collective, Outcome::kNoMemory));
    }
  }
  const bool doomed = is_doomed(queue, collective);
  if (doomed && queue.run && !queue.run->wind_down()) return false;
  queue.run.reset();
  queue.pending.remove(collective, CollectiveQueue::kHook);
  if (doomed) {
    finish_failed(queue, collective);
    return true;
  }
  // It got through while the roll was being called.
  if (queue.inquiry && queue.inquiry->failure.from_number == collective.number)
    queue.inquiry.reset();
  p2p_.operations.finish(collective, Outcome::kDone);
  return true;
}

bool Collectives::take_turn(Group& group) {
  const bool moved = advance(group);
  CollectiveQueue& queue = *group.collectives;
  p2p_.operations.ready_groups.remove(group);
  if (queue.first() == nullptr) {
    --running_;
    moved_.remove(group);
    stalled_.remove(group);
    inquiring_.remove(group);
    awaiting_readers_.remove(group);
    drop_useless_posts(queue);
  } else if (can_advance(queue)) {
    p2p_.operations.ready_groups.add(group);
  } else if (queue.run && queue.run->waits_for_readers()) {
    awaiting_readers_.add(group);
  }
  return moved;
}

bool Collectives::advance() {
  const auto& ready = p2p_.operations.ready_groups;
  bool moved = false;
  for (size_t turns = ready.size(); turns > 0; --turns) moved |= take_turn(*ready.front());
  return moved;
}

int64_t Collectives::watch(int64_t now) {
  const int64_t due = std::min(watch_inquiries(now), watch_stalls(now));
  return std::exchange(lost_patience_, false) ? now : due;
}

int64_t Collectives::watch_stalls(int64_t now) {
  while (Group* group = moved_.front()) {
    moved_.remove(*group);
    group->collectives->stalled_since = now;
    stalled_.add(*group);
  }
  while (Group* group = stalled_.front()) {
    CollectiveQueue& queue = *group->collectives;
    if (now < queue.stalled_since + kStallDelay) return queue.stalled_since + kStallDelay;
    stalled_.remove(*group);
    if (!queue.run) continue;
    const Collective& collective = *queue.first();
    for (const int peer : queue.run->awaited()) {
      check_with(*group, peer, FrameType::kCheck, collective);
    }
    if (!queue.run->waits_for_readers()) continue;
    queue.area_is_stuck = true;
    queue.run->lose_patience();
    queue.run->stop_waiting_for_room();
    lost_patience_ = true;
    resume(*group);
  }
  return kNever;
}

}  // namespace tw
