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

  bool empty() const { return landed_.empty(); }
  bool is_busy() const { return is_brisk_ && !empty(); }

  void add(const Message& message) {
    landed_.emplace(&message, 0);
    is_brisk_ = true;
    judged_ns_ = 0;
  }
  // Once it has landed or is dropped. It need not be here.
  void remove(const Message& message) { landed_.erase(&message); }

  // Returns when to call again, or kNever.
  int64_t judge(int64_t now) {
    if (judged_ns_ == 0) judged_ns_ = now;
    if (now >= judged_ns_ + kPeriod) {
      size_t gained = 0;
      for (auto& [message, before] : landed_) {
        gained += message->fetch->progress - std::exchange(before, message->fetch->progress);
      }
      is_brisk_ = std::cmp_greater(gained, (now - std::exchange(judged_ns_, now)) / kNsPerByte);
    }
    return is_busy() ? judged_ns_ + kPeriod : kNever;
  }

 private:
  static constexpr int64_t kPeriod = 50 * kMillisecond;
  static constexpr int64_t kNsPerByte = 100;  // 10 MB/s

  SureMap<const Message*, size_t> landed_;  // as of the last judgement
  int64_t judged_ns_ = 0;
  bool is_brisk_ = false;
};

}  // namespace tw
