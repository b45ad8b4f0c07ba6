#include "binding/waiting.hpp"

#include "binding/decode.hpp"
#include "binding/request.hpp"
#include "binding/status.hpp"

namespace tw {
namespace {

// A signal may be delivered to another thread, which leaves this one asleep.
constexpr int64_t kSignalPeriod = 50 * kMillisecond;

Record failure_record;
Record misfit_record;

nb::object misfit_of(const Operation& receive) {
  const auto side = [](ByteView text) { return text.empty() ? nb::none() : to_str(text); };
  const Misfit misfit = Misfit::unpack(receive.detail);
  return misfit_record(misfit.text, decode_key(misfit.path), side(misfit.sent),
                       side(misfit.expected), receive.discards_misfit);
}

nb::object explain(Endpoint& endpoint, const Operation& operation, Outcome outcome,
                   int64_t timeout_ns, size_t others) {
  const bool ended = outcome != Outcome::kPending;
  const bool transfers = operation.kind != Kind::kCollective;
  const bool misfits = transfers && outcome == Outcome::kMismatch;
  const bool met = misfits || (transfers && outcome == Outcome::kNoMemory &&
                               !operation.matched_description.empty());
  const int lost = outcome == Outcome::kPeerLost ? operation.matched.peer : kAny;
  const nb::object failure = failure_record(
      outcome, operation.kind, aim_of(operation), transfers && operation.address.peer == kAny,
      lost == kAny ? kAny : operation.group->rank_of(lost), ended ? ByteView(operation.detail) : "",
      met ? status_of(operation) : nb::none(), misfits ? misfit_of(operation) : nb::none(),
      static_cast<double>(timeout_ns) / kSecond, others, operation.belongs_to_publication());
  return hooks.error_of(nb::handle(endpoint.object()), failure);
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
  // The handler forked, and this is the child: nothing here is its own to withdraw.
  if (engine_.is_forked()) throw std::move(error);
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
    wait_.uncounted_since = now_ns();  // a handler may have worked for long
  }
  if (interrupt_) return false;
  engine_.catch_up();
  return engine_.with_protocol([&](Protocol&) { return is_over(); });
}

bool Blocked::until(Condition is_over, std::span<Operation* const> awaited) {
  wait_.entry.operations = awaited;
  return until(is_over);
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
  const bool in_time = until([&] { return all_finished() || any_failed(); }, waiter.marked());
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
  const bool wrote = operation.kind == Kind::kCollective || operation.wrote_partly;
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
  if (engine_.is_forked()) {
    std::ignore = operations_.front()->message.release();  // the parent's
    return;
  }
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

std::string aim_of(const Operation& operation) {
  if (operation.kind == Kind::kCollective) {
    return "finish " + *static_cast<const Collective&>(operation).plan->call;
  }
  const Address& address = operation.address;
  if (address.context == kAdmissionContext) return "accept a client";
  std::string peer = "any rank";
  if (address.peer != kAny) {
    peer = "rank " + std::to_string(operation.group->rank_of(address.peer));
  }
  if (operation.belongs_to_publication()) return "receive a published version from " + peer;
  return (operation.kind == Kind::kSend ? "send to " : "receive from ") + peer +
         (address.tag == kAny ? " on any tag" : " on tag " + std::to_string(address.tag));
}

void raise_failure(Endpoint& endpoint, const Operation& operation, int64_t timeout_ns) {
  raise(explain(endpoint, operation, operation.outcome, timeout_ns, 0));
}

void raise_still_pending(Endpoint& endpoint, const Operation& operation, int64_t timeout_ns,
                         size_t others) {
  raise(explain(endpoint, operation, Outcome::kPending, timeout_ns, others));
}

void add_failure_types(nb::module_& module) {
  nb::enum_<Kind>(module, "Kind")
      .value("SEND", Kind::kSend)
      .value("RECEIVE", Kind::kReceive)
      .value("COLLECTIVE", Kind::kCollective);
  nb::enum_<Outcome>(module, "Outcome")
      .value("PENDING", Outcome::kPending)
      .value("DONE", Outcome::kDone)
      .value("MISMATCH", Outcome::kMismatch)
      .value("PEER_LOST", Outcome::kPeerLost)
      .value("TIMED_OUT", Outcome::kTimedOut)
      .value("INTERRUPTED", Outcome::kInterrupted)
      .value("CANCELLED", Outcome::kCancelled)
      .value("CLOSED", Outcome::kClosed)
      .value("NO_MEMORY", Outcome::kNoMemory)
      .value("DEVICE_FAILED", Outcome::kDeviceFailed);
  misfit_record = {module, "Misfit", "text path sent expected discarded"};
  failure_record = {module, "Failure",
                    "outcome kind aim from_any lost detail status misfit seconds others_pending "
                    "is_published"};
}

}  // namespace tw
