// Blocking a Python thread: the GIL, signals, timeouts, and the exception that a failure becomes.
#pragma once

#include <optional>

#include "binding/capture.hpp"
#include "binding/endpoint.hpp"

namespace tw {

// Marks the operations that a thread is blocked on, for `tensorwire status`. The GIL guards it.
class Waiter {
 public:
  explicit Waiter(bool for_any = false) : for_any(for_any) {}
  Waiter(const Waiter&) = delete;
  Waiter& operator=(const Waiter&) = delete;
  ~Waiter() {
    for (Operation* operation : marked_) {
      if (operation->waiter == this) operation->waiter = nullptr;
    }
  }

  void mark(Operation& operation) {
    marked_.push_back(&operation);
    operation.waiter = this;
  }
  std::span<Operation* const> marked() const { return marked_; }

  const uint64_t thread = PyThread_get_thread_ident();
  const int64_t since_ns = now_ns();
  const bool for_any;  // one of its operations is enough

 private:
  SmallVector<Operation*, 2> marked_;
};

// One blocked call.
class Blocked {
 public:
  Blocked(Engine& engine, int64_t timeout_ns);

  // Waits until the condition holds (true), the time is up, or a signal handler raises.
  bool until(Condition is_over, bool polls = false);
  // The same, and the time counts for the peers of these operations.
  bool until(Condition is_over, std::span<Operation* const> awaited);
  // Waits for operations as a blocking call does: at the timeout, or when a signal handler raises,
  // they are withdrawn, and those that have committed are waited for. One
  // failure withdraws the others too. All have finished when this returns.
  void until_finished(std::span<Operation* const> operations);

  int64_t waited_ns() const { return now_ns() - wait_.since; }
  bool was_interrupted() const { return interrupt_.has_value(); }
  // Raises what a signal handler raised, if one did.
  void pass_on_interrupt();

 private:
  void check_signals();

  Engine& engine_;
  Wait wait_;
  int64_t deadline_;
  std::optional<nb::python_error> interrupt_;
};

// Tells `hold` what became of its operation, which has finished. Throws only python_error.
void settle(const Operation& operation, Hold& hold);

// Operations on the caller's stack. Make one before starting them: if an exception unwinds the
// call, they are withdrawn or waited for, so that the engine points to nothing that is gone.
class OnStack {
 public:
  // Only the first may be a receive that allocates. `hold` belongs to the last.
  OnStack(Engine& engine, std::span<Operation* const> operations, Hold& hold)
      : engine_(engine), operations_(operations), hold_(hold) {}
  OnStack(const OnStack&) = delete;
  OnStack& operator=(const OnStack&) = delete;
  ~OnStack() {
    if (!finished_) [[unlikely]] {
      unwind();
    }
  }

  // All have finished.
  void finish() {
    finished_ = true;
    settle(*operations_.back(), hold_);
  }

 private:
  void unwind() noexcept;

  Engine& engine_;
  std::span<Operation* const> operations_;
  Hold& hold_;
  bool finished_ = false;
};

// The whole of a blocking call on the caller's memory. Raises unless it succeeds.
void run_blocking(Endpoint& self, Operation& operation, Hold& hold, int64_t timeout_ns);

// "send to rank 1 on tag 0" and the like. It reads only what never changes, so it needs no lock.
std::string aim_of(const Operation& operation);

// Raises the exception for a finished operation that did not succeed.
[[noreturn]] void raise_failure(Endpoint& endpoint, const Operation& operation, int64_t timeout_ns);
// Raises TimeoutError for a wait on an operation that goes on.
[[noreturn]] void raise_still_pending(Endpoint& endpoint, const Operation& operation,
                                      int64_t timeout_ns, size_t others);

void add_failure_types(nb::module_& module);

}  // namespace tw
