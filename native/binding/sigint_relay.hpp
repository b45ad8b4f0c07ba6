// Python runs a signal's handler only when the main thread next runs Python. While a relay exists,
// another thread can learn of a SIGINT at once. Python's own C handler still gets each one, so its
// flag and its wakeup descriptor work as ever. The GIL guards all but `await_sigint`.
#pragma once

#include <cstdint>

namespace tw {

class SigintRelay {
 public:
  // It relays nothing if SIGINT's handler is not Python's, since that one might not raise.
  SigintRelay();
  SigintRelay(const SigintRelay&) = delete;
  SigintRelay& operator=(const SigintRelay&) = delete;
  ~SigintRelay();

  bool has_fired() const;

 private:
  uint32_t count_before_;
};

// Returns after each relayed SIGINT, and may return without one. Call without the GIL.
void await_sigint();

}  // namespace tw
