// Interleavings that matter for promises 1, 4 and 5, each spelled out. Rank 0 receives.
#include "cluster.hpp"

namespace tw::test {
namespace {

constexpr size_t kSmall = 8;
constexpr size_t kOffered = size_t{200} << 10;
constexpr Wiring kNetwork{};
constexpr Wiring kOneHost{.local = true, .can_copy = true, .slots = 8};

struct Scene {
  explicit Scene(Wiring wiring = kNetwork, bool serves = false)
      : cluster(3, 0, dice, [&] { return wiring; }, serves) {}

  // Its envelope has reached rank 0 when this returns.
  Parcel& send(int rank, uint32_t id, size_t nbytes, int64_t tag = 0) {
    Parcel& parcel = cluster.prepare(rank, Kind::kSend, 0, tag);
    parcel.fill(id, nbytes);
    cluster.start(rank, parcel);
    cluster.poll(0, rank);
    return parcel;
  }
  Parcel& receive(int source, size_t buffer_bytes = 0, Fit fit = Fit::kExact) {
    Parcel& parcel = cluster.prepare(0, Kind::kReceive, source, 0);
    if (buffer_bytes > 0) parcel.give_buffer(buffer_bytes);
    parcel.fit = fit;
    return cluster.start(0, parcel);
  }
  bool cancel(int rank, Parcel& parcel) {
    cluster[rank].protocol.withdraw(parcel, Outcome::kCancelled);
    return parcel.outcome == Outcome::kCancelled;
  }

  Dice dice{1};
  Cluster cluster;
};

uint32_t id_in(Parcel& receive) {
  if (receive.outcome != Outcome::kDone) return 0;
  receive.identify();
  return receive.id;
}

TEST_CASE("an offer withdrawn in flight does not reorder another sender's messages") {
  for (const int second_source : {kAny, 2}) {
    Scene scene;
    Parcel& first = scene.receive(kAny);
    Parcel& second = scene.receive(second_source);
    Parcel& offer = scene.send(1, 11, kOffered);
    scene.send(2, 21, kSmall);
    scene.send(2, 22, kSmall);
    REQUIRE(scene.cancel(1, offer));
    scene.cluster.settle();
    CHECK(id_in(first) == 21);
    CHECK(id_in(second) == 22);
  }
}

TEST_CASE("a stopped sender holds up only one of several like receives from any rank") {
  Scene scene;
  const std::array receives{&scene.receive(kAny, kOffered), &scene.receive(kAny, kOffered),
                            &scene.receive(kAny, kOffered)};
  scene.send(1, 11, kOffered);
  scene.send(2, 21, kOffered);
  scene.send(2, 22, kOffered);
  scene.cluster.settle(1);
  CHECK(id_in(*receives[0]) == 21);
  CHECK(id_in(*receives[1]) == 22);
  scene.cluster.settle();
  CHECK(id_in(*receives[2]) == 11);
}

TEST_CASE("a receive that waits only for a third rank's answer can be withdrawn") {
  Scene scene;
  Parcel& first = scene.receive(kAny);
  Parcel& second = scene.receive(2);
  scene.send(1, 11, kOffered);
  scene.send(2, 21, kSmall);
  CHECK_FALSE(scene.cancel(0, first));
  CHECK(scene.cancel(0, second));
  scene.cluster.settle();
  CHECK(id_in(first) == 11);
  CHECK(id_in(scene.receive(2)) == 21);
}

TEST_CASE("a receive whose sender dies waits again, unless that would reorder messages") {
  for (const bool overtaken : {false, true}) {
    Scene scene({.local = true, .slots = 8});
    Parcel& first = scene.receive(kAny);
    scene.send(1, 11, kOffered);
    if (overtaken) scene.receive(kAny);
    scene.send(2, 21, kSmall);
    scene.send(2, 22, kSmall);
    scene.cluster.end(1);
    scene.cluster.settle();
    CHECK(first.outcome == (overtaken ? Outcome::kPeerLost : Outcome::kDone));
    CHECK(first.matched.peer == (overtaken ? 1 : 2));
    CHECK(id_in(scene.receive(2)) == 22);
  }
}

TEST_CASE("a server's receive keeps a slow message once that sender's next has been received") {
  for (const bool takes_next : {false, true}) {
    Scene scene({.local = true, .slots = 8}, true);
    Parcel& first = scene.receive(kAny);
    scene.send(1, 11, kOffered);
    scene.receive(2);
    scene.send(2, 21, kSmall);
    if (takes_next) scene.receive(kAny, kSmall);
    scene.send(1, 12, kSmall);
    for (int times = 0; times < 2; ++times) scene.cluster.do_chores(0);
    CHECK(scene.cancel(0, first) == !takes_next);
    scene.cluster.settle();
    CHECK(id_in(takes_next ? first : scene.receive(1)) == 11);
  }
}

TEST_CASE("a server begins another large message only once those that it has begun have slowed") {
  constexpr size_t kLarge = size_t{4} << 20;
  Scene scene({.local = true, .slots = 8}, true);
  Inbox& inbox = scene.cluster[0].protocol.inbox;
  const Parcel& receive = scene.receive(kAny);
  scene.send(1, 11, kLarge);
  scene.send(2, 21, kLarge);
  for (const int64_t milliseconds : {1, 10, 40})
    inbox.relieve_receives(milliseconds * kMillisecond);
  CHECK(receive.matched.peer == 1);
  inbox.relieve_receives(kSecond);
  CHECK(receive.matched.peer == 2);
  // The stalled one does not count against the next, whatever has landed since.
  scene.cluster.settle(1);
  scene.send(2, 22, kLarge);
  CHECK(scene.receive(kAny).matched.peer == 2);
  scene.cluster.settle();
}

TEST_CASE("a close does not wait for a receive whose offer was withdrawn") {
  Scene scene;
  Parcel& receive = scene.receive(1);
  Parcel& offer = scene.send(1, 11, kOffered);
  scene.cluster[0].protocol.begin_close(nullptr);
  REQUIRE(scene.cancel(1, offer));
  scene.cluster.settle();
  CHECK(receive.outcome == Outcome::kClosed);
}

TEST_CASE("a receive whose cancel came too late takes no other message instead") {
  Scene scene;
  Parcel& receive = scene.receive(1, kOffered);
  Parcel& offer = scene.send(1, 11, kOffered);
  REQUIRE_FALSE(scene.cancel(0, receive));
  receive.unwanted = true;
  REQUIRE(scene.cancel(1, offer));
  scene.cluster.settle();
  scene.send(1, 12, kOffered);
  Parcel& next = scene.receive(1);
  scene.cluster.settle();
  CHECK(receive.outcome == Outcome::kCancelled);
  CHECK(id_in(next) == 12);
}

TEST_CASE("an empty message that had to be offered outlives its sender") {
  Scene scene;
  for (size_t sent = 0; sent < kCreditBytes; sent += 256) scene.send(1, 10, 0, 1);
  Parcel& receive = scene.receive(1);
  Parcel& offer = scene.send(1, 11, 0);
  REQUIRE_FALSE(offer.finished());
  scene.cluster.run(1);
  REQUIRE(offer.outcome == Outcome::kDone);
  scene.cluster.end(1);
  while (scene.cluster.poll(0, 1)) {
  }
  scene.cluster.settle();
  CHECK(id_in(receive) == 11);
}

TEST_CASE("a run of withdrawals leaves the receives to the messages that stand, in order") {
  constexpr uint32_t kCount = 60;
  Scene scene;
  std::vector<Parcel*> receives;
  std::vector<Parcel*> offers;
  for (uint32_t id = 1; id <= kCount; ++id) receives.push_back(&scene.receive(1));
  for (uint32_t id = 1; id <= 2 * kCount; ++id) offers.push_back(&scene.send(1, id, kOffered));
  for (Parcel* offer : offers) {
    if (offer->id % 3 != 0) REQUIRE(scene.cancel(1, *offer));
  }
  scene.cluster.settle();
  for (uint32_t index = 0; index < kCount; ++index) {
    CHECK(id_in(*receives[index]) == (index < 2 * kCount / 3 ? 3 * (index + 1) : 0));
  }
}

TEST_CASE("an offer that found no memory is taken in once there is some") {
  Dice dice(1);
  Cluster cluster(2, size_t{1} << 30, dice, [] { return kOneHost; });
  Parcel& send = cluster.prepare(1, Kind::kSend, 0, 0);
  send.fill(1, kOffered);
  cluster.start(1, send);
  cluster.settle();
  for (const int odds : {1, 0}) {
    cluster[0].shortage_odds = odds;
    for (int looks = 0; looks < 2; ++looks) cluster.do_chores(0);
    cluster.settle();
    CHECK(send.finished() == (odds == 0));
  }
}

TEST_CASE("with no heap at all, thousands of operations are still seen to their end") {
  Scene scene;
  for (uint32_t id = 1; id <= 5000; ++id) {
    scene.receive(kAny);
    Parcel& offer = scene.cluster.prepare(1, Kind::kSend, 0, 0);
    offer.fill(id, 0);
    scene.cluster.start(1, offer);
    scene.cluster.start(0, scene.cluster.prepare(0, Kind::kReceive, 2, id));
  }
  scene.cluster.settle(1);
  scene.cluster.end(1);
  scene.cluster.end(2);
  scene.cluster[0].shortage_odds = 1;
  scene.cluster.settle();
  CHECK_FALSE(scene.cluster[0].protocol.operations.any_pending());
  CHECK(Reserve::is_in_use());
}

TEST_CASE("a message to oneself that arrives after its group is forgotten is dropped") {
  Scene scene;
  scene.cluster.end(1);
  scene.cluster.end(2);
  scene.cluster.settle();
  Parcel& send = scene.cluster.prepare(0, Kind::kSend, 0, 0);
  send.fill(11, kSmall);
  scene.cluster.start(0, send);
  Protocol& protocol = scene.cluster[0].protocol;
  protocol.begin_close(send.group);
  protocol.end_close(send.group);
  scene.cluster.settle();
  CHECK(protocol.inbox.matcher().unexpected_count() == 0);
}

TEST_CASE("a receive that is freed after a close does not skip a message that the close dropped") {
  Scene scene;
  Parcel& offer = scene.send(2, 21, kOffered, 2);
  scene.send(1, 11, kSmall, 1);
  scene.send(1, 12, kOffered, 0);
  Parcel& any = scene.cluster.start(0, scene.cluster.prepare(0, Kind::kReceive, kAny, kAny));
  scene.receive(1);
  Protocol& protocol = scene.cluster[0].protocol;
  protocol.begin_close(any.group);
  REQUIRE(protocol.try_leave(any.group));
  REQUIRE(scene.cancel(2, offer));
  scene.cluster.settle();
  CHECK(any.outcome == Outcome::kClosed);
}

TEST_CASE("a receive keeps its message after a close, when another's offer is withdrawn") {
  Scene scene;
  Parcel& offer = scene.send(2, 21, kOffered);
  scene.send(1, 11, kOffered);
  Parcel& bereft = scene.receive(2);
  Parcel& receive = scene.receive(1);
  Protocol& protocol = scene.cluster[0].protocol;
  protocol.begin_close(receive.group);
  REQUIRE(protocol.try_leave(receive.group));
  REQUIRE(scene.cancel(2, offer));
  scene.cluster.settle(1);
  scene.cluster.settle();
  CHECK(bereft.outcome == Outcome::kClosed);
  CHECK(id_in(receive) == 11);
}

TEST_CASE("a direct copy fills the front of a larger buffer") {
  Scene scene(kOneHost);
  Parcel& receive = scene.receive(1, 2 * kOffered, Fit::kAtMost);
  scene.send(1, 11, kOffered);
  scene.cluster.settle();
  CHECK(id_in(receive) == 11);
}

}  // namespace
}  // namespace tw::test
