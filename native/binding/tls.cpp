// OpenSSL is called with the GIL, so no fork from Python finds one of its locks held by us.
#include "binding/tls.hpp"

#include "link/tcp/heap_room.hpp"

namespace tw {
namespace {

struct TlsObject {
  PyObject base;
  TlsSession* session;  // null once a link has it
};

PyTypeObject* tls_type = nullptr;

TlsSession*& session_in(PyObject* self) { return reinterpret_cast<TlsObject*>(self)->session; }

TlsSession& session_of(PyObject* self) {
  if (session_in(self) == nullptr) raise(PyExc_ValueError, "a link has taken this session");
  return *session_in(self);
}

ByteView view_of(PyObject* bytes) {
  if (!PyBytes_Check(bytes)) raise(PyExc_TypeError, "expected bytes");
  return {PyBytes_AS_STRING(bytes), static_cast<size_t>(PyBytes_GET_SIZE(bytes))};
}

template <class Body>
PyObject* with_room(Body body) {
  return guarded([&] {
    const HeapRoom room;
    if (!room) throw std::bad_alloc();
    return body();
  });
}

void raise_if_failed(const TlsSession& session) {
  if (session.failure() == nullptr) return;
  raise(PyExc_ConnectionError,
        std::string("the encrypted connection failed: ") + session.failure());
}

const OpenSsl* openssl = nullptr;

PyObject* load_openssl(PyObject* /*module*/, PyObject* file) {
  return guarded([&] {
    openssl = &OpenSsl::load(view_of(file).data());
    return to_str(openssl->OpenSSL_version(0));
  });
}

PyObject* create(PyTypeObject* type, PyObject* arguments, PyObject* /*keywords*/) {
  return with_room([&] {
    int calls = 0;
    PyObject* identity = nullptr;
    PyObject* key = nullptr;
    Py_ssize_t records = 0;
    if (PyArg_ParseTuple(arguments, "pSSn", &calls, &identity, &key, &records) == 0) {
      throw nb::python_error();
    }
    if (openssl == nullptr) raise(PyExc_RuntimeError, "OpenSSL is not loaded");
    nb::object self = checked(type->tp_alloc(type, 0));
    session_in(self.ptr()) = new TlsSession({.calls = calls != 0,
                                             .identity = view_of(identity),
                                             .key = view_of(key),
                                             .records_per_key = static_cast<size_t>(records)});
    return self;
  });
}

void dealloc(PyObject* self) {
  delete session_in(self);
  free_instance(self);
}

PyObject* shake_hands(PyObject* self, PyObject* data) {
  return with_room([&]() -> nb::object {
    ByteView input = view_of(data);
    const bool done = session_of(self).shake_hands(input);
    raise_if_failed(session_of(self));
    return nb::bool_(done);
  });
}

PyObject* open_record(PyObject* self, PyObject* arguments) {
  return with_room([&] {
    PyObject* data = nullptr;
    Py_ssize_t most = 0;
    if (PyArg_ParseTuple(arguments, "Sn", &data, &most) == 0) throw nb::python_error();
    std::array<char, TlsSession::kRecordBytes> plain;
    ByteView input = view_of(data);
    const size_t room = std::min(plain.size(), static_cast<size_t>(most));
    const size_t opened = session_of(self).open(input, {plain.data(), room});
    raise_if_failed(session_of(self));
    return to_bytes({plain.data(), opened});
  });
}

PyObject* seal(PyObject* self, PyObject* data) {
  return guarded([&] {
    TlsSession& session = session_of(self);
    const ByteView plain = view_of(data);
    const size_t records = plain.size() / TlsSession::kRecordBytes + 1;
    session.output().reserve(session.output().size() + plain.size() +
                             records * TlsSession::kRecordOverhead);
    const HeapRoom room;
    if (!room) throw std::bad_alloc();
    session.seal(plain);
    return nb::none();
  });
}

PyObject* take_output(PyObject* self, PyObject* /*nothing*/) {
  return guarded([&] {
    std::string& output = session_of(self).output();
    nb::object taken = to_bytes(output);
    std::string().swap(output);
    return taken;
  });
}

PyObject* wanted(PyObject* self, PyObject* /*nothing*/) {
  return guarded([&] { return to_python(session_of(self).wanted()); });
}

}  // namespace

std::unique_ptr<TlsSession> take_tls_session(nb::handle session) {
  if (session.is_none()) return nullptr;
  if (!Py_IS_TYPE(session.ptr(), tls_type)) raise(PyExc_TypeError, "expected a TlsSession");
  std::unique_ptr<TlsSession> taken(&session_of(session.ptr()));
  session_in(session.ptr()) = nullptr;
  return taken;
}

void add_tls(nb::module_& module) {
  static PyMethodDef functions[] = {
      method_def("load_openssl($module, file, /)", load_openssl, "", METH_O), {}};
  static PyMethodDef methods[] = {
      method_def("shake_hands($self, data, /)", shake_hands, "", METH_O),
      method_def("open($self, data, most, /)", open_record, "", METH_VARARGS),
      method_def("seal($self, data, /)", seal, "", METH_O),
      method_def("take_output($self, /)", take_output, "", METH_NOARGS),
      method_def("wanted($self, /)", wanted, "", METH_NOARGS),
      {}};
  if (PyModule_AddFunctions(module.ptr(), functions) != 0) throw nb::python_error();
  tls_type = add_type(
      module, "TlsSession", sizeof(TlsObject), 0,
      {slot(Py_tp_doc, "TlsSession(calls, identity, key, records_per_key, /)\n--\n\n"),
       slot(Py_tp_new, create), slot(Py_tp_dealloc, dealloc), slot(Py_tp_methods, methods)});
}

}  // namespace tw
