// The two ends of a topic, on which `tw.Publisher` and `tw.Subscriber` are built. `_core.pyi`
// documents them.
#include <nanobind/stl/string_view.h>

#include "binding/decode.hpp"
#include "binding/request.hpp"
#include "binding/scalars.hpp"
#include "binding/staging.hpp"
#include "binding/status.hpp"
#include "binding/waiting.hpp"

namespace tw {
namespace {

Record news_record;

template <class Shared>
struct Handle {
  PyObject base;
  nb::object owner;  // the endpoint
  std::shared_ptr<Shared> shared;

  static Handle& of(PyObject* self) { return *reinterpret_cast<Handle*>(self); }
  Endpoint& endpoint() const { return *reinterpret_cast<Endpoint*>(owner.ptr()); }
  Engine& engine() const { return endpoint().engine(); }
};
using Publishing = Handle<Publication>;
using Subscribing = Handle<Subscription>;

// Its `shared` is still null.
template <class Shared>
nb::object new_handle(PyTypeObject* type, PyObject* comm) {
  if (!Endpoint::is_one(comm)) {
    raise(PyExc_TypeError, std::string("expected a communicator, not ") + Py_TYPE(comm)->tp_name);
  }
  Endpoint::usable(comm);
  nb::object object = checked(type->tp_alloc(type, 0));
  std::construct_at(&Handle<Shared>::of(object.ptr()).owner, nb::borrow(comm));
  std::construct_at(&Handle<Shared>::of(object.ptr()).shared);
  return object;
}

uint64_t hash_of_name(PyObject* name) {
  if (!PyUnicode_Check(name)) raise(PyExc_TypeError, "name must be a str, not " + repr_of(name));
  nb::object owner;
  return hash_of(bytes_in(name, owner));
}

template <class Shared, nb::object (*kMethod)(Handle<Shared>&, const Call&)>
PyObject* method(PyObject* self, PyObject* const* arguments, Py_ssize_t positional,
                 PyObject* keywords) {
  return guarded([&] {
    Endpoint::usable(Handle<Shared>::of(self).owner.ptr());
    return kMethod(Handle<Shared>::of(self), {arguments, positional, keywords});
  });
}

template <class Shared>
int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(Handle<Shared>::of(self).owner.ptr());
  return 0;
}

template <class Shared, void (*kDrop)(Handle<Shared>&)>
void dealloc(PyObject* self) {
  Handle<Shared>& handle = Handle<Shared>::of(self);
  PyObject_GC_UnTrack(self);
  if (handle.shared && !handle.engine().is_forked()) kDrop(handle);
  std::destroy_at(&handle.shared);
  std::destroy_at(&handle.owner);
  free_instance(self);
}

// The publisher's end.

PyObject* open_publication(PyTypeObject* type, PyObject* arguments, PyObject* /*keywords*/) {
  PyObject* comm = nullptr;
  PyObject* name = nullptr;
  if (PyArg_ParseTuple(arguments, "OO", &comm, &name) == 0) return nullptr;
  return guarded([&] {
    const uint64_t hash = hash_of_name(name);
    nb::object object = new_handle<Publication>(type, comm);
    Publishing& self = Publishing::of(object.ptr());
    self.shared = self.engine().with_protocol([&](Protocol& protocol) {
      return protocol.publishers.open(self.endpoint().state.group, hash);
    });
    if (!self.shared) {
      raise(PyExc_ValueError, "this communicator has an open publisher named " + repr_of(name) +
                                  " already: close it, or give this one another name");
    }
    return object;
  });
}

nb::object publish(Publishing& self, const Call& call) {
  const auto [object, timeout, stream] =
      bind(call, {"publish", 3, 3}, {"value", "timeout", "stream"});
  const int64_t timeout_ns = timeout_ns_of(timeout, self.endpoint().state.timeout_ns);
  Engine& engine = self.engine();
  Publication& publication = *self.shared;
  Hold hold;
  Value value;
  hold.capture(object, Access::kRead, value);
  check_servers_limits(self.endpoint(), value);
  if (Hold::OnDevice* arrays = hold.on_device()) {
    staging_hooks().download(arrays->sources, nb::handle(stream), seconds_of(timeout_ns));
  }
  const auto snapshot = std::make_shared<Snapshot>(value);
  if (const size_t nbytes = snapshot->segment_bytes(); nbytes == 0) {
    snapshot->fill(value, nullptr);
  } else {
    without_gil([&] {
      Publishers::Surplus surplus;
      std::unique_ptr<Segment> spare = engine.with_protocol([&](Protocol& protocol) {
        return protocol.publishers.take_spare(publication, nbytes, surplus);
      });
      surplus.clear();
      snapshot->fill(value, std::move(spare));
    });
  }
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
  // First, since nothing may fail once the version has gone out. The GIL keeps other calls away.
  nb::object number = to_python(publication.version + 1);
  const bool is_open = engine.with_protocol([&](Protocol& protocol) {
    return protocol.publishers.publish(publication, snapshot, now_ns());
  });
  return is_open ? number : nb::none();
}

void end_publication(Publishing& self, Ending ending, std::string_view reason) {
  self.engine().catch_up();  // a subscriber whose news has come should get the last version
  const Publishers::Surplus surplus = self.engine().with_protocol([&](Protocol& protocol) {
    protocol.publishers.end(*self.shared, ending, reason);
    return protocol.publishers.take_surplus(now_ns());
  });
}

void drop_publication(Publishing& self) {
  end_publication(self, Ending::kFailed, "dropped it without closing it");
}

nb::object end(Publishing& self, const Call& call) {
  const auto [failure] = bind(call, {"end", 1, 1}, {"failure"});
  if (failure == Py_None) {
    end_publication(self, Ending::kClosed, {});
  } else {
    end_publication(self, Ending::kFailed, nb::cast<std::string_view>(nb::handle(failure)));
  }
  return nb::none();
}

PyObject* published(PyObject* self, void* /*closure*/) {
  return PyLong_FromUnsignedLongLong(Publishing::of(self).shared->version);
}

// The subscriber's end.

PyObject* open_subscription(PyTypeObject* type, PyObject* arguments, PyObject* /*keywords*/) {
  PyObject* comm = nullptr;
  PyObject* src = nullptr;
  PyObject* name = nullptr;
  if (PyArg_ParseTuple(arguments, "OOO", &comm, &src, &name) == 0) return nullptr;
  return guarded([&] {
    const uint64_t hash = hash_of_name(name);
    nb::object object = new_handle<Subscription>(type, comm);
    Subscribing& self = Subscribing::of(object.ptr());
    const int publisher = source_of(src, self.endpoint().group());
    if (publisher == kAny) raise(PyExc_ValueError, "src cannot be ANY: name the publisher's rank");
    self.shared = self.engine().with_protocol([&](Protocol& protocol) {
      return protocol.subscribers.open(self.endpoint().state.group, publisher, hash);
    });
    if (!self.shared) {
      raise(PyExc_ValueError, "a rank can have at most " + std::to_string(kMaxSubscriptions) +
                                  " open subscribers to one other");
    }
    return object;
  });
}

void drop_subscription(Subscribing& self) {
  std::shared_ptr<Message> untaken;  // freed after the unlock
  self.engine().with_protocol([&](Protocol& protocol) {
    untaken = self.shared->message;
    protocol.subscribers.close(*self.shared);
  });
}

nb::object close(Subscribing& self, const Call& /*call*/) {
  drop_subscription(self);
  return nb::none();
}

nb::object news(Subscribing& self, const Call& /*call*/) {
  self.engine().catch_up();
  const Subscription& one = *self.shared;
  Text failure;
  const auto numbers = self.engine().with_protocol([&](Protocol& protocol) {
    protocol.subscribers.advance();
    const std::optional<size_t> arriving = protocol.subscribers.arriving(one);
    const bool is_lost = !arriving && protocol.peers.is_gone(*one.group, one.publisher);
    if (one.notice.ending == Ending::kFailed) {
      failure = one.reason;
    } else if (is_lost) {
      failure = text_of("was lost (", protocol.peers.why_gone(one.publisher), ")");
    }
    return std::tuple(one.changes, one.newest, one.landed, one.taken.load(), arriving.value_or(0),
                      arriving.has_value(), one.is_open, one.is_answered,
                      one.notice.ending == Ending::kClosed, is_lost);
  });
  reap(self.engine());
  return std::apply([&](auto... each) { return news_record(each..., failure); }, numbers);
}

nb::object ask(Subscribing& self, const Call& /*call*/) {
  const bool lacked_memory = self.engine().with_protocol([&](Protocol& protocol) {
    Subscription& one = *self.shared;
    if (std::exchange(one.lacked_memory, false)) return true;
    if (one.newest > one.landed) protocol.subscribers.ask(one);
    return false;
  });
  if (lacked_memory) {
    raise(PyExc_MemoryError,
          "there is no memory for the newest version, which can still be received");
  }
  return nb::none();
}

nb::object change(Subscribing& self, const Call& call) {
  const auto [changes] = bind(call, {"change", 1, 1}, {"changes"});
  const auto known = nb::cast<uint64_t>(nb::handle(changes));
  nb::object request = Request::create(self.endpoint(), Kind::kReceive);
  Operation& receive = Request::from(request.ptr())->state.transfer;
  receive.group = &self.endpoint().group();
  receive.address = self.engine().with_protocol(
      [&](Protocol& protocol) { return protocol.subscribers.address_of_changes(*self.shared); });
  request = started(std::move(request));
  self.engine().with_protocol([&](Protocol& protocol) {
    if (self.shared->changes != known) protocol.subscribers.wake(*self.shared);
  });
  return request;
}

// The landed version, which no other thread gets meanwhile. Unless it is kept, it goes back.
class Taking {
 public:
  explicit Taking(Subscribing& self) : engine_(self.engine()), from_(*self.shared) {
    engine_.with_protocol([&](Protocol&) {
      message_ = std::move(from_.message);
      version_ = from_.landed;
      if (message_) before_ = from_.taken.exchange(version_);
    });
  }
  Taking(const Taking&) = delete;
  Taking& operator=(const Taking&) = delete;
  ~Taking() {
    if (!message_ || engine_.is_forked()) return;
    engine_.with_protocol([&](Protocol& protocol) {
      if (from_.taken == version_) from_.taken = before_;
      if (from_.is_open && from_.landed == version_) from_.message = message_;
      protocol.subscribers.note_change(from_);
    });
  }

  const Message* message() const { return message_.get(); }
  void keep() { message_.reset(); }

 private:
  Engine& engine_;
  Subscription& from_;
  std::shared_ptr<Message> message_;
  uint64_t version_ = 0;
  uint64_t before_ = 0;
};

nb::object take(Subscribing& self, const Call& call) {
  const auto [device, stream] = bind(call, {"take", 2, 2}, {"device", "stream"});
  const nb::object placement = placement_of(device, stream);
  Taking taking(self);
  if (taking.message() == nullptr) return new_tuple();
  nb::object result = checked(PyTuple_Pack(1, decode(*taking.message(), placement).ptr()));
  taking.keep();
  return result;
}

// An ordinary receive, of a message that only points to the version's bytes.
nb::object take_into(Subscribing& self, const Call& call) {
  const auto [out, stream] = bind(call, {"take_into", 2, 2}, {"out", "stream"});
  Endpoint& endpoint = self.endpoint();
  Hold hold;
  Operation receive(Kind::kReceive);
  receive.group = &endpoint.group();
  receive.address = {.context = kPublicationContext, .tag = 0, .peer = self.shared->publisher};
  hold.capture(out, Access::kWrite, receive.value);
  if (!endpoint.state.receives_bump) hold.keep_versions();
  nb::object status = blank_status(receive.value, hold.arrays());
  Taking taking(self);
  const Message* version = taking.message();
  if (version == nullptr) return nb::none();
  receive.message = std::make_unique<Message>();
  receive.message->description.assign(view(version->description));
  receive.message->nbytes = version->nbytes;
  for (const Region& region : version->storage.layout().regions()) {
    receive.message->storage.add(nullptr, region.data, region.nbytes);
  }
  stage(endpoint, receive, hold, stream);
  run_blocking(endpoint, receive, hold, kNever);
  taking.keep();
  return filled(std::move(status), receive);
}

PyObject* taken(PyObject* self, void* /*closure*/) {
  return PyLong_FromUnsignedLongLong(Subscribing::of(self).shared->taken);
}

PyMethodDef publication_methods[] = {
    method_def("publish($self, value, timeout, stream)", method<Publication, publish>),
    method_def("end($self, failure)", method<Publication, end>),
    {},
};
PyGetSetDef publication_attributes[] = {{"version", published, nullptr, nullptr, nullptr}, {}};

PyMethodDef subscription_methods[] = {
    method_def("news($self)", method<Subscription, news>),
    method_def("ask($self)", method<Subscription, ask>),
    method_def("change($self, changes)", method<Subscription, change>),
    method_def("take($self, device, stream)", method<Subscription, take>),
    method_def("take_into($self, out, stream)", method<Subscription, take_into>),
    method_def("close($self)", method<Subscription, close>),
    {},
};
PyGetSetDef subscription_attributes[] = {{"version", taken, nullptr, nullptr, nullptr}, {}};

}  // namespace

void add_publishing_types(nb::module_& module) {
  news_record = {module, "News",
                 "changes newest landed taken arrived_bytes is_arriving is_open is_answered "
                 "has_ended is_lost failure"};
  module.attr("PUBLICATION_CONTEXT") = kPublicationContext;
  add_type(
      module, "Publication", sizeof(Publishing), Py_TPFLAGS_HAVE_GC,
      {slot(Py_tp_doc, "Publication(comm, name, /)\n--\n\n"), slot(Py_tp_new, open_publication),
       slot(Py_tp_dealloc, dealloc<Publication, drop_publication>),
       slot(Py_tp_traverse, traverse<Publication>), slot(Py_tp_methods, publication_methods),
       slot(Py_tp_getset, publication_attributes)});
  add_type(module, "Subscription", sizeof(Subscribing), Py_TPFLAGS_HAVE_GC,
           {slot(Py_tp_doc, "Subscription(comm, src, name, /)\n--\n\n"),
            slot(Py_tp_new, open_subscription),
            slot(Py_tp_dealloc, dealloc<Subscription, drop_subscription>),
            slot(Py_tp_traverse, traverse<Subscription>), slot(Py_tp_methods, subscription_methods),
            slot(Py_tp_getset, subscription_attributes)});
}

}  // namespace tw
