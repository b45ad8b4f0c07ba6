// Whether data comes sooner through the link's cells or by another route. It times both, for each
// size and for two sorts of transfer. Guarded by the engine's lock.
#pragma once

#include <bit>

#include "link/local_peer.hpp"
#include "os/chooser.hpp"
#include "os/clock.hpp"

namespace tw {

class RouteTuner {
 public:
  // Until there are timings, what is at most `streamed_at_first` streams.
  RouteTuner(size_t smallest, size_t streamed_at_first) : smallest_(smallest) {
    for (size_t index = 0; index < kinds_.size(); ++index) {
      const bool streams = smallest << index / 2 < streamed_at_first;
      kinds_[index].routes = Routes(streams ? kStreamed : kDirect);
    }
  }

  uint8_t kind_of(size_t nbytes, bool sort) const {
    const size_t size = std::bit_width((nbytes - 1) / (2 * smallest_));
    return static_cast<uint8_t>(2 * std::min(size, kSizes - 1) + (sort ? 1 : 0));
  }
  RouteTrial begin(size_t nbytes, bool sort) {
    const uint8_t index = kind_of(nbytes, sort);
    Kind& kind = kinds_[index];
    if (kind.landed.began_ns != 0) judge(kind);
    const Choice choice = kind.routes.next();
    return {choice.way == kStreamed, index, choice.is_timed ? now_ns() : 0};
  }
  void end(const RouteTrial& trial, size_t nbytes) {
    Kind& kind = kinds_[trial.kind];
    kind.landed = trial;
    kind.took_ns = now_ns() - trial.began_ns;
    kind.kibibytes = static_cast<int64_t>(nbytes / 1024 + 1);
  }

 private:
  using Routes = Chooser<2, 3, 3, 512>;
  static constexpr uint8_t kDirect = 0;
  static constexpr uint8_t kStreamed = 1;
  static constexpr size_t kSizes = 11;         // each twice the last
  static constexpr int64_t kLongestCycle = 4;  // in transfers' times
  static constexpr int64_t kCachedKibibytes = 8 << 10;

  struct Kind {
    Routes routes;
    RouteTrial landed;  // and not yet judged
    int64_t took_ns = 0;
    int64_t kibibytes = 0;
  };

  // A route also decides whose cache the data is in, and when its sender is free. So in a tight
  // loop over data that fits a cache, the time until the next such transfer counts.
  static void judge(Kind& kind) {
    const int64_t cycle_ns = now_ns() - std::exchange(kind.landed.began_ns, 0);
    const int64_t longest_ns =
        kind.took_ns * (kind.kibibytes < kCachedKibibytes ? kLongestCycle : 1);
    const int64_t cost = std::min(cycle_ns, longest_ns) * 1024 / kind.kibibytes;
    kind.routes.note(kind.landed.streams ? kStreamed : kDirect, cost);
  }

  size_t smallest_;
  std::array<Kind, 2 * kSizes> kinds_;
};

}  // namespace tw
