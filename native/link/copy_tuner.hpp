// How to fill a buffer that another core read last. Ordinary stores are best while the two cores
// share a cache; stores around the cache are several times faster when they do not. The system
// may move a process at any moment, so both kinds are timed as they are used.
#pragma once

#include <array>

#include "data/layout.hpp"
#include "os/clock.hpp"
#include "os/copy.hpp"

namespace tw {

// `reuse` is kSoonByPeer, or kLate to store around the cache.
inline void gather_for_peer(const Layout& data, size_t offset, char* to, size_t nbytes,
                            Reuse reuse) {
  if (const char* run = data.run_at(offset, nbytes)) return copy_bytes(to, run, nbytes, reuse);
  if (reuse != Reuse::kLate) return data.gather(offset, to, nbytes);
  std::array<char, 16384> relay;
  for (size_t done = 0; done < nbytes; done += relay.size()) {
    const size_t part = std::min(relay.size(), nbytes - done);
    data.gather(offset + done, relay.data(), part);
    copy_bytes(to + done, relay.data(), part, reuse);
  }
}

class CopyTuner {
 public:
  void gather(const Layout& data, size_t offset, char* to, size_t nbytes) {
    if (nbytes < kWorthTiming) return data.gather(offset, to, nbytes);
    // Going around the cache also slows the reader, so it has to win clearly.
    bool around = 2 * cached_cost_ > 3 * around_cost_;
    if (++fills_ % kFillsPerTrial == 0) around = !around;
    const int64_t began = now_ns();
    gather_for_peer(data, offset, to, nbytes, around ? Reuse::kLate : Reuse::kSoonByPeer);
    const int64_t cost = (now_ns() - began) * kCostBytes / static_cast<int64_t>(nbytes);
    int64_t& estimate = around ? around_cost_ : cached_cost_;
    estimate = (estimate + std::min(cost, 2 * estimate) + 1) / 2;  // an interruption counts little
  }

 private:
  static constexpr size_t kWorthTiming = 4096;
  static constexpr unsigned kFillsPerTrial = 61;
  static constexpr int64_t kCostBytes = 16384;

  int64_t cached_cost_ = kMicrosecond;  // for `kCostBytes`
  int64_t around_cost_ = kMicrosecond;
  unsigned fills_ = 0;
};

}  // namespace tw
