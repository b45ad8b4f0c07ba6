// The regroup that has nothing to do, and what Python needs for any other.
#include <nanobind/stl/vector.h>

#include "binding/plan_type.hpp"
#include "binding/request.hpp"
#include "binding/waiting.hpp"

namespace tw {
namespace {

// Whether this rank got through. `blocked` is made if it has to wait, and keeps an interrupt.
bool passes_barrier(Endpoint& self, int64_t timeout_ns, std::optional<Blocked>& blocked) {
  Engine& engine = self.engine();
  const std::shared_ptr<const Plan>& plan = handle_of(self.state.regroup_plan.ptr()).plan;
  if (plan->is_meeting && engine.try_meeting(self.group(), *plan)) return true;
  Hold nothing;
  Collective barrier;
  barrier.group = &self.group();
  barrier.address.context = self.group().context + 1;
  barrier.plan = plan;
  Operation* only = &barrier;
  OnStack on_stack(engine, {&only, 1}, nothing);
  if (!engine.start_and_spin(barrier)) {
    if (!blocked) blocked.emplace(engine, timeout_ns);
    blocked->until_finished({&only, 1});
  }
  on_stack.finish();
  return barrier.outcome == Outcome::kDone;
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
  Engine& engine = self.engine();
  const nb::handle comm(self.object());
  if (!is_plainly_met(min_size, self.group().size())) {
    const nb::object checked = comm.attr("_checked_min_size")(nb::handle(min_size));
    if (is_plainly_met(checked.ptr(), self.group().size())) {
      return comm.attr("regroup")(checked, nb::arg("timeout") = seconds_of(timeout_ns));
    }
    return comm.attr("_regroup")(checked, seconds_of(timeout_ns), 0);
  }
  const auto [is_calm, needs_two] = engine.with_protocol([&](const Protocol& protocol) {
    const Regrouping& own = protocol.peers.regrouping;
    return std::pair(own.job == self.state.group && own.is_calm(), !own.passing_shows);
  });
  if (is_calm && !self.state.regroup_plan) self.state.regroup_plan = comm.attr("_regroup_plan")();
  std::optional<Blocked> blocked;
  const bool passed = is_calm && passes_barrier(self, timeout_ns, blocked);
  if (passed) {
    bool all_know = !needs_two;
    if (needs_two && !(blocked && blocked->was_interrupted())) {
      try_allocating([&] { all_know = passes_barrier(self, timeout_ns, blocked); });
    }
    engine.with_protocol([&](Protocol& protocol) {
      // The others must not take our next collective for the second barrier.
      if (!all_know) protocol.collectives.break_off(self.group(), "regroup()");
      protocol.pass_regroup(!all_know);
    });
  }
  if (blocked) blocked->pass_on_interrupt();
  reap(engine);
  if (passed) return nb::borrow(comm);
  const double spent = blocked ? static_cast<double>(blocked->waited_ns()) / kSecond : 0;
  const nb::object least = min_size != nullptr ? nb::borrow(min_size) : to_python(1);
  return comm.attr("_regroup")(least, seconds_of(timeout_ns), spent);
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
  return to_python(ranks_in(self.group(), self.engine().with_protocol([](Protocol& protocol) {
    const bool waits = protocol.peers.regrouping.stance != Stance::kNone;
    return waits ? protocol.regroup_news().absent : SureVector<int>();
  })));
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
          define<begin_regroup>("_begin_regroup($self)"),
          define<regroup_news>("_regroup_news($self, known)"),
          define<absentees>("_absentees($self)"),
          define<replace_membership>("_replace_membership($self)")};
}

}  // namespace tw
