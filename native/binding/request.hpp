// A non-blocking call. While it runs, the request holds a reference to itself, so that dropping the
// handle changes nothing. The engine cannot touch Python objects; the next call `reap`s what it
// has finished, or else the `Reaper` does.
#pragma once

#include <optional>

#include "binding/capture.hpp"
#include "binding/collective_forms.hpp"
#include "binding/decode.hpp"
#include "binding/endpoint.hpp"

namespace tw {

// A collective and the values that it works on.
struct CollectiveCall {
  Collective collective;
  std::vector<Value> more_values;  // the first is the operation's own
  std::optional<Returns> returns;
  // With `returns`, the argument that it speaks of. Without, a function of the new values.
  nb::object finish;
  bool finish_computes = false;  // so it needs the same arithmetic on every rank
  nb::object arrays;  // of a tree with plain leaves that it fills, which makes that a new value

  // Null if there are none, and no function needs the empty list.
  nb::object new_values(nb::handle placement, Building building = Building::kOrRaise) const;
  // For an error that `is_refusal`.
  void attach_result(const nb::python_error& error, nb::handle placement) const;
  nb::object result(nb::object values) const;
};

struct Request {
  // How the last try at building a received value ended.
  enum class Attempt : uint8_t { kNone, kFailed, kUnbuildable };

  struct State {
    explicit State(Kind kind) : transfer(kind) {}

    Operation transfer;
    std::unique_ptr<CollectiveCall> call;
    Hold hold;
    nb::object endpoint;
    nb::object placement;
    nb::object result;
    nb::object status;        // of a receive into a tree
    nb::object error;         // from settling the hold
    uint64_t given_back = 0;  // the sequence of its message, after `abandon`
    int decoders = 0;
    int claims = 0;
    int unreaped = 0;  // references to itself
    Attempt attempt = Attempt::kNone;
    bool is_settled = false;
    bool was_reported = false;  // some call has said that it has finished
    bool was_abandoned = false;
  };

  PyObject base;
  PyObject* weak_references;
  State state;

  static nb::object create(Endpoint& endpoint, Kind kind);
  // Null if the object is no request.
  static Request* from(PyObject* object);

  Endpoint& endpoint() const { return *reinterpret_cast<Endpoint*>(state.endpoint.ptr()); }
  Operation& operation() { return state.call ? state.call->collective : state.transfer; }
  // Of a finished request: what the blocking call would have returned or raised.
  nb::object result();
  // Once its operation has started.
  void keep_until_reaped() {
    Py_INCREF(&base);
    ++state.unreaped;
  }
};

// Starts a request and returns it. A closed communicator refuses at once, not through the request.
nb::object started(nb::object object);

// False if there was no memory to take them, so that they are left for the next time.
bool reap_slowly(Engine& engine) noexcept;
inline void reap(Engine& engine) {
  if (engine.has_finished()) reap_slowly(engine);
}

void add_request_type(nb::module_& module);
void add_wait_functions(nb::module_& module);

}  // namespace tw
