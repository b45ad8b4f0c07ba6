// A communicator's share of the protocol. Its members never change once it is joined, so they may
// be read without the engine's lock, which guards the rest.
#pragma once

#include <algorithm>
#include <atomic>

#include "protocol/intrusive_list.hpp"

namespace tw {

struct CollectiveQueue;
struct Operation;

// Its messages carry `context`, which is even, and its collectives `context + 1`. Frames may make
// it before this rank does; it then has no members yet.
struct Group {
  // A group that a regroup has replaced only gives out the messages that it has.
  enum class State : uint8_t { kOpen, kReplaced, kClosing, kLeft };

  uint64_t context = 0;
  std::vector<int> members;
  std::vector<int> by_world_rank;  // indices into `members`
  // A star numbers its ranks as the world does, and grows with it. Its `members` are just the
  // server and this rank.
  const std::atomic<int>* star_size = nullptr;
  int last_accepted = 0;
  int introduced_by = -1;  // the client whose frame made it, until it is joined
  SureVector<int> leavers;
  State state = State::kOpen;
  IntrusiveList<Operation> pending;
  std::shared_ptr<CollectiveQueue> collectives;
  // For a `GroupQueue`. All are equal in sequence, so it is first in, first out.
  enum : uint8_t { kReadyHook, kMovedHook, kStalledHook, kInquiryHook, kRoomHook };
  std::array<Hook<Group>, 5> hooks;
  static constexpr uint64_t sequence = 0;

  bool receives() const { return state <= State::kReplaced; }
  bool is_star() const { return star_size != nullptr; }
  bool takes_clients() const { return is_star() && members.size() == 1; }
  size_t size() const {
    return is_star() ? static_cast<size_t>(star_size->load()) : members.size();
  }
  // In the group, or -1.
  int rank_of(int peer) const {
    const auto member = [&](int rank) { return members[static_cast<size_t>(rank)]; };
    if ((static_cast<size_t>(peer) < members.size() && member(peer) == peer) || is_star()) {
      return peer;
    }
    const auto found = std::ranges::lower_bound(by_world_rank, peer, {}, member);
    return found != by_world_rank.end() && member(*found) == peer ? *found : -1;
  }
  Text name_of(int peer) const { return text_of("rank ", rank_of(peer)); }
  bool is_idle() const { return pending.front() == nullptr; }
  bool has_left(int peer) const { return std::ranges::find(leavers, peer) != leavers.end(); }
};

// Adding a group that is there already, or removing one that is not, does nothing.
template <int kHook>
class GroupQueue {
 public:
  Group* front() const { return list_.front(); }
  size_t size() const { return size_; }
  void add(Group& group) {
    if (holds(group)) return;
    list_.insert(group, kHook);
    ++size_;
  }
  void remove(Group& group) {
    if (!holds(group)) return;
    list_.remove(group, kHook);
    --size_;
  }

 private:
  static bool holds(const Group& group) { return group.hooks[kHook].next != nullptr; }

  IntrusiveList<Group> list_;
  size_t size_ = 0;
};

}  // namespace tw
