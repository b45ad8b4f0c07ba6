#include "protocol/collectives.hpp"

#include "os/clock.hpp"

namespace tw {
namespace {

constexpr int64_t kStallDelay = 20 * kMillisecond;
constexpr int64_t kAlreadyChecked = -1;
constexpr size_t kHistoryLength = 4096;

Lane& lane_of(Group& group) {
  if (!group.lane) group.lane = std::make_shared<Lane>();
  return *group.lane;
}

std::string rank_text(const Group& group, int rank) {
  return "rank " + std::to_string(group.rank_of[static_cast<size_t>(rank)]);
}

bool is_doomed(const Lane& lane, const Collective& collective) {
  return lane.failure && collective.number >= lane.failure->from_number;
}

bool awaits_download(const Collective& collective) {
  return collective.staging != nullptr && collective.staging->ready != SIZE_MAX;
}

}  // namespace

void Collectives::start(Collective& collective) {
  Group& group = *collective.group;
  Lane& lane = lane_of(group);
  const std::shared_ptr<const std::string>& call = collective.plan->call;
  exchange_.ledger.begin(collective);
  collective.number = lane.next_number++;
  if (lane.history.empty() ||
      (lane.history.back().text != call && *lane.history.back().text != *call)) {
    if (lane.history.size() == kHistoryLength) lane.history.pop_front();
    lane.history.push_back({collective.number, call, exchange_.roster.rank});
  }
  std::erase_if(lane.early, [&](const Lane::Call& theirs) {
    if (theirs.number == collective.number) compare(group, theirs, *call);
    return theirs.number <= collective.number;
  });
  lane.queue.push_back(&collective);
  if (lane.queue.size() > 1) return;
  advance(group);
  if (!lane.queue.empty()) running_.push_back(&group);
}

void Collectives::abandon(Collective& collective, Outcome outcome) {
  Group& group = *collective.group;
  const Lane& lane = *group.lane;
  std::string reason = rank_text(group, exchange_.roster.rank);
  if (outcome == Outcome::kTimedOut) {
    reason += " timed out in " + *collective.plan->call;
    const char* joint = ", waiting for ";
    for (const int peer : lane.run ? lane.run->awaited() : std::vector<int>()) {
      reason += std::exchange(joint, " and ") + rank_text(group, peer);
    }
  } else {
    reason += outcome == Outcome::kClosed ? " closed" : " was interrupted";
    reason += " in " + *collective.plan->call;
  }
  fail(group, {collective.number, outcome, exchange_.roster.rank, reason}, true);
  // Those that have not begun need not wait for their turn to fail.
  std::deque<Collective*>& queue = group.lane->queue;
  while (queue.size() > 1 && is_doomed(lane, *queue.back())) {
    finish_failed(*group.lane, *queue.back());
    queue.pop_back();
  }
  advance();
}

void Collectives::tell(const Group& group, int peer, FrameType type, const Verdict& verdict,
                       ByteView text) {
  if (peer == exchange_.roster.rank || exchange_.roster.is_gone(group, peer)) return;
  const Peer& other = exchange_.roster[peer];
  other.tell(type, 0, group.context, std::string(bytes_of(verdict)).append(text));
  other.link->nudge();
}

void Collectives::fail(Group& group, Lane::Failure failure, bool tell_others) {
  Lane& lane = lane_of(group);
  if (lane.failure && lane.failure->from_number <= failure.from_number) return;
  const Verdict verdict{failure.from_number, failure.rank, static_cast<uint32_t>(failure.outcome)};
  if (tell_others && group.state != Group::State::kLeft) {
    for (const int peer : group.members)
      tell(group, peer, FrameType::kAbort, verdict, failure.reason);
  }
  lane.failure = std::move(failure);
}

void Collectives::on_abort(Group& group, const Verdict& verdict, ByteView reason) {
  auto outcome = static_cast<Outcome>(verdict.outcome);
  require(outcome > Outcome::kDone && outcome <= Outcome::kNoMemory && verdict.rank >= 0 &&
              static_cast<size_t>(verdict.rank) < exchange_.roster.peers.size(),
          "an abort makes no sense");
  if (outcome == Outcome::kClosed) outcome = Outcome::kPeerLost;
  if (outcome == Outcome::kNoMemory) outcome = Outcome::kInterrupted;
  fail(group, {verdict.collective, outcome, verdict.rank, std::string(reason)}, false);
}

void Collectives::on_check(int peer, Group& group, const Verdict& verdict, ByteView call) {
  Lane& lane = lane_of(group);
  const Lane::Call theirs{verdict.collective, std::make_shared<const std::string>(call), peer};
  if (theirs.number >= lane.next_number) {
    std::erase_if(lane.early, [&](const Lane::Call& earlier) { return earlier.rank == peer; });
    lane.early.push_back(theirs);
    return;
  }
  const auto after = std::ranges::upper_bound(lane.history, theirs.number, {}, &Lane::Call::number);
  if (after != lane.history.begin()) compare(group, theirs, *std::prev(after)->text);
}

void Collectives::compare(Group& group, const Lane::Call& theirs, const std::string& ours) {
  if (*theirs.text == ours) return;
  const int rank = exchange_.roster.rank;
  fail(group,
       {theirs.number, Outcome::kMismatch, rank,
        rank_text(group, theirs.rank) + " called " + *theirs.text + ", but " +
            rank_text(group, rank) + " called " + ours},
       true);
}

// A rank that died without a word is the likelier cause than one that left because of it.
int Collectives::first_lost(const Group& group, int needed) const {
  const Roster& roster = exchange_.roster;
  const auto died = [&](int rank) { return roster[rank].gone() && !roster[rank].said_goodbye; };
  int first = needed;
  for (const int member : group.members) {
    if (died(member) && (!died(first) || roster[member].gone_order < roster[first].gone_order)) {
      first = member;
    }
  }
  return first;
}

void Collectives::fail_from_transfer(Group& group, const Operation& transfer) {
  const Collective& collective = *group.lane->queue.front();
  const std::string& call = *collective.plan->call;
  Lane::Failure failure{collective.number, transfer.outcome, exchange_.roster.rank, {}};
  const std::string us = rank_text(group, failure.rank);
  if (failure.outcome == Outcome::kPeerLost) {
    failure.rank = first_lost(group, transfer.address.peer);
    failure.reason = rank_text(group, failure.rank) + " was lost in " + call + ": " +
                     exchange_.roster.why_gone(failure.rank);
  } else if (failure.outcome == Outcome::kMismatch) {
    failure.reason = "in " + call + ", from " + rank_text(group, transfer.address.peer) + " to " +
                     us + ": " + transfer.detail;
  } else {
    failure.reason =
        us + (failure.outcome == Outcome::kNoMemory ? " ran out of memory in " : " closed in ") +
        call;
  }
  fail(group, std::move(failure), true);
}

void Collectives::finish_failed(Lane& lane, Collective& collective) {
  const Lane::Failure& failure = *lane.failure;  // NOLINT(bugprone-unchecked-optional-access)
  collective.matched.peer = failure.rank;
  collective.detail = failure.reason;
  if (collective.number > failure.from_number) {
    collective.detail =
        *collective.plan->call +
        " cannot run, because an earlier collective of this communicator failed: " + failure.reason;
  }
  exchange_.ledger.finish(collective, failure.outcome);
}

bool Collectives::advance(Group& group) {
  Lane& lane = *group.lane;
  Collective& collective = *lane.queue.front();
  if (!is_doomed(lane, collective)) {
    if (awaits_download(collective)) return false;
    try {
      if (!lane.run) lane.run.emplace(exchange_, collective);
      const PlanRun::State state = lane.run->advance();
      if (state == PlanRun::State::kWaiting) return false;
      lane.stalled_since = 0;
      if (state == PlanRun::State::kMoved) return true;
      if (state == PlanRun::State::kFailed) fail_from_transfer(group, lane.run->failed_transfer());
    } catch (const std::bad_alloc&) {
      const int rank = exchange_.roster.rank;
      fail(group,
           {collective.number, Outcome::kNoMemory, rank,
            rank_text(group, rank) + " ran out of memory"},
           true);
    }
  }
  const bool doomed = is_doomed(lane, collective);
  if (doomed && lane.run && !lane.run->wind_down()) return false;
  lane.run.reset();
  lane.queue.pop_front();
  if (doomed) {
    finish_failed(lane, collective);
  } else {
    exchange_.ledger.finish(collective, Outcome::kDone);
  }
  return true;
}

bool Collectives::advance() {
  bool moved = false;
  std::erase_if(running_, [&](Group* group) {
    const std::shared_ptr<Lane>& lane = group->lane;
    moved |= advance(*group);
    return lane->queue.empty();
  });
  return moved;
}

bool Collectives::has_work() const {
  return std::ranges::any_of(running_, [](const Group* group) {
    const Lane& lane = *group->lane;
    const Collective& first = *lane.queue.front();
    return is_doomed(lane, first) || (lane.run ? lane.run->can_advance() : !awaits_download(first));
  });
}

int64_t Collectives::watch(int64_t now) {
  int64_t due = kNever;
  for (const Group* group : running_) {
    Lane& lane = *group->lane;
    if (!lane.run || lane.stalled_since == kAlreadyChecked) continue;
    if (lane.stalled_since == 0) lane.stalled_since = now;
    if (now < lane.stalled_since + kStallDelay) {
      due = std::min(due, lane.stalled_since + kStallDelay);
      continue;
    }
    lane.stalled_since = kAlreadyChecked;
    const Collective& collective = *lane.queue.front();
    for (const int peer : lane.run->awaited()) {
      tell(*group, peer, FrameType::kCheck, {collective.number, 0, 0}, *collective.plan->call);
    }
  }
  return due;
}

}  // namespace tw
