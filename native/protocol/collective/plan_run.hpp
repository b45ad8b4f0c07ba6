// Steps through one collective's plan. Its sends to ranks on this host are posts, and the others
// ordinary messages. Which way data takes may depend on timing; what is computed never does.
// Guarded by the engine's lock.
#pragma once

#include <optional>

#include "protocol/collective/plan_buffers.hpp"
#include "protocol/collective/posts.hpp"
#include "protocol/transfer/point_to_point.hpp"

namespace tw {

// Members that disagree on the call use different tags, so their messages never meet. The number
// may wrap around, because a message that is left over fails the next collective.
inline int64_t tag_for(const Plan& plan, uint64_t number) {
  return static_cast<int64_t>((plan.call_hash << 32 | static_cast<uint32_t>(number)) & INT64_MAX);
}

// Whether a message with this tag was sent for the collective with `number`, or for an earlier one.
// If so, for which.
std::optional<uint64_t> sent_for(int64_t tag, uint64_t number);

// What all of a rank's runs share.
struct RunContext {
  explicit RunContext(PointToPoint& p2p) : p2p(p2p), posts(p2p.peers, p2p.operations) {}

  PointToPoint& p2p;
  Posts posts;
  CopyTuner read_tuner;  // out of posts
  CopyTuner copy_tuner;  // within this rank's memory
  std::unique_ptr<Storage> spare_scratch;
  RankHints heard;  // whose posts the latest round has taken
};

class PlanRun {
 public:
  // kMetStray: a post for another call is in the way.
  enum class State : uint8_t { kWaiting, kMoved, kFinished, kFailed, kMetStray };
  struct Fault {
    Outcome outcome = Outcome::kPending;
    int peer = kAny;  // in the world
    Text misfit;
  };

  // Throws std::bad_alloc.
  PlanRun(RunContext& context, Collective& collective, PostQueues& queues);

  // Runs until it must wait, or has computed one piece. Throws std::bad_alloc.
  State advance();
  // Whether `advance` would do anything, though nothing has happened since it last ran.
  bool can_advance() const { return holdup_ == Holdup::kNone; }
  bool waits_for_readers() const { return holdup_ == Holdup::kRoom || holdup_ == Holdup::kLoans; }
  // From now on, a small post that finds no room goes as a message.
  void lose_patience() { is_patient_ = false; }
  // So does the post that it is waiting to write, however large, since its readers may be waiting
  // for room too.
  void stop_waiting_for_room() { is_overdue_ = true; }
  // Of a meeting.
  void skip_signals() { go_on(current_step()->fan_out); }
  int64_t tag() const { return tag_; }
  // After kFailed.
  const Fault& fault() const { return fault_; }
  // Withdraws what it can. True once nothing is using the buffers any more.
  bool wind_down();
  // The ranks in the world that it is waiting for; for some of them it has messages pending.
  SureVector<int> awaited(bool with_messages = true) const;

 private:
  enum class Holdup : uint8_t { kNone, kArrivals, kRoom, kLoans, kStray, kFault };

  enum class Awaited : uint8_t { kNearData, kData, kAll };

  struct Transfer : Operation {
    using Operation::Operation;
    const PlanStep* step = nullptr;
    SmallVector<char, 1> head;
  };
  // A receive that waits for its post.
  struct Take {
    const PlanStep* step;
    size_t repeat;
    int peer;
  };
  // A post that stands in for a slice of the scratch memory, until that is read.
  struct Borrowed {
    size_t scratch_offset;
    const char* data;
    Post post;
  };

  // Of a group of two, from its first large piece on.
  struct Swap {
    RouteTrial trial;
    size_t nbytes;
    int peer;
  };

  // plan_run.cpp
  State run_steps();
  const PlanStep* current_step() const;
  void go_on(size_t steps);
  void enter_phase();
  size_t compute(const PlanStep& step);
  bool hold_up(Holdup holdup) {
    holdup_ = holdup;
    return false;
  }
  bool fail(Outcome outcome, int peer, ByteView misfit = {});

  // plan_transfers.cpp. Those that return a bool are false once they have set `holdup_`.
  int world_rank(const PlanStep& step) const {
    return group_.members[static_cast<size_t>(step.peer)];
  }
  bool send(std::span<const PlanStep> steps);
  std::optional<bool> try_to_post(const PlanStep& step, const Posts::Sending& sending);
  bool swaps_through_link(const PlanStep& step, size_t nbytes);
  LocalPeer* swap_partner() const;
  bool matters_for_room(const Area::Hold& hold) const;
  bool is_our_loan(const Area::Hold& hold) const;
  bool hold_up_for_loans();
  bool await_loans();
  void receive(const PlanStep& step);
  void start_message(const PlanStep& step, size_t repeat);
  void describe(Transfer& transfer, size_t repeat) const;
  bool collect(Awaited awaited);
  bool take_posts();
  bool take(const Take& take, const Post& post);
  bool unpack(const PlanStep& step, ByteView packed);
  bool close(const Post& post);
  bool retire_messages();

  RunContext& context_;
  PointToPoint& p2p_;
  Posts& posts_;
  Collective& collective_;
  Group& group_;
  PostQueues& queues_;
  const Plan& plan_;
  int64_t tag_;
  PlanBuffers buffers_;
  SureList<Transfer> transfers_;
  SmallVector<Take, 8> takes_;
  SmallVector<Borrowed, 3, Need::kSure> borrowed_;
  std::optional<Swap> swap_;
  Fault fault_;
  int spoiled_by_ = kAny;  // the rank whose post changed under us, and that will say why
  Holdup holdup_ = Holdup::kNone;
  bool has_lent_ = false;
  bool is_patient_ = true;
  bool is_overdue_ = false;
  uint64_t round_;
  size_t effort_ = 0;
  size_t phase_ = 0;
  size_t repeats_ = 0;
  size_t repeat_ = 0;
  size_t step_ = 0;
  size_t computed_bytes_ = 0;  // of the current step
};

}  // namespace tw
