// The part of the protocol by which a job's members come and go.
#include "protocol/protocol.hpp"

namespace tw {
namespace {

void tell(const Peer& peer, FrameType type, uint32_t id, uint64_t call, ByteView body = {}) {
  if (peer.link == nullptr || peer.gone()) return;
  peer.send_control(type, id, call, body);
  peer.link->wake_peer();
}

}  // namespace

void Protocol::adopt_membership(const std::shared_ptr<Group>& job) {
  Regrouping& own = peers.regrouping;
  own.job = job;
  own.is_disturbed = false;
  own.lost = kAny;
  for (const int member : job->members) {
    const RegroupPart& part = peers[member].regroup;
    if (peers[member].gone()) own.note_loss(member);
    if (part.waits_in > own.finished) heed(part);
  }
  const auto shares_memory = [&](int member) { return collectives.posts().reaches(member); };
  own.passing_shows = job->members.size() <= 2 || std::ranges::all_of(job->members, shares_memory);
}

// Others may know that member's host, and would run plans that do not meet ours.
void Protocol::fail_if_unplannable(Group& group) {
  for (const int member : group.members) {
    if (!peers[member].was_never_linked) continue;
    return collectives.fail_from_next(
        group, Outcome::kPeerLost, member,
        text_of(group.name_of(member), " was lost: ", peers.why_gone(member)));
  }
}

void Protocol::heed(const RegroupPart& part) {
  peers.regrouping.is_disturbed = true;
  if (part.lost != kAny) peers.regrouping.note_loss(part.lost);
}

void Protocol::pass_regroup(bool tells_all) {
  Regrouping& own = peers.regrouping;
  end_regroup();
  own.passed = own.finished;
  collectives.posts().area.publish_passed(own.passed);
  if (!own.is_disturbed && !tells_all) return;
  for (const int member : own.job->members) {
    if (member != peers.rank) tell(peers[member], FrameType::kPassed, 0, own.passed);
  }
}

void Protocol::begin_regroup() {
  const Regrouping& own = peers.regrouping;
  Group& job = *own.job;
  const Text why = text_of(job.name_of(peers.rank), " called regroup()");
  if (job.rank_of(own.lost) < 0) {
    collectives.fail_from_next(job, Outcome::kMismatch, peers.rank, why);
  } else {
    collectives.fail_from_next(job, Outcome::kPeerLost, own.lost,
                               text_of(job.name_of(own.lost), " was lost, and ", why));
  }
  update_stance();
}

void Protocol::update_stance() {
  Regrouping& own = peers.regrouping;
  Stance stance = Stance::kWaiting;
  if (own.lost != kAny) stance = inbox.is_full() ? Stance::kDeaf : Stance::kSilent;
  if (stance <= own.stance) return;
  own.stance = stance;
  for (const int member : own.job->members) {
    if (member == peers.rank) continue;
    tell(peers[member], FrameType::kRegroup, static_cast<uint32_t>(stance), own.finished + 1,
         bytes_of(own.lost));
  }
}

RegroupNews Protocol::regroup_news() {
  update_stance();
  const Regrouping& own = peers.regrouping;
  RegroupNews news;
  for (const int member : own.job->members) {
    const Peer& peer = peers[member];
    if (member == peers.rank) {
      if (own.lost == kAny && has_collective_pending(*own.job)) news.absent.push_back(member);
      continue;
    }
    if (std::max(peer.regroup.passed, collectives.posts().passed_by(member)) > own.finished) {
      news.passed.push_back(member);
    }
    if (peer.gone()) {
      news.lost.push_back(member);
    } else if (peer.regroup.waits_in <= own.finished) {
      news.absent.push_back(member);
    }
  }
  return news;
}

void Protocol::on_regroup(int peer, const Control& head, ByteView body) {
  require(peers.star.end == Star::End::kNone, "a server and its clients do not regroup");
  const Regrouping& own = peers.regrouping;
  RegroupPart& part = peers[peer].regroup;
  operations.note_change();
  if (head.type == FrameType::kPassed) {
    part.passed = head.number;
    return;
  }
  const int lost = Reader(body).get<int>();
  require(head.id <= static_cast<uint32_t>(Stance::kDeaf) && lost >= kAny,
          "a regroup makes no sense");
  part = {head.number, part.passed, static_cast<Stance>(head.id), lost};
  if (part.waits_in == own.passed) tell(peers[peer], FrameType::kPassed, 0, own.passed);
  if (part.waits_in <= own.finished) return;
  ++peers.departures;
  // One about the next call is heeded once this one has ended.
  if (part.waits_in == own.finished + 1) heed(part);
  fail_what_needs_the_gone();
}

void Protocol::on_expel(int peer) {
  require(peers.star.end == Star::End::kNone, "a server and its clients do not regroup");
  peers.regrouping.is_expelled = true;
  on_leave(peer, kAllGroups, "it went on without this rank in regroup()");
}

void Protocol::end_regroup() {
  ++peers.regrouping.finished;
  // Receives were spared meanwhile.
  if (std::exchange(peers.regrouping.stance, Stance::kNone) != Stance::kNone) {
    fail_what_needs_the_gone();
  }
}

void Protocol::replace_membership(const std::shared_ptr<Group>& job) {
  const std::shared_ptr<Group> old = peers.regrouping.job;
  peers.left_any = true;
  // Not those that only frames have made, which may be the new membership's.
  SureVector<std::shared_ptr<Group>> replaced;
  for (const auto& [context, group] : peers.groups) {
    if (group == job || group->members.empty() || group->state != Group::State::kOpen) continue;
    group->state = Group::State::kReplaced;
    replaced.push_back(group);
  }
  for (const std::shared_ptr<Group>& group : replaced) {
    publishers.leave(group.get());
    subscribers.leave(group.get());
    withdraw_waiting_calls(group.get());
    if (group->collectives) collectives.fail_all(*group);
    inbox.drop_unwanted_in(group->context + 1);
  }
  for (const int member : old->members) {
    if (job->rank_of(member) >= 0) continue;
    collectives.posts().detach_area(member);
    inbox.note_departure(member);
    if (!peers.slots.is_founder(member)) departed_.push_back(member);
  }
  forget_old_departures();
  end_regroup();
  adopt_membership(job);
  operations.note_change();
}

}  // namespace tw
