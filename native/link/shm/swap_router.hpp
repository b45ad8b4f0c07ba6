// Whether two ranks swap a collective's data through their link's cells or through their areas.
// Cells win where storing to a line that the other core has read is dear, but only if both ranks
// use them. So one rank times the routes, and the other does as it did. Guarded by the engine's
// lock.
#pragma once

#include "link/shm/route_tuner.hpp"

namespace tw {

class SwapRouter {
 public:
  SwapRouter(bool leads, bool has_cells)
      : tuner_(kSmallestSwap, SIZE_MAX), leads_(leads), has_cells_(has_cells) {}

  RouteTrial begin(size_t nbytes, bool reduces) {
    if (!has_cells_) return {};
    if (leads_) return tuner_.begin(nbytes, reduces);
    const uint8_t kind = tuner_.kind_of(nbytes, reduces);
    return {.streams = (leader_streams_ >> kind & 1) != 0, .kind = kind};
  }
  void note_peers_route(RouteTrial& trial, bool streams) {
    if (leads_ || !has_cells_) return;
    trial.streams = streams;
    leader_streams_ = (leader_streams_ & ~(1U << trial.kind)) | (streams ? 1U << trial.kind : 0);
  }
  void end(const RouteTrial& trial, size_t nbytes) { tuner_.end(trial, nbytes); }

 private:
  RouteTuner tuner_;
  bool leads_;
  bool has_cells_;
  uint32_t leader_streams_ = UINT32_MAX;  // a bit for each kind
};

}  // namespace tw
