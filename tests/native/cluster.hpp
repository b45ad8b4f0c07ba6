// Ranks that run the real protocol in one thread, over fake links.
#pragma once

#include <functional>
#include <map>
#include <numeric>

#include "data/recycler.hpp"
#include "fake_link.hpp"
#include "jobs.hpp"
#include "os/clock.hpp"
#include "parcel.hpp"
#include "protocol/protocol.hpp"

namespace tw::test {

class Cluster {
 public:
  struct Rank {
    Rank(int rank, int size, size_t budget_bytes) : protocol(rank, size, budget_bytes) {}

    Protocol protocol;
    std::vector<std::unique_ptr<FakeLink>> links;
    std::array<std::shared_ptr<Group>, 2> groups;  // each of all the ranks
    std::deque<Parcel> parcels;                    // in the order started
    bool ended = false;
    int shortage_odds = 0;  // that one of its allocations fails
  };

  // If rank 0 `serves`, it treats the others as a server does its clients.
  Cluster(int size, size_t budget_bytes, Dice& dice, const std::function<Wiring()>& choose_wiring,
          bool serves = false)
      : dice_(dice) {
    Recycler::instance().attach(size_t{64} << 20);
    std::vector<int> members(static_cast<size_t>(size));
    std::iota(members.begin(), members.end(), 0);
    std::map<std::pair<int, int>, Wiring> wirings;
    for (const int rank : members) {
      Rank& one = ranks_.emplace_back(rank, size, budget_bytes);
      const bool is_server = serves && rank == kServerRank;
      if (is_server) one.protocol.make_star({.end = Star::End::kServer});
      one.groups = {one.protocol.join(0, is_server ? std::vector{rank} : members),
                    one.protocol.join(2, members)};
      for (const int peer : members) {
        if (peer >= rank) wirings[{rank, peer}] = wirings[{peer, rank}] = choose_wiring();
        one.links.push_back(std::make_unique<FakeLink>(
            rank, peer, wire(rank, peer), wire(peer, rank), wirings[{rank, peer}], dice));
        one.protocol.peers[peer].link = one.links.back().get();
      }
    }
  }
  ~Cluster() {
    for (auto& [ends, wire] : wires_) wire.closed = true;
    for (Rank& rank : ranks_) {
      for (int peer = 0; peer < size(); ++peer) {
        if (rank.protocol.peers[peer].link != nullptr) rank.protocol.lose(peer, "the end", true);
        rank.protocol.inbox.free_orphans(peer);
      }
      rank.protocol.begin_close(nullptr);
      rank.protocol.end_close(nullptr);
    }
    Recycler::instance().detach();
  }

  int size() const { return static_cast<int>(ranks_.size()); }
  Rank& operator[](int rank) { return ranks_[static_cast<size_t>(rank)]; }
  Wire& wire(int from, int to) { return wires_[{from, to}]; }

  // Ranks whose link is local then post to each other.
  void attach_areas(size_t nbytes) {
    const Areas areas(size(), nbytes);
    area_bytes_ = nbytes;
    for (int rank = 0; rank < size(); ++rank) {
      (*this)[rank].links[static_cast<size_t>(rank)]->make_local();  // as an engine's own link is
      areas.attach_to((*this)[rank].protocol);
    }
  }
  Posts& posts(int rank) { return (*this)[rank].protocol.collectives.posts(); }
  // Takes it, so the rank can post no more.
  void require_whole_area(int rank) {
    Area& area = posts(rank).area;
    area.reclaim();
    REQUIRE(area.holds().empty());
    REQUIRE(area.take(area_bytes_).has_value());
  }

  // An operation that is not started yet.
  Parcel& prepare(int rank, Kind kind, int peer, int64_t tag, size_t group = 0) {
    return (*this)[rank].parcels.emplace_back(kind, *(*this)[rank].groups[group], peer, tag);
  }
  // Runs `action(protocol)` with as much memory as the rank has.
  template <class Action>
  auto as(int rank, Action action) {
    const int odds = (*this)[rank].shortage_odds;
    const Shortage shortage(odds, odds > 0 ? dice_.next() : 0);
    return action((*this)[rank].protocol);
  }
  // False if it was refused for lack of memory.
  bool try_start(int rank, Operation& operation) {
    try {
      as(rank, [&](Protocol& protocol) { protocol.start(operation); });
      return true;
    } catch (const std::bad_alloc&) {
      return false;
    }
  }
  Parcel& start(int rank, Parcel& parcel) {
    REQUIRE(try_start(rank, parcel));
    return parcel;
  }
  bool advance(int rank) {
    return as(rank, [](Protocol& protocol) { return protocol.advance(); });
  }
  void withdraw(int rank, Operation& operation, Outcome outcome) {
    as(rank, [&](Protocol& protocol) { protocol.withdraw(operation, outcome); });
  }

  // Reads one record.
  bool poll(int rank, int peer) {
    return as(rank, [&](Protocol& protocol) {
      try {
        return protocol.peers[peer].link != nullptr && protocol.peers[peer].link->poll(protocol);
      } catch (const LinkEnded& ended) {
        protocol.lose(peer, ended.what(), true);
        return true;
      } catch (const std::bad_alloc&) {
        ++starved_polls;
        return false;
      }
    });
  }
  // What a blocked rank does after a while.
  void do_chores(int rank) {
    now_ += kSecond;
    as(rank, [&](Protocol& protocol) {
      protocol.inbox.take_in(now_);
      protocol.inbox.relieve_receives(now_);
      protocol.collectives.watch(now_);
      protocol.collectives.posts().shown.hide_freed();
    });
  }
  // Runs one rank until it can do no more.
  bool run(int rank) {
    if ((*this)[rank].ended) return false;
    for (bool moved_before = false;; moved_before = true) {
      bool moved = advance(rank);
      for (int peer = 0; peer < size(); ++peer) moved |= poll(rank, peer);
      if (!moved) return moved_before;
    }
  }
  void settle(int stopped = kAny) {
    for (bool moved = true; std::exchange(moved, false);) {
      for (int rank = 0; rank < size(); ++rank) moved |= rank != stopped && run(rank);
    }
  }
  // The rank takes no further step, and its peers read to the end of what it wrote.
  void end(int rank) {
    (*this)[rank].ended = true;
    for (int peer = 0; peer < size(); ++peer) wire(rank, peer).closed = true;
  }
  // The rank hangs up on a peer that is still running, which finds out at the end of the wire.
  void cut(int rank, int peer) {
    (*this)[rank].protocol.lose(peer, "it was cut off", false);
    wire(rank, peer).closed = wire(peer, rank).closed = true;
  }

  uint64_t starved_polls = 0;

 private:
  Dice& dice_;
  std::map<std::pair<int, int>, Wire> wires_;
  std::deque<Rank> ranks_;
  size_t area_bytes_ = 0;
  int64_t now_ = 0;
};

inline Wiring random_wiring(Dice& dice) {
  const bool local = dice.one_in(2);
  return {.local = local,
          .can_copy = local && !dice.one_in(3),
          .slots = local ? dice.one_of<size_t>({2, 8}) : 0,
          .eager_limit = dice.one_of<size_t>({0, size_t{16} << 10, size_t{128} << 10}),
          .roomy_up_to = dice.one_of<size_t>({0, 0, size_t{64} << 10}),
          .refusal_odds = dice.one_of({0, 0, 4})};
}

}  // namespace tw::test
