// What a waiter with nothing to do does next: poll again, yield its core, or sleep.
// Guarded by the engine's lock.
#pragma once

#include <algorithm>

#include "os/clock.hpp"

namespace tw {

class Backoff {
 public:
  enum class Step : uint8_t { kPoll, kYield, kSleep };
  static constexpr int kMostMates = 4;  // or other work's time slice would go unnoticed

  // The host has more ranks than cores.
  void set_crowded(bool crowded) { crowded_ = crowded; }
  // How many other ranks are busy on this core. Each takes its turn when this one yields.
  void set_core_mates(int mates) { turns_ = crowded_ ? 1 + std::min(mates, kMostMates) : 1; }
  // Whether polling would only hold up a peer that needs this core.
  bool gives_way() const { return crowded_ || shared_yields_ > 0; }

  // With `mates_wait_too`, the ranks on this core would only yield it straight back.
  Step next(int64_t now, int64_t idle_ns, bool mates_wait_too) const {
    if (idle_ns < (!gives_way() ? kPolling : mates_wait_too ? kPollingAmongMates : 0))
      return Step::kPoll;
    // Waking up is the scheduler's chance to move this thread to a free core.
    if (now < no_yields_until_ || shared_yields_ >= kSharedYieldsPerSleep) return Step::kSleep;
    return idle_ns < (patient_ ? turns_ * kPatient : kImpatient) ? Step::kYield : Step::kSleep;
  }

  // A core that comes back after a moment was used by a peer that waits in turn. One that stays
  // away went to other work for a whole time slice, which a sleeper would have cut short.
  void yielded(int64_t began, int64_t now) {
    const int64_t away_ns = now - began;
    const bool shared = !crowded_ && away_ns > kAwayForNobody && away_ns < kAwayForOtherWork;
    shared_yields_ = shared ? shared_yields_ + 1 : 0;
    if (away_ns < turns_ * kAwayForOtherWork) return;
    // Once may be chance.
    if (began - std::max(slow_yield_ns_, no_yields_until_) < kSlowYieldsApart) {
      no_yields_until_ = now + std::min(16 * away_ns, kLongestWithoutYields);
    }
    slow_yield_ns_ = now;
  }

  void slept(int64_t idle_ns) {
    patient_ = idle_ns < 2 * turns_ * kPatient;
    shared_yields_ = std::min(shared_yields_, 1);
  }

 private:
  static constexpr int64_t kPolling = 30 * kMicrosecond;
  static constexpr int64_t kPollingAmongMates = 10 * kMicrosecond;
  static constexpr int64_t kImpatient = 60 * kMicrosecond;
  static constexpr int64_t kPatient = kMillisecond;
  static constexpr int64_t kAwayForNobody = 2 * kMicrosecond;
  static constexpr int64_t kAwayForOtherWork = 500 * kMicrosecond;
  static constexpr int64_t kSlowYieldsApart = 2 * kMillisecond;
  static constexpr int64_t kLongestWithoutYields = 100 * kMillisecond;
  static constexpr int kSharedYieldsPerSleep = 16;

  bool crowded_ = false;
  int64_t turns_ = 1;
  bool patient_ = true;    // the last long wait ended soon enough that spinning would have paid
  int shared_yields_ = 0;  // in a row
  int64_t slow_yield_ns_ = 0;
  int64_t no_yields_until_ = 0;
};

}  // namespace tw
