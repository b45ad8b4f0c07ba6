// What two ranks on one host can do besides passing frames. The engine's lock guards our side, and
// the two sides share only the atomics of the slots and receipts.
#pragma once

#include <optional>

#include "data/layout.hpp"
#include "os/descriptor.hpp"

namespace tw {

// The fate of one offer, in shared memory. Either side settles it with one compare-and-swap, so
// neither needs the other's help. The sender owns the slot; the transfer's id guards its reuse.
class OfferSlot {
 public:
  void offer(uint32_t id) { state_.store(state(id, kOffered), std::memory_order_release); }
  bool withdraw(uint32_t id) { return settle(id, 0); }
  // The sender's memory is the user's again, whether or not the transfer was finished.
  void vacate() { state_.store(0); }

  bool is_offered(uint32_t id) const { return state_.load() == state(id, kOffered); }
  bool claim(uint32_t id) { return settle(id, state(id, kClaimed)); }
  bool is_claimed(uint32_t id) const {
    std::atomic_thread_fence(std::memory_order_acquire);  // vouches for the reads before it
    return state_.load() == state(id, kClaimed);
  }

  // In a direct copy the two sides take pieces from opposite ends until they meet.
  void deal(uint32_t pieces) { untaken_.store(uint64_t{pieces} << 32, std::memory_order_release); }
  std::optional<uint32_t> take_piece(bool from_front) {
    uint64_t range = untaken_.load();
    for (;;) {
      const auto begin = static_cast<uint32_t>(range);
      const auto end = static_cast<uint32_t>(range >> 32);
      if (begin >= end) return std::nullopt;
      const uint64_t rest = from_front ? range + 1 : range - (uint64_t{1} << 32);
      if (untaken_.compare_exchange_weak(range, rest)) return from_front ? begin : end - 1;
    }
  }
  bool has_pieces() const {
    const uint64_t range = untaken_.load();
    return static_cast<uint32_t>(range) < range >> 32;
  }
  // Stops the other side from starting on any more, and returns how many were left.
  uint32_t take_all_pieces() {
    const uint64_t range = untaken_.exchange(0);
    return static_cast<uint32_t>(range >> 32) - static_cast<uint32_t>(range);
  }

 private:
  static constexpr uint64_t kOffered = 1;
  static constexpr uint64_t kClaimed = 2;

  static uint64_t state(uint32_t id, uint64_t stage) { return uint64_t{id} << 32 | stage; }
  bool settle(uint32_t id, uint64_t outcome) {
    uint64_t expected = state(id, kOffered);
    return state_.compare_exchange_strong(expected, outcome);
  }

  std::atomic<uint64_t> state_;
  std::atomic<uint64_t> untaken_;  // end << 32 | begin
};

inline constexpr size_t kAreaUnits = 256;

// In shared memory: which of one side's posts the other has finished with, by their first unit.
//
// No notice is lost: the sender asks for one and then looks at the receipts again, and the reader
// signs and then looks for the wish. All four accesses are sequentially consistent.
class alignas(128) Receipts {
 public:
  // The reader's calls. False if the post was revoked first.
  bool sign(uint16_t unit) { return states_[unit].exchange(kSigned) != kRevoked; }
  bool take_wish_for_notice() { return wish_.load() && wish_.exchange(false); }

  // The sender's calls. True, once, if the reader has signed.
  bool collect(uint16_t unit) {
    if (states_[unit].load() != kSigned) return false;
    states_[unit].store(kOpen, std::memory_order_relaxed);
    return true;
  }
  void revoke(uint16_t unit) {
    uint8_t expected = kOpen;
    states_[unit].compare_exchange_strong(expected, kRevoked);
  }
  void ask_for_notice() {
    if (!wish_.load()) wish_.store(true);
  }

 private:
  enum : uint8_t { kOpen, kSigned, kRevoked };

  std::array<std::atomic<uint8_t>, kAreaUnits> states_;
  std::atomic<bool> wish_;
};

// Less than this is sooner posted than made into a message.
inline constexpr size_t kSmallestSwap = size_t{8} << 10;

struct RouteTrial {
  bool streams = false;
  uint8_t kind = 0;
  int64_t began_ns = 0;  // 0 unless it is timed
};

enum class Direction : bool { kPull, kPush };

class LocalPeer {
 public:
  virtual ~LocalPeer() = default;

  virtual std::span<OfferSlot> our_slots() = 0;
  virtual std::span<OfferSlot> their_slots() = 0;
  virtual Receipts& our_receipts() = 0;
  virtual Receipts& their_receipts() = 0;
  // True on exactly one side.
  virtual bool takes_front() const = 0;

  // Whether to ask for a payload through the link, given that its sender attends to it. The other
  // way is one copy: out of pages that `is_mapped`, or by cross-memory attach.
  virtual RouteTrial choose_route(size_t nbytes, bool is_mapped) = 0;
  // The payload has landed, and its trial was timed.
  virtual void end_trial(const RouteTrial& /*trial*/, size_t /*nbytes*/) {}

  // Whether a collective of just these two ranks swaps its data through the link, and not in posts.
  virtual RouteTrial choose_swap(size_t /*nbytes*/, bool /*reduces*/) { return {}; }
  // A piece has come by this route, which may change ours.
  virtual void note_peers_swap(RouteTrial& /*trial*/, bool /*streams*/) {}
  // The collective is over, and its trial was timed.
  virtual void end_swap(const RouteTrial& /*trial*/, size_t /*nbytes*/) {}

  // Cross-memory attach. `theirs` holds addresses in the peer. A refusal turns it off for good.
  virtual bool can_copy() const = 0;
  virtual bool copy(Direction direction, const Layout& ours, const Layout& theirs, size_t offset,
                    size_t nbytes) = 0;

  // Each `take` gets what one successful `pass` sent, or less at the descriptor limit.
  virtual bool pass(std::span<const int> fds) = 0;
  virtual SureVector<Descriptor> take() = 0;
};

}  // namespace tw
