// Runs each group's collectives, one after another, and sees to it that none hangs.
//
// A member whose collective fails tells all the others, and that collective and every later one
// fail everywhere. Members that disagree on a call wait for each other in vain, so one that has
// waited for a while tells those it waits for what it called, and they compare.
#pragma once

#include <deque>
#include <optional>

#include "protocol/plan_run.hpp"

namespace tw {

// One group's collectives.
struct Lane {
  struct Failure {
    uint64_t from_number;
    Outcome outcome;
    int rank;  // in the world: the one that was lost or that gave up
    std::string reason;
  };
  struct Call {
    uint64_t number;
    std::shared_ptr<const std::string> text;
    int rank;
  };

  std::deque<Collective*> queue;
  std::optional<PlanRun> run;  // of the first in the queue
  uint64_t next_number = 0;
  std::optional<Failure> failure;
  std::deque<Call> history;  // our own, an entry for each change of call
  std::vector<Call> early;   // others' calls that we have not reached
  int64_t stalled_since = 0;
};

class Collectives {
 public:
  explicit Collectives(Exchange& exchange) : exchange_(exchange) {}

  void start(Collective& collective);
  // Gives it up. It finishes as soon as its committed transfers have.
  void abandon(Collective& collective, Outcome outcome);

  void on_check(int peer, Group& group, const Verdict& verdict, ByteView call);
  void on_abort(Group& group, const Verdict& verdict, ByteView reason);

  bool advance();
  bool is_running() const { return !running_.empty(); }
  bool has_work() const;
  // Looks for stalls. Returns when to call again, or kNever.
  int64_t watch(int64_t now);

 private:
  bool advance(Group& group);
  void fail_from_transfer(Group& group, const Operation& transfer);
  int first_lost(const Group& group, int needed) const;
  void compare(Group& group, const Lane::Call& theirs, const std::string& ours);
  void fail(Group& group, Lane::Failure failure, bool tell_others);
  void tell(const Group& group, int peer, FrameType type, const Verdict& verdict, ByteView text);
  void finish_failed(Lane& lane, Collective& collective);

  Exchange& exchange_;
  std::vector<Group*> running_;
};

}  // namespace tw
