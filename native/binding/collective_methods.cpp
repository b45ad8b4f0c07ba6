// The communicator's collectives, blocking and not.
#include "binding/decode.hpp"
#include "binding/plan_cache.hpp"
#include "binding/plan_type.hpp"
#include "binding/request.hpp"
#include "binding/staging.hpp"
#include "binding/tree_recipes.hpp"
#include "binding/waiting.hpp"
#include "os/arithmetic_mode.hpp"

namespace tw {
namespace {

using Arguments = std::span<PyObject* const>;

void capture_buffers(Endpoint& self, CollectiveCall& call, Hold& hold, const Planned& planned) {
  Collective& collective = call.collective;
  const PlanHandle& handle = handle_of(planned.plan.ptr());
  collective.plan = handle.plan;
  const Plan& plan = *collective.plan;
  const size_t given = plan.roles.size() - plan.new_values;
  if (planned.buffers.size() != given ||
      static_cast<size_t>(plan.highest_peer) >= self.group().members.size()) {
    raise(PyExc_ValueError, "the plan does not fit these buffers or this communicator");
  }
  if (plan.new_values > 0) collective.arrived.resize(plan.roles.size());
  if (given > 1) call.more_values = std::vector<Value>(given - 1);
  size_t taken = 0;
  for (size_t index = 0; index < plan.roles.size(); ++index) {
    Value* value = nullptr;
    if (plan.roles[index] != Role::kNew) {
      value = taken == 0 ? &collective.value : &call.more_values[taken - 1];
      hold.capture(planned.buffers[taken++],
                   plan.roles[index] == Role::kWritten ? Access::kWrite : Access::kRead, *value);
      if (value->layout.nbytes() < plan.needed_bytes[index]) {
        raise(PyExc_ValueError, "a buffer is too small for " + *plan.call);
      }
    }
    collective.buffers.push_back(value);
  }
  if (hold.has_plain()) call.arrays = nb::borrow(hold.arrays());
  if (given > 1) separate_buffers(collective, handle.in_place, planned.buffers);
}

// `first` is the call's first argument.
void note_result(CollectiveCall& call, Planned& planned, Returns returns, PyObject* first) {
  if (planned.finish) {
    call.finish = std::move(planned.finish);
    return;
  }
  call.returns = returns;
  call.finish = nb::borrow(returns == Returns::kOwnRows ? planned.buffers[0] : or_none(first));
}

auto from_plan(Endpoint& self, Planned& planned, Returns returns, PyObject* first) {
  return [&self, &planned, returns, first](CollectiveCall& call, Hold& hold) {
    capture_buffers(self, call, hold, planned);
    note_result(call, planned, returns, first);
  };
}

// `fill` gives the call its plan, its buffers and its result.
template <class Fill>
void prepare(Endpoint& self, CollectiveCall& call, Hold& hold, Fill fill, PyObject* stream) {
  if (self.group().is_star()) raise(hooks.no_collectives());
  call.collective.group = &self.group();
  call.collective.address.context = self.group().context + 1;
  fill(call, hold);
  if (!self.state.collectives_bump) hold.keep_versions();
  stage(self, call.collective, hold, stream);
}

template <class Fill>
nb::object run(Endpoint& self, Fill fill, PyObject* timeout, PyObject* stream) {
  const int64_t timeout_ns = timeout_ns_of(timeout, self.state.timeout_ns);
  const nb::object placement = placement_of(nullptr, stream);
  Hold hold;
  CollectiveCall call;
  prepare(self, call, hold, fill, stream);
  run_blocking(self, call.collective, hold, timeout_ns);
  nb::object values;
  try {
    values = call.new_values(placement);
    if (call.finish_computes) return call.result(values);
  } catch (const std::exception& error) {
    const auto* raised = dynamic_cast<const nb::python_error*>(&error);
    if (raised != nullptr && is_refusal(*raised)) {
      call.attach_result(*raised, placement);
    } else if (raised == nullptr || !call.finish_computes ||
               !raised->matches(PyExc_OverflowError)) {  // which every rank gets
      self.engine().with_protocol(
          [&](Protocol& protocol) { protocol.collectives.fail_after(call.collective); });
    }
    throw;
  }
  return call.result(std::move(values));
}

template <class Fill>
nb::object start(Endpoint& self, Fill fill, PyObject* stream) {
  nb::object request = Request::create(self, Kind::kCollective);
  Request::State& state = Request::from(request.ptr())->state;
  state.call = std::make_unique<CollectiveCall>();
  state.placement = placement_of(nullptr, stream);
  prepare(self, *state.call, state.hold, fill, stream);
  return started(std::move(request));
}

void adopt(Planned& planned, PyObject* plan, PyObject* buffers) {
  if (!PyTuple_Check(buffers)) raise(PyExc_ValueError, "a plan's buffers must be a tuple");
  planned.plan = nb::borrow(plan);
  planned.buffers.append(PySequence_Fast_ITEMS(buffers),
                         static_cast<size_t>(PyTuple_GET_SIZE(buffers)));
}

nb::object run_plan(Endpoint& self, const Call& call) {
  const auto [plan, buffers, timeout, stream] =
      bind(call, {"_run", 2, 4}, {"plan", "buffers", "timeout", "stream"});
  Planned planned;
  adopt(planned, plan, buffers);
  nb::object none_arrive = new_list();
  nb::object values =
      run(self, from_plan(self, planned, Returns::kValues, nullptr), timeout, stream);
  return values.is_none() ? none_arrive : values;
}

nb::object start_plan(Endpoint& self, const Call& call) {
  const auto [plan, buffers, finish, stream] =
      bind(call, {"_start", 3, 4}, {"plan", "buffers", "finish", "stream"});
  Planned planned;
  adopt(planned, plan, buffers);
  planned.finish = nb::borrow(finish);
  return start(self, from_plan(self, planned, Returns::kNothing, nullptr), stream);
}

bool met(Endpoint& self, const Planned& planned, PyObject* timeout) {
  const Plan& plan = *handle_of(planned.plan.ptr()).plan;
  if (!plan.is_meeting) return false;
  timeout_ns_of(timeout, 0);  // a bad one must raise before anything is sent
  if (!self.engine().try_meeting(self.group(), plan)) return false;
  reap(self.engine());
  return true;
}

[[gnu::noinline]] nb::object combine_tree(Endpoint& self, bool blocks, PyObject* x, PyObject* op,
                                          PyObject* timeout, PyObject* stream) {
  const auto fill = [&](CollectiveCall& call, Hold& hold) {
    prepare_tree(self, call, hold, x, op);
  };
  return blocks ? run(self, fill, timeout, stream) : start(self, fill, stream);
}

struct Method {
  const Form* form = nullptr;
  bool blocks = false;
  std::string name;
  size_t count = 0;
  size_t required = 0;
  std::vector<const char*> names;  // the parameters', and then those that are keyword-only
  size_t timeout = kAbsent;        // where these are among the names
  size_t stream = kAbsent;

  static constexpr size_t kAbsent = Form::kMostParameters + 2;
};

auto& methods = *new std::array<Method, 2 * kCollectiveForms.size()>();

[[gnu::noinline]] nb::object call_method(const Method& method, Endpoint& self, const Call& call) {
  if (self.group().is_star()) raise(hooks.no_collectives());
  std::array<PyObject*, Method::kAbsent + 1> values{};
  const auto given = static_cast<size_t>(call.positional);
  if (call.keywords == nullptr && given >= method.required && given <= method.count) {
    for (size_t index = 0; index < given; ++index) values[index] = call.arguments[index];
  } else {
    bind_slowly(call, {method.name.c_str(), method.required, method.count}, method.names, values);
  }
  const Form& form = *method.form;
  PyObject* stream = values[method.stream];
  if (form.combines_trees && is_tree(values[0])) {
    return combine_tree(self, method.blocks, values[0], values[1], values[method.timeout], stream);
  }
  Planned planned;
  find_plan(self, form, Arguments(values).first(method.count), stream, planned);
  if (method.blocks && method.count == 0 && met(self, planned, values[method.timeout])) {
    return nb::none();
  }
  const auto fill = from_plan(self, planned, form.returns, values[0]);
  return method.blocks ? run(self, fill, values[method.timeout], stream)
                       : start(self, fill, stream);
}

template <size_t kIndex>
nb::object call_numbered(Endpoint& self, const Call& call) {
  return call_method(methods[kIndex], self, call);
}

// Returns its signature.
std::string set_up(Method& method, const Form& form, bool blocks) {
  method = {&form,        blocks,          (blocks ? "" : "i") + std::string(form.name),
            form.count(), form.required(), {}};
  std::string signature = method.name + "($self";
  for (const Parameter& parameter : std::span(form.parameters).first(method.count)) {
    method.names.push_back(parameter.name);
    signature += std::string(", ") + parameter.name;
    if (parameter.by_default != nullptr) signature += std::string("=") + parameter.by_default;
  }
  if (blocks || method.count > 0) signature += ", *";
  if (blocks) {
    method.timeout = method.names.size();
    method.names.push_back("timeout");
    signature += ", timeout=...";
  }
  if (method.count > 0) {
    method.stream = method.names.size();
    method.names.push_back("stream");
    signature += ", stream=None";
  }
  return signature + ")";
}

template <size_t kIndex>
PyMethodDef define_numbered() {
  const Form& form = kCollectiveForms[kIndex / 2];
  const bool blocks = kIndex % 2 == 0;
  const std::string signature = set_up(methods[kIndex], form, blocks);
  const std::string doc =
      blocks ? form.doc : "Start `" + std::string(form.name) + "`, and return its Request.";
  return define<call_numbered<kIndex>>(signature.c_str(), doc.c_str());
}

}  // namespace

nb::object CollectiveCall::new_values(nb::handle placement, Building building) const {
  const bool is_rebuilt = arrays && collective.arrangement;
  if (returns && collective.arrived.empty() && !is_rebuilt) return {};
  auto values = new_list();
  if (is_rebuilt) values.append(decode_filled({}, collective.arrangement.get(), arrays, building));
  for (size_t index = 0; index < collective.arrived.size(); ++index) {
    if (collective.plan->roles[index] != Role::kNew) continue;
    const std::unique_ptr<Message>& message = collective.arrived[index];
    values.append(message ? decode(*message, placement, building) : nb::none());
  }
  return values;
}

void CollectiveCall::attach_result(const nb::python_error& error, nb::handle placement) const {
  if (finish_computes) return;  // it makes the objects itself, and has attached them
  const nb::object values = new_values(placement, Building::kIfPossible);
  hooks.explain_unbuilt(error.value(), nb::none(), result(values));
}

nb::object CollectiveCall::result(nb::object values) const {
  if (!returns) {
    std::optional<StandardArithmetic> on_any_thread;
    if (finish_computes) on_any_thread.emplace();
    return finish(values);
  }
  if (returns == Returns::kNothing || (returns == Returns::kValues && !values)) return nb::none();
  if (!values) return finish;
  return returns == Returns::kValues ? values : nb::borrow(PyList_GET_ITEM(values.ptr(), 0));
}

std::vector<PyMethodDef> collective_methods() {
  return []<size_t... kIndices>(std::index_sequence<kIndices...>) {
    return std::vector{define<run_plan>("_run($self, plan, buffers, timeout=..., stream=None)"),
                       define<start_plan>("_start($self, plan, buffers, finish, stream=None)"),
                       define_numbered<kIndices>()...};
  }(std::make_index_sequence<2 * kCollectiveForms.size()>());
}

}  // namespace tw
