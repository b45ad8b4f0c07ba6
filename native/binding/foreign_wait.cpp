#include "binding/foreign_wait.hpp"

#include <list>

#include "binding/request.hpp"
#include "binding/sigint_relay.hpp"
#include "binding/waiting.hpp"

namespace tw {
namespace {

PyTypeObject* foreign_wait_type = nullptr;

// The part of a wait that is one engine's.
struct Share {
  explicit Share(Engine& engine) : engine(engine) {}
  Share(const Share&) = delete;
  Share& operator=(const Share&) = delete;
  ~Share() {
    if (!is_open || engine.is_forked()) return;
    engine.with_protocol([&](Protocol&) { engine.locked_ledger().close(entry, now_ns()); });
  }

  void open(uint64_t token) {
    entry.operations = operations;
    entry.token = token;
    engine.with_protocol([&](Protocol&) { engine.locked_ledger().open(entry, now_ns()); });
    is_open = true;
  }

  // The GIL keeps a blocked thread from leaving, and so its operations from going.
  bool withdraw(uint64_t thread) {
    return engine.is_forked() || engine.with_protocol([&](Protocol& protocol) {
      Operations blocked = protocol.operations.pending();
      std::erase_if(blocked, [&](const Operation* one) {
        return one->waiter == nullptr || one->waiter->thread != thread;
      });
      for (Operation* one : blocked) protocol.withdraw(*one, Outcome::kInterrupted);
      for (Operation* one : operations) protocol.withdraw(*one, Outcome::kInterrupted);
      return std::ranges::all_of(operations, &Operation::finished);
    });
  }

  Engine& engine;
  std::vector<Operation*> operations;
  WaitLedger::Entry entry;
  bool is_open = false;
};

struct State {
  nb::object requests;  // they keep their operations and engines, so they go last
  std::list<Share> shares;
  std::optional<SigintRelay> relay;
};

struct ForeignWait {
  PyObject base;
  State* state;  // null once it has ended
};

State*& state_of(PyObject* self) { return reinterpret_cast<ForeignWait*>(self)->state; }

PyObject* end(PyObject* self, PyObject* /*none*/) {
  delete std::exchange(state_of(self), nullptr);
  Py_RETURN_NONE;
}

void dealloc(PyObject* self) {
  delete state_of(self);
  free_instance(self);
}

PyObject* has_ended(PyObject* self, PyObject* /*none*/) {
  return nb::bool_(state_of(self) == nullptr).release().ptr();
}

PyObject* saw_sigint(PyObject* self, PyObject* /*none*/) {
  const State* state = state_of(self);
  return nb::bool_(state != nullptr && state->relay && state->relay->has_fired()).release().ptr();
}

PyObject* withdraw(PyObject* self, PyObject* thread) {
  return guarded([&] {
    const auto ident = nb::cast<uint64_t>(nb::handle(thread));
    bool finished = true;
    if (State* state = state_of(self)) {
      for (Share& share : state->shares) finished &= share.withdraw(ident);
    }
    return nb::bool_(finished);
  });
}

nb::object begin(nb::handle requests, uint64_t token, bool relays_sigint) {
  auto state = std::make_unique<State>();
  state->requests = checked(PySequence_Tuple(requests.ptr()));
  for (const nb::handle item : nb::borrow<nb::tuple>(state->requests)) {
    Request* request = Request::from(item.ptr());
    if (request == nullptr) raise(PyExc_TypeError, "expected requests, not " + repr_of(item));
    Engine& engine = Endpoint::usable(request->state.endpoint.ptr()).engine();
    const auto found = std::ranges::find_if(
        state->shares, [&](const Share& share) { return &share.engine == &engine; });
    Share& share = found != state->shares.end() ? *found : state->shares.emplace_back(engine);
    share.operations.push_back(&request->operation());
  }
  // The relay first, so that it is there once `tensorwire status` shows the wait.
  if (relays_sigint) state->relay.emplace();
  for (Share& share : state->shares) share.open(token);
  nb::object object = checked(as_object(PyObject_New(ForeignWait, foreign_wait_type)));
  state_of(object.ptr()) = state.release();
  return object;
}

PyMethodDef methods[] = {
    method_def("end($self)", end, "", METH_NOARGS),
    method_def("has_ended($self)", has_ended, "", METH_NOARGS),
    method_def("saw_sigint($self)", saw_sigint, "", METH_NOARGS),
    method_def("withdraw($self, thread, /)", withdraw, "", METH_O),
    {},
};

}  // namespace

void add_foreign_wait_type(nb::module_& module) {
  foreign_wait_type =
      add_type(module, "ForeignWait", sizeof(ForeignWait), Py_TPFLAGS_DISALLOW_INSTANTIATION,
               {slot(Py_tp_dealloc, dealloc), slot(Py_tp_methods, methods)});
  module.def("foreign_wait", begin);
  module.def("await_sigint", [] { without_gil(await_sigint); });
}

}  // namespace tw
