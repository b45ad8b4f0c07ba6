#include "protocol/staging.hpp"

namespace tw {

// Waking the copying thread for less would cost more than the copy.
constexpr size_t kWorthWaking = size_t{256} << 10;

void Staging::enter(Stage next) {
  if (next == Stage::kRunning && operation->kind == Kind::kCollective) group = operation->group;
  stage = next;
  wake();
}

bool Staging::holds_back(Outcome& outcome) {
  const bool done = outcome == Outcome::kDone;
  const Kind kind = operation->kind;
  const bool copier_has_work = kind == Kind::kCollective ? done : uploads && (done || arrived > 0);
  if (!failure.empty()) {
    outcome = Outcome::kDeviceFailed;
    operation->detail = failure;
  } else if (copier_has_work && !is_held_back()) {
    reached = outcome;
    if (done) arrived = kind == Kind::kReceive ? operation->matched_bytes : kEverything;
    enter(done ? Stage::kArrived : Stage::kBroken);
    return true;
  }
  std::exchange(operation, nullptr)->staging = nullptr;
  enter(Stage::kOver);
  return false;
}

void Staging::note_arrival(size_t nbytes) {
  if (arrived.exchange(nbytes) / kWorthWaking != nbytes / kWorthWaking) wake();
}

}  // namespace tw
