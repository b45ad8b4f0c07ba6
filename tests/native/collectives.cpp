// Collectives under random timing and one fault. Each either gives the right result or fails, and
// none hangs.
#include "cluster.hpp"

namespace tw::test {
namespace {

enum class Fault : uint8_t { kNone, kDeath, kTimeout, kOtherCall, kClose, kShortage };

constexpr int kRounds = 3;

// Passes a block around the ring, through the scratch memory, so that each rank ends with the block
// of the rank after it. A failure must reach ranks that do not wait for the one at fault.
std::shared_ptr<const Plan> ring_plan(const std::string& call, int rank, int size, size_t nbytes) {
  const Slice block{.buffer = 0, .nbytes = nbytes};
  const Slice scratch{.nbytes = nbytes};
  const std::vector<PlanStep> steps{{Action::kReceive, (rank + size - 1) % size, {scratch}},
                                    {Action::kSend, (rank + 1) % size, {block}},
                                    {Action::kWait, 0, {}},
                                    {Action::kCopy, 0, {block, scratch}}};
  return std::make_shared<const Plan>(
      call, "w", std::vector<Phase>{{static_cast<size_t>(size - 1), steps}}, nbytes, Reducer{});
}

struct Call : Collective {
  std::string block;
};

class Ring {
 public:
  explicit Ring(Dice& dice)
      : dice_(dice), cluster_(size_, 0, dice, [&] { return random_wiring(dice); }) {
    if (dice.one_in(2)) cluster_.attach_areas(Areas::any_size(dice));
  }

  // Returns how many calls failed.
  size_t run() {
    const int fault_at = dice_.below(150);
    for (int steps = 0; steps < 200; ++steps) {
      if (steps == fault_at) strike();
      const int rank = dice_.below(size_);
      if (cluster_[rank].ended) continue;
      switch (dice_.below(8)) {
        case 0: call(rank); break;
        case 1: cluster_.do_chores(rank); break;
        case 2:
        case 3: cluster_.advance(rank); break;
        default: cluster_.poll(rank, dice_.below(size_));
      }
    }
    cluster_[culprit_].shortage_odds = 0;
    // A stall takes two looks to notice.
    for (int rounds = 0; rounds < 2 * kRounds * size_; ++rounds) {
      for (int rank = 0; rank < size_; ++rank) {
        if (cluster_[rank].ended) continue;
        call(rank);
        cluster_.do_chores(rank);
      }
      cluster_.settle();
      if (fault_ == Fault::kClose) cluster_[culprit_].protocol.try_leave(&group_of(culprit_));
    }
    size_t failures = 0;
    for (int rank = 0; rank < size_; ++rank) failures += cluster_[rank].ended ? 0 : check(rank);
    return failures;
  }

 private:
  Group& group_of(int rank) { return *cluster_[rank].groups[1]; }
  ByteView block_of(int rank, size_t round) const {
    return pattern(static_cast<uint32_t>(round * 8 + static_cast<size_t>(rank)), nbytes_ + 4);
  }

  void call(int rank) {
    if (calls_[rank].size() == kRounds) return;
    const size_t round = calls_[rank].size();
    const bool differs = fault_ == Fault::kOtherCall && rank == culprit_ && round == 1;
    Call& call = calls_[rank].emplace_back();
    call.group = &group_of(rank);
    call.plan = ring_plan(differs ? "other()" : "ring()", rank, size_, nbytes_);
    call.block = block_of(rank, round);
    call.value.layout.add(call.block.data(), nbytes_);
    call.buffers.push_back(&call.value);
    if (!cluster_.try_start(rank, call)) calls_[rank].pop_back();  // so it is called again
  }
  void strike() {
    Protocol& protocol = cluster_[culprit_].protocol;
    if (fault_ == Fault::kShortage) cluster_[culprit_].shortage_odds = 1 + dice_.below(4);
    if (fault_ == Fault::kDeath) cluster_.end(culprit_);
    if (fault_ == Fault::kClose) protocol.begin_close(&group_of(culprit_));
    if (fault_ == Fault::kTimeout && !calls_[culprit_].empty()) {
      protocol.withdraw(dice_.pick(calls_[culprit_]), Outcome::kTimedOut);
    }
  }

  size_t check(int rank) {
    size_t failures = 0;
    for (size_t round = 0; round < kRounds; ++round) {
      const Call& call = calls_[rank][round];
      const Outcome outcome = call.outcome;
      INFO("rank ", rank, ", round ", round, ": ", call.detail);
      if (outcome == Outcome::kDone) {
        REQUIRE(failures == 0);
        REQUIRE((call.block == block_of((rank + 1) % size_, round)));
        continue;
      }
      ++failures;
      switch (fault_) {
        case Fault::kNone: FAIL("it did not succeed");
        case Fault::kOtherCall: REQUIRE(outcome == Outcome::kMismatch); break;
        case Fault::kTimeout: REQUIRE(outcome == Outcome::kTimedOut); break;
        case Fault::kShortage:
          REQUIRE(outcome == (rank == culprit_ ? Outcome::kNoMemory : Outcome::kInterrupted));
          REQUIRE(call.detail.find("ran out of memory") != Text::npos);
          break;
        case Fault::kClose:
        case Fault::kDeath:
          REQUIRE(outcome == (rank == culprit_ ? Outcome::kClosed : Outcome::kPeerLost));
          if (rank != culprit_) REQUIRE(call.matched.peer == culprit_);
      }
    }
    return failures;
  }

  Dice& dice_;
  int size_ = 2 + dice_.below(4);
  size_t nbytes_ = dice_.one_of<size_t>({4, 20'000, 140'000});
  Fault fault_ = static_cast<Fault>(dice_.below(6));
  int culprit_ = dice_.below(size_);
  std::map<int, std::deque<Call>> calls_;
  Cluster cluster_;  // last, since it finishes the calls
};

TEST_CASE("after a fault each collective is right or fails, and names the cause") {
  size_t failures = 0;
  for_each_seed(300, [&](Dice& dice) { failures += Ring(dice).run(); });
  if (runs_every_seed()) CHECK(failures > 0);
}

// Ranks that each run plans of their own choosing, on blocks of four bytes.
struct Plans {
  explicit Plans(int size, Dice& dice)
      : cluster(size, 0, dice, [&] { return random_wiring(dice); }) {
    if (dice.one_in(2)) cluster.attach_areas(Areas::any_size(dice));
  }

  Call& start(int rank, std::shared_ptr<const Plan> plan) {
    Call& call = calls.emplace_back();
    call.group = cluster[rank].groups[1].get();
    call.plan = std::move(plan);
    call.block = "data";
    call.value.layout.add(call.block.data(), call.block.size());
    call.buffers.push_back(&call.value);
    REQUIRE(cluster.try_start(rank, call));
    return call;
  }
  Call& ring(int rank) { return start(rank, ring_plan("ring()", rank, cluster.size(), 4)); }
  Call& broadcast(int rank, int root) {
    const Slice block{.buffer = 0, .nbytes = 4};
    std::vector<PlanStep> steps;
    for (int peer = 0; peer < cluster.size(); ++peer) {
      if (rank == root && peer != root) steps.push_back({Action::kSend, peer, {block}});
    }
    if (rank != root) steps.push_back({Action::kReceive, root, {block}});
    return start(rank, std::make_shared<const Plan>("broadcast(" + std::to_string(root) + ")", "w",
                                                    std::vector<Phase>{{1, steps}}, 0, Reducer{}));
  }

  std::deque<Call> calls;
  Cluster cluster;  // last, since it finishes the calls
};

TEST_CASE("two roots that both return are told by their next collective") {
  for_each_seed(50, [](Dice& dice) {
    const int size = 2 + dice.below(4);
    Plans plans(size, dice);
    for (int rank = 0; rank < size; ++rank) plans.broadcast(rank, rank == 1 ? 1 : 0);
    if (dice.one_in(2)) plans.cluster.settle();
    std::vector<const Call*> next;
    for (int rank = 0; rank < size; ++rank) next.push_back(&plans.ring(rank));
    plans.cluster.settle();
    for (const Call* call : next) {
      REQUIRE(call->outcome == Outcome::kMismatch);
      CHECK(call->detail.find("rank 1 called broadcast(1)") != Text::npos);
      CHECK(call->detail.find("called broadcast(0)") != Text::npos);
    }
  });
}

TEST_CASE("a timeout names the ranks that never entered, and those that do not answer") {
  Dice dice(1);
  Plans plans(6, dice);
  Call& first = plans.ring(0);
  for (const int rank : {3, 5}) plans.ring(rank);
  plans.cluster.withdraw(0, first, Outcome::kTimedOut);
  plans.cluster.settle(4);
  REQUIRE_FALSE(first.finished());
  for (int looks = 0; looks < 2; ++looks) plans.cluster.do_chores(0);
  plans.cluster.settle(4);
  for (const Call& call : plans.calls) {
    CHECK(call.outcome == Outcome::kTimedOut);
    CHECK(ByteView(call.detail) ==
          "rank 0 timed out in ring(), waiting for rank 1 and rank 2, which never entered it, and "
          "for rank 4, which did not answer and may be stopped");
  }
}

}  // namespace
}  // namespace tw::test
