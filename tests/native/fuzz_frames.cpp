// Rank 1's frames are damaged, repeated and dropped on their way to rank 0. That may cost rank 1
// its link, and nothing else: rank 2's messages still arrive whole and in order.
#include <set>

#include "cluster.hpp"
#include "mutation.hpp"

namespace tw::test {
namespace {

class Sabotage {
 public:
  explicit Sabotage(Dice& dice)
      : dice_(dice), cluster_(3, dice.one_of<size_t>({0, 1 << 20}), dice, [&] {
          Wiring wiring = random_wiring(dice);
          // The kernel refuses a wild address, which a fake link would follow.
          if (wiring.can_copy) wiring.refusal_odds = 1;
          return wiring;
        }) {
    if (has_collectives_) cluster_.attach_areas(Areas::any_size(dice));
    if (!dice.one_in(3)) return;
    for (const int rank : {0, 1}) {
      Protocol& protocol = cluster_[rank].protocol;
      publications_.push_back(protocol.publishers.open(cluster_[rank].groups[0], 0));
      subscriptions_.push_back(protocol.subscribers.open(cluster_[rank].groups[0], 1 - rank, 0));
    }
  }

  // Adds what the ranks objected to, to `faults`.
  void run(std::set<std::string>& faults) {
    for (int steps = 0; steps < 300 && is_linked(0, 1); ++steps) {
      const int rank = dice_.below(2);
      if (!publications_.empty() && dice_.one_in(4)) publish_or_ask(rank);
      switch (dice_.below(8)) {
        case 0: has_collectives_&& dice_.one_in(2) ? call() : send(rank, 1 - rank); break;
        case 1: receive(rank, 1 - rank); break;
        case 2: dice_.one_in(2) ? cancel(rank) : cluster_.do_chores(rank); break;
        case 3: cluster_[rank].protocol.advance(); break;
        case 4: dice_.one_in(4) ? send(2, 0) : speak_out_of_turn(); break;
        default: poll(rank, faults);
      }
    }
    cluster_.end(1);
    while (is_linked(0, 1)) poll(0, faults);
    cluster_.settle();
    for (const Parcel& parcel : cluster_[0].parcels) REQUIRE(parcel.finished());
    for (int looks = 0; looks < 2; ++looks) cluster_.do_chores(0);
    cluster_.settle();
    for (const Part& part : parts_[0]) REQUIRE(part.finished());
    for (const Parcel& sent : cluster_[2].parcels) {
      Parcel& received = cluster_.start(0, cluster_.prepare(0, Kind::kReceive, 2, kAny));
      cluster_.settle();
      REQUIRE(received.outcome == Outcome::kDone);
      received.identify();
      REQUIRE(received.id == sent.id);
    }
  }

 private:
  bool is_linked(int rank, int peer) { return cluster_[rank].protocol.peers[peer].link != nullptr; }
  size_t any_size() { return dice_.one_of<size_t>({0, 4, 9 << 10, 40 << 10, 130 << 10}); }

  void send(int rank, int peer) {
    Parcel& parcel = cluster_.prepare(rank, Kind::kSend, peer, 0);
    const size_t nbytes = any_size();
    parcel.fill(++last_id_, nbytes, nbytes >= Storage::kLargeLeafBytes && dice_.one_in(2));
    parcel.gives_away = dice_.one_in(2);
    cluster_.start(rank, parcel);
  }
  void receive(int rank, int peer) {
    Parcel& parcel = cluster_.prepare(rank, Kind::kReceive, peer, dice_.one_of({0, kAny}));
    if (dice_.one_in(2)) parcel.give_buffer(any_size());
    parcel.fit = dice_.one_of({Fit::kExact, Fit::kAtMost});
    cluster_.start(rank, parcel);
  }
  // A damaged post may give a wrong result, so these need only end.
  void call() {
    Job job = Job::any(dice_, last_id_);
    job.pieces = std::min<size_t>(job.pieces, 3);
    for (const int rank : {0, 1}) {
      Part& part = parts_[rank].emplace_back(job, *cluster_[rank].groups[1], rank, 2, dice_);
      REQUIRE(cluster_.try_start(rank, part));
    }
  }
  void publish_or_ask(int rank) {
    Protocol& protocol = cluster_[rank].protocol;
    const auto index = static_cast<size_t>(rank);
    if (dice_.one_in(2)) return protocol.subscribers.ask(*subscriptions_[index]);
    if (dice_.one_in(16))
      return protocol.publishers.end(*publications_[index], Ending::kFailed, "");
    Parcel source(Kind::kSend, *cluster_[rank].groups[0], rank, 0);
    source.fill(1, any_size());
    const auto snapshot = std::make_shared<Snapshot>(source.value);
    snapshot->fill(source.value, nullptr);
    protocol.publishers.publish(*publications_[index], snapshot, 0);
  }
  void cancel(int rank) {
    if (cluster_[rank].parcels.empty()) return;
    cluster_[rank].protocol.withdraw(dice_.pick(cluster_[rank].parcels), Outcome::kCancelled);
  }
  // A well-formed frame of any kind, about a transfer that may well exist.
  void speak_out_of_turn() {
    if (!dice_.one_in(6)) return;
    const auto type =
        static_cast<FrameType>(4 + dice_.below(static_cast<int>(FrameType::kVersion) - 3));
    if (type == FrameType::kPost) return post_out_of_turn();
    const CollectiveHead about{dice_.below(2U), dice_.below(4), dice_.below(10U)};
    cluster_[1].protocol.peers[0].send_control(type, 1 + dice_.below(last_id_ / 2 + 1),
                                               dice_.below(6U), bytes_of(about));
  }
  void post_out_of_turn() {
    const PostHead head{.place = static_cast<PostHead::Place>(dice_.below(5)),
                        .unit = dice_.one_of<uint16_t>({0, 1, kAreaUnits - 1, kAreaUnits}),
                        .context = dice_.below(6U),
                        .tag = dice_.below(3),
                        .nbytes = any_size()};
    cluster_[1].links[0]->write({.head = bytes_of(head)});
  }
  void damage_next_record() {
    auto& records = cluster_.wire(1, 0).records;
    switch (dice_.below(8)) {
      case 0: return records.push_back(records.front());
      case 1: return records.pop_front();
      case 2: return std::swap(records.front(), records.back());
      case 3: records.front().stream = dice_.below(last_id_ + 1); return;
      default: mutate(records.front().body, dice_, 100);
    }
  }
  void poll(int rank, std::set<std::string>& faults) {
    if (rank == 0 && !cluster_.wire(1, 0).records.empty() && dice_.one_in(8)) damage_next_record();
    try {
      cluster_.poll(rank, 1 - rank);
    } catch (const Malformed& fault) {
      faults.insert(fault.what());
      cluster_[rank].protocol.lose(1 - rank, fault.what(), true);
    }
  }

  Dice& dice_;
  bool has_collectives_ = dice_.one_in(3);
  std::map<int, std::deque<Part>> parts_;
  Cluster cluster_;  // after the calls, since it finishes them
  std::vector<std::shared_ptr<Publication>> publications_;
  std::vector<std::shared_ptr<Subscription>> subscriptions_;
  uint32_t last_id_ = 0;
};

TEST_CASE("damaged frames cost their sender its link and nothing else") {
  std::set<std::string> faults;
  for_each_seed(1500, [&](Dice& dice) { Sabotage(dice).run(faults); });
  if (runs_every_seed()) {
    CHECK(faults.size() >= 15);
    for (const char* fault :
         {"a post makes no sense", "a post has no data", "a post lies outside its area",
          "it saw pages that were never shown"}) {
      CHECK_MESSAGE(faults.contains(fault), fault);
    }
  }
}

}  // namespace
}  // namespace tw::test
