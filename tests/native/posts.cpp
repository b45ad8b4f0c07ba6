// Posts at the moments that random timing seldom finds.
#include "cluster.hpp"

namespace tw::test {
namespace {

using Shape = Job::Shape;

// Ranks on one host, whose every step the test decides.
struct Host {
  static constexpr size_t kAreaBytes = 512 << 10;
  static constexpr size_t kLargestPost = kAreaBytes / 8;

  explicit Host(int size) : cluster(size, 1 << 20, dice, [] { return Wiring{.local = true}; }) {
    cluster.attach_areas(kAreaBytes);
  }

  Part& prepare(int rank, const Job& job, size_t group = 1) {
    return parts.emplace_back(job, *cluster[rank].groups[group], rank, cluster.size(), dice);
  }
  Part& start(int rank, Part& part) {
    REQUIRE(cluster.try_start(rank, part));
    return part;
  }
  Part& start(int rank, const Job& job, size_t group = 1) {
    return start(rank, prepare(rank, job, group));
  }
  // Rank 0 lends all of `pages` to rank 1.
  Part& lend(std::shared_ptr<Pages> pages, const Job& job, size_t group) {
    Part& part = prepare(0, job, group);
    job.input_of(0).copy(pages->data(), job.nbytes());
    part.value.layout.add(pages->data(), job.nbytes());
    part.value.shared.push_back({.region = 0, .pages = std::move(pages)});
    part.buffers[0] = &part.value;
    const PlanStep step{Action::kLend, 1, {Slice{.buffer = 0, .nbytes = job.nbytes()}}};
    part.plan = std::make_shared<const Plan>(*part.plan->call, "r", std::vector<Phase>{{1, {step}}},
                                             0, Reducer{});
    return start(0, part);
  }
  void let_time_pass() {
    for (int looks = 0; looks < 4; ++looks) {
      cluster.settle();
      for (int rank = 0; rank < cluster.size(); ++rank) cluster.do_chores(rank);
    }
    cluster.settle();
  }
  static void require_right(const Part& part) {
    REQUIRE_MESSAGE(part.outcome == Outcome::kDone, part.detail);
    REQUIRE(part.is_right());
  }

  Dice dice{1};
  std::deque<Part> parts;
  Cluster cluster;  // last, since it finishes the calls
};

TEST_SUITE_BEGIN("posts");

TEST_CASE("small sends return though their reader is late and the area is full") {
  Host host(2);
  constexpr uint32_t kCalls = kAreaUnits + 10;
  for (uint32_t id = 0; id < kCalls; ++id) {
    const Part& part = host.start(1, {Shape::kValues, id});
    if (!part.finished()) host.let_time_pass();
    Host::require_right(part);
  }
  for (uint32_t id = 0; id < kCalls; ++id) {
    const Part& part = host.start(0, {Shape::kValues, id});
    host.cluster.settle();
    Host::require_right(part);
  }
  host.cluster.require_whole_area(1);
}

TEST_CASE("two equal sends to one rank have a receipt each") {
  Host host(2);
  for (const int rank : {0, 1}) host.start(rank, {.shape = Shape::kSignals, .pieces = 30});
  host.cluster.settle();
  for (const int rank : {0, 1}) host.cluster.require_whole_area(rank);
}

TEST_CASE("ranks that wait for the room that each has borrowed from the other go on") {
  Host host(2);
  for (const int rank : {0, 1}) {
    // What another group leaves of the area takes one post.
    REQUIRE(host.cluster.posts(rank).area.take(7 * Host::kLargestPost).has_value());
    Part& part = host.prepare(rank, {.shape = Shape::kSumAndPass, .piece = Host::kLargestPost});
    host.start(rank, part);
  }
  host.let_time_pass();
  for (const Part& part : host.parts) Host::require_right(part);
}

TEST_CASE("a failure reaches a rank that its first witness cannot tell") {
  Host host(3);
  host.cluster.cut(2, 0);
  host.cluster.settle();
  // Rank 0 has more to send than its lead, so it waits for rank 1, and for nobody else.
  for (const int rank : {0, 1, 2}) host.start(rank, {.shape = Shape::kChain, .pieces = 10});
  host.cluster.withdraw(2, host.parts[2], Outcome::kInterrupted);
  host.let_time_pass();
  for (const Part& part : host.parts) CHECK(part.outcome == Outcome::kInterrupted);
}

TEST_CASE("a post is not read once its reader has hung up") {
  Host host(2);
  host.start(1, {Shape::kValues});
  host.cluster.settle();
  host.cluster.cut(0, 1);
  host.cluster.settle();
  Area& area = host.cluster.posts(1).area;
  REQUIRE(area.take(Host::kAreaBytes) == 0);
  std::memset(area.data(0), 0xff, Host::kAreaBytes);
  const Part& part = host.start(0, {Shape::kValues});
  host.cluster.settle();
  CHECK(part.outcome == Outcome::kPeerLost);
}

TEST_CASE("a loan that was revoked is an error, though the abort has not come yet") {
  Host host(2);
  const Job job{.shape = Shape::kFanOut, .piece = Host::kLargestPost};
  const std::shared_ptr<Pages> pages = Pages::create(job.nbytes());
  host.cluster.posts(0).shown.show(1, *pages);
  host.cluster.settle();
  Part& lender = host.lend(pages, job, 1);
  host.cluster.settle();
  REQUIRE_FALSE(lender.finished());
  host.cluster.withdraw(0, lender, Outcome::kInterrupted);
  REQUIRE(lender.finished());
  lender.overwrite();
  const Part& reader = host.start(1, job);
  host.cluster.settle();
  CHECK(reader.outcome == Outcome::kInterrupted);
  host.cluster.require_whole_area(0);
}

TEST_CASE("a reader that is cut off can trust what is in the area, but no loan") {
  Host host(2);
  const Job job{.shape = Shape::kFanOut, .piece = Host::kLargestPost};
  const Job copied{.shape = Shape::kFanOut, .id = 1};
  const std::shared_ptr<Pages> pages = Pages::create(job.nbytes());
  host.cluster.posts(0).shown.show(1, *pages);
  host.cluster.settle();
  host.start(0, copied, 0);
  Part& lender = host.lend(pages, job, 1);
  host.cluster.settle();
  host.cluster.cut(0, 1);
  host.cluster.run(0);
  REQUIRE(lender.finished());
  lender.overwrite();
  Area& area = host.cluster.posts(0).area;
  while (const auto unit = area.take(0)) std::memset(area.data(*unit), 0xff, copied.nbytes());
  const Part& of_area = host.start(1, copied, 0);
  const Part& of_loan = host.start(1, job, 1);
  host.cluster.settle();
  Host::require_right(of_area);
  CHECK(of_loan.outcome == Outcome::kPeerLost);
}

TEST_CASE("pages stay shown while any mapping of their memory is left") {
  Host host(2);
  const Job job{.shape = Shape::kFanOut, .piece = Host::kLargestPost};
  ShownPages& shown = host.cluster.posts(0).shown;
  const std::shared_ptr<Pages> pages = Pages::create(job.nbytes());
  shown.show(1, *pages);
  host.cluster.settle();
  host.lend(pages, job, 1);
  REQUIRE(shown.show(1, *Pages::adopt({dup(pages->fd()), "dup"})));
  Recycler::instance().free_segments(INT64_MAX);
  host.let_time_pass();
  host.start(1, job);
  host.cluster.settle();
  for (const Part& part : host.parts) Host::require_right(part);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tw::test
