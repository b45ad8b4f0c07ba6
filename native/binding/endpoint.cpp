// The life of an endpoint: joining a group, and closing.
#include "binding/endpoint.hpp"

#include <nanobind/stl/vector.h>

#include <cmath>

#include "binding/abandon.hpp"
#include "binding/request.hpp"
#include "binding/waiting.hpp"

namespace tw {
namespace {

PyTypeObject* endpoint_type = nullptr;

Endpoint::State& state_of(PyObject* self) { return reinterpret_cast<Endpoint*>(self)->state; }

PyObject* create(PyTypeObject* type, PyObject* /*arguments*/, PyObject* /*keywords*/) {
  PyObject* self = type->tp_alloc(type, 0);
  if (self != nullptr) std::construct_at(&state_of(self));
  return self;
}

nb::object set_timeout(Endpoint::State& state, PyObject* seconds) {
  if (seconds == nullptr) raise(PyExc_AttributeError, "timeout cannot be deleted, but may be None");
  const int64_t timeout_ns = timeout_ns_of(seconds, -1);
  if (timeout_ns < 0) return nb::none();
  state.timeout_seconds = seconds == Py_None ? HUGE_VAL : nb::cast<double>(nb::handle(seconds));
  state.timeout_ns = timeout_ns;
  return nb::none();
}

nb::object join(Endpoint::State& state, nb::handle arguments) {
  if (state.engine || nb::len(arguments) != 6 || !nb::isinstance<Engine>(arguments[0])) {
    raise(PyExc_TypeError, "a communicator comes from tw.init() or comm.group()");
  }
  std::shared_ptr<Engine> engine = nb::cast<Engine&>(arguments[0]).shared_from_this();
  const auto context = nb::cast<uint64_t>(arguments[1]);
  // nanobind's own conversions to containers are noexcept, so a shortage in one ends the process.
  std::vector<int> members;
  const nb::object listed = checked(PySequence_Tuple(nb::object(arguments[2]).ptr()));
  for (const nb::handle member : nb::borrow<nb::tuple>(listed)) {
    members.push_back(nb::cast<int>(member));
  }
  const auto own = std::ranges::find(members, engine->rank());
  const auto is_rank = [&](int member) { return member >= 0 && member < engine->size(); };
  if (engine->is_forked() || context % 2 != 0 || own == members.end() ||
      !std::ranges::all_of(members, is_rank)) {
    raise(PyExc_ValueError, "this rank cannot join such a group");
  }
  set_timeout(state, nb::object(arguments[3]).ptr());
  state.is_world = nb::cast<bool>(arguments[4]);
  state.placement = arguments[5];
  // At exit no new thread can get the GIL.
  if (state.is_world && Py_IsInitialized() != 0) state.reaper = std::make_unique<Reaper>(engine);
  engine->with_protocol([&](Protocol& protocol) {
    state.group = protocol.join(context, members);
    if (state.is_world && !state.group->is_star()) protocol.adopt_membership(state.group);
  });
  state.rank = state.group->rank_of(engine->rank());
  state.engine = std::move(engine);
  return nb::none();
}

int init(PyObject* self, PyObject* arguments, PyObject* /*keywords*/) {
  const nb::object none = nb::steal(guarded([&] { return join(state_of(self), arguments); }));
  return none ? 0 : -1;
}

// Requests keep their endpoint alive, so a group that is dropped has nothing left to wait for.
void dealloc(PyObject* self) {
  Endpoint::State& state = state_of(self);
  if (state.engine && state.engine->is_forked()) {
    std::ignore = state.reaper.release();
  } else if (state.engine && !state.is_world) {
    state.engine->end_close(state.group.get());
  }
  std::destroy_at(&state);
  free_instance(self);
}

void prepare_to_close(Endpoint& self) {
  reclaim_all(self);
  const auto may_have_strays = [&](Protocol&) {
    return self.state.is_world || self.group().collectives;
  };
  if (self.engine().with_protocol(may_have_strays)) self.engine().catch_up();
}

nb::object close(Endpoint& self, const Call& call) {
  const auto [timeout, alone] = bind(call, {"_close", 1, 2}, {"timeout", "alone"});
  Engine& engine = self.engine();
  Group* group = self.state.is_world && alone != Py_True ? nullptr : &self.group();
  Blocked blocked(engine, timeout_ns_of(timeout, self.state.timeout_ns));
  prepare_to_close(self);
  engine.with_protocol([&](Protocol& protocol) { protocol.begin_close(group); });
  blocked.until([&] { return engine.is_drained(group); }, true);
  const Engine::Undelivered undelivered = without_gil([&] { return engine.end_close(group); });
  const std::unique_ptr<Reaper> reaper = group == nullptr ? std::move(self.state.reaper) : nullptr;
  if (reaper) reaper->stop();
  reap(engine);
  blocked.pass_on_interrupt();
  nb::list sends = new_list();
  for (const Address& send : undelivered.sends) sends.append(new_tuple(send.peer, send.tag));
  return new_tuple(sends, undelivered.unflushed_peers);
}

nb::object stop_receiving(Endpoint& self, const Call& /*call*/) {
  Group* group = self.state.is_world ? nullptr : &self.group();
  prepare_to_close(self);
  self.engine().with_protocol([&](Protocol& protocol) {
    protocol.begin_close(group);
    protocol.try_leave(group);
  });
  return nb::none();
}

nb::object membership(Endpoint& self, const Call& /*call*/) {
  return new_tuple(self.group().context, self.group().members);
}

nb::object set_fit(Endpoint& self, const Call& call) {
  const auto [rule, discard] = bind(call, {"_set_fit", 2, 2}, {"rule", "discard_misfits"});
  self.state.fit = nb::cast<Fit>(nb::handle(rule));
  self.state.discards_misfits = nb::cast<bool>(nb::handle(discard));
  return nb::none();
}

nb::object set_version_bumps(Endpoint& self, const Call& call) {
  const auto [receives, collectives] =
      bind(call, {"_set_version_bumps", 2, 2}, {"receives", "collectives"});
  self.state.receives_bump = nb::cast<bool>(nb::handle(receives));
  self.state.collectives_bump = nb::cast<bool>(nb::handle(collectives));
  return nb::none();
}

nb::object is_closed(Endpoint& self, const Call& /*call*/) {
  return nb::bool_(self.engine().with_protocol(
      [&](Protocol&) { return self.group().state != Group::State::kOpen; }));
}

nb::object is_replaced(Endpoint& self, const Call& /*call*/) {
  return nb::bool_(self.engine().with_protocol(
      [&](Protocol&) { return self.group().state == Group::State::kReplaced; }));
}

PyObject* rank(PyObject* self, void* /*closure*/) { return PyLong_FromLong(state_of(self).rank); }

PyObject* size(PyObject* self, void* /*closure*/) {
  return PyLong_FromSize_t(state_of(self).group ? state_of(self).group->size() : 0);
}

PyObject* is_star(PyObject* self, void* /*closure*/) {
  return PyBool_FromLong(state_of(self).group && state_of(self).group->is_star() ? 1 : 0);
}

PyObject* is_world(PyObject* self, void* /*closure*/) {
  return PyBool_FromLong(state_of(self).is_world ? 1 : 0);
}

PyObject* placement(PyObject* self, void* /*closure*/) {
  return Py_NewRef(or_none(state_of(self).placement.ptr()).ptr());
}

PyObject* timeout(PyObject* self, void* /*closure*/) {
  const double seconds = state_of(self).timeout_seconds;
  return std::isinf(seconds) ? Py_NewRef(Py_None) : PyFloat_FromDouble(seconds);
}

int assign_timeout(PyObject* self, PyObject* seconds, void* /*closure*/) {
  return nb::steal(guarded([&] { return set_timeout(state_of(self), seconds); })) ? 0 : -1;
}

PyGetSetDef attributes[] = {
    {"rank", rank, nullptr, "This member's number, from 0.", nullptr},
    {"size", size, nullptr, "The number of members, lost ones included.", nullptr},
    {"_is_star", is_star, nullptr, nullptr, nullptr},
    {"_is_world", is_world, nullptr, nullptr, nullptr},
    {"_placement", placement, nullptr, nullptr, nullptr},
    {"timeout", timeout, assign_timeout,
     "Seconds that a blocking call waits unless it is given its own, or None for no limit.\n\n"
     "Setting it changes neither the calls that are waiting nor the groups made earlier.",
     nullptr},
    {},
};

}  // namespace

bool Endpoint::is_one(PyObject* object) { return PyObject_TypeCheck(object, endpoint_type) != 0; }

void add_endpoint_type(nb::module_& module) {
  static std::vector<PyMethodDef> methods{
      define<close>("_close($self, timeout, alone=False)"),
      define<set_fit>("_set_fit($self, rule, discard_misfits)"),
      define<set_version_bumps>("_set_version_bumps($self, receives, collectives)"),
      define<is_closed>("_is_closed($self)"),
      define<is_replaced>("_is_replaced($self)"),
      define<stop_receiving>("_stop_receiving($self)"),
      define<membership>("_membership($self)")};
  for (const auto& more : {message_methods(), collective_methods(), inspection_methods(),
                           star_methods(), regroup_methods()}) {
    methods.insert(methods.end(), more.begin(), more.end());
  }
  methods.emplace_back();
  module.def("context_from", context_from);
  endpoint_type =
      add_type(module, "Endpoint", sizeof(Endpoint), Py_TPFLAGS_BASETYPE,
               {slot(Py_tp_doc,
                     "Endpoint(engine, context, members, timeout, is_world, placement, /)\n--\n\n"),
                slot(Py_tp_new, create), slot(Py_tp_init, init), slot(Py_tp_dealloc, dealloc),
                slot(Py_tp_methods, methods.data()), slot(Py_tp_getset, attributes)});
}

}  // namespace tw
