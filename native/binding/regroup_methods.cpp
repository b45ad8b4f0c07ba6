// The regroup that has nothing to do, and what Python needs for any other.
#include <nanobind/stl/vector.h>

#include "binding/plan_type.hpp"
#include "binding/request.hpp"
#include "binding/waiting.hpp"

namespace tw {
namespace {

// Nothing but a loss or another member fails a barrier. Were a timeout to, a late rank could still
// pass, and return a communicator whose collectives had failed.
enum class Passage : uint8_t { kPassed, kFailed, kStillWaiting };

nb::object start_barrier(Endpoint& self, const std::shared_ptr<const Plan>& plan) {
  nb::object request = Request::create(self, Kind::kCollective);
  std::unique_ptr<CollectiveCall>& call = Request::from(request.ptr())->state.call;
  call = std::make_unique<CollectiveCall>();
  call->returns = Returns::kNothing;
  call->collective.group = &self.group();
  call->collective.address.context = self.group().context + 1;
  call->collective.plan = plan;
  call->collective.ends_at_close = true;
  return started(std::move(request));
}

// `blocked` is made if it has to wait, and keeps an interrupt.
Passage pass_barrier(Endpoint& self, int64_t timeout_ns, std::optional<Blocked>& blocked) {
  Engine& engine = self.engine();
  RegroupState& state = self.state.regroup;
  if (!state.barrier) {
    const std::shared_ptr<const Plan>& plan = handle_of(state.plan.ptr()).plan;
    if (plan->is_meeting && engine.try_meeting(self.group(), *plan)) return Passage::kPassed;
    state.barrier = start_barrier(self, plan);
  }
  const nb::object request = state.barrier;
  Operation& barrier = Request::from(request.ptr())->operation();
  const auto is_over = [&] { return barrier.finished(); };
  if (!engine.spin(is_over)) {
    if (!blocked) blocked.emplace(engine, timeout_ns);
    Waiter waiter;
    waiter.mark(barrier);
    if (!blocked->until(is_over, waiter.marked())) return Passage::kStillWaiting;
  }
  state.barrier.reset();
  return barrier.outcome == Outcome::kDone ? Passage::kPassed : Passage::kFailed;
}

Passage pass_barriers(Endpoint& self, int64_t timeout_ns, std::optional<Blocked>& blocked) {
  RegroupState& state = self.state.regroup;
  Passage passage = Passage::kFailed;
  while (state.barriers_left > 0) {
    passage = pass_barrier(self, timeout_ns, blocked);
    if (passage == Passage::kStillWaiting) return passage;
    state.has_passed_one |= passage == Passage::kPassed;
    state.barriers_left = passage == Passage::kPassed ? state.barriers_left - 1 : 0;
  }
  const bool has_passed = std::exchange(state.has_passed_one, false);
  if (has_passed) {
    self.engine().with_protocol(
        [&](Protocol& protocol) { protocol.pass_regroup(passage == Passage::kFailed); });
  }
  reap(self.engine());
  return has_passed ? Passage::kPassed : Passage::kFailed;
}

Passage pass_barriers_alone(Endpoint& self, int64_t timeout_ns, std::optional<Blocked>& blocked) {
  const std::unique_ptr<bool, void (*)(bool*)> is_inside(&self.state.regroup.is_in_barrier,
                                                         [](bool* flag) { *flag = false; });
  *is_inside = true;
  return pass_barriers(self, timeout_ns, blocked);
}

uint64_t collectives_called(Endpoint& self) {
  return self.engine().with_protocol([&](Protocol&) {
    return self.group().collectives ? self.group().collectives->next_number : 0;
  });
}

// A signal that is still pending would raise in the caller, as though the call had not happened.
nb::object unless_interrupted(Endpoint& self, std::optional<Blocked>& blocked) {
  const bool was_interrupted = blocked && blocked->was_interrupted();
  if (!was_interrupted && PyErr_CheckSignals() == 0) return nb::borrow(self.object());
  self.state.regroup.unreturned_after = collectives_called(self);
  if (was_interrupted) blocked->pass_on_interrupt();
  throw nb::python_error();
}

// Anything else is for Python to take or to refuse.
bool is_plainly_met(PyObject* min_size, size_t size) {
  if (min_size == nullptr) return true;
  int overflow = 0;
  const int64_t least =
      PyLong_CheckExact(min_size) ? PyLong_AsLongLongAndOverflow(min_size, &overflow) : 0;
  return least >= 1 && std::cmp_less_equal(least, size);
}

nb::object regroup(Endpoint& self, const Call& call) {
  const auto [min_size, timeout] = bind(call, {"regroup", 0, 1}, {"min_size", "timeout"});
  const int64_t timeout_ns = timeout_ns_of(timeout, self.state.timeout_ns);
  const nb::handle comm(self.object());
  RegroupState& state = self.state.regroup;
  const size_t size = self.group().size();
  nb::object least = nb::borrow(min_size);
  if (!is_plainly_met(min_size, size)) least = comm.attr("_checked_min_size")(least);
  if (!state.plan && !self.group().is_star()) state.plan = comm.attr("_regroup_plan")();
  // Another thread's call, or an earlier one, may be under way.
  const bool is_first = !state.is_with_python && !state.is_in_barrier;
  std::optional<Blocked> blocked;
  if (is_first && state.unreturned_after &&
      std::exchange(state.unreturned_after, std::nullopt) == collectives_called(self)) {
    return unless_interrupted(self, blocked);
  }
  if (is_first && is_plainly_met(least.ptr(), size)) {
    if (state.barriers_left == 0)
      state.barriers_left = self.engine().with_protocol([&](const Protocol& protocol) {
        const Regrouping& own = protocol.peers.regrouping;
        if (own.job != self.state.group || !own.is_calm()) return 0;
        return own.passing_shows ? 1 : 2;
      });
    if (pass_barriers_alone(self, timeout_ns, blocked) == Passage::kPassed) {
      return unless_interrupted(self, blocked);
    }
  } else if (state.is_in_barrier && !state.is_with_python) {
    raise(PyExc_RuntimeError, "another thread, or a signal's handler, is in regroup()");
  }
  if (!least) least = to_python(1);
  state.is_with_python = true;
  if (blocked && blocked->was_interrupted()) {
    comm.attr("_regroup_in_background")(least);
    blocked->pass_on_interrupt();
  }
  const double spent = blocked ? static_cast<double>(blocked->waited_ns()) / kSecond : 0;
  return comm.attr("_regroup")(least, seconds_of(timeout_ns), spent);
}

nb::object finish_regroups_barrier(Endpoint& self, const Call& /*call*/) {
  std::optional<Blocked> blocked;
  return nb::bool_(pass_barriers_alone(self, kNever, blocked) == Passage::kPassed);
}

nb::object end_regrouping(Endpoint& self, const Call& /*call*/) {
  self.state.regroup.is_with_python = false;
  return nb::none();
}

nb::object has_run_collectives(Endpoint& self, const Call& /*call*/) {
  return nb::bool_(collectives_called(self) > 0);
}

nb::object begin_regroup(Endpoint& self, const Call& /*call*/) {
  self.engine().catch_up();
  return to_python(self.engine().with_protocol([](Protocol& protocol) {
    protocol.begin_regroup();
    return protocol.peers.regrouping.finished + 1;
  }));
}

std::vector<int> ranks_in(const Group& group, std::span<const int> members) {
  std::vector<int> ranks;
  for (const int member : members) ranks.push_back(group.rank_of(member));
  return ranks;
}

nb::object regroup_news(Endpoint& self, const Call& call) {
  const auto [known] = bind(call, {"_regroup_news", 1, 1}, {"known"});
  const int64_t known_sum = nb::cast<int64_t>(nb::handle(known));
  Protocol& protocol = self.engine().locked_protocol();
  RegroupNews news;
  int64_t sum = -1;
  bool is_expelled = false;
  bool is_closed = false;
  std::optional<uint64_t> changes;
  const auto is_over = [&] {
    if (std::exchange(changes, protocol.operations.changes()) != changes) {
      news = protocol.regroup_news();
      // None of its terms ever shrinks within a call.
      sum = std::ssize(news.lost) + std::ssize(news.passed) + (news.absent.empty() ? 1 : 0);
    }
    is_expelled = protocol.peers.regrouping.is_expelled;
    is_closed = self.group().state != Group::State::kOpen;
    return sum != known_sum || is_expelled || is_closed ||
           protocol.inbox.first_for(anything_in(self.group().context)) != nullptr;
  };
  Blocked blocked(self.engine(), kNever);
  blocked.until(is_over);
  blocked.pass_on_interrupt();
  reap(self.engine());
  if (is_closed) return nb::none();
  const Group& group = self.group();
  return new_tuple(sum, ranks_in(group, news.lost), ranks_in(group, news.absent),
                   ranks_in(group, news.passed), is_expelled);
}

nb::object absentees(Endpoint& self, const Call& /*call*/) {
  const SureVector<int> members = self.engine().with_protocol([&](Protocol& protocol) {
    if (protocol.peers.regrouping.stance != Stance::kNone) return protocol.regroup_news().absent;
    const CollectiveQueue* queue = self.group().collectives.get();
    return queue != nullptr && queue->run ? queue->run->awaited() : SureVector<int>();
  });
  return to_python(ranks_in(self.group(), members));
}

nb::object replace_membership(Endpoint& self, const Call& /*call*/) {
  self.engine().with_protocol(
      [&](Protocol& protocol) { protocol.replace_membership(self.state.group); });
  reap(self.engine());
  return nb::none();
}

}  // namespace

std::vector<PyMethodDef> regroup_methods() {
  return {define<regroup>(
              "regroup($self, min_size=1, *, timeout=...)",
              "Drop the lost ranks, admit those that wait, and return the job's communicator.\n\n"
              "Every live member calls it, and all get the same members. If nothing has changed "
              "or failed, it returns this communicator. Otherwise this one and its groups are "
              "finished, though their messages can still be received. It raises Error if fewer "
              "than min_size ranks are left."),
          define<finish_regroups_barrier>("_finish_regroups_barrier($self)"),
          define<end_regrouping>("_end_regrouping($self)"),
          define<has_run_collectives>("_has_run_collectives($self)"),
          define<begin_regroup>("_begin_regroup($self)"),
          define<regroup_news>("_regroup_news($self, known)"),
          define<absentees>("_absentees($self)"),
          define<replace_membership>("_replace_membership($self)")};
}

}  // namespace tw
