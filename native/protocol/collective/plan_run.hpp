// Steps through one collective's plan. Its transfers are ordinary sends and receives.
// Guarded by the engine's lock.
#pragma once

#include <optional>

#include "protocol/plan.hpp"
#include "protocol/transfer/point_to_point.hpp"

namespace tw {

// Whether a message with this tag was sent for the collective with `number`, or for an earlier one.
// If so, for which.
std::optional<uint64_t> sent_for(int64_t tag, uint64_t number);

class PlanRun {
 public:
  enum class State : uint8_t { kWaiting, kMoved, kFinished, kFailed };

  // Throws std::bad_alloc.
  PlanRun(PointToPoint& p2p, Collective& collective);

  // Runs until it must wait, or has computed one piece. Throws std::bad_alloc.
  State advance();
  // Whether `advance` would do anything.
  bool can_advance() const;
  // After kFailed.
  const Operation& failed_transfer() const { return *failed_; }
  // Withdraws what it can. True once no transfer is using the buffers any more.
  bool wind_down();
  // The ranks in the world that it is waiting for.
  SureVector<int> awaited() const;

 private:
  struct Transfer : Operation {
    using Operation::Operation;
    int new_buffer = -1;
  };
  struct Place {
    const Layout& layout;
    size_t offset;
  };

  bool collect();
  Place place(const Slice& slice) const;
  void describe(const PlanStep& step, Value& value) const;
  void transfer(const PlanStep& step);
  void compute(const PlanStep& step, size_t nbytes);
  void next_step();

  PointToPoint& p2p_;
  Collective& collective_;
  const Plan& plan_;
  int64_t tag_;
  std::unique_ptr<Storage> scratch_;
  SureList<Transfer> transfers_;
  const Operation* failed_ = nullptr;
  size_t phase_ = 0;
  size_t repeat_ = 0;
  size_t step_ = 0;
  size_t computed_bytes_ = 0;  // of the current step
};

}  // namespace tw
