#include "binding/staging.hpp"

#include <nanobind/stl/string_view.h>

namespace tw {
namespace {

constexpr size_t kDownloadedAtOnceBytes = size_t{64} << 10;

// The copying thread's end of a staged operation. `_core.pyi` documents it.
struct Staged {
  std::shared_ptr<Engine> engine;
  std::shared_ptr<Staging> staging;

  void watch(Notifier& notifier, uint64_t token) const {
    staging->wake = [to = notifier.shared_from_this(), token] { to->post(token); };
  }
  void publish(size_t nbytes) const {
    engine->with_protocol([&](Protocol& protocol) { protocol.publish(*staging, nbytes); });
  }
  void finish() const {
    engine->with_protocol([&](Protocol& protocol) { protocol.release(*staging); });
  }
  void fail(std::string_view reason) const { engine->fail(*staging, reason); }
};

}  // namespace

void stage_slowly(Endpoint& self, Operation& operation, Hold& hold, PyObject* stream) {
  Hold::OnDevice& arrays = *hold.on_device();
  // A collective that reduces reads what it writes. The others overwrite it whole.
  const bool reads_targets = operation.kind == Kind::kCollective &&
                             static_cast<Collective&>(operation).plan->reducer.itemsize != 0;
  const auto staging = std::make_shared<Staging>();
  arrays.staging = staging;
  staging->uploads = arrays.targets.size() > 0;
  staging_hooks().begin(Staged{self.state.engine, staging}, arrays.sources, arrays.targets,
                        reads_targets, or_none(stream));
  operation.staging = staging.get();
}

void stage_or_download(Endpoint& self, Operation& send, Hold& hold, PyObject* stream,
                       int64_t timeout_ns) {
  if (send.value.layout.nbytes() > kDownloadedAtOnceBytes) {
    return stage_slowly(self, send, hold, stream);
  }
  staging_hooks().download(hold.on_device()->sources, or_none(stream), seconds_of(timeout_ns));
}

void add_staging_type(nb::module_& module) {
  nb::enum_<Staging::Stage>(module, "Stage")
      .value("NEW", Staging::Stage::kNew)
      .value("RUNNING", Staging::Stage::kRunning)
      .value("ARRIVED", Staging::Stage::kArrived)
      .value("BROKEN", Staging::Stage::kBroken)
      .value("OVER", Staging::Stage::kOver);
  module.attr("EVERYTHING") = Staging::kEverything;
  nb::class_<Staged>(module, "Staged")
      .def_prop_ro("stage", [](const Staged& self) { return self.staging->stage.load(); })
      .def_prop_ro("arrived", [](const Staged& self) { return self.staging->arrived.load(); })
      .def_prop_ro("group",
                   [](const Staged& self) {
                     return reinterpret_cast<uintptr_t>(self.staging->group.load());
                   })
      .def("watch", &Staged::watch)
      .def("publish", &Staged::publish)
      .def("finish", &Staged::finish)
      .def("fail", &Staged::fail);
}

}  // namespace tw
