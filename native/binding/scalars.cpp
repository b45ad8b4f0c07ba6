#include "binding/scalars.hpp"

#include "binding/hooks.hpp"
#include "data/description.hpp"

namespace tw {

bool is_plain(PyObject* object) {
  return object == Py_None || PyLong_Check(object) || PyFloat_Check(object) ||
         PyUnicode_Check(object) || PyBytes_Check(object) || PyComplex_Check(object) ||
         PyByteArray_Check(object) || PyAnySet_Check(object);
}

bool is_mapping(PyObject* object) {
  const int answer = PyObject_IsInstance(object, hooks.mapping_type.ptr());
  if (answer < 0) throw nb::python_error();
  return answer == 1;
}

bool put_number(Bytes& out, PyObject* object) {
  if (PyUnicode_Check(object) || PyBytes_Check(object)) return false;  // sooner than below
  if (object == Py_None) {
    put(out, NodeType::kNone);
  } else if (PyBool_Check(object)) {
    put(out, object == Py_True ? NodeType::kTrue : NodeType::kFalse);
  } else if (PyLong_Check(object)) {
    int overflow = 0;
    const int64_t small = PyLong_AsLongLongAndOverflow(object, &overflow);
    put(out, overflow == 0 ? NodeType::kInt : NodeType::kBigInt);
    if (overflow == 0) {
      put(out, small);
    } else {
      put_text(out, PyUnicode_AsUTF8(checked(PyNumber_ToBase(object, 16)).ptr()));
    }
  } else if (PyFloat_Check(object)) {
    put(out, NodeType::kFloat);
    put(out, PyFloat_AS_DOUBLE(object));
  } else if (PyComplex_Check(object)) {
    put(out, NodeType::kComplex);
    put(out, PyComplex_AsCComplex(object));
  } else {
    return false;
  }
  return true;
}

ByteView bytes_in(PyObject* object, nb::object& owner) {
  if (PyUnicode_Check(object) && PyUnicode_IS_ASCII(object)) {
    owner = nb::borrow(object);
    return {static_cast<char*>(PyUnicode_DATA(object)),
            static_cast<size_t>(PyUnicode_GET_LENGTH(object))};
  }
  if (!PyUnicode_Check(object) && !PyBytes_Check(object)) {
    // A view of our own keeps a bytearray from being resized.
    owner = checked(PyMemoryView_GetContiguous(object, PyBUF_READ, 'C'));
    const Py_buffer* buffer = PyMemoryView_GET_BUFFER(owner.ptr());
    return {static_cast<char*>(buffer->buf), static_cast<size_t>(buffer->len)};
  }
  owner = PyBytes_Check(object)
              ? nb::borrow(object)
              : checked(PyUnicode_AsEncodedString(object, "utf-8", "surrogatepass"));
  return {PyBytes_AS_STRING(owner.ptr()), static_cast<size_t>(PyBytes_GET_SIZE(owner.ptr()))};
}

void put_name(Bytes& out, nb::handle flattened) {
  nb::object owner;
  put(out, NodeType::kObject);
  put_text(out, bytes_in(PyTuple_GET_ITEM(flattened.ptr(), 0), owner));
}

}  // namespace tw
