// Engines in one process, over real links, called from many threads. Each wait is one long slice,
// so a lost wake-up fails the test.
#include <future>
#include <numeric>

#include "engine/engine.hpp"
#include "jobs.hpp"
#include "parcel.hpp"
#include "real_links.hpp"
#include "shortage.hpp"

namespace tw::test {
namespace {

constexpr int64_t kDeadline = 50 * kSecond;  // less than the longest that an engine sleeps
constexpr size_t kLarge = size_t{4200} << 10;

enum class Path : uint8_t { kShared, kSharedNoAttach, kTcp };

struct Member {
  Parcel& start(Parcel& parcel) {
    engine->start(parcel);
    return parcel;
  }
  void wait_for(Condition is_over, bool polls = false) {
    Wait wait;
    wait.polls = polls;
    const int64_t deadline = now_ns() + kDeadline;
    if (!engine->spin(is_over)) engine->wait(is_over, wait, deadline);
    if (now_ns() >= deadline) std::abort();  // unwinding would free what is in use
  }
  Outcome finish(Parcel& parcel) {
    wait_for([&] { return parcel.finished(); });
    return parcel.outcome;
  }
  // As a blocking call does. A receive that could not be withdrawn may be back to waiting later.
  Outcome finish_or_withdraw(Parcel& parcel, int64_t timeout_ns) {
    Wait wait;
    while (!engine->wait([&] { return parcel.finished(); }, wait, now_ns() + timeout_ns)) {
      engine->with_protocol([&](Protocol& rank) { rank.withdraw(parcel, Outcome::kTimedOut); });
      timeout_ns = kMillisecond;
    }
    return parcel.outcome;
  }
  // Without driving, as an event loop does.
  void await(Parcel& parcel) {
    const Shortage none(0);
    const auto notifier = std::make_shared<Notifier>();
    engine->watch(parcel, notifier, 7);
    pollfd wanted{.fd = notifier->fd(), .events = POLLIN, .revents = 0};
    if (poll(&wanted, 1, kDeadline / kMillisecond) != 1) std::abort();
    REQUIRE(notifier->take() == SureVector<uint64_t>{7});
    engine->with_protocol([](Protocol&) {});  // as reaping does
  }
  Engine::Undelivered close() {
    engine->with_protocol([](Protocol& rank) { rank.begin_close(nullptr); });
    wait_for([&] { return engine->is_drained(nullptr); }, true);
    return engine->end_close(nullptr);
  }

  std::shared_ptr<Engine> engine;
  std::shared_ptr<Group> group;
};

void link(Engine& one, Engine& other, Dice& dice) {
  const Path path = dice.one_of({Path::kShared, Path::kSharedNoAttach, Path::kTcp});
  auto [ours, theirs] = path == Path::kTcp ? loopback_pair() : unix_pair();
  const Descriptor memory = link_memory(dice);
  const auto attach = [&](Engine& from, Engine& to, Descriptor socket) {
    from.attach(to.rank(), path == Path::kTcp
                               ? tcp_end(to.rank(), std::move(socket))
                               : shm_end(from.rank(), to.rank(), std::move(socket), memory,
                                         to.doorbell_fd(), path == Path::kShared));
  };
  attach(one, other, std::move(ours));
  attach(other, one, std::move(theirs));
}

std::vector<Member> make_job(int size, size_t budget_bytes, Dice& dice) {
  std::vector<int> ranks(static_cast<size_t>(size));
  std::iota(ranks.begin(), ranks.end(), 0);
  std::vector<Member> job;
  for (const int rank : ranks) {
    auto engine = std::make_shared<Engine>(rank, size, budget_bytes, 64 << 20);
    for (Member& lower : job) {
      link(*lower.engine, *engine, dice);
    }
    job.push_back(
        {engine, engine->with_protocol([&](Protocol& one) { return one.join(0, ranks); })});
  }
  for (Member& member : job) member.engine->start_progress_thread(!dice.one_in(4));
  return job;
}

// Starts it and sees it through in one of the ways that a program can. False if it timed out
// or found no memory.
bool complete(Member& member, Parcel& parcel, Dice& dice) {
  if (dice.one_in(10)) std::this_thread::sleep_for(std::chrono::microseconds(dice.below(3000)));
  const int odds = Shortage::odds_for_progress_threads;
  const Shortage shortage(odds, dice.next());
  try {
    if (parcel.kind == Kind::kSend &&
        member.engine->try_eager(*member.group, parcel.address, parcel.value)) {
      return true;
    }
    member.start(parcel);
  } catch (const std::bad_alloc&) {
    return false;
  }
  switch (dice.below(4)) {
    case 0: member.await(parcel); break;
    case 1: member.finish_or_withdraw(parcel, dice.below(200) * kMicrosecond); break;
    case 2: member.engine->poll_once(); [[fallthrough]];
    default: member.finish(parcel);
  }
  const Shortage none(0);
  REQUIRE((parcel.outcome == Outcome::kDone || parcel.outcome == Outcome::kTimedOut ||
           (parcel.outcome == Outcome::kNoMemory && odds > 0)));
  return parcel.outcome == Outcome::kDone;
}

size_t size_of(uint32_t id) {
  Dice dice(id);
  return dice.one_in(40) ? kLarge : dice.one_of<size_t>({0, 4, 300, 9000, 40'000, 140'000});
}

// The messages on one tag, from one thread to another.
constexpr uint32_t kMessages = 40;

void send_all(Member& member, int peer, int tag, Dice dice) {
  for (uint32_t id = tag * kMessages, end = id + kMessages; id < end;) {
    Parcel parcel(Kind::kSend, *member.group, peer, tag);
    parcel.fill(id, size_of(id), size_of(id) > 32'768 && dice.one_in(6));
    parcel.gives_away = dice.one_in(2);
    if (complete(member, parcel, dice)) ++id;
  }
}

void receive_all(Member& member, int peer, int tag, Dice dice) {
  for (uint32_t id = tag * kMessages, end = id + kMessages; id < end;) {
    Parcel parcel(Kind::kReceive, *member.group, dice.one_of({peer, kAny}), tag);
    if (dice.one_in(2)) parcel.give_buffer(size_of(id));
    if (!complete(member, parcel, dice)) continue;
    parcel.identify();
    REQUIRE(parcel.id == id++);
  }
}

template <class... Arguments>
auto in_thread(Arguments&&... arguments) {
  return std::async(std::launch::async, std::forward<Arguments>(arguments)...);
}

void exchange_between_threads(Dice& dice, int shortage_odds) {
  std::vector<Member> job = make_job(2 + dice.below(2), dice.one_of({0U, 256U << 20}), dice);
  Shortage::odds_for_progress_threads = shortage_odds;
  std::vector<std::future<void>> threads;
  for (int tag = 1 + dice.below(6); tag > 0; --tag) {
    Member& from = dice.pick(job);
    Member& to = dice.pick(job);
    threads.push_back(
        in_thread(send_all, std::ref(from), to.engine->rank(), tag, Dice(dice.next())));
    threads.push_back(
        in_thread(receive_all, std::ref(to), from.engine->rank(), tag, Dice(dice.next())));
  }
  for (auto& thread : threads) thread.get();
  for (Member& member : job) CHECK(member.close().sends.empty());
  Shortage::odds_for_progress_threads = 0;
}

TEST_CASE("threads that wait, await and time out lose nothing" * doctest::test_suite("threads")) {
  for_each_seed(12, [](Dice& dice) { exchange_between_threads(dice, 0); });
}

TEST_CASE("nor do they when allocations fail in every thread" * doctest::test_suite("threads")) {
  const uint64_t before = Shortage::failures;
  for_each_seed(12, [](Dice& dice) { exchange_between_threads(dice, 2 + dice.below(3)); });
  CHECK(Shortage::failures > before);
}

TEST_CASE("ranks that all send first do not deadlock" * doctest::test_suite("threads")) {
  for_each_seed(6, [](Dice& dice) {
    std::vector<Member> job = make_job(3, size_t{256} << 20, dice);
    std::vector<std::future<void>> threads;
    for (int rank = 0; rank < 3; ++rank) {
      threads.push_back(in_thread([&member = job[static_cast<size_t>(rank)], rank] {
        Parcel send(Kind::kSend, *member.group, (rank + 1) % 3, 0);
        Parcel receive(Kind::kReceive, *member.group, (rank + 2) % 3, 0);
        send.fill(static_cast<uint32_t>(rank), kLarge);
        REQUIRE(member.finish(member.start(send)) == Outcome::kDone);
        REQUIRE(member.finish(member.start(receive)) == Outcome::kDone);
        receive.identify();
        CHECK(receive.id == (rank + 2) % 3);
      }));
    }
    for (auto& thread : threads) thread.get();
  });
}

void run_jobs(Member& member, Group& group, Dice jobs, Dice dice) {
  for (uint32_t id = 0; id < 30; ++id) {
    Part part(Job::any(jobs, id), group, member.engine->rank(),
              static_cast<int>(group.members.size()), dice);
    if (dice.one_in(10)) std::this_thread::sleep_for(std::chrono::microseconds(dice.below(3000)));
    member.engine->start(part);
    member.wait_for([&] { return part.finished(); });
    member.engine->with_protocol([](Protocol&) {});  // as reaping does
    REQUIRE(part.outcome == Outcome::kDone);
    REQUIRE(part.is_right());
    part.overwrite();
  }
}

TEST_CASE("the collectives of two groups share the areas" * doctest::test_suite("threads")) {
  for_each_seed(6, [](Dice& dice) {
    std::vector<Member> job = make_job(2 + dice.below(2), dice.one_of({0U, 256U << 20}), dice);
    const Areas areas(static_cast<int>(job.size()), Areas::any_size(dice));
    for (Member& member : job) {
      member.engine->with_protocol([&](Protocol& rank) { areas.attach_to(rank); });
    }
    std::vector<std::future<void>> threads;
    for (const uint64_t context : {2U, 4U}) {
      const Dice jobs(dice.next());
      for (Member& member : job) {
        Group& group = *member.engine->with_protocol(
            [&](Protocol& rank) { return rank.join(context, member.group->members); });
        threads.push_back(
            in_thread(run_jobs, std::ref(member), std::ref(group), jobs, Dice(dice.next())));
      }
    }
    for (auto& thread : threads) thread.get();
    for (Member& member : job) CHECK(member.close().sends.empty());
  });
}

TEST_CASE("a close ends the calls of every thread on both sides" * doctest::test_suite("threads")) {
  for_each_seed(20, [](Dice& dice) {
    std::vector<Member> job = make_job(2, 0, dice);
    const auto block = [&](int rank, Kind kind) {
      Member& member = job[static_cast<size_t>(rank)];
      Parcel parcel(kind, *member.group, 1 - rank, kind == Kind::kSend ? 1 : 2);
      if (kind == Kind::kSend) parcel.fill(1, kLarge);
      return member.finish(member.start(parcel));
    };
    std::array<std::vector<std::future<Outcome>>, 2> calls;
    for (const int rank : {0, 1}) {
      for (const Kind kind : {Kind::kSend, Kind::kReceive, Kind::kReceive}) {
        calls[static_cast<size_t>(rank)].push_back(in_thread(block, rank, kind));
      }
    }
    std::this_thread::sleep_for(std::chrono::microseconds(dice.below(5000)));
    auto second_closer = in_thread([&] { return job[0].close(); });
    CHECK(job[0].close().sends.empty());
    CHECK(second_closer.get().sends.empty());
    for (auto& call : calls[0]) CHECK(call.get() == Outcome::kClosed);
    for (auto& call : calls[1]) CHECK(call.get() == Outcome::kPeerLost);
  });
}

}  // namespace
}  // namespace tw::test
