// What the core knows of `regroup`. Calls are numbered from 1 over a job's whole life. One with
// nothing to do is a barrier, which a rank enters only if it is calm. Any other fails that barrier
// and tells all that it waits, and Python then agrees on the members.
// Guarded by the engine's lock.
#pragma once

#include "protocol/address.hpp"
#include "protocol/group.hpp"

namespace tw {

// What a rank that waits in a regroup tells the others, so that none waits for it in vain.
enum class Stance : uint8_t {
  kNone,
  kWaiting,
  kSilent,  // a rank was lost, so expect nothing more from it
  kDeaf,    // nor can it take in another message
};

// A peer's part, as it has told us.
struct RegroupPart {
  uint64_t waits_in = 0;
  uint64_t passed = 0;  // the last call whose barrier it got through
  Stance stance = Stance::kNone;
  int lost = kAny;
};

struct Regrouping {
  bool is_calm() const { return !is_disturbed && !is_wanted; }
  void note_loss(int peer) {
    is_disturbed = true;
    if (lost == kAny) lost = peer;
  }

  std::shared_ptr<Group> job;  // the current membership; null for a star
  uint64_t finished = 0;
  uint64_t passed = 0;
  Stance stance = Stance::kNone;
  int lost = kAny;  // the first member that this rank or another has lost
  bool is_expelled = false;
  bool is_disturbed = false;  // by a loss or a failed collective
  bool is_wanted = false;     // by a newcomer
  // Whether a death cannot hide that a rank has passed the barrier. If it can, a second follows.
  bool passing_shows = true;
};

// Of the job's members, by their ranks in the world.
struct RegroupNews {
  SureVector<int> lost;
  SureVector<int> absent;  // with this rank, until its own collectives have ended
  SureVector<int> passed;
};

}  // namespace tw
