// Who is in the job and its groups, and who has gone. Ranks here are ranks in the world. A peer
// that has gone never returns. Guarded by the engine's lock.
#pragma once

#include "link/link.hpp"
#include "protocol/frames.hpp"
#include "protocol/group.hpp"
#include "protocol/peer_slots.hpp"
#include "protocol/regrouping.hpp"
#include "protocol/star.hpp"

namespace tw {

// A set of ranks that confuses those 64 apart, for choices that only affect speed.
class RankHints {
 public:
  void add(int rank) { bits_ |= uint64_t{1} << static_cast<unsigned>(rank) % 64; }
  bool is_part_of(RankHints other) const { return bits_ != 0 && (bits_ & ~other.bits_) == 0; }

 private:
  uint64_t bits_ = 0;
};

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
  void add(const Traffic& other) {
    for (const auto& [name, counter] : kCounters) this->*counter += other.*counter;
  }

  static constexpr std::array<std::pair<const char*, uint64_t Traffic::*>, 9> kCounters{{
      {"messages_sent", &Traffic::messages_sent},
      {"bytes_sent", &Traffic::bytes_sent},
      {"messages_received", &Traffic::messages_received},
      {"bytes_received", &Traffic::bytes_received},
      {"taken_in", &Traffic::taken_in},
      {"streamed", &Traffic::streamed},
      {"copied_directly", &Traffic::copied_directly},
      {"copied_from_view", &Traffic::copied_from_view},
      {"handed_off", &Traffic::handed_off},
  }};
};

struct Peer {
  Link* link = nullptr;  // null once it has ended
  int rank = -1;         // in a vacant slot, and in that of the forgotten
  // A peer that has closed is gone, though its last offers can still be received.
  uint64_t gone_order = 0;
  bool said_goodbye = false;
  bool was_never_linked = false;  // so this rank does not know its host
  Text gone_because;
  Traffic traffic;
  size_t unjoined_groups = 0;  // that a client's frames have made
  RegroupPart regroup;

  bool gone() const { return gone_order != 0; }
  void send_control(FrameType type, uint32_t id, uint64_t number, ByteView body = {}) const {
    if (link == nullptr) return;
    link->write(
        {.head = bytes_of(Control{.type = type, .id = id, .number = number}), .body = body});
  }
};

struct PeerTable {
  // It starts with the ranks below `founders`, and this one.
  PeerTable(int rank, int founders) : rank(rank), size(founders), slots(founders), entries(slots) {
    for (int peer = 0; peer < founders; ++peer) entries[peer].rank = peer;
    entries.forgotten().gone_order = 1;
    entries.forgotten().gone_because = "it left a long time ago";
    if (rank >= founders) add(rank);
  }

  Peer& operator[](int peer) { return entries[peer]; }
  const Peer& operator[](int peer) const { return entries[peer]; }
  // If it throws std::bad_alloc, it has had no effect.
  void add(int peer) {
    slots.add(peer);
    entries[peer].rank = peer;
    size = std::max(size.load(), peer + 1);
  }
  void forget(int peer) {
    entries.forgotten().traffic.add(entries[peer].traffic);
    slots.forget(peer);
  }

  bool is_server() const { return star.end == Star::End::kServer; }
  bool is_client() const { return star.end == Star::End::kClient; }
  bool is_our_client(int peer) const { return is_server() && peer != rank; }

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
    if (context == kAdmissionContext) return left_all;
    const auto found = groups.find(context & ~uint64_t{1});
    // An unknown group may be one to come, or one forgotten while our own sends were in their link.
    if (found == groups.end()) return left_all || sender == rank;
    const Group::State state = found->second->state;
    return left_all || state == Group::State::kLeft ||
           (state == Group::State::kReplaced && context % 2 == 1);
  }

  bool is_gone(const Group& group, int peer) const {
    return (*this)[peer].gone() || (!group.leavers.empty() && group.has_left(peer));
  }
  // It has gone, or waits in a regroup that this rank has yet to call.
  bool is_silent(const Group& group, int peer) const {
    return is_gone(group, peer) || has_stance(peer, Stance::kSilent);
  }
  // A send that no call is blocked on can wait for its receive, and later ones may follow it.
  bool is_deaf(const Group& group, int peer, bool is_detached) const {
    return is_gone(group, peer) || (!is_detached && has_stance(peer, Stance::kDeaf));
  }
  bool has_stance(int peer, Stance stance) const {
    const RegroupPart& part = (*this)[peer].regroup;
    return regrouping.is_disturbed && regrouping.stance == Stance::kNone &&
           part.waits_in > regrouping.finished && part.stance >= stance;
  }
  // Whose loss to report for a peer that is silent.
  int cause_of_silence(const Group& group, int peer) const {
    const int lost = (*this)[peer].regroup.lost;
    return is_gone(group, peer) || lost == rank || group.rank_of(lost) < 0 ? peer : lost;
  }
  std::string_view why_silent(const Group& group, int peer) const {
    if (is_gone(group, peer)) return why_gone(peer);
    return has_stance(peer, Stance::kSilent) ? "it has lost a rank, and waits in regroup()"
                                             : "a rank that lost it waits in regroup()";
  }
  bool all_others_gone(const Group& group) const {
    return !group.takes_clients() && std::ranges::all_of(group.members, [&](int member) {
      return member == rank || is_gone(group, member);
    });
  }
  std::string_view why_gone(int peer) const {
    return (*this)[peer].gone() ? std::string_view((*this)[peer].gone_because)
                                : "it closed this group";
  }

  int rank;
  std::atomic<int> size;  // above every rank that it has known
  Star star;
  Regrouping regrouping;
  bool is_crowded = false;  // as a star's server has found
  PeerSlots slots;
  PerPeer<Peer> entries;
  SureHashMap<uint64_t, std::shared_ptr<Group>> groups;
  uint64_t departures = 0;
  bool left_any = false;
  bool left_all = false;
};

}  // namespace tw
