#include "protocol/staging.hpp"

namespace tw {
namespace {

// Waking the copying thread for less would cost more than the copy.
constexpr size_t kWorthWaking = size_t{256} << 10;

}  // namespace

bool Staging::holds_back(Outcome& outcome) {
  const bool done = outcome == Outcome::kDone;
  if (!failure.empty()) {
    outcome = Outcome::kDeviceFailed;
    operation->detail = failure;
  } else if (uploads && !is_held_back() && (done || arrived > 0)) {
    reached = outcome;
    const bool receives = operation->kind == Operation::Kind::kReceive;
    if (done) arrived = receives ? operation->matched_bytes : SIZE_MAX;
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
