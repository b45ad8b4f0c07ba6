// Rank 0 publishes while subscribers come, ask and go, with any timing and with failing
// allocations. Every version that lands is whole, stays so while it is held, and the last arrives.
#include "cluster.hpp"

namespace tw::test {
namespace {

class Broadcast {
 public:
  explicit Broadcast(Dice& dice)
      : dice_(dice),
        cluster_(kRanks, 1 << 20, dice, [&] { return random_wiring(dice); }, dice.one_in(2)) {}

  void run() {
    subscribe();
    publication_ = publishers().open(cluster_[0].groups[1], kName);
    const int odds = dice_.one_of({0, 0, 8});
    for (int rank = 0; rank < kRanks; ++rank) cluster_[rank].shortage_odds = odds;
    for (int steps = 0; steps < 400; ++steps) step();
    for (int rank = 0; rank < kRanks; ++rank) cluster_[rank].shortage_odds = 0;
    if (dice_.one_in(2)) {
      cluster_.settle();
      ask_for_the_newest();
    }
    for (int rank = 0; rank < kRanks; ++rank) {
      while (cluster_.poll(0, rank)) {
      }
    }
    publish();
    publishers().end(*publication_, Ending::kClosed, {});
    cluster_.settle();
    ask_for_the_newest();
    for (const auto& [rank, one] : subscriptions_) REQUIRE(one->notice.ending == Ending::kClosed);
    for (const auto& [version, message] : held_) check(version, *message);
    for (int rank = 0; rank < kRanks; ++rank) {
      REQUIRE_FALSE(cluster_[rank].protocol.operations.any_pending());
      REQUIRE(cluster_[rank].protocol.inbox.matcher().unexpected_count() == 0);
    }
  }

 private:
  static constexpr int kRanks = 3;
  static constexpr uint64_t kName = 7;

  Publishers& publishers() { return cluster_[0].protocol.publishers; }

  void step() {
    const int rank = dice_.below(kRanks);
    switch (dice_.below(16)) {
      case 0: return publish();
      case 1: return dice_.one_in(2) ? subscribe() : unsubscribe();
      case 2:
      case 3: return take_or_ask();
      case 4:
        return cluster_.as(0, [&](Protocol& protocol) {
          protocol.publishers.tend(0);
          protocol.publishers.take_surplus(dice_.one_in(8) ? kNever : 0);
        });
      case 5:
      case 6:
      case 7: cluster_.advance(rank); return;
      default: dice_.one_in(2) ? cluster_.poll(0, rank) : cluster_.poll(rank, 0);
    }
  }
  void publish() {
    Parcel source(Kind::kSend, *cluster_[0].groups[1], 0, 0);
    source.fill(static_cast<uint32_t>(publication_->version + 1),
                dice_.one_of<size_t>({4, 20 << 10, 200 << 10, 200 << 10}));
    const auto snapshot = std::make_shared<Snapshot>(source.value);
    Publishers::Surplus surplus;
    snapshot->fill(source.value,
                   publishers().take_spare(*publication_, snapshot->segment_bytes(), surplus));
    REQUIRE(cluster_.as(0, [&](Protocol& protocol) {
      return protocol.publishers.publish(*publication_, snapshot, 0);
    }));
  }
  void subscribe() {
    const int rank = dice_.below(kRanks);
    subscriptions_.emplace_back(
        rank, cluster_[rank].protocol.subscribers.open(cluster_[rank].groups[1], 0, kName));
  }
  void unsubscribe() {
    if (subscriptions_.size() < 2) return;
    std::swap(dice_.pick(subscriptions_), subscriptions_.back());
    cluster_.as(subscriptions_.back().first, [&](Protocol& protocol) {
      protocol.subscribers.close(*subscriptions_.back().second);
    });
    subscriptions_.pop_back();
  }
  void take_or_ask() {
    const auto& chosen = dice_.pick(subscriptions_);
    Subscription& one = *chosen.second;
    if (one.message) {
      check(one.landed, *one.message);
      held_.emplace_back(one.landed, std::move(one.message));
    } else if (one.newest > one.landed) {
      cluster_.as(chosen.first, [&](Protocol& protocol) { protocol.subscribers.ask(one); });
    }
    if (held_.size() < 3) return;
    check(held_.front().first, *held_.front().second);
    held_.pop_front();
  }
  void ask_for_the_newest() {
    publishers().tend(0);
    cluster_.settle();
    for (const auto& [rank, one] : subscriptions_) {
      if (one->newest > one->landed) cluster_[rank].protocol.subscribers.ask(*one);
      cluster_.settle();
      REQUIRE(one->landed == publication_->version);
      if (one->message) check(one->landed, *one->message);
    }
  }
  static void check(uint64_t version, const Message& message) {
    Reader reader({message.storage.layout().run_at(0, message.nbytes), message.nbytes});
    const auto id = reader.get<uint32_t>();
    REQUIRE(id == version);
    REQUIRE((reader.rest() == pattern(id, message.nbytes)));
  }

  Dice& dice_;
  Cluster cluster_;
  std::shared_ptr<Publication> publication_;
  std::vector<std::pair<int, std::shared_ptr<Subscription>>> subscriptions_;
  std::deque<std::pair<uint64_t, std::shared_ptr<Message>>> held_;
};

TEST_CASE("subscribers get whole versions, and the last") {
  for_each_seed(300, [](Dice& dice) { Broadcast(dice).run(); });
}

}  // namespace
}  // namespace tw::test
