#include "protocol/collective/collectives.hpp"

#include "os/clock.hpp"

namespace tw {
namespace {

constexpr int64_t kStallDelay = 20 * kMillisecond;
// A stopped member never answers, and a timeout must not depend on it.
constexpr int64_t kLongestInquiry = 250 * kMillisecond;
constexpr size_t kHistoryLength = 4096;
constexpr size_t kLongestText = kSureFrameBytes / 2;

Lane& lane_of(Group& group) {
  if (!group.lane) group.lane = std::allocate_shared<Lane>(Sure<Lane>());
  return *group.lane;
}

bool is_doomed(const Lane& lane, const Collective& collective) {
  return lane.failure && collective.number >= lane.failure->from_number;
}

bool is_held_by_stray(const Lane& lane) { return lane.inquiry && !lane.inquiry->roll_call; }

bool awaits_download(const Collective& collective) {
  return collective.staging != nullptr && collective.staging->ready != SIZE_MAX;
}

// One that is doomed keeps trying, since a transfer can become withdrawable without finishing.
bool can_advance(const Lane& lane) {
  const Collective& first = *lane.queue.front();
  if (is_doomed(lane, first)) return true;
  return lane.run ? !is_held_by_stray(lane) && lane.run->can_advance() : !awaits_download(first);
}

// Null if it is too long ago.
const std::string* own_call(const Lane& lane, uint64_t number) {
  const auto after = std::ranges::upper_bound(lane.history, number, {}, &Lane::OwnCall::number);
  return after == lane.history.begin() ? nullptr : std::prev(after)->text.get();
}

Text where_in_job(const Group& group) {
  constexpr size_t kMostNamed = 32;
  if (group.context == 0) return {};
  Text text = text_of("in group [", group.members.front());
  for (size_t place = 1; place < std::min(group.members.size(), kMostNamed); ++place) {
    text += text_of(", ", group.members[place]);
  }
  return text_of(text, group.members.size() > kMostNamed ? ", ...], " : "], ");
}

}  // namespace

void Collectives::start(Collective& collective) {
  exchange_.operations.headroom.admit_call();
  Group& group = *collective.group;
  Lane& lane = lane_of(group);
  collective.number = lane.next_number;
  if (lane.queue.empty() && !lane.failure && !awaits_download(collective)) {
    lane.run.emplace(exchange_, collective);
  }
  ++lane.next_number;
  exchange_.operations.begin(collective);
  const std::shared_ptr<const std::string>& call = collective.plan->call;
  if (lane.history.empty() ||
      (lane.history.back().text != call && *lane.history.back().text != *call)) {
    if (lane.history.size() == kHistoryLength) lane.history.pop_front();
    lane.history.push_back({collective.number, call});
  }
  std::erase_if(lane.early, [&](const Lane::Call& theirs) {
    if (theirs.number == collective.number) compare(group, theirs, *call);
    return theirs.number <= collective.number;
  });
  lane.queue.push_back(&collective);
  if (lane.queue.size() > 1) return fail_the_queued(lane);
  ++running_;
  take_turn(group);
}

void Collectives::resume(Group& group) {
  if (group.lane && !group.lane->queue.empty()) exchange_.operations.ready_groups.add(group);
}

void Collectives::abandon(Collective& collective, Outcome outcome) {
  Group& group = *collective.group;
  const int rank = exchange_.peers.rank;
  const char* event = " was interrupted in ";
  if (outcome == Outcome::kTimedOut) event = " timed out in ";
  if (outcome == Outcome::kClosed) event = " closed in ";
  if (outcome == Outcome::kNoMemory) event = " ran out of memory in ";
  Lane::Failure failure{collective.number, outcome, rank,
                        text_of(group.name_of(rank), event, *collective.plan->call)};
  if (outcome == Outcome::kTimedOut && !is_doomed(*group.lane, collective)) {
    call_the_roll(group, std::move(failure));
  } else {
    fail(group, std::move(failure), true);
  }
  advance();
}

void Collectives::fail_after(const Collective& collective) {
  Group& group = *collective.group;
  const int rank = exchange_.peers.rank;
  fail(group,
       {collective.number + 1, Outcome::kInterrupted, rank,
        text_of(group.name_of(rank), " could not take the result of ", *collective.plan->call)},
       true);
}

// About the first in the queue, which is what holds up any other.
void Collectives::call_the_roll(Group& group, Lane::Failure failure) {
  Lane& lane = *group.lane;
  if (lane.inquiry) {
    Lane::Failure& other = lane.inquiry->failure;
    if (failure.from_number < other.from_number) other = std::move(failure);
    return;
  }
  const Collective& first = *lane.queue.front();
  if (first.number != failure.from_number) failure.reason += text_of(" behind ", *first.plan->call);
  Lane::Inquiry& inquiry = lane.inquiry.emplace(std::move(failure), std::nullopt, first.number, 0);
  inquiring_.add(group);
  const RollCall& roll_call = inquiry.roll_call.emplace(exchange_.peers, group);
  for (const int peer : group.members) {
    // A timeout that is shorter than a stall may yet be due to a disagreement.
    tell(group, peer, FrameType::kRollCall, {first.number, 0, 0}, *first.plan->call);
  }
  if (roll_call.is_complete()) end_inquiry(group);
}

// A message that is still waiting when its collective is over was meant for another call.
std::optional<Collectives::Stray> Collectives::find_stray(const Group& group, uint64_t last_over) {
  const Message* message = exchange_.inbox.first_for(anything_in(group.context + 1));
  if (message == nullptr) return std::nullopt;
  const auto number = sent_for(message->address.tag, last_over);
  const int peer = message->address.peer;
  if (!number || group.rank_of[static_cast<size_t>(peer)] < 0) return std::nullopt;
  const std::string* ours = own_call(*group.lane, *number);
  return Stray{
      *number, peer, ours,
      text_of(group.name_of(peer), " made another call when ", group.name_of(exchange_.peers.rank),
              " called ", ours != nullptr ? ByteView(*ours) : "an earlier one")};
}

bool Collectives::inquires_into_stray(Group& group) {
  Lane& lane = *group.lane;
  const std::optional<Stray> stray = find_stray(group, lane.queue.front()->number);
  if (!stray) return false;
  lane.inquiry.emplace(
      Lane::Failure{stray->number, Outcome::kMismatch, exchange_.peers.rank, stray->reason},
      std::nullopt, stray->number, 0);
  inquiring_.add(group);
  if (stray->own_call == nullptr || exchange_.peers.is_gone(group, stray->peer)) {
    end_inquiry(group);
  } else {
    tell(group, stray->peer, FrameType::kCheck, {stray->number, 0, 0}, *stray->own_call);
  }
  return true;
}

void Collectives::look_for_last_stray(const Group& group) {
  const Lane* lane = group.lane.get();
  if (lane == nullptr || lane->next_number == 0 || lane->failure) return;
  const std::optional<Stray> stray = find_stray(group, lane->next_number - 1);
  if (!stray || !untold_disagreement_.empty()) return;
  // A group that was dropped is told of by another's close.
  untold_disagreement_ = text_of(where_in_job(group), stray->reason);
}

void Collectives::end_inquiry(Group& group) {
  Lane& lane = *group.lane;
  if (!lane.inquiry) return;
  Lane::Failure failure = std::move(lane.inquiry->failure);
  if (const std::optional<RollCall>& roll_call = lane.inquiry->roll_call) {
    failure.reason += roll_call->finding(lane.run ? lane.run->awaited() : SureVector<int>());
  }
  lane.inquiry.reset();
  fail(group, std::move(failure), true);
}

void Collectives::tell(const Group& group, int peer, FrameType type, const Verdict& verdict,
                       ByteView text) {
  if (peer == exchange_.peers.rank || exchange_.peers.is_gone(group, peer)) return;
  const Peer& other = exchange_.peers[peer];
  other.tell(type, 0, group.context, text_of(bytes_of(verdict), text.substr(0, kLongestText)));
  other.link->nudge();
}

void Collectives::fail(Group& group, Lane::Failure failure, bool tell_others) {
  Lane& lane = lane_of(group);
  resume(group);
  if (lane.failure && lane.failure->from_number <= failure.from_number) return;
  const Verdict verdict{failure.from_number, failure.rank, static_cast<uint32_t>(failure.outcome)};
  if (tell_others && group.state != Group::State::kLeft) {
    for (const int peer : group.members)
      tell(group, peer, FrameType::kAbort, verdict, failure.reason);
  }
  if (lane.inquiry && lane.inquiry->failure.from_number >= failure.from_number) {
    lane.inquiry.reset();
  }
  lane.failure = std::move(failure);
  fail_the_queued(lane);
}

// Those that have not begun need not wait for their turn to fail.
void Collectives::fail_the_queued(Lane& lane) {
  while (lane.queue.size() > 1 && is_doomed(lane, *lane.queue.back())) {
    finish_failed(lane, *lane.queue.back());
    lane.queue.pop_back();
  }
}

void Collectives::on_frame(int peer, FrameType type, Group& group, const Verdict& verdict,
                           ByteView text) {
  switch (type) {
    case FrameType::kCheck: return on_check(peer, group, verdict, text);
    case FrameType::kRollCall: {
      on_check(peer, group, verdict, text);
      const bool has_entered = group.lane && group.lane->next_number > verdict.collective;
      return tell(group, peer, FrameType::kPresence, {verdict.collective, 0, has_entered});
    }
    case FrameType::kPresence: return on_presence(peer, group, verdict);
    default: return on_abort(group, verdict, text);
  }
}

void Collectives::on_presence(int peer, Group& group, const Verdict& verdict) {
  std::optional<Lane::Inquiry>& inquiry = lane_of(group).inquiry;
  if (!inquiry || !inquiry->roll_call || inquiry->asked_about != verdict.collective) return;
  inquiry->roll_call->note_answer(peer, verdict.outcome != 0);
  if (inquiry->roll_call->is_complete()) end_inquiry(group);
}

void Collectives::on_abort(Group& group, const Verdict& verdict, ByteView reason) {
  auto outcome = static_cast<Outcome>(verdict.outcome);
  require(outcome > Outcome::kDone && outcome <= Outcome::kNoMemory && verdict.rank >= 0 &&
              static_cast<size_t>(verdict.rank) < exchange_.peers.size(),
          "an abort makes no sense");
  if (outcome == Outcome::kClosed) outcome = Outcome::kPeerLost;
  if (outcome == Outcome::kNoMemory) outcome = Outcome::kInterrupted;
  fail(group, {verdict.collective, outcome, verdict.rank, Text(reason)}, false);
}

void Collectives::on_check(int peer, Group& group, const Verdict& verdict, ByteView call) {
  Lane& lane = lane_of(group);
  const Lane::Call theirs{verdict.collective, Text(call), peer};
  if (theirs.number >= lane.next_number) {
    std::erase_if(lane.early, [&](const Lane::Call& earlier) { return earlier.rank == peer; });
    lane.early.push_back(theirs);
  } else if (const std::string* ours = own_call(lane, theirs.number)) {
    compare(group, theirs, *ours);
  }
}

void Collectives::compare(Group& group, const Lane::Call& theirs, ByteView ours) {
  if (ByteView(theirs.text) == ours.substr(0, kLongestText)) return;
  const int rank = exchange_.peers.rank;
  fail(group,
       {theirs.number, Outcome::kMismatch, rank,
        text_of(group.name_of(theirs.rank), " called ", theirs.text, ", but ", group.name_of(rank),
                " called ", ours)},
       true);
}

// A rank that died without a word is the likelier cause than one that left because of it.
int Collectives::first_lost(const Group& group, int needed) const {
  const PeerTable& peers = exchange_.peers;
  const auto died = [&](int rank) { return peers[rank].gone() && !peers[rank].said_goodbye; };
  int first = needed;
  for (const int member : group.members) {
    if (died(member) && (!died(first) || peers[member].gone_order < peers[first].gone_order)) {
      first = member;
    }
  }
  return first;
}

void Collectives::fail_from_transfer(Group& group, const Operation& transfer) {
  const Collective& collective = *group.lane->queue.front();
  const std::string& call = *collective.plan->call;
  Lane::Failure failure{collective.number, transfer.outcome, exchange_.peers.rank, {}};
  const Text us = group.name_of(failure.rank);
  if (failure.outcome == Outcome::kPeerLost) {
    failure.rank = first_lost(group, transfer.address.peer);
    failure.reason = text_of(group.name_of(failure.rank), " was lost in ", call, ": ",
                             exchange_.peers.why_gone(failure.rank));
  } else if (failure.outcome == Outcome::kMismatch) {
    failure.reason = text_of("in ", call, ", from ", group.name_of(transfer.address.peer), " to ",
                             us, ": ", Misfit::unpack(transfer.detail).text);
  } else {
    const bool starved = failure.outcome == Outcome::kNoMemory;
    failure.reason = text_of(us, starved ? " ran out of memory in " : " closed in ", call);
  }
  fail(group, std::move(failure), true);
}

void Collectives::finish_failed(Lane& lane, Collective& collective) {
  const Lane::Failure& failure = *lane.failure;  // NOLINT(bugprone-unchecked-optional-access)
  collective.matched.peer = failure.rank;
  collective.detail = failure.reason;
  if (collective.number > failure.from_number) {
    collective.detail = text_of(
        *collective.plan->call,
        " cannot run, because an earlier collective of this communicator failed: ", failure.reason);
  }
  exchange_.operations.finish(collective, failure.outcome);
}

bool Collectives::advance(Group& group) {
  Lane& lane = *group.lane;
  Collective& collective = *lane.queue.front();
  if (!is_doomed(lane, collective)) {
    if (awaits_download(collective) || is_held_by_stray(lane)) return false;
    try {
      if (!lane.run) lane.run.emplace(exchange_, collective);
      const PlanRun::State state = lane.run->advance();
      if (state == PlanRun::State::kWaiting) return false;
      stalled_.remove(group);
      moved_.add(group);
      if (state == PlanRun::State::kMoved) return true;
      if (state == PlanRun::State::kFailed) {
        fail_from_transfer(group, lane.run->failed_transfer());
      } else if (inquires_into_stray(group)) {
        return true;
      }
    } catch (const std::bad_alloc&) {
      const int rank = exchange_.peers.rank;
      fail(group,
           {collective.number, Outcome::kNoMemory, rank,
            text_of(group.name_of(rank), " ran out of memory in ", *collective.plan->call)},
           true);
    }
  }
  const bool doomed = is_doomed(lane, collective);
  if (doomed && lane.run && !lane.run->wind_down()) return false;
  lane.run.reset();
  lane.queue.pop_front();
  if (doomed) {
    finish_failed(lane, collective);
    return true;
  }
  // It got through while the roll was being called.
  if (lane.inquiry && lane.inquiry->failure.from_number == collective.number) lane.inquiry.reset();
  exchange_.operations.finish(collective, Outcome::kDone);
  return true;
}

bool Collectives::take_turn(Group& group) {
  const bool moved = advance(group);
  const Lane& lane = *group.lane;
  exchange_.operations.ready_groups.remove(group);
  if (lane.queue.empty()) {
    --running_;
    moved_.remove(group);
    stalled_.remove(group);
    inquiring_.remove(group);
  } else if (can_advance(lane)) {
    exchange_.operations.ready_groups.add(group);
  }
  return moved;
}

bool Collectives::advance() {
  const auto& ready = exchange_.operations.ready_groups;
  bool moved = false;
  for (size_t turns = ready.size(); turns > 0; --turns) moved |= take_turn(*ready.front());
  return moved;
}

int64_t Collectives::watch(int64_t now) {
  return std::min(watch_inquiries(now), watch_stalls(now));
}

int64_t Collectives::watch_inquiries(int64_t now) {
  int64_t due = kNever;
  for (size_t left = inquiring_.size(); left > 0; --left) {
    Group& group = *inquiring_.front();
    inquiring_.remove(group);
    std::optional<Lane::Inquiry>& inquiry = group.lane->inquiry;
    if (!inquiry) continue;
    if (inquiry->began_ns == 0) inquiry->began_ns = now;
    const int64_t end = inquiry->began_ns + kLongestInquiry;
    due = std::min(due, std::max(now, end));
    if (now < end) {
      inquiring_.add(group);
    } else {
      end_inquiry(group);
    }
  }
  return due;
}

int64_t Collectives::watch_stalls(int64_t now) {
  while (Group* group = moved_.front()) {
    moved_.remove(*group);
    group->lane->stalled_since = now;
    stalled_.add(*group);
  }
  while (Group* group = stalled_.front()) {
    const Lane& lane = *group->lane;
    if (now < lane.stalled_since + kStallDelay) return lane.stalled_since + kStallDelay;
    stalled_.remove(*group);
    if (!lane.run) continue;
    const Collective& collective = *lane.queue.front();
    for (const int peer : lane.run->awaited()) {
      tell(*group, peer, FrameType::kCheck, {collective.number, 0, 0}, *collective.plan->call);
    }
  }
  return kNever;
}

}  // namespace tw
