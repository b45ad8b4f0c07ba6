#include "binding/plan_type.hpp"

#include "binding/endpoint.hpp"

namespace tw {
namespace {

PyTypeObject* plan_type = nullptr;

Slice slice_of(nb::handle span) {
  return {nb::cast<int>(span[0]), nb::cast<size_t>(span[1]), nb::cast<size_t>(span[2]),
          nb::cast<size_t>(span[3])};
}

PlanStep step_of(nb::handle items, PyObject* near) {
  PlanStep step{nb::cast<Action>(items[0]), nb::cast<int>(items[1]), {}};
  const int is_near = near != nullptr ? PySequence_Contains(near, nb::object(items[1]).ptr()) : 0;
  if (is_near < 0) throw nb::python_error();
  step.is_near = is_near != 0;
  for (size_t index = 2; index < nb::len(items); ++index) {
    step.slices.at(index - 2) = slice_of(items[index]);
  }
  return step;
}

nb::object build_plan(PyObject* arguments, PyObject* keywords) {
  static std::array<const char*, 11> names{"call",         "roles",    "phases",   "scratch_bytes",
                                           "dtype",        "op",       "in_place", "near",
                                           "phase_dtypes", "contents", nullptr};
  const char* call = nullptr;
  const char* roles = nullptr;
  PyObject* phase_list = nullptr;
  Py_ssize_t scratch_bytes = 0;
  const char* dtype = "";
  const char* op = "";
  PyObject* own = Py_None;
  PyObject* near = nullptr;
  PyObject* phase_dtypes = nullptr;
  const char* contents = "";
  if (PyArg_ParseTupleAndKeywords(
          arguments, keywords, "ssO|nssOOOs", const_cast<char**>(names.data()), &call, &roles,
          &phase_list, &scratch_bytes, &dtype, &op, &own, &near, &phase_dtypes, &contents) == 0) {
    throw nb::python_error();
  }
  const nb::handle spans(own);
  const InPlace in_place =
      spans.is_none() ? InPlace{} : InPlace{slice_of(spans[0]), slice_of(spans[1])};
  std::vector<Phase> phases;
  for (const nb::handle phase : nb::handle(phase_list)) {
    phases.push_back({.repeats = nb::cast<size_t>(phase[0]), .steps = {}});
    for (const nb::handle step : nb::object(phase[1]))
      phases.back().steps.push_back(step_of(step, near));
  }
  if (phase_dtypes != nullptr) {
    for (size_t index = 0; const nb::handle name : nb::handle(phase_dtypes)) {
      phases.at(index++).reducer = find_reducer(nb::cast<const char*>(name), op);
    }
  }
  auto plan = std::make_shared<const Plan>(
      call, roles, std::move(phases), static_cast<size_t>(scratch_bytes),
      *op == '\0' ? Reducer{} : find_reducer(dtype, op), contents);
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

}  // namespace

const PlanHandle& handle_of(PyObject* object) {
  if (Py_TYPE(object) != plan_type) raise(PyExc_TypeError, "expected a plan");
  return *reinterpret_cast<PlanHandle*>(object);
}

void add_plan_type(nb::module_& module) {
  nb::enum_<Action>(module, "Action")
      .value("SEND", Action::kSend)
      .value("LEND", Action::kLend)
      .value("SEND_VALUE", Action::kSendValue)
      .value("SEND_HEAD", Action::kSendHead)
      .value("RECV", Action::kReceive)
      .value("BORROW", Action::kBorrow)
      .value("RECV_VALUE", Action::kReceiveValue)
      .value("RECV_HEAD", Action::kReceiveHead)
      .value("WAIT", Action::kWait)
      .value("WAIT_NEAR", Action::kWaitNear)
      .value("COPY", Action::kCopy)
      .value("REDUCE", Action::kReduce)
      .value("DIVIDE", Action::kDivide);
  module.attr("SCRATCH") = Slice::kScratch;
  module.attr("WHOLE_PAYLOAD") = Phase::kWholePayload;
  module.attr("READ") = Role::kRead;
  module.attr("WRITTEN") = Role::kWritten;
  module.attr("NEW") = Role::kNew;
  plan_type =
      add_type(module, "Plan", sizeof(PlanHandle), 0,
               {slot(Py_tp_doc,
                     "Plan(call, roles, phases, scratch_bytes=0, dtype='', op='', in_place=None, "
                     "near=(), phase_dtypes=(), contents='')\n--\n\n"),
                slot(Py_tp_new, create_plan), slot(Py_tp_dealloc, free_plan)});
}

}  // namespace tw
