// Objects of registered classes, to and from the values that they travel as. `_values/registry.py`
// can do all of it. Ordinary dataclasses and named tuples are done here too, for speed.
#pragma once

#include "binding/python.hpp"

namespace tw {

// The name and value of a registered object, as a tuple. Null for anything else.
nb::object flatten_slowly(PyObject* object);
inline nb::object flatten(PyObject* object) {
  const PyTypeObject* type = Py_TYPE(object);
  const bool is_usual = type == &PyUnicode_Type || type == &PyDict_Type || type == &PyLong_Type ||
                        type == &PyFloat_Type || type == &PyList_Type || type == &PyTuple_Type ||
                        type == &PyBytes_Type || type == &PyBool_Type || object == Py_None;
  return is_usual ? nb::object() : flatten_slowly(object);
}

// An object that is not built is an `Unregistered`.
enum class Building : uint8_t { kOrRaise, kIfPossible, kNot };

nb::object unflatten(nb::handle name, nb::handle value, Building building);
// Whether a class has refused its object.
bool is_refusal(const nb::python_error& error);

}  // namespace tw
