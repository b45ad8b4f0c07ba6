// What all of the binding shares: errors, the GIL, and making objects and types.
// Everything in the binding runs with the GIL unless it says otherwise.
#pragma once

#include <nanobind/nanobind.h>

#include <cstring>
#include <string>
#include <string_view>

#include "os/reserve.hpp"

namespace tw {

namespace nb = nanobind;

// Takes a new reference from the C API, where null means that an exception is set.
inline nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

// nanobind's own constructors do not check for a shortage.
inline nb::list new_list() { return nb::steal<nb::list>(checked(PyList_New(0)).release()); }
inline nb::dict new_dict() { return nb::steal<nb::dict>(checked(PyDict_New()).release()); }

[[noreturn]] void raise(PyObject* type, const std::string& message);
[[noreturn]] void raise(nb::handle exception);

// Sets the Python exception for the C++ one being handled.
void translate_exception();

// The boundary of each function that CPython calls directly.
template <class Body>
PyObject* guarded(Body body) {
  prepare_thread_to_throw();
  try {
    return body().release().ptr();
  } catch (const std::exception&) {
    translate_exception();
    return nullptr;
  }
}

// A thread that returns at exit never gets the GIL back: see thread_exit.cpp.
template <class Body>
auto without_gil(Body body) {
  const nb::gil_scoped_release released;
  return body();
}

inline nb::object to_str(std::string_view text) {
  return checked(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

inline nb::object to_bytes(std::string_view data) {
  return checked(PyBytes_FromStringAndSize(data.data(), std::ssize(data)));
}

// nanobind's conversions and `make_tuple` do not check for a shortage either.
template <class Value>
nb::object to_python(const Value& value) {
  if constexpr (std::is_convertible_v<Value, std::string_view>) {
    return to_str(value);
  } else {
    return checked(
        nb::detail::make_caster<Value>::from_cpp(value, nb::rv_policy::copy, nullptr).ptr());
  }
}

template <class... Values>
nb::object new_tuple(const Values&... values) {
  return checked(PyTuple_Pack(sizeof...(values), to_python(values).ptr()...));
}

std::string repr_of(nb::handle object);

inline PyObject* as_object(void* object) { return static_cast<PyObject*>(object); }

// A function or method. Its signature, such as "wait($self, timeout=...)", gives its name, and is
// what `inspect` shows and stubtest compares with the stub.
template <class Function>
PyMethodDef method_def(const std::string& signature, Function* function, const char* doc = "",
                       int flags = METH_FASTCALL | METH_KEYWORDS) {
  return {strdup(signature.substr(0, signature.find('(')).c_str()),
          reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)), flags,
          strdup((signature + "\n--\n\n" + doc).c_str())};
}

template <class Pointer>
PyType_Slot slot(int which, Pointer* pointer) {
  return {which, const_cast<void*>(reinterpret_cast<const void*>(pointer))};
}

// Creates a type, adds it to the module and keeps it for ever.
PyTypeObject* add_type(nb::module_& module, const char* name, size_t size, unsigned long flags,
                       std::initializer_list<PyType_Slot> slots);

// A named tuple's type, added to the module and kept for ever. Not a nanobind class: those abort
// the process if there is no memory to register an instance.
class Record {
 public:
  Record() = default;
  Record(nb::module_& module, const char* name, const char* fields);

  template <class... Values>
  nb::object operator()(const Values&... values) const {
    return checked(PyObject_CallObject(type_.ptr(), new_tuple(values...).ptr()));
  }

 private:
  nb::handle type_;
};

// Frees an instance of a type from `add_type`, whose C++ members are already destroyed.
inline void free_instance(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  type->tp_free(self);
  Py_DECREF(type);
}

}  // namespace tw
