// Building plans, and running them.
#include "binding/arrays.hpp"
#include "binding/decode.hpp"
#include "binding/overlap.hpp"
#include "binding/request.hpp"
#include "binding/staging.hpp"
#include "binding/waiting.hpp"

namespace tw {
namespace {

// A plan outlives its Python object if the cache drops that while it runs.
// Not a nanobind class: those abort the process if there is no memory to register an instance.
struct PlanHandle {
  PyObject base;
  std::shared_ptr<const Plan> plan;
  InPlace in_place;
};

PyTypeObject* plan_type = nullptr;

const PlanHandle& handle_of(PyObject* object) {
  if (Py_TYPE(object) != plan_type) raise(PyExc_TypeError, "expected a plan");
  return *reinterpret_cast<PlanHandle*>(object);
}

Slice slice_of(nb::handle span) {
  return {nb::cast<int>(span[0]), nb::cast<size_t>(span[1]), nb::cast<size_t>(span[2]),
          nb::cast<size_t>(span[3])};
}

PlanStep step_of(nb::handle items) {
  PlanStep step{nb::cast<Action>(items[0]), nb::cast<int>(items[1]), {}};
  for (size_t index = 2; index < nb::len(items); ++index) {
    step.slices.at(index - 2) = slice_of(items[index]);
  }
  return step;
}

nb::object build_plan(PyObject* arguments, PyObject* keywords) {
  static std::array<const char*, 8> names{"call",  "roles", "phases",   "scratch_bytes",
                                          "dtype", "op",    "in_place", nullptr};
  const char* call = nullptr;
  const char* roles = nullptr;
  PyObject* phase_list = nullptr;
  Py_ssize_t scratch_bytes = 0;
  const char* dtype = "";
  const char* op = "";
  PyObject* own = Py_None;
  if (PyArg_ParseTupleAndKeywords(arguments, keywords, "ssO|nssO", const_cast<char**>(names.data()),
                                  &call, &roles, &phase_list, &scratch_bytes, &dtype, &op,
                                  &own) == 0) {
    throw nb::python_error();
  }
  const nb::handle spans(own);
  const InPlace in_place =
      spans.is_none() ? InPlace{} : InPlace{slice_of(spans[0]), slice_of(spans[1])};
  std::vector<Phase> phases;
  for (const nb::handle phase : nb::handle(phase_list)) {
    phases.push_back({.repeats = nb::cast<size_t>(phase[0]), .steps = {}});
    for (const nb::handle step : nb::object(phase[1])) phases.back().steps.push_back(step_of(step));
  }
  auto plan = std::make_shared<const Plan>(call, roles, std::move(phases),
                                           static_cast<size_t>(scratch_bytes),
                                           *op == '\0' ? Reducer{} : find_reducer(dtype, op));
  PlanHandle* handle = PyObject_New(PlanHandle, plan_type);
  nb::object object = checked(as_object(handle));
  std::construct_at(&handle->plan, std::move(plan));
  handle->in_place = in_place;
  return object;
}

PyObject* create_plan(PyTypeObject* /*type*/, PyObject* arguments, PyObject* keywords) {
  return guarded([&] { return build_plan(arguments, keywords); });
}

void free_plan(PyObject* self) {
  std::destroy_at(&reinterpret_cast<PlanHandle*>(self)->plan);
  free_instance(self);
}

// What a plan for one array depends on. The op is compared by identity.
struct PlanKey {
  PyObject* planner = nullptr;
  PyObject* op = nullptr;
  size_t count = 0;
  size_t size = 0;
  int rank = 0;
  uint8_t dtype = 0;

  bool operator==(const PlanKey&) const = default;
};

// `planner(self, x, op)`, remembered for the latest few kinds of array. Finding a plan in Python
// takes a quarter of the time of a small collective. The GIL guards the table.
nb::object plan_for(Endpoint& self, const Call& arguments) {
  struct Entry {
    PlanKey key;
    nb::object planner, op, plan;
  };
  static auto& remembered = *new std::array<Entry, 61>();  // must outlive the interpreter
  const auto [planner, x, op] = bind(arguments, {"_plan_for", 3, 3}, {"planner", "x", "op"});
  const auto ask = [callee = nb::handle(planner), &self, x = x, op = op] {
    return callee(nb::handle(self.object()), nb::handle(x), nb::handle(op));
  };
  ArrayView view;
  if (!view_quickly(x, view) || !view.writable || view.dtype.code == 0) return ask();
  PlanKey key{planner, op, 1, self.group().members.size(), self.state.rank, view.dtype.code};
  for (const int64_t extent : view.shape) key.count *= static_cast<size_t>(extent);
  Entry& entry = remembered[(key.count + key.dtype) % remembered.size()];
  if (entry.key == key) return entry.plan;
  nb::object plan = ask();
  const Entry evicted = std::exchange(entry, {key, nb::borrow(planner), nb::borrow(op), plan});
  return plan;
}

void prepare(Endpoint& self, CollectiveCall& call, Hold& hold, PyObject* plan_object,
             PyObject* buffers) {
  Collective& collective = call.collective;
  collective.group = &self.group();
  collective.address.context = self.group().context + 1;
  const PlanHandle& handle = handle_of(plan_object);
  collective.plan = handle.plan;
  const Plan& plan = *collective.plan;
  const auto fresh = static_cast<size_t>(std::ranges::count(plan.roles, Role::kNew));
  const size_t given = plan.roles.size() - fresh;
  if (!PyTuple_Check(buffers) || static_cast<size_t>(PyTuple_GET_SIZE(buffers)) != given ||
      static_cast<size_t>(plan.highest_peer) >= self.group().members.size()) {
    raise(PyExc_ValueError, "the plan does not fit these buffers or this communicator");
  }
  if (fresh > 0) collective.arrived.resize(plan.roles.size());
  if (given > 1) call.more_values = std::vector<Value>(given - 1);
  size_t taken = 0;
  for (size_t index = 0; index < plan.roles.size(); ++index) {
    Value* value = nullptr;
    if (plan.roles[index] != Role::kNew) {
      value = taken == 0 ? &collective.value : &call.more_values[taken - 1];
      hold.capture(PyTuple_GET_ITEM(buffers, taken++),
                   plan.roles[index] == Role::kWritten ? Access::kWrite : Access::kRead, *value);
      if (value->layout.nbytes() < plan.needed_bytes[index]) {
        raise(PyExc_ValueError, "a buffer is too small for " + *plan.call);
      }
    }
    collective.buffers.push_back(value);
  }
  if (given > 1) separate_buffers(collective, handle.in_place, buffers);
}

nb::object run(Endpoint& self, const Call& arguments) {
  const auto [plan, buffers, timeout, stream] =
      bind(arguments, {"_run", 2, 4}, {"plan", "buffers", "timeout", "stream"});
  const int64_t timeout_ns = timeout_ns_of(timeout, self.state.timeout_ns);
  const nb::object placement = placement_of(nullptr, stream);
  Hold hold;
  CollectiveCall call;
  prepare(self, call, hold, plan, buffers);
  stage(self, call.collective, hold, stream);
  run_blocking(self, call.collective, hold, timeout_ns);
  try {
    return call.new_values(placement);
  } catch (const std::exception&) {
    self.engine().with_protocol(
        [&](Protocol& protocol) { protocol.collectives.fail_after(call.collective); });
    throw;
  }
}

nb::object start(Endpoint& self, const Call& arguments) {
  const auto [plan, buffers, finish, stream] =
      bind(arguments, {"_start", 3, 4}, {"plan", "buffers", "finish", "stream"});
  nb::object request = Request::create(self, Kind::kCollective);
  Request::State& state = Request::from(request.ptr())->state;
  state.call = std::make_unique<CollectiveCall>();
  state.call->finish = nb::borrow(finish);
  state.placement = placement_of(nullptr, stream);
  prepare(self, *state.call, state.hold, plan, buffers);
  stage(self, state.call->collective, state.hold, stream);
  return started(std::move(request));
}

}  // namespace

nb::object CollectiveCall::new_values(nb::handle placement) const {
  auto values = new_list();
  for (size_t index = 0; index < collective.arrived.size(); ++index) {
    if (collective.plan->roles[index] != Role::kNew) continue;
    const std::unique_ptr<Message>& message = collective.arrived[index];
    values.append(message ? decode(*message, placement) : nb::none());
  }
  return values;
}

std::vector<PyMethodDef> collective_methods() {
  return {define<run>("_run($self, plan, buffers, timeout=..., stream=None)"),
          define<start>("_start($self, plan, buffers, finish, stream=None)"),
          define<plan_for>("_plan_for($self, planner, x, op)")};
}

void add_plan_type(nb::module_& module) {
  nb::enum_<Action>(module, "Action")
      .value("SEND", Action::kSend)
      .value("RECV", Action::kReceive)
      .value("SEND_VALUE", Action::kSendValue)
      .value("RECV_VALUE", Action::kReceiveValue)
      .value("WAIT", Action::kWait)
      .value("COPY", Action::kCopy)
      .value("REDUCE", Action::kReduce)
      .value("DIVIDE", Action::kDivide);
  module.attr("SCRATCH") = Slice::kScratch;
  module.attr("READ") = Role::kRead;
  module.attr("WRITTEN") = Role::kWritten;
  module.attr("NEW") = Role::kNew;
  plan_type = add_type(
      module, "Plan", sizeof(PlanHandle), 0,
      {slot(Py_tp_doc,
            "Plan(call, roles, phases, scratch_bytes=0, dtype='', op='', in_place=None)\n--\n\n"),
       slot(Py_tp_new, create_plan), slot(Py_tp_dealloc, free_plan)});
}

}  // namespace tw
