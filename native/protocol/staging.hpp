// An operation on arrays that are on a device. The protocol sees only their mirrors in host memory,
// and another thread copies between the two. This is where that thread and the protocol meet.
//
// A send streams as much of its payload as is `ready`, and a collective runs once all of its is.
// An operation that has written to mirrors stays pending until they have been uploaded. So does
// every collective, until the copying thread has seen those before it in its group finish.
#pragma once

#include <functional>

#include "protocol/operation.hpp"

namespace tw {

struct Staging {
  enum class Stage : uint8_t {
    kNew,      // its operation has not started
    kRunning,  // `arrived` may grow
    kArrived,  // it has succeeded, but for the upload
    kBroken,   // it has failed, but an upload may be under way
    kOver,
  };

  static constexpr size_t kEverything = SIZE_MAX;  // as a number of bytes

  bool is_held_back() const { return stage == Stage::kArrived || stage == Stage::kBroken; }
  void enter(Stage next);
  // Called instead of finishing the operation. False if it may finish now, with `outcome`.
  bool holds_back(Outcome& outcome);
  // The first `nbytes` of a receive's buffer are final.
  void note_arrival(size_t nbytes);

  std::function<void()> wake = [] {};  // tells the copying thread to look
  bool uploads = false;

  // The engine's lock guards these.
  Operation* operation = nullptr;  // while it is pending
  size_t ready = 0;
  Outcome reached = Outcome::kPending;  // while it is held back
  Text failure;                         // of the device

  std::atomic<Stage> stage = Stage::kNew;
  std::atomic<const Group*> group = nullptr;  // of a collective that has started; only compared
  std::atomic<size_t> arrived = 0;
};

}  // namespace tw
