// A non-blocking call. While it runs, the request holds a reference to itself, so that dropping the
// handle changes nothing. The engine cannot touch Python objects; the next call `reap`s what it
// has finished.
#pragma once

#include "binding/capture.hpp"
#include "binding/endpoint.hpp"

namespace tw {

// A collective and the values that it works on.
struct CollectiveCall {
  Collective collective;
  std::vector<Value> more_values;  // the first is the operation's own
  nb::object finish;               // makes a request's result from the new values

  nb::object new_values(nb::handle placement) const;
};

struct Request {
  struct State {
    explicit State(Operation::Kind kind) : transfer(kind) {}

    Operation transfer;
    std::unique_ptr<CollectiveCall> call;
    Hold hold;
    nb::object endpoint;
    nb::object placement;
    nb::object result;
    int decoders = 0;
  };

  PyObject base;
  PyObject* weak_references;
  State state;

  static nb::object create(Endpoint& endpoint, Operation::Kind kind);
  // Null if the object is no request.
  static Request* from(PyObject* object);

  Endpoint& endpoint() const { return *reinterpret_cast<Endpoint*>(state.endpoint.ptr()); }
  Operation& operation() { return state.call ? state.call->collective : state.transfer; }
  // Of a finished request: what the blocking call would have returned or raised.
  nb::object result();
};

// Starts a request and returns it. A closed communicator refuses at once, not through the request.
nb::object started(nb::object object);

void reap_slowly(Engine& engine);
inline void reap(Engine& engine) {
  if (engine.has_finished()) reap_slowly(engine);
}

void add_request_type(nb::module_& module);
void add_wait_functions(nb::module_& module);

}  // namespace tw
