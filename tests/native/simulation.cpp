// Random programs under random timing, with cancels, stops, deaths, closes and failing allocations.
// Afterwards each rank's history must be the reference matcher's.
#include <set>

#include "cluster.hpp"
#include "protocol/transfer/flow_control.hpp"
#include "reference_matcher.hpp"

namespace tw::test {
namespace {

constexpr size_t kKiB = 1024;
constexpr int64_t kFloodTag = 9;

// What the runs reached, so that the test cannot pass by doing nothing.
using Coverage = std::map<std::string, uint64_t>;

class Simulation {
 public:
  Simulation(Dice& dice, Coverage& coverage, bool has_shortages, bool serves = false)
      : dice_(dice),
        has_shortages_(has_shortages),
        serves_(serves),
        coverage_(coverage),
        copies_directly_(!dice.one_in(3)),
        cluster_(
            2 + dice.below(3), dice.one_of<size_t>({0, 100 * kKiB, 256 * kKiB * kKiB}), dice,
            [this] { return choose_wiring(); }, serves),
        states_(static_cast<size_t>(cluster_.size())) {
    for (int count = 1 + dice.below(3); count > 0; --count) {
      sizes_.push_back(dice.one_of<size_t>({0, 4, 8 * kKiB, 8 * kKiB + 4, 40 * kKiB, 130 * kKiB}));
    }
    if (dice.one_in(serves ? 12 : 40)) sizes_.push_back(4200 * kKiB);
  }

  void run() {
    if (dice_.one_in(8)) use_up_credit();
    for (int steps = 100 + dice_.below(500); steps > 0; --steps) step();
    drought_.reset();
    for (int rank = 0; rank < cluster_.size(); ++rank) cluster_[rank].shortage_odds = 0;
    if (cluster_.starved_polls > 0) ++coverage_["a link waited for memory"];
    settle();
    for (int rank = 0; rank < cluster_.size(); ++rank) check_nothing_is_stuck(rank);
    for (int rank = 0; rank < cluster_.size(); ++rank) receive_the_rest(rank);
    for (int rank = 0; rank < cluster_.size(); ++rank) {
      check_against_reference(rank);
      check_nobody_was_passed_over(rank);
      check_nothing_is_held(rank);
    }
  }

 private:
  struct State {
    std::vector<Parcel*> pending;
    std::vector<Group*> closing;  // null for the whole rank
    int stopped_for = 0;
    bool lost_its_backlog = false;
  };

  Wiring choose_wiring() {
    Wiring wiring = random_wiring(dice_);
    wiring.can_copy &= copies_directly_;
    return wiring;
  }
  State& state(int rank) { return states_[static_cast<size_t>(rank)]; }
  int any_rank() { return dice_.below(cluster_.size()); }
  size_t any_group() { return dice_.one_in(6) ? 1 : 0; }
  bool is_open(int rank, uint64_t context) {
    return !cluster_[rank].ended &&
           cluster_[rank].groups[context / 2]->state == Group::State::kOpen;
  }

  void step() {
    const int rank = any_rank();
    if (cluster_[rank].ended || state(rank).stopped_for-- > 0) return;
    if (has_shortages_) change_the_memory(rank);
    const int choice = dice_.below(100);
    if (choice < 17) {
      send(rank, dice_.one_in(2) ? 0 : any_rank(), dice_.below(tags_), dice_.pick(sizes_));
    } else if (choice < 32) {
      receive(dice_.one_in(3) && !cluster_[0].ended ? 0 : rank);
    } else if (choice < 39) {
      cancel(rank);
    } else if (choice < 80) {
      cluster_.poll(rank, any_rank());
    } else if (choice < (serves_ ? 88 : 94)) {
      cluster_.advance(rank);
    } else if (choice < 96) {
      do_chores(rank);
    } else if (choice < 98) {
      cluster_.run(rank);
    } else if (choice < 99) {
      state(rank).stopped_for = dice_.below(40);
    } else if (dice_.one_in(3)) {
      dice_.one_in(2) ? kill(rank) : begin_close(rank);
    }
    go_on_closing(rank, !copies_directly_ && dice_.one_in(20));
    collect();
  }

  void do_chores(int rank) {
    std::map<const Parcel*, uint64_t> had;
    for (const Parcel* parcel : state(rank).pending) had[parcel] = parcel->matched_sequence;
    cluster_.do_chores(rank);
    for (const auto& [parcel, sequence] : had) {
      if (serves_ && sequence != 0 && parcel->matched_sequence != sequence) {
        ++coverage_["took another sender's"];
      }
    }
  }

  void change_the_memory(int rank) {
    if (dice_.one_in(10)) cluster_[rank].shortage_odds = dice_.one_of({0, 1, 1, 2, 3, 8});
    if (drought_ && dice_.one_in(20)) drought_.reset();
    if (!drought_ && dice_.one_in(300)) drought_.emplace();
  }

  // One that is refused is freed at once, as it is on a caller's stack.
  bool start(int rank, Parcel& parcel) {
    if (cluster_.try_start(rank, parcel)) {
      state(rank).pending.push_back(&parcel);
      return true;
    }
    ++coverage_["refused for lack of memory"];
    cluster_[rank].parcels.pop_back();
    return false;
  }
  void send(int rank, int peer, int64_t tag, size_t nbytes) {
    Parcel& parcel = cluster_.prepare(rank, Kind::kSend, peer, tag, any_group());
    parcel.fill(++last_id_, nbytes, nbytes >= Storage::kLargeLeafBytes && dice_.one_in(5));
    parcel.gives_away = dice_.one_in(2);
    if (start(rank, parcel)) sends_[parcel.id] = &parcel;
    while (peer == rank && cluster_.poll(rank, rank)) {  // as the engine does
    }
  }
  void use_up_credit() {
    for (size_t sent = 0; sent < kCreditBytes; sent += 8 * kKiB) send(1, 0, kFloodTag, 8 * kKiB);
  }
  void receive(int rank) {
    const int peer = dice_.below(4) < wild_sources_ ? kAny : any_rank();
    const int64_t tag = dice_.below(4) < wild_tags_ ? kAny : dice_.below(tags_);
    Parcel& parcel = cluster_.prepare(rank, Kind::kReceive, peer, tag, any_group());
    if (dice_.below(2) < buffers_) parcel.give_buffer(dice_.pick(sizes_));
    if (dice_.one_in(8)) parcel.fit = Fit::kAtMost;
    start(rank, parcel);
  }
  void cancel(int rank) {
    if (state(rank).pending.empty()) return;
    Parcel& parcel = *dice_.pick(state(rank).pending);
    cluster_.withdraw(rank, parcel, Outcome::kCancelled);
    if (!parcel.finished() && may_give_back(rank, parcel) && dice_.one_in(2)) {
      cluster_.as(rank, [&](Protocol& protocol) { protocol.inbox.disown(parcel); });
    }
  }
  // With a later receive about, giving a message back would rightly change the order.
  bool may_give_back(int rank, const Parcel& parcel) {
    return &parcel == &cluster_[rank].parcels.back() && parcel.kind == Kind::kReceive &&
           is_open(rank, parcel.address.context);
  }
  void kill(int rank) {
    cluster_.end(rank);
    state(rank).lost_its_backlog = dice_.one_in(2);
    for (int peer = 0; state(rank).lost_its_backlog && peer < cluster_.size(); ++peer) {
      auto& records = cluster_.wire(rank, peer).records;
      records.resize(dice_.below(records.size() + 1));
    }
  }
  void begin_close(int rank) {
    Group* group = dice_.one_in(2) ? nullptr : cluster_[rank].groups[dice_.below(2U)].get();
    cluster_.as(rank, [&](Protocol& protocol) { protocol.begin_close(group); });
    state(rank).closing.push_back(group);
  }
  bool go_on_closing(int rank, bool out_of_patience) {
    return 0 < std::erase_if(state(rank).closing, [&](Group* group) {
             if (cluster_[rank].ended) return true;
             const bool drained = cluster_.as(rank, [&](Protocol& protocol) {
               return protocol.try_leave(group) && protocol.is_settled(group);
             });
             if (!drained && !out_of_patience) return false;
             cluster_.as(rank, [&](Protocol& protocol) { protocol.end_close(group); });
             if (group == nullptr) cluster_.end(rank);
             return true;
           });
  }

  void collect() {
    for (int rank = 0; rank < cluster_.size(); ++rank) {
      std::erase_if(state(rank).pending, [&](Parcel* parcel) {
        if (!parcel->finished()) return false;
        on_finished(rank, *parcel);
        return true;
      });
    }
  }
  void on_finished(int rank, Parcel& parcel) {
    const Outcome outcome = parcel.outcome;
    const bool receives = parcel.kind == Kind::kReceive;
    ++coverage_[(receives ? "receive " : "send ") + std::to_string(static_cast<int>(outcome))];
    if (outcome == Outcome::kPeerLost) {
      REQUIRE_FALSE(is_open(parcel.matched.peer, parcel.address.context));
      REQUIRE_FALSE((receives && parcel.group->takes_clients() && parcel.address.peer == kAny));
    }
    if (receives && outcome == Outcome::kDone) {
      parcel.identify();
      REQUIRE(sends_.at(parcel.id)->value.layout.nbytes() == parcel.matched_bytes);
      if (may_give_back(rank, parcel) && parcel.allocates() && dice_.one_in(10)) {
        put_back_.insert(&parcel);
        cluster_.as(
            rank, [&](Protocol& protocol) { protocol.inbox.put_back(std::move(parcel.message)); });
      } else {
        REQUIRE_MESSAGE(received_.insert(parcel.id).second, "message ", parcel.id, " came twice");
      }
    } else if (receives && !parcel.wrote_partly) {
      REQUIRE(parcel.is_blank_from(0));
    }
    if (outcome == Outcome::kMismatch)
      REQUIRE(parcel.matched_bytes != parcel.value.layout.nbytes());
    parcel.release();
  }

  void settle() {
    for (bool moved = true; std::exchange(moved, false);) {
      for (int rank = 0; rank < cluster_.size(); ++rank) moved |= go_on_closing(rank, false);
      collect();
      for (int rank = 0; rank < cluster_.size(); ++rank) moved |= cluster_.run(rank);
    }
  }

  bool took_a_message(const Parcel& parcel) const {
    return parcel.kind == Kind::kReceive && parcel.outcome == Outcome::kDone &&
           !put_back_.contains(&parcel);
  }
  // The messages to a rank that it has received, or has a right to receive.
  ReferenceMatcher due_to(int rank) {
    ReferenceMatcher reference;
    for (int sender = 0; sender < cluster_.size(); ++sender) {
      for (const Parcel& send : cluster_[sender].parcels) {
        if (send.kind != Kind::kSend || send.address.peer != rank) continue;
        const Outcome outcome = send.outcome;
        const bool arrived = received_.contains(send.id);
        if (arrived && outcome != Outcome::kDone) {
          INFO("message ", send.id, " arrived, though its send did not succeed");
          REQUIRE(
              (outcome != Outcome::kCancelled && (cluster_[sender].ended || cluster_[rank].ended)));
        }
        const bool stands = outcome == Outcome::kDone
                                ? !state(sender).lost_its_backlog
                                : outcome == Outcome::kPending && !cluster_[sender].ended;
        if (arrived || stands) {
          reference.add({send.id, {send.address.context, send.address.tag, sender}});
        }
      }
    }
    return reference;
  }

  void check_nothing_is_stuck(int rank) {
    if (cluster_[rank].ended) return;
    const ReferenceMatcher due = due_to(rank);
    for (const Parcel* parcel : state(rank).pending) {
      const Address& wanted = parcel->address;
      if (wanted.peer != kAny && wanted.peer != rank) {
        REQUIRE_MESSAGE(is_open(wanted.peer, wanted.context), "it waits for a rank that has gone");
      }
      if (parcel->kind == Kind::kSend) continue;
      REQUIRE_MESSAGE(is_open(rank, wanted.context), "a receive outlived its close");
      for (const auto& [id, from] : due.unreceived()) {
        if (received_.contains(id)) continue;
        REQUIRE_MESSAGE(!ReferenceMatcher::fits(wanted, from), "message ", id, " is not received");
      }
    }
  }

  void receive_the_rest(int rank) {
    const auto cancel_receives = [&] {
      for (Parcel* parcel : state(rank).pending) {
        if (parcel->kind == Kind::kSend) continue;
        cluster_[rank].protocol.withdraw(*parcel, Outcome::kCancelled);
        REQUIRE(parcel->finished());
      }
      collect();
    };
    for (size_t group = 0; group < 2; ++group) {
      for (bool more = is_open(rank, 2 * group); more;) {
        cancel_receives();
        Parcel& parcel = cluster_.prepare(rank, Kind::kReceive, kAny, kAny, group);
        start(rank, parcel);
        parcel.finished() ? collect() : settle();
        more = parcel.outcome == Outcome::kDone;
      }
    }
    if (!cluster_[rank].ended) cancel_receives();
    settle();
  }

  void check_against_reference(int rank) {
    ReferenceMatcher reference = due_to(rank);
    for (const Parcel& receive : in_order_posted(rank)) {
      // A rank that was killed may have matched more than it finished.
      if (receive.kind == Kind::kReceive && cluster_[rank].ended && !is_clean(receive)) return;
      // A server's close gives up a slow message, though a later receive may have had the next.
      if (receive.group->takes_clients() && receive.outcome == Outcome::kClosed &&
          receive.matched_sequence != 0) {
        return;
      }
      if (!took_a_message(receive)) continue;
      INFO("rank ", rank, ", operation ", receive.sequence);
      REQUIRE(reference.take(receive.address, receive.matched.peer).value_or(0) == receive.id);
      REQUIRE(sends_.at(receive.id)->address.tag == receive.matched.tag);
    }
    for (const auto& [id, from] : reference.unreceived()) {
      REQUIRE_MESSAGE(!is_open(rank, from.context), "message ", id, " was lost");
    }
  }
  // A server's receive that loses its sender may count as posted anew.
  std::vector<std::reference_wrapper<const Parcel>> in_order_posted(int rank) {
    std::vector<std::reference_wrapper<const Parcel>> parcels(cluster_[rank].parcels.begin(),
                                                              cluster_[rank].parcels.end());
    if (serves_) std::ranges::sort(parcels, {}, [](const Parcel& one) { return one.sequence; });
    return parcels;
  }
  static bool is_clean(const Parcel& receive) {
    return receive.finished() && receive.outcome != Outcome::kClosed;
  }

  void check_nobody_was_passed_over(int rank) {
    std::vector<const Parcel*> cancelled;
    for (const Parcel& receive : cluster_[rank].parcels) {
      // A server's may be withdrawn from a slow transfer, which later ones have passed.
      if (receive.kind != Kind::kReceive || receive.group->takes_clients()) continue;
      if (receive.outcome == Outcome::kCancelled) cancelled.push_back(&receive);
      if (!took_a_message(receive)) continue;
      for (const Parcel* earlier : cancelled) {
        if (!ReferenceMatcher::fits(earlier->address, receive.matched)) continue;
        REQUIRE_MESSAGE(earlier->finish_order < receive.finish_order, "message ", receive.id,
                        " passed a receive that was waiting for it");
      }
    }
  }

  void check_nothing_is_held(int rank) {
    Protocol& protocol = cluster_[rank].protocol;
    for (const Peer& peer : protocol.peers.entries) {
      coverage_["taken in"] += peer.traffic.taken_in;
      coverage_["streamed"] += peer.traffic.streamed;
      coverage_["copied directly"] += peer.traffic.copied_directly;
      coverage_["copied from a view"] += peer.traffic.copied_from_view;
      coverage_["handed off"] += peer.traffic.handed_off;
    }
    if (cluster_[rank].ended) return;
    REQUIRE_FALSE(protocol.operations.any_pending());
    REQUIRE(protocol.inbox.matcher().unexpected_count() == 0);
    REQUIRE(protocol.inbox.budget_used() == 0);
    REQUIRE_FALSE(protocol.inbox.fetcher().is_fetching());
    REQUIRE_FALSE(protocol.has_work());
  }

  Dice& dice_;
  bool has_shortages_;
  bool serves_;
  Coverage& coverage_;
  // A close that gives up on a direct copy leaks its target on purpose, so runs do one or the
  // other.
  bool copies_directly_;
  Cluster cluster_;
  std::vector<State> states_;
  std::optional<Drought> drought_;

  // Each run has habits of its own, which reaches more than one even mix would.
  std::vector<size_t> sizes_;
  int64_t tags_ = 1 + dice_.below(3);
  int wild_sources_ = dice_.below(5);  // in four
  int wild_tags_ = dice_.below(3);     // in four
  int buffers_ = dice_.below(3);       // in two

  uint32_t last_id_ = 0;
  std::map<uint32_t, const Parcel*> sends_;
  std::set<uint32_t> received_;
  std::set<const Parcel*> put_back_;
};

TEST_CASE("every history is one that the reference matcher allows") {
  Coverage coverage;
  for_each_seed(400, [&](Dice& dice) { Simulation(dice, coverage, false).run(); });
  if (!runs_every_seed()) return;
  // Five routes; four ends of a send, and those and a mismatch for a receive.
  CHECK(coverage.size() == 14);
  for (const auto& entry : coverage) CHECK_MESSAGE(entry.second > 0, entry.first);
}

TEST_CASE("so is every history in which allocations fail, and no peer is lost for it") {
  Coverage coverage;
  for_each_seed(400, [&](Dice& dice) { Simulation(dice, coverage, true).run(); });
  CHECK_FALSE(Reserve::is_in_use());
  if (!runs_every_seed()) return;
  // Besides those: a receive, a start and a link that found no memory.
  CHECK(coverage.size() == 17);
  for (const auto& entry : coverage) CHECK_MESSAGE(entry.second > 0, entry.first);
}

TEST_CASE("so is every history of a server, whose receives part with slow messages") {
  Coverage coverage;
  for_each_seed(400, [&](Dice& dice) { Simulation(dice, coverage, dice.one_in(4), true).run(); });
  if (runs_every_seed()) CHECK(coverage["took another sender's"] > 0);
}

}  // namespace
}  // namespace tw::test
