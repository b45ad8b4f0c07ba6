// Which of several ways to do a job is fastest here and now. That depends on the processor, and on
// where the system has put the two processes, which may change at any moment. So now and then the
// way in use is timed, and then a rival. It has no lock, and may choose only among equal results.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace tw {

struct Choice {
  uint8_t way = 0;
  bool is_timed = false;  // so its cost is wanted
};

// A way's cost is a low one of `kSamples` uses, so cold starts and interruptions count little.
// The two take turns of `kTurn` uses. The longer one keeps winning, the rarer the trials, down to
// one in `kLongestRest` uses.
template <uint8_t kWays, size_t kSamples, size_t kTurn, uint32_t kLongestRest>
class Chooser {
  static_assert(kSamples % kTurn == 0);

 public:
  explicit Chooser(uint8_t first = 0) : best_(first), rival_(after(first)) {}

  Choice next() {
    if (rest_ == 0) return {.way = timed_way(), .is_timed = true};
    --rest_;
    return {.way = best_, .is_timed = false};
  }

  void note(uint8_t way, int64_t cost) {
    if (rest_ > 0 || way != timed_way()) return;  // uses may overlap
    costs_[samples_ / kTurn % 2][samples_ / (2 * kTurn) * kTurn + samples_ % kTurn] = cost;
    if (++samples_ == 2 * kSamples) decide(typical(costs_[0]), typical(costs_[1]));
  }

 private:
  static uint8_t after(uint8_t way) { return static_cast<uint8_t>((way + 1) % kWays); }
  static int64_t typical(std::array<int64_t, kSamples>& costs) {
    std::ranges::sort(costs);
    return costs[kSamples / 2 - 1];
  }
  uint8_t timed_way() const { return samples_ / kTurn % 2 == 0 ? best_ : rival_; }

  void decide(int64_t best_cost, int64_t rival_cost) {
    if (16 * rival_cost < 15 * best_cost) {
      best_ = rival_;
      last_rest_ = kSamples;
    } else {
      last_rest_ = std::min(kLongestRest, last_rest_ * (4 * rival_cost > 5 * best_cost ? 4 : 2));
    }
    rival_ = after(rival_) == best_ ? after(best_) : after(rival_);
    rest_ = last_rest_;
    samples_ = 0;
  }

  uint8_t best_;
  uint8_t rival_;
  uint32_t rest_ = kSamples;
  uint32_t last_rest_ = kSamples;
  size_t samples_ = 0;
  std::array<std::array<int64_t, kSamples>, 2> costs_{};
};

}  // namespace tw
