#include "binding/waiting.hpp"

#include "binding/request.hpp"
#include "binding/status.hpp"
#include "binding/waiter.hpp"

namespace tw {
namespace {

// A signal may be delivered to another thread, which leaves this one asleep.
constexpr int64_t kSignalPeriod = 50 * kMillisecond;

nb::object explain(Endpoint& endpoint, const Operation& operation, Outcome outcome,
                   int64_t timeout_ns, size_t others) {
  const Group& group = *operation.group;
  const auto in_group = [&](int rank) {
    return rank == kAny ? kAny : group.rank_of[static_cast<size_t>(rank)];
  };
  const bool ended = outcome != Outcome::kPending;
  const bool collective = operation.kind == Operation::Kind::kCollective;
  const bool met = !collective &&
                   (outcome == Outcome::kMismatch || outcome == Outcome::kNoMemory) &&
                   !operation.matched_description.empty();
  std::string_view detail;
  if (ended) {
    detail = operation.detail;
  } else if (collective) {
    detail = *static_cast<const Collective&>(operation).plan->call;
  }
  const nb::object failure =
      hooks.failure(static_cast<int>(outcome), static_cast<int>(operation.kind),
                    collective ? kAny : in_group(operation.address.peer), operation.address.tag,
                    ended ? in_group(operation.matched.peer) : kAny, to_str(detail),
                    met ? status_of(operation) : nb::none(), operation.discards_misfit,
                    static_cast<double>(timeout_ns) / kSecond, others);
  return failure.attr("exception")(nb::handle(endpoint.object()));
}

// Under the engine's lock. An operation whose start threw is neither this nor finished.
bool is_running(const Operation* operation) {
  return operation->hooks[Operation::kPendingHook].next != nullptr;
}

}  // namespace

Blocked::Blocked(Engine& engine, int64_t timeout_ns)
    : engine_(engine), deadline_(timeout_ns == kNever ? kNever : wait_.since + timeout_ns) {}

void Blocked::check_signals() {
  if (PyErr_CheckSignals() == 0) return;
  nb::python_error error;
  if (!interrupt_) interrupt_.emplace(std::move(error));
}

void Blocked::pass_on_interrupt() {
  if (interrupt_) throw std::move(*interrupt_);
}

bool Blocked::until(Condition is_over, bool polls) {
  wait_.polls = polls;
  for (int64_t now = wait_.since; now < deadline_ && !interrupt_; now = now_ns()) {
    const int64_t slice_end = std::min(deadline_, now + kSignalPeriod);
    if (without_gil([&] { return engine_.wait(is_over, wait_, slice_end); })) return true;
    check_signals();
  }
  if (interrupt_) return false;
  engine_.catch_up();
  return engine_.with_protocol([&](Protocol&) { return is_over(); });
}

void Blocked::until_finished(std::span<Operation* const> operations) {
  Waiter waiter;
  for (Operation* operation : operations) waiter.mark(*operation);
  const auto all_finished = [&] { return std::ranges::all_of(operations, &Operation::finished); };
  const auto any_failed = [&] {
    return std::ranges::any_of(operations, [](const Operation* one) {
      return one->finished() && one->outcome != Outcome::kDone;
    });
  };
  const bool in_time = until([&] { return all_finished() || any_failed(); });
  if (in_time && all_finished()) return;
  Outcome outcome = in_time ? Outcome::kCancelled : Outcome::kTimedOut;
  if (interrupt_) outcome = Outcome::kInterrupted;
  for (;;) {
    // Again and again, since a receive returns to waiting if its sender withdraws.
    engine_.with_protocol([&](Protocol& protocol) {
      for (Operation* operation : operations) protocol.withdraw(*operation, outcome);
    });
    if (without_gil([&] { return engine_.wait(all_finished, wait_, now_ns() + kSignalPeriod); })) {
      return;
    }
    check_signals();
  }
}

void settle(const Operation& operation, Hold& hold) {
  const bool wrote = operation.kind == Operation::Kind::kCollective || operation.wrote_partly;
  try {
    if (operation.outcome == Outcome::kDone || wrote) hold.confirm();
  } catch (const std::exception&) {
    translate_exception();
    nb::python_error error;
    if (!error.matches(PyExc_MemoryError)) {
      if (operation.peer_may_write) hold.keep_for_ever();
      throw std::move(error);
    }
    // MemoryError from a call means that it did not happen, and this one did.
    error.discard_as_unraisable(nb::handle());
  }
  if (operation.peer_may_write) hold.keep_for_ever();
}

void OnStack::unwind() noexcept {
  const auto none_runs = [&] { return std::ranges::none_of(operations_, is_running); };
  const auto withdraw = [&](Protocol& protocol) {
    for (Operation* operation : operations_) {
      if (is_running(operation)) protocol.withdraw(*operation, Outcome::kInterrupted);
    }
    return none_runs();
  };
  for (Wait wait; !engine_.with_protocol(withdraw);) {
    without_gil([&] { engine_.wait(none_runs, wait, now_ns() + kSignalPeriod); });
  }
  if (Operation& first = *operations_.front(); first.message) {
    engine_.with_protocol(
        [&](Protocol& protocol) { protocol.inbox.put_back(std::move(first.message)); });
  }
  if (!operations_.back()->finished()) return;
  try {
    settle(*operations_.back(), hold_);
  } catch (nb::python_error& error) {
    error.discard_as_unraisable(nb::handle());
  }
}

void run_blocking(Endpoint& self, Operation& operation, Hold& hold, int64_t timeout_ns) {
  Operation* only = &operation;
  OnStack on_stack(self.engine(), {&only, 1}, hold);
  if (self.engine().start_and_spin(operation)) {
    on_stack.finish();
  } else {
    Blocked blocked(self.engine(), timeout_ns);
    blocked.until_finished({&only, 1});
    on_stack.finish();
    blocked.pass_on_interrupt();
  }
  reap(self.engine());
  if (operation.outcome != Outcome::kDone) raise_failure(self, operation, timeout_ns);
}

void raise_failure(Endpoint& endpoint, const Operation& operation, int64_t timeout_ns) {
  raise(explain(endpoint, operation, operation.outcome, timeout_ns, 0));
}

void raise_still_pending(Endpoint& endpoint, const Operation& operation, int64_t timeout_ns,
                         size_t others) {
  raise(explain(endpoint, operation, Outcome::kPending, timeout_ns, others));
}

}  // namespace tw
