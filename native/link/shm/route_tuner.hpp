// Whether a large payload comes sooner through the link's cells, which copies it twice but on two
// cores at once, or by one copy. Its receiver times both, for each size. Guarded by the engine's
// lock.
#pragma once

#include <bit>

#include "link/local_peer.hpp"
#include "os/chooser.hpp"
#include "os/clock.hpp"

namespace tw {

class RouteTuner {
 public:
  // Until there are timings, what is at most this large streams.
  explicit RouteTuner(size_t streamed_at_first) {
    for (size_t index = 0; index < choosers_.size(); ++index) {
      choosers_[index] = Routes(kSmallest << index / 2 < streamed_at_first ? kStreamed : kDirect);
    }
  }

  RouteTrial begin(size_t nbytes, bool is_mapped) {
    const size_t size =
        std::min<size_t>(std::bit_width((nbytes - 1) / (2 * kSmallest)), kSizes - 1);
    const auto index = static_cast<uint8_t>(2 * size + (is_mapped ? 1 : 0));
    const Choice choice = choosers_[index].next();
    return {choice.way == kStreamed, index, choice.is_timed ? now_ns() : 0};
  }
  void end(const RouteTrial& trial, size_t nbytes) {
    const int64_t cost =
        (now_ns() - trial.began_ns) * 1024 / static_cast<int64_t>(nbytes / 1024 + 1);
    choosers_[trial.kind].note(trial.streams ? kStreamed : kDirect, cost);
  }

 private:
  using Routes = Chooser<2, 3, 512>;
  static constexpr uint8_t kDirect = 0;
  static constexpr uint8_t kStreamed = 1;
  static constexpr size_t kSmallest = size_t{64} << 10;
  static constexpr size_t kSizes = 11;  // each twice the last

  std::array<Routes, 2 * kSizes> choosers_;
};

}  // namespace tw
