#include "binding/request.hpp"

#include <structmember.h>

#include "binding/abandon.hpp"
#include "binding/decode.hpp"
#include "binding/delivery.hpp"
#include "binding/status.hpp"
#include "binding/waiting.hpp"

namespace tw {
namespace {

PyTypeObject* request_type = nullptr;

// The memory of dropped requests. Reusing it pays for their part in garbage collection.
std::array<PyObject*, 128> spares;
size_t spare_count = 0;

void dealloc(PyObject* self) {
  auto& request = *reinterpret_cast<Request*>(self);
  PyObject_GC_UnTrack(self);
  // First, since a close from inside a weak reference's callback would look for it.
  forget(request);
  if (request.weak_references != nullptr) PyObject_ClearWeakRefs(self);
  std::destroy_at(&request.state);
  if (spare_count == spares.size()) return free_instance(self);
  spares[spare_count++] = self;
  Py_DECREF(request_type);
}

// Its reference to itself is left out, which keeps a running request alive. It needs no `tp_clear`:
// a cycle is closed by changing some other object, and that one breaks it.
int traverse(PyObject* self, visitproc visit, void* arg) {
  const Request::State& state = reinterpret_cast<Request*>(self)->state;
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(state.endpoint.ptr());
  Py_VISIT(state.placement.ptr());
  Py_VISIT(state.result.ptr());
  Py_VISIT(state.status.ptr());
  Py_VISIT(state.error.ptr());
  if (state.call) {
    Py_VISIT(state.call->finish.ptr());
    Py_VISIT(state.call->arrays.ptr());
  }
  return state.hold.traverse(visit, arg);
}

// Lets go of the user's arrays.
void let_go(Request& request) noexcept {
  Request::State& state = request.state;
  if (std::exchange(state.is_settled, true)) return;
  try {
    settle(request.operation(), state.hold);
  } catch (const nb::python_error& error) {
    state.error = nb::borrow(error.value());
  }
  state.hold.release();
  if (state.transfer.outcome != Outcome::kDone) state.status.reset();
  state.transfer.value.shared.clear();
  if (state.call) {
    state.call->collective.value.shared.clear();
    state.call->more_values.clear();
  }
}

// Before telling the user that it has finished. Another thread may have taken it from the engine
// and not yet got to it.
void report(Request& request) {
  let_go(request);
  request.state.was_reported = true;
}

nb::object status_of_receive(Request& request) {
  Request::State& state = request.state;
  return state.status ? filled(state.status, state.transfer) : status_of(state.transfer);
}

nb::object build_result(const CollectiveCall& call, nb::handle placement) {
  try {
    return call.result(call.new_values(placement));
  } catch (const nb::python_error& error) {
    if (is_refusal(error)) call.attach_result(error, placement);
    throw;
  }
}

nb::object build_value(Request& request) {
  Request::State& state = request.state;
  if (state.call) return build_result(*state.call, state.placement);
  const Message& message = *state.transfer.message;
  state.attempt = Request::Attempt::kFailed;
  try {
    nb::object value = decode(message, state.placement);
    state.attempt = Request::Attempt::kNone;
    return value;
  } catch (const nb::python_error& error) {
    if (is_refusal(error))
      hooks.explain_unbuilt(error.value(), status_of(state.transfer), nb::none());
    if (is_unbuildable(error, message, state.placement)) {
      state.attempt = Request::Attempt::kUnbuildable;
    }
    throw;
  }
}

nb::object done(Request& request, const Call& call) {
  bind_slowly(call, {"done", 0, 0}, {}, {});
  Engine& engine = request.endpoint().engine();
  if (!request.operation().finished()) engine.poll_once();
  const bool finished = request.operation().finished();
  if (finished) report(request);
  reap(engine);
  return nb::bool_(finished);
}

nb::object wait(Request& request, const Call& call) {
  const auto [timeout] = bind(call, {"wait", 0, 1}, {"timeout"});
  Endpoint& endpoint = request.endpoint();
  const int64_t timeout_ns = timeout_ns_of(timeout, endpoint.state.timeout_ns);
  const Claim claim(request);
  const Operation& operation = request.operation();
  const auto finished = [&] { return operation.finished(); };
  if (!finished() && !endpoint.engine().spin(finished)) {
    Blocked blocked(endpoint.engine(), timeout_ns);
    Waiter waiter;
    waiter.mark(request.operation());
    const bool in_time = blocked.until(finished, waiter.marked());
    blocked.pass_on_interrupt();
    if (!in_time) raise_still_pending(endpoint, operation, timeout_ns, 0);
  }
  reap(endpoint.engine());
  return request.result();
}

nb::object wait_or_withdraw(Request& request, const Call& call) {
  const auto [timeout] = bind(call, {"_wait_or_withdraw", 0, 1}, {"timeout"});
  Endpoint& endpoint = request.endpoint();
  const int64_t timeout_ns = timeout_ns_of(timeout, endpoint.state.timeout_ns);
  const Claim claim(request);
  Operation* operation = &request.operation();
  const auto finished = [&] { return operation->finished(); };
  if (!finished() && !endpoint.engine().spin(finished)) {
    Blocked blocked(endpoint.engine(), timeout_ns);
    blocked.until_finished({&operation, 1});
    let_go(request);
    reap(endpoint.engine());
    blocked.pass_on_interrupt();
    if (operation->outcome != Outcome::kDone) raise_failure(endpoint, *operation, timeout_ns);
  }
  reap(endpoint.engine());
  return request.result();
}

nb::object cancel(Request& request, const Call& call) {
  bind_slowly(call, {"cancel", 0, 0}, {}, {});
  Operation& operation = request.operation();
  Engine& engine = request.endpoint().engine();
  // The other members count on a collective.
  const bool withdrawn =
      operation.kind != Kind::kCollective && engine.with_protocol([&](Protocol& protocol) {
        if (operation.finished()) return false;
        protocol.withdraw(operation, Outcome::kCancelled);
        return operation.finished();
      });
  if (withdrawn) let_go(request);
  reap(engine);
  return nb::bool_(withdrawn);
}

nb::object abandon_method(Request& request, const Call& /*call*/) {
  abandon(request);
  if (request.operation().finished()) let_go(request);
  reap(request.endpoint().engine());
  return nb::none();
}

nb::object reclaim_method(Request& request, const Call& /*call*/) {
  reclaim(request);
  return nb::none();
}

nb::object failed(Request& request, const Call& /*call*/) {
  return nb::bool_(request.operation().finished() && request.operation().outcome != Outcome::kDone);
}

nb::object watch(Request& request, const Call& call) {
  const auto [notifier, token] = bind(call, {"_watch", 2, 2}, {"notifier", "token"});
  request.endpoint().engine().watch(request.operation(),
                                    nb::cast<Notifier&>(nb::handle(notifier)).shared_from_this(),
                                    nb::cast<uint64_t>(nb::handle(token)));
  return nb::none();
}

nb::object unwatch(Request& request, const Call& call) {
  const auto [token] = bind(call, {"_unwatch", 1, 1}, {"token"});
  request.endpoint().engine().unwatch(request.operation(), nb::cast<uint64_t>(nb::handle(token)));
  return nb::none();
}

template <nb::object (*kMethod)(Request&, const Call&)>
PyObject* method(PyObject* self, PyObject* const* arguments, Py_ssize_t positional,
                 PyObject* keywords) {
  return guarded([&] {
    auto& request = *reinterpret_cast<Request*>(self);
    Endpoint::usable(request.state.endpoint.ptr());
    return kMethod(request, {arguments, positional, keywords});
  });
}

PyObject* status(PyObject* self, void* /*closure*/) {
  return guarded([&]() -> nb::object {
    auto& request = *reinterpret_cast<Request*>(self);
    const Operation& operation = request.operation();
    const Outcome outcome = operation.outcome;
    if (outcome != Outcome::kPending) report(request);
    if (operation.kind == Kind::kSend && outcome == Outcome::kDone) {
      return make_status(request.endpoint().state.rank, operation.address.tag,
                         operation.value.layout.nbytes(), view(operation.value.description));
    }
    const bool met =
        outcome == Outcome::kDone || outcome == Outcome::kMismatch || can_reclaim(request);
    return operation.kind == Kind::kReceive && met ? status_of_receive(request) : nb::none();
  });
}

const char* state_in_words(Outcome outcome) {
  switch (outcome) {
    case Outcome::kPending: return "pending";
    case Outcome::kDone: return "done";
    case Outcome::kCancelled: return "cancelled";
    default: return "failed";
  }
}

// It takes no lock, and does not count as telling the user that the request has finished.
PyObject* repr(PyObject* self) {
  return guarded([&] {
    const Operation& operation = reinterpret_cast<Request*>(self)->operation();
    // The garbage collector can show one whose call is still reading its arguments.
    if (operation.group == nullptr) return to_str("<tensorwire request>");
    return to_str("<tensorwire request to " + aim_of(operation) + ": " +
                  state_in_words(operation.outcome) + ">");
  });
}

// No C++ exception carries what the hook raises, since StopIteration is the usual case.
PyObject* forward(nb::handle AwaitingHooks::* hook, PyObject* self, PyObject* arguments = nullptr) {
  const nb::object function =
      nb::steal(guarded([&] { return nb::borrow(awaiting_hooks().*hook); }));
  return function ? PyObject_CallFunctionObjArgs(function.ptr(), self, arguments, nullptr)
                  : nullptr;
}

PyObject* awaited(PyObject* self) { return forward(&AwaitingHooks::awaiting, self); }
PyObject* send(PyObject* self, PyObject* /*value*/) { return forward(&AwaitingHooks::step, self); }
PyObject* throw_in(PyObject* self, PyObject* error) {
  return forward(&AwaitingHooks::throw_in, self, error);
}
PyObject* close(PyObject* self, PyObject* /*none*/) { return forward(&AwaitingHooks::close, self); }

constexpr const char* kForAsyncio = "For asyncio, which runs a request as a coroutine.";

PyMethodDef methods[] = {
    method_def("done($self)", method<done>, "Whether it has finished, failed or been cancelled."),
    method_def("wait($self, timeout=...)", method<wait>,
               "Return what the blocking call would. A timeout or Ctrl-C only stops the waiting."),
    method_def("cancel($self)", method<cancel>,
               "Withdraw it, if it has not committed. True if this call did so."),
    method_def("send($self, value, /)", send, kForAsyncio, METH_O),
    method_def("throw($self, error, /, *legacy)", throw_in, kForAsyncio, METH_VARARGS),
    method_def("close($self)", close, kForAsyncio, METH_NOARGS),
    method_def("_wait_or_withdraw($self, timeout=...)", method<wait_or_withdraw>),
    method_def("_abandon($self)", method<abandon_method>),
    method_def("_reclaim($self)", method<reclaim_method>),
    method_def("_failed($self)", method<failed>),
    method_def("_watch($self, notifier, token)", method<watch>),
    method_def("_unwatch($self, token)", method<unwatch>),
    method_def("__class_getitem__($type, item, /)", Py_GenericAlias, "", METH_O | METH_CLASS),
    {},
};

PyGetSetDef attributes[] = {
    {"status", status, nullptr, "The Status of its message once it is done; else None.", nullptr},
    {},
};

PyMemberDef members[] = {
    {"__weaklistoffset__", T_PYSSIZET, sizeof(PyObject), READONLY, nullptr},
    {},
};

}  // namespace

nb::object Request::create(Endpoint& endpoint, Kind kind) {
  Request* request =
      spare_count > 0
          ? reinterpret_cast<Request*>(PyObject_Init(spares[--spare_count], request_type))
          : PyObject_GC_New(Request, request_type);
  nb::object object = checked(as_object(request));
  request->weak_references = nullptr;
  std::construct_at(&request->state, kind);
  request->state.endpoint = nb::borrow(endpoint.object());
  PyObject_GC_Track(request);
  return object;
}

Request* Request::from(PyObject* object) {
  return Py_TYPE(object) == request_type ? reinterpret_cast<Request*>(object) : nullptr;
}

nb::object started(nb::object object) {
  Request& request = *Request::from(object.ptr());
  Operation& operation = request.operation();
  operation.detached = true;
  operation.owner = &request;
  request.state.hold.anchor_numpy_arrays();
  request.endpoint().engine().start(operation);
  request.keep_until_reaped();  // in time, since reaping takes the GIL
  reap(request.endpoint().engine());
  if (operation.outcome == Outcome::kClosed) request.result();
  return object;
}

nb::object Request::result() {
  Operation& finished = operation();
  report(*this);
  if (state.given_back != 0) raise(hooks.taken(status_of(finished)));
  if (finished.outcome != Outcome::kDone) raise_failure(endpoint(), finished, 0);
  if (state.error) raise(state.error);
  if (finished.kind == Kind::kSend) return nb::none();
  if (finished.kind == Kind::kReceive && !finished.allocates()) return status_of_receive(*this);
  if (state.result) return state.result;
  // Making the result may let another thread in to do the same, so nothing is freed meanwhile.
  ++state.decoders;
  const auto stop_decoding = [](State* self) { --self->decoders; };
  std::unique_ptr<State, decltype(stop_decoding)> decoding(&state, stop_decoding);
  nb::object made = build_value(*this);
  if (!state.result) state.result = std::move(made);
  decoding.reset();
  if (state.decoders == 0) {
    finished.message.reset();
    if (state.call) state.call->collective.arrived.clear();
  }
  return state.result;
}

bool reap_slowly(Engine& engine) noexcept {
  SmallVector<Operation*, 64> finished;
  const bool took_all = try_allocating([&] { engine.take_finished(finished); });
  for (const Operation* operation : finished) {
    auto& request = *static_cast<Request*>(operation->owner);
    let_go(request);
    --request.state.unreaped;
    Py_DECREF(&request.base);
  }
  return took_all;
}

void add_request_type(nb::module_& module) {
  request_type = add_type(
      module, "Request", sizeof(Request), Py_TPFLAGS_DISALLOW_INSTANTIATION | Py_TPFLAGS_HAVE_GC,
      {slot(Py_tp_doc, "A call that runs by itself. Leave its arrays alone until it is done."),
       slot(Py_tp_dealloc, dealloc), slot(Py_tp_traverse, traverse), slot(Py_tp_methods, methods),
       slot(Py_tp_getset, attributes), slot(Py_tp_members, members), slot(Py_tp_repr, repr),
       slot(Py_am_await, awaited)});
}

}  // namespace tw
