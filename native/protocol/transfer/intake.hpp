// The large messages that a server's receives have begun outside its budget, and whether they are
// still landing briskly. While they are, beginning more would gain no time and only take memory.
// Guarded by the engine's lock.
#pragma once

#include "os/clock.hpp"
#include "protocol/transfer/flow_control.hpp"

namespace tw {

class Intake {
 public:
  static bool would_join(const Message& message) {
    return message.stage == Message::Stage::kOffered && message.nbytes > kCreditBytes;
  }

  bool empty() const { return paces_.empty(); }
  bool is_busy() const { return brisk_ > 0; }

  void add(const Message& message) { brisk_ += paces_.emplace(&message, Pace()).second ? 1 : 0; }
  // Once it has landed or is dropped. It need not be here.
  void remove(const Message& message) {
    const auto removed = paces_.extract(&message);
    if (removed && removed.mapped().is_brisk) --brisk_;
  }

  // Returns when to call again, or kNever.
  int64_t judge(int64_t now) {
    int64_t due = kNever;
    brisk_ = 0;
    for (auto& [message, pace] : paces_) {
      if (pace.judged_ns == 0) pace.judged_ns = now;
      if (now >= pace.judged_ns + kPeriod) {
        const size_t progress = message->fetch->progress;
        const size_t gained = progress - std::exchange(pace.progress, progress);
        const int64_t elapsed_ns = now - std::exchange(pace.judged_ns, now);
        // They share the link, so each is held to its share of the rate.
        pace.is_brisk = std::cmp_greater(gained * paces_.size(), elapsed_ns / kNsPerByte);
      }
      if (!pace.is_brisk) continue;
      ++brisk_;
      due = std::min(due, pace.judged_ns + kPeriod);
    }
    return due;
  }

 private:
  static constexpr int64_t kPeriod = 50 * kMillisecond;
  static constexpr int64_t kNsPerByte = 100;  // 10 MB/s

  // As of its last judgement.
  struct Pace {
    int64_t judged_ns = 0;
    size_t progress = 0;
    bool is_brisk = true;
  };

  SureMap<const Message*, Pace> paces_;
  size_t brisk_ = 0;
};

}  // namespace tw
