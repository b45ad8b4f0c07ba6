// Runs each group's collectives, one after another, and sees to it that none hangs.
//
// A member whose collective fails tells all the others, and that collective and every later one
// fail everywhere. Members that disagree on a call either wait for each other in vain, or leave
// each other a message that nothing receives. One that has waited for a while, or finds such a
// stray, tells the other what it called, and they compare. Guarded by the engine's lock.
#pragma once

#include <optional>

#include "protocol/collective/plan_run.hpp"
#include "protocol/collective/roll_call.hpp"

namespace tw {

// One group's collectives, in the order called.
struct CollectiveQueue {
  struct Failure {
    uint64_t from_number;
    Outcome outcome;
    int rank;  // in the world: the one that was lost or that gave up
    Text reason;
    bool is_told = false;  // by this rank, to the other members
  };
  struct OwnCall {
    uint64_t number;
    std::shared_ptr<const std::string> text;
  };
  struct Call {
    uint64_t number;
    Text text;
    int rank;
  };
  // A failure that waits a moment for other members' answers, so as to name its cause.
  struct Inquiry {
    Failure failure;
    std::optional<RollCall> roll_call;  // for a timeout; the other kind is about a stray
    uint64_t asked_about = 0;
    int64_t began_ns = 0;
  };

  // A collective is never posted as a receive is, so that hook is free.
  static constexpr int kHook = Operation::kPostedHook;

  Collective* first() const { return static_cast<Collective*>(pending.front()); }
  Collective* last() const { return static_cast<Collective*>(pending.back(kHook)); }
  void note_call(const std::shared_ptr<const std::string>& call);

  // Programs make thousands of groups, so an idle one is kept small.
  IntrusiveList<Operation> pending;
  std::unique_ptr<PlanRun> run;  // of the first in the queue
  PostQueues posts;
  uint64_t next_number = 0;
  int64_t signalled_tag = kAny;  // of the next collective, if its signals are sent already
  std::optional<Failure> failure;
  std::shared_ptr<Inquiry> inquiry;
  SureVector<OwnCall> history;  // an entry for each change of call
  SureVector<Call> early;       // others' calls that we have not reached
  bool area_is_stuck = false;   // so its small posts do not wait for room
  int64_t stalled_since = 0;    // while its group is among the stalled
};

inline CollectiveQueue& queue_of(Group& group) {
  std::shared_ptr<CollectiveQueue>& queue = group.collectives;
  if (!queue) queue = std::allocate_shared<CollectiveQueue>(Sure<CollectiveQueue>());
  return *queue;
}

inline bool has_collective_pending(const Group& group) {
  return group.collectives && group.collectives->first() != nullptr;
}

class Collectives {
 public:
  explicit Collectives(PointToPoint& p2p) : p2p_(p2p), context_(p2p) {}

  Posts& posts() { return context_.posts; }

  // If it throws std::bad_alloc, the collective has not started and may be called again.
  void start(Collective& collective);
  // For a blocking call whose plan `is_meeting`. The first sends its signals, unless it is false or
  // throws std::bad_alloc. The call is over once the second is true. At any time before, `start`
  // may take it over instead; no other call of this group may come between.
  bool begin_meeting(Group& group, const Plan& plan);
  bool try_end_meeting(Group& group, const Plan& plan);
  // This rank has closed, so it needs no more memory for collectives.
  void free_memory();
  // Gives it up. It finishes as soon as its committed transfers have, and after a timeout once the
  // other members have said where they are.
  void abandon(Collective& collective, Outcome outcome);

  // The caller has raised for a collective that succeeded, and might call it again. That would be
  // taken for the other members' next one, so all later ones fail.
  void fail_after(const Collective& collective);

  // The collectives that this rank has not yet called fail, on all members.
  void fail_from_next(Group& group, Outcome outcome, int rank, ByteView reason);
  // So do those that are running, since a regroup has replaced the group.
  void fail_all(Group& group);

  // Something has changed that the group's collective, if it has one, may have been waiting for.
  void resume(Group& group);

  // As this rank leaves a group: notes what its next collective would have found, and drops it.
  void leave(Group& group);
  // The first such finding since the last call, or nothing.
  Text take_untold_disagreement() { return std::exchange(untold_disagreement_, {}); }

  void on_frame(int peer, FrameType type, Group& group, const CollectiveHead& about, ByteView text);
  // `group` is null if this rank has left it.
  void on_post(int peer, Group* group, const PostHead& head);
  void on_room();

  bool advance();
  bool is_running() const { return running_ > 0; }
  // The ranks that have done their part of the round that a collective is waiting in.
  RankHints heard() const { return is_running() ? context_.heard : RankHints(); }
  bool has_work() const { return p2p_.operations.ready_groups.front() != nullptr; }
  // Looks for stalls. Returns when to call again, or kNever.
  int64_t watch(int64_t now);

 private:
  using Failure = CollectiveQueue::Failure;
  using Call = CollectiveQueue::Call;
  static constexpr size_t kLongestText = kSureFrameBytes / 2;
  struct Stray {
    uint64_t number;
    int peer;
    const std::string* own_call;  // null if it is too long ago
    Text reason;
  };

  void begin_run(CollectiveQueue& queue, Collective& collective);
  void drop_useless_posts(CollectiveQueue& queue);
  bool take_turn(Group& group);
  bool advance(Group& group);
  int64_t watch_inquiries(int64_t now);
  int64_t watch_stalls(int64_t now);
  void on_check(int peer, Group& group, const CollectiveHead& about, ByteView call);
  void on_abort(Group& group, const CollectiveHead& about, ByteView reason);
  void on_presence(int peer, Group& group, const CollectiveHead& about);
  void call_the_roll(Group& group, Failure failure);
  std::optional<Stray> find_stray(const Group& group, uint64_t last_over,
                                  int64_t except_tag = kAny);
  bool inquires_into_stray(Group& group, int64_t except_tag = kAny);
  void end_inquiry(Group& group);
  Failure own_failure(const Collective& collective, Outcome outcome) const;
  void fail_from(Group& group, const PlanRun::Fault& fault);
  int first_lost(const Group& group, int needed) const;
  void check_with(const Group& group, int peer, FrameType type, const Collective& collective);
  // `contents` are those of our plan, if that is still known.
  void compare(Group& group, const Call& theirs, ByteView ours, ByteView contents);
  void fail(Group& group, Failure failure, bool tell_others = true);
  void tell_of(const Group& group, Failure& failure);
  void tell(const Group& group, int peer, FrameType type, const CollectiveHead& about,
            ByteView text = {});
  void fail_the_queued(CollectiveQueue& queue);
  void finish_failed(CollectiveQueue& queue, Collective& collective);

  PointToPoint& p2p_;
  RunContext context_;
  // Thousands of groups may have a collective that waits, so nothing looks at them all.
  size_t running_ = 0;
  GroupQueue<Group::kMovedHook> moved_;  // since the last `watch`
  GroupQueue<Group::kStalledHook> stalled_;
  GroupQueue<Group::kInquiryHook> inquiring_;
  GroupQueue<Group::kRoomHook> awaiting_readers_;
  bool lost_patience_ = false;  // so a run can go on at once
  Text untold_disagreement_;
};

}  // namespace tw
