// Collectives whose data goes through areas, in two groups that compete for them, under random
// timing and one fault. Each is right or fails with the right cause, none hangs, and every unit is
// free in the end.
#include "cluster.hpp"

namespace tw::test {
namespace {

class Workload {
 public:
  enum class Trouble : uint8_t {
    kNoneAndNoChores,  // which would make up for a lost wake-up
    kNone,
    kDeath,
    kTimeout,
    kInterrupt,
    kClose,
    kCut,  // the culprit ends its link to the next rank, and both run on
    kShortage,
    kOtherCall,
    kOtherSize,
    kOtherRoot,
  };

  explicit Workload(Dice& dice)
      : dice_(dice), cluster_(size_, budget_, dice, [&] { return wire(); }) {
    if (area_bytes_ > 0) cluster_.attach_areas(area_bytes_);
    choose_jobs();
    for (int rank = 0; rank < size_; ++rank) {
      callers_[rank].blocks = dice.one_in(2);
      callers_[rank].is_late = dice.one_in(3);
      prepare_parts(rank);
    }
    cluster_.settle();
  }

  // Returns how many calls failed.
  size_t run() {
    INFO("trouble ", static_cast<int>(trouble_), " at rank ", culprit_, " of ", size_);
    int strike_at = dice_.below(dice_.one_of({60, 400, 400}));
    const bool aims_at_a_loan = !dice_.one_in(3);
    int stopped = kAny;
    for (int steps = 0; steps < 500; ++steps) {
      if (aims_at_a_loan && is_lending(culprit_)) strike_at = std::min(strike_at, steps);
      if (steps == strike_at) strike();
      if (dice_.one_in(60)) stopped = dice_.below(size_ + 1);
      const int rank = dice_.below(size_);
      if (rank != stopped && !cluster_[rank].ended) step(rank);
    }
    cluster_[culprit_].shortage_odds = 0;
    finish();
    for (int rank = 0; rank < size_; ++rank) {
      if (!cluster_[rank].ended) check_the_end(rank);
    }
    return failures_;
  }

 private:
  using Shape = Job::Shape;
  struct Calls {
    std::deque<Part> parts;
    size_t started = 0;
    size_t checked = 0;
    bool has_failed = false;
  };
  struct Caller {
    std::array<Calls, 2> in_group;
    bool blocks = false;
    bool is_late = false;  // it calls in group 0 only when it has finished in group 1
  };

  Wiring wire() {
    Wiring wiring = random_wiring(dice_);
    while (is_one_host_ && !wiring.local) wiring = random_wiring(dice_);
    // Scratch memory that a peer may still write to is leaked on purpose.
    if (trouble_ == Trouble::kCut) wiring.can_copy = false;
    return wiring;
  }
  bool disagrees() const { return trouble_ >= Trouble::kOtherCall; }
  void choose_jobs() {
    const Shape last = trouble_ == Trouble::kNoneAndNoChores ? Shape::kSum : Shape::kSumAndPass;
    uint32_t id = 0;
    // A flood each way, which nearly fills the areas while a reader is late.
    const size_t piece = std::max<size_t>(area_bytes_, 16 << 10) / 8;
    for (int root = dice_.one_of({0, 2}); root < 2; ++root) {
      jobs_[0].push_back({Shape::kFanOut, ++id, root, piece, dice_.one_of<size_t>({6, 7, 7, 10})});
    }
    for (int count = 1 + dice_.below(3); count > 0; --count) {
      jobs_[1].push_back(Job::any(dice_, ++id, last));
    }
    if (trouble_ == Trouble::kOtherSize) jobs_[1][0].shape = Shape::kSum;
    if (trouble_ == Trouble::kOtherRoot) jobs_[1][0].shape = Shape::kFanOut;
    jobs_[1].push_back({Shape::kSum, ++id});  // which nobody can finish alone
  }
  Job job_of(int rank, size_t group, size_t index) const {
    Job job = jobs_[group][index];
    if (rank != culprit_ || group != 1 || index != 0) return job;
    if (trouble_ == Trouble::kOtherRoot) job.root = job.root == rank ? (rank + 1) % size_ : rank;
    if (trouble_ == Trouble::kOtherSize) job.piece += 8;
    if (trouble_ == Trouble::kOtherCall) {
      job.shape = job.shape == Shape::kFanOut ? Shape::kSum : Shape::kFanOut;
    }
    return job;
  }

  void prepare_parts(int rank) {
    for (const size_t group : {0U, 1U}) {
      for (size_t index = 0; index < jobs_[group].size(); ++index) {
        const Part& part = callers_[rank].in_group[group].parts.emplace_back(
            job_of(rank, group, index), *cluster_[rank].groups[group], rank, size_, dice_);
        // As if an earlier call had used the array, so that its first piece can be lent.
        if (part.buffers[0] == nullptr || part.buffers[0]->shared.empty() || dice_.one_in(4))
          continue;
        Posts& posts = cluster_.posts(rank);
        for (int peer = 0; peer < size_; ++peer) {
          if (posts.reaches(peer)) posts.shown.show(peer, *part.buffers[0]->shared[0].pages);
        }
      }
    }
  }
  bool is_lending(int rank) {
    Area& area = cluster_.posts(rank).area;
    return std::ranges::any_of(area.holds(), [&](const Area::Hold& hold) {
      return hold.is_lent && hold.context == cluster_[rank].groups[1]->context;
    });
  }

  bool call(int rank, size_t group) {
    Caller& caller = callers_[rank];
    Calls& calls = caller.in_group[group];
    const size_t index = calls.started;
    if (index == jobs_[group].size() || (caller.blocks && calls.checked < index)) return false;
    if (group == 0 && caller.is_late && caller.in_group[1].checked < jobs_[1].size()) return false;
    if (cluster_.try_start(rank, calls.parts[index])) ++calls.started;  // or it is called again
    return true;
  }
  void step(int rank) {
    switch (dice_.below(12)) {
      case 0:
      case 1: call(rank, dice_.below(2U)); break;
      case 2:
        if (dice_.one_in(4)) do_chores(rank);
        break;
      case 3:
      case 4:
      case 5: cluster_.advance(rank); break;
      case 6:
        if (dice_.one_in(4)) cluster_.run(rank);
        break;
      default: cluster_.poll(rank, dice_.below(size_));
    }
    take_results(rank);
  }
  void do_chores(int rank) {
    if (trouble_ != Trouble::kNoneAndNoChores) cluster_.do_chores(rank);
  }
  void strike() {
    Protocol& protocol = cluster_[culprit_].protocol;
    Calls& calls = callers_[culprit_].in_group[1];
    switch (trouble_) {
      case Trouble::kShortage: cluster_[culprit_].shortage_odds = 1 + dice_.below(4); break;
      case Trouble::kDeath: return cluster_.end(culprit_);
      case Trouble::kClose: protocol.begin_close(cluster_[culprit_].groups[1].get()); break;
      case Trouble::kCut: cluster_.cut(culprit_, (culprit_ + 1) % size_); break;
      case Trouble::kTimeout:
      case Trouble::kInterrupt:
        if (calls.checked == calls.started) break;
        protocol.withdraw(calls.parts[calls.checked], expected_at(culprit_));
        break;
      default: break;
    }
    take_results(culprit_);
  }
  // A stall takes two looks to notice, and so does the end of an inquiry.
  void finish() {
    for (int quiet_looks = 0; quiet_looks < 4;) {
      bool moved = false;
      for (int rank = 0; rank < size_; ++rank) {
        if (cluster_[rank].ended) continue;
        moved |= cluster_.run(rank);
        moved |= take_results(rank);
        for (const size_t group : {0U, 1U}) moved |= call(rank, group);
      }
      if (trouble_ == Trouble::kClose) {
        cluster_[culprit_].protocol.try_leave(cluster_[culprit_].groups[1].get());
      }
      quiet_looks = moved ? 0 : quiet_looks + 1;
      for (int rank = 0; rank < size_ && !moved; ++rank) {
        if (!cluster_[rank].ended) do_chores(rank);
      }
    }
  }

  Outcome expected_at(int rank) const {
    switch (trouble_) {
      case Trouble::kTimeout: return Outcome::kTimedOut;
      case Trouble::kInterrupt: return Outcome::kInterrupted;
      case Trouble::kShortage: return rank == culprit_ ? Outcome::kNoMemory : Outcome::kInterrupted;
      case Trouble::kClose: return rank == culprit_ ? Outcome::kClosed : Outcome::kPeerLost;
      case Trouble::kDeath:
      case Trouble::kCut: return Outcome::kPeerLost;
      default: return disagrees() ? Outcome::kMismatch : Outcome::kDone;
    }
  }
  bool take_results(int rank) {
    bool any = false;
    for (Calls& calls : callers_[rank].in_group) {
      for (; calls.checked < calls.started; ++calls.checked, any = true) {
        Part& part = calls.parts[calls.checked];
        if (!part.finished()) break;
        INFO("rank ", rank, ", ", *part.plan->call, " number ", part.number, ": ", part.detail);
        if (part.outcome == Outcome::kDone) {
          REQUIRE_FALSE(calls.has_failed);
          REQUIRE(part.is_right());
        } else {
          check_cause(rank, part);
          calls.has_failed = true;
          ++failures_;
        }
        part.overwrite();
      }
    }
    return any;
  }
  void check_cause(int rank, const Part& part) const {
    REQUIRE(part.outcome == expected_at(rank));
    if (part.outcome != Outcome::kPeerLost) return;
    const bool is_cut_off =
        trouble_ == Trouble::kCut && part.matched.peer == (culprit_ + 1) % size_;
    REQUIRE((part.matched.peer == culprit_ || is_cut_off));
  }
  void check_the_end(int rank) {
    INFO("rank ", rank);
    for (const size_t group : {0U, 1U}) {
      REQUIRE_MESSAGE(callers_[rank].in_group[group].checked == jobs_[group].size(), "it hangs");
      const std::shared_ptr<CollectiveQueue>& queue = cluster_[rank].groups[group]->collectives;
      if (queue) REQUIRE(queue->posts.of_senders.empty());
    }
    if (disagrees()) REQUIRE(callers_[rank].in_group[1].has_failed);
    // A reader that was cut off keeps its units.
    const bool has_cut = trouble_ == Trouble::kCut && rank == culprit_;
    if (area_bytes_ > 0 && !has_cut) cluster_.require_whole_area(rank);
  }

  Dice& dice_;
  int size_ = 2 + dice_.below(3);
  Trouble trouble_ = static_cast<Trouble>(dice_.below(static_cast<int>(Trouble::kOtherRoot) + 1));
  int culprit_ = dice_.below(size_);
  bool is_one_host_ = !dice_.one_in(3);
  size_t area_bytes_ = dice_.one_in(10) ? 0 : Areas::any_size(dice_);
  size_t budget_ = dice_.one_of<size_t>({0, 1 << 20});
  size_t failures_ = 0;
  std::array<std::vector<Job>, 2> jobs_;  // by group
  std::map<int, Caller> callers_;
  Cluster cluster_;  // last, since it finishes the calls
};

TEST_CASE("with posts, each collective is right or names the cause" *
          doctest::test_suite("posts")) {
  size_t failures = 0;
  for_each_seed(1500, [&](Dice& dice) { failures += Workload(dice).run(); });
  if (runs_every_seed()) CHECK(failures > 0);
}

}  // namespace
}  // namespace tw::test
