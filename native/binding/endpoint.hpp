// The native base of `Communicator`: one group of one engine.
#pragma once

#include "binding/arguments.hpp"
#include "binding/hooks.hpp"
#include "binding/reaper.hpp"
#include "engine/engine.hpp"

namespace tw {

// A `regroup` outlasts a timeout or an interrupt. The GIL guards this.
struct RegroupState {
  nb::object plan;
  nb::object barrier;  // its request, while that runs
  // A call has passed and then raised. The next takes its result, unless collectives came between.
  std::optional<uint64_t> unreturned_after;
  int barriers_left = 0;
  bool has_passed_one = false;
  bool is_in_barrier = false;  // some thread is
  bool is_with_python = false;
};

struct Endpoint {
  struct State {
    std::shared_ptr<Engine> engine;
    std::shared_ptr<Group> group;
    std::unique_ptr<Reaper> reaper;  // of the world, until it closes
    nb::object placement;            // the same object for groups whose plans are the same
    RegroupState regroup;
    int rank = 0;  // in the group
    bool is_world = false;
    int64_t timeout_ns = kNever;
    double timeout_seconds = 0;  // as it was given, or infinite
    Fit fit = Fit::kExact;
    bool discards_misfits = false;
    bool receives_bump = true;  // the versions of the tensors that they fill
    bool collectives_bump = true;
  };

  PyObject base;
  State state;

  static bool is_one(PyObject* object);
  // Raises unless the engine can be used in this process.
  static Endpoint& usable(PyObject* self) {
    auto& endpoint = *reinterpret_cast<Endpoint*>(self);
    if (!endpoint.state.engine || endpoint.state.engine->is_forked()) [[unlikely]] {
      raise(hooks.forked());
    }
    return endpoint;
  }
  PyObject* object() { return &base; }
  Engine& engine() const { return *state.engine; }
  Group& group() const { return *state.group; }
};

// A method of Endpoint, as CPython calls it.
template <nb::object (*kMethod)(Endpoint&, const Call&)>
PyObject* endpoint_method(PyObject* self, PyObject* const* arguments, Py_ssize_t positional,
                          PyObject* keywords) {
  return guarded(
      [&] { return kMethod(Endpoint::usable(self), {arguments, positional, keywords}); });
}

template <nb::object (*kMethod)(Endpoint&, const Call&)>
PyMethodDef define(const char* signature, const char* doc = "") {
  return method_def(signature, endpoint_method<kMethod>, doc);
}

// Raises ValueError if this is a client, and its server would refuse the value.
void check_servers_limits(const Endpoint& self, const Value& value);

// The methods, by the file that has them.
std::vector<PyMethodDef> message_methods();
std::vector<PyMethodDef> collective_methods();
std::vector<PyMethodDef> inspection_methods();
std::vector<PyMethodDef> star_methods();
std::vector<PyMethodDef> regroup_methods();

void add_endpoint_type(nb::module_& module);
void add_inspection_types(nb::module_& module);
void add_publishing_types(nb::module_& module);
void add_plan_type(nb::module_& module);

}  // namespace tw
