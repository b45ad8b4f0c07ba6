// A send, a receive or a collective. Its owner keeps it in place, and keeps the memory that it
// points to alive, until `outcome` is set. Until then the engine's lock guards it.
#pragma once

#include "data/fit.hpp"
#include "data/value.hpp"
#include "protocol/message.hpp"

namespace tw {

struct Group;
struct Staging;
class Waiter;

enum class Outcome : uint8_t {
  kPending,
  kDone,
  kMismatch,
  kPeerLost,
  kTimedOut,
  kInterrupted,
  kCancelled,
  kClosed,
  kNoMemory,
  kDeviceFailed,
};

enum class Kind : uint8_t { kSend, kReceive, kCollective };

// How many of some operations have finished, and how many of those failed.
struct Tally {
  void add(Outcome outcome) {
    ++finishes;
    if (outcome != Outcome::kDone) ++failures;
  }

  uint64_t finishes = 0;
  uint64_t failures = 0;
};

struct Operation {
  enum HookIndex : int { kPostedHook, kPendingHook, kGroupHook, kPairedHook };

  explicit Operation(Kind kind) : kind(kind) {}
  ~Operation() {
    if (arrangement && peer_may_write && !arrangement->plain.empty())
      std::ignore = arrangement.release();
  }

  bool finished() const { return outcome.load(std::memory_order_acquire) != Outcome::kPending; }
  bool belongs_to_collective() const {
    return kind != Kind::kCollective && address.context % 2 == 1;
  }
  bool belongs_to_publication() const { return address.context == kPublicationContext; }
  bool allocates() const { return value.description.empty(); }
  const Layout& buffer() const { return arrangement ? arrangement->layout : value.layout; }

  // What is asked.
  Kind kind;
  Fit fit = Fit::kExact;
  bool discards_misfit = false;
  bool gives_away = false;
  bool detached = false;       // no call is blocked on it; `take_finished` hands it over
  bool ends_at_close = false;  // though it is detached
  bool watched = false;
  bool unwanted = false;  // a receive that is cancelled, should it lose its message
  void* owner = nullptr;  // of a detached one, for whoever takes it from the operation table
  SureVector<Operation*>* ends_in = nullptr;  // instead, if the protocol itself owns it
  Group* group = nullptr;
  Staging* staging = nullptr;  // if it has arrays on a device, until it finishes
  Address address;
  Value value;  // empty for a receive that allocates

  // While it runs.
  uint64_t sequence = 0;
  int64_t started_ns = 0;          // only when tracing
  const Waiter* waiter = nullptr;  // belongs to the binding
  Tally* tally = nullptr;          // of a wait for many, which wants to hear of its own only
  uint32_t transfer_id = 0;
  std::unique_ptr<Arrangement> arrangement;
  std::array<Hook<Operation>, 4> hooks;

  // How it ended.
  std::atomic<Outcome> outcome = Outcome::kPending;
  bool wrote_partly = false;
  bool peer_may_write = false;  // its memory must never be freed
  uint64_t finish_order = 0;
  Address matched;  // the message that a receive met, or in `peer` the rank that was lost
  size_t matched_bytes = 0;
  uint64_t matched_sequence = 0;
  SmallVector<char, 40, Need::kSure> matched_description;  // of a tree, just its first byte
  std::unique_ptr<Message> message;                        // of a receive that allocates
  Text detail;
};

using Operations = SureVector<Operation*>;

}  // namespace tw
