// The module, and the parts of it that are not on the path of a message. `_core.pyi` documents it.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include "binding/arrays.hpp"
#include "binding/foreign_wait.hpp"
#include "binding/outline.hpp"
#include "binding/request.hpp"
#include "binding/staging.hpp"
#include "binding/status.hpp"
#include "binding/tls.hpp"
#include "binding/waiting.hpp"
#include "data/recycler.hpp"
#include "link/shm/shm_link.hpp"
#include "link/tcp/tcp_link.hpp"

namespace tw {
namespace {

void attach_shm(Engine& engine, int peer, int socket, int memory, int doorbell, int pid,
                int own_doorbell) {
  engine.attach(peer, std::make_unique<ShmLink>(ShmLink::Setup{
                          engine.rank(), peer, Descriptor(socket), Descriptor(memory),
                          Descriptor(doorbell), pid, Descriptor(own_doorbell)}));
}

void attach_area(Engine& engine, int peer, int memory) {
  Descriptor borrowed(memory);
  const std::unique_ptr<Descriptor, void (*)(Descriptor*)> give_back(
      &borrowed, [](Descriptor* one) { one->release(); });
  Mapping area = Mapping::shared(borrowed);
  engine.with_protocol(
      [&](Protocol& protocol) { protocol.collectives.posts().attach_area(peer, std::move(area)); });
}

void attach_tcp(Engine& engine, int peer, int socket, double host_timeout, const nb::bytes& unsent,
                nb::handle tls) {
  Descriptor owned(socket);
  engine.attach(peer, std::make_unique<TcpLink>(
                          peer, std::move(owned), timeout_ns_of(nb::float_(host_timeout).ptr(), 0),
                          ByteView(unsent.c_str(), unsent.size()), take_tls_session(tls)));
}

void become_server(Engine& engine, size_t max_message_bytes, size_t max_backlog_bytes, int cores) {
  const Star star{Star::End::kServer, max_message_bytes, max_backlog_bytes, cores};
  engine.with_protocol([&](Protocol& protocol) { protocol.make_star(star); });
}

void become_client(Engine& engine, size_t max_message_bytes) {
  const Star star{.end = Star::End::kClient, .max_message_bytes = max_message_bytes};
  engine.with_protocol([&](Protocol& protocol) { protocol.make_star(star); });
}

void begin_after(Engine& engine, uint64_t regroups) {
  engine.with_protocol([&](Protocol& protocol) { protocol.peers.regrouping.finished = regroups; });
}

void want_regroup(Engine& engine, bool is_wanted) {
  engine.with_protocol(
      [&](Protocol& protocol) { protocol.peers.regrouping.is_wanted = is_wanted; });
}

void end_regroup(Engine& engine, bool has_passed) {
  engine.with_protocol([&](Protocol& protocol) {
    has_passed ? protocol.pass_regroup(true) : protocol.end_regroup();
  });
}

std::vector<int> lost_peers(Engine& engine) {
  std::vector<int> lost;
  engine.with_protocol([&](const Protocol& protocol) {
    for (const Peer& peer : protocol.peers.entries) {
      if (peer.rank >= 0 && peer.gone()) lost.push_back(peer.rank);
    }
  });
  return lost;
}

void add_engine(nb::module_& module) {
  nb::class_<Engine>(module, "Engine")
      .def(nb::new_([](int rank, int size, size_t budget_bytes, size_t recycle_limit_bytes) {
        return std::make_shared<Engine>(rank, size, budget_bytes, recycle_limit_bytes);
      }))
      .def_prop_ro("doorbell", &Engine::doorbell_fd)
      .def_prop_ro("forked", &Engine::is_forked)
      .def("become_server", become_server)
      .def("become_client", become_client)
      .def("attach_shm", attach_shm)
      .def("attach_area", attach_area)
      .def("attach_tcp", attach_tcp, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("expect", &Engine::expect)
      .def("drop", &Engine::drop)
      .def("lost_peers", lost_peers)
      .def("begin_after", begin_after)
      .def("want_regroup", want_regroup)
      .def("end_regroup", end_regroup)
      .def("set_crowded", &Engine::set_crowded)
      .def("start", &Engine::start_progress_thread)
      .def("stop", [](Engine& engine) { without_gil([&] { engine.end_close(nullptr); }); });
  nb::class_<Notifier>(module, "Notifier")
      .def(nb::new_([] { return std::make_shared<Notifier>(); }))
      .def("fileno", &Notifier::fd)
      .def("post", &Notifier::post)
      .def("take", &Notifier::take);
  nb::enum_<Fit>(module, "Fit")
      .value("EXACT", Fit::kExact)
      .value("SAME_COUNT", Fit::kSameCount)
      .value("AT_MOST", Fit::kAtMost);

  module.def("create_link_memory", [](size_t ring_bytes, size_t cells) {
    return ShmLink::create_memory(ring_bytes, cells).release();
  });
  module.def("create_area", [](size_t nbytes) {
    return create_shared_memory("tensorwire-area", area_size_for(nbytes)).release();
  });
  module.def("create_memory_file", [](const char* label) {
    return Descriptor(memfd_create(label, MFD_CLOEXEC), "memfd_create").release();
  });
  module.def("can_reach", [](int pid, uintptr_t address, const nb::bytes& expected) {
    return ShmLink::can_reach(pid, address, {expected.c_str(), expected.size()});
  });
  module.def("copy_routine", copy_routine);
  module.def("recycled_bytes", [] { return Recycler::instance().kept_bytes(); });
}

nb::object describe(nb::handle array, bool writable) {
  ArrayView view;
  if (!view_array(array.ptr(), writable, view)) {
    raise(PyExc_TypeError, std::string("expected an array, not ") + Py_TYPE(array.ptr())->tp_name);
  }
  if (writable && !view.writable) raise(PyExc_ValueError, "the array is read-only");
  return new_tuple(name_of(view.dtype), shape_of(view.shape), view.dtype.itemsize);
}

// False unless it is an int or a tuple of ints that makes an array of a possible size.
bool read_plain_shape(PyObject* shape, size_t itemsize, Node& node) {
  const bool is_tuple = PyTuple_Check(shape);
  const Py_ssize_t count = is_tuple ? PyTuple_GET_SIZE(shape) : 1;
  if (std::cmp_greater(count, kMaxDimensions)) return false;
  auto bound = static_cast<int64_t>(itemsize);  // strides must fit even if it is empty
  node.nbytes = itemsize;
  for (Py_ssize_t axis = 0; axis < count; ++axis) {
    PyObject* item = is_tuple ? PyTuple_GET_ITEM(shape, axis) : shape;
    int overflow = 0;
    const int64_t extent =
        PyLong_CheckExact(item) ? PyLong_AsLongLongAndOverflow(item, &overflow) : -1;
    if (extent < 0 || __builtin_mul_overflow(bound, std::max<int64_t>(extent, 1), &bound))
      return false;
    node.shape.push_back(extent);
    node.nbytes *= static_cast<size_t>(extent);
  }
  return true;
}

nb::object shared_array(int library, std::string_view dtype, size_t itemsize, nb::handle shape) {
  Node node;
  if (!read_plain_shape(shape.ptr(), itemsize, node)) return nb::none();
  node.type = NodeType::kArray;
  node.library = static_cast<Library>(library);
  node.dtype = Dtype::named(dtype, itemsize);
  const std::shared_ptr<Pages> pages = Pages::create(node.nbytes);
  return build_array(node, pages, pages->data(), {});
}

}  // namespace
}  // namespace tw

NB_MODULE(_core, module) {
  using namespace tw;  // NOLINT(google-build-using-namespace)
  // A communicator may be left to daemon threads and forked children.
  nb::set_leak_warnings(false);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const std::system_error&) {
      translate_exception();
    }
  });
  prepare_thread_to_throw();
  load_numpy();
  module.def("set_hooks", [](nb::handle source) { hooks = Hooks{{source.inc_ref()}}; });
  add_engine(module);
  add_status_type(module);
  add_failure_types(module);
  add_request_type(module);
  add_wait_functions(module);
  add_foreign_wait_type(module);
  add_endpoint_type(module);
  add_inspection_types(module);
  add_plan_type(module);
  add_publishing_types(module);
  add_staging_type(module);
  module.attr("ADMISSION_CONTEXT") = kAdmissionContext;
  add_tls(module);
  module.def("describe", describe, nb::arg("x").none(), nb::arg("writable") = false);
  module.def("outline", [](const nb::bytes& description) {
    return outline({description.c_str(), description.size()});
  });
  module.attr("NUMPY_NUMBER") = static_cast<int>(Library::kNumpy);
  module.attr("TORCH_NUMBER") = static_cast<int>(Library::kTorch);
  module.def("shared_array", shared_array, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  module.def("recycled_array", recycled_array);
}
