// Who is in the job and its groups, and who has gone. Ranks here are ranks in the world. A peer
// that has gone never returns. Guarded by the engine's lock.
#pragma once

#include "link/link.hpp"
#include "protocol/frames.hpp"
#include "protocol/intrusive_list.hpp"

namespace tw {

// A set of ranks that confuses those 64 apart, for choices that only affect speed.
class RankHints {
 public:
  void add(int rank) { bits_ |= uint64_t{1} << static_cast<unsigned>(rank) % 64; }
  bool is_part_of(RankHints other) const { return bits_ != 0 && (bits_ & ~other.bits_) == 0; }

 private:
  uint64_t bits_ = 0;
};

struct CollectiveQueue;
struct Operation;

// The counters of one peer. The last four say how received payloads travelled.
struct Traffic {
  uint64_t messages_sent = 0;
  uint64_t bytes_sent = 0;
  uint64_t messages_received = 0;
  uint64_t bytes_received = 0;
  uint64_t taken_in = 0;
  uint64_t streamed = 0;
  uint64_t copied_directly = 0;
  uint64_t copied_from_view = 0;
  uint64_t handed_off = 0;

  void count_sent(size_t nbytes) {
    ++messages_sent;
    bytes_sent += nbytes;
  }
  void count_received(size_t nbytes) {
    ++messages_received;
    bytes_received += nbytes;
  }
};

struct Peer {
  Link* link = nullptr;  // null once it has ended
  // A peer that has closed is gone, though its last offers can still be received.
  uint64_t gone_order = 0;
  bool said_goodbye = false;
  Text gone_because;
  Traffic traffic;

  bool gone() const { return gone_order != 0; }
  void send_control(FrameType type, uint32_t id, uint64_t number, ByteView body = {}) const {
    if (link == nullptr) return;
    link->write(
        {.head = bytes_of(Control{.type = type, .id = id, .number = number}), .body = body});
  }
};

// A communicator's share of the protocol. Its messages carry `context`, which is even, and its
// collectives `context + 1`. Frames may make it before this rank does; it then has no members yet.
struct Group {
  enum class State : uint8_t { kOpen, kClosing, kLeft };

  uint64_t context = 0;
  std::vector<int> members;
  std::vector<int> rank_of;  // in the group, or -1
  SureVector<int> leavers;
  State state = State::kOpen;
  IntrusiveList<Operation> pending;
  std::shared_ptr<CollectiveQueue> collectives;
  // For a `GroupQueue`. All are equal in sequence, so it is first in, first out.
  enum : uint8_t { kReadyHook, kMovedHook, kStalledHook, kInquiryHook, kRoomHook };
  std::array<Hook<Group>, 5> hooks;
  static constexpr uint64_t sequence = 0;

  Text name_of(int rank) const { return text_of("rank ", rank_of[static_cast<size_t>(rank)]); }
  bool is_idle() const { return pending.front() == nullptr; }
  bool has_left(int rank) const { return std::ranges::find(leavers, rank) != leavers.end(); }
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

struct PeerTable {
  PeerTable(int rank, int size) : rank(rank), entries(static_cast<size_t>(size)) {}

  size_t size() const { return entries.size(); }
  Peer& operator[](int peer) { return entries[static_cast<size_t>(peer)]; }
  const Peer& operator[](int peer) const { return entries[static_cast<size_t>(peer)]; }

  const std::shared_ptr<Group>& group(uint64_t context) {
    std::shared_ptr<Group>& found = groups[context & ~uint64_t{1}];
    if (!found) {
      found = std::allocate_shared<Group>(Sure<Group>());
      found->context = context & ~uint64_t{1};
      if (left_all) found->state = Group::State::kLeft;
    }
    return found;
  }
  // Whether this rank has left the group, so that nothing sent to it can ever be received.
  bool has_left(uint64_t context, int sender) const {
    if (!left_any) return false;
    const auto found = groups.find(context & ~uint64_t{1});
    // An unknown group may be one to come, or one forgotten while our own sends were in their link.
    if (found == groups.end()) return left_all || sender == rank;
    return left_all || found->second->state == Group::State::kLeft;
  }

  bool is_gone(const Group& group, int peer) const {
    return (*this)[peer].gone() || (!group.leavers.empty() && group.has_left(peer));
  }
  bool all_others_gone(const Group& group) const {
    return std::ranges::all_of(
        group.members, [&](int member) { return member == rank || is_gone(group, member); });
  }
  std::string_view why_gone(int peer) const {
    return (*this)[peer].gone() ? std::string_view((*this)[peer].gone_because)
                                : "it closed this group";
  }

  int rank;
  std::vector<Peer> entries;
  SureHashMap<uint64_t, std::shared_ptr<Group>> groups;
  uint64_t departures = 0;
  bool left_any = false;
  bool left_all = false;
};

}  // namespace tw
