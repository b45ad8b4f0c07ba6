#include "binding/objects.hpp"

#include <array>
#include <span>

#include "binding/hooks.hpp"

namespace tw {
namespace {

// A `Registration` whose objects are just their fields: a tuple's items, or else attributes.
class PlainRecord {
 public:
  PlainRecord(nb::handle registrations, nb::handle key) {
    PyObject* found = PyDict_GetItemWithError(registrations.ptr(), key.ptr());
    if (found == nullptr && PyErr_Occurred() != nullptr) throw nb::python_error();
    if (found != nullptr && PyTuple_GET_ITEM(found, kFields) != Py_None) entry_ = nb::borrow(found);
  }

  explicit operator bool() const { return entry_.is_valid(); }
  nb::handle name() const { return PyTuple_GET_ITEM(entry_.ptr(), kName); }

  // These two return null if the fields are not just the class's, in order.
  nb::object flatten(PyObject* object) const {
    if (!is_tuple() && type()->tp_dictoffset != 0) {
      nb::object attributes = checked(PyObject_GenericGetDict(object, nullptr));
      return are_its_fields(attributes) ? attributes : nb::object();
    }
    if (is_tuple() && PyTuple_GET_SIZE(object) != std::ssize(fields())) return {};
    nb::object values = new_dict();
    for (Py_ssize_t index = 0; PyObject* field : fields()) {
      const nb::object value = is_tuple() ? nb::borrow(PyTuple_GET_ITEM(object, index++))
                                          : checked(PyObject_GetAttr(object, field));
      if (PyDict_SetItem(values.ptr(), field, value.ptr()) != 0) throw nb::python_error();
    }
    return values;
  }

  nb::object unflatten(nb::handle values) const {
    if (!are_its_fields(values)) return {};
    const nb::object items = checked(PyDict_Values(values.ptr()));
    const nb::object arguments = is_tuple() ? new_tuple(items) : checked(PyTuple_New(0));
    const PyTypeObject& base = is_tuple() ? PyTuple_Type : PyBaseObject_Type;
    nb::object object = checked(base.tp_new(type(), arguments.ptr(), nullptr));
    if (is_tuple()) return object;
    for (Py_ssize_t index = 0; PyObject* field : fields()) {
      if (PyObject_GenericSetAttr(object.ptr(), field, PyList_GET_ITEM(items.ptr(), index++)) !=
          0) {
        throw nb::python_error();
      }
    }
    return object;
  }

 private:
  enum Place : uint8_t { kClass, kName, kFields };

  PyTypeObject* type() const {
    return reinterpret_cast<PyTypeObject*>(PyTuple_GET_ITEM(entry_.ptr(), kClass));
  }
  bool is_tuple() const { return PyType_FastSubclass(type(), Py_TPFLAGS_TUPLE_SUBCLASS) != 0; }
  std::span<PyObject*> fields() const {
    PyObject* names = PyTuple_GET_ITEM(entry_.ptr(), kFields);
    return {PySequence_Fast_ITEMS(names), static_cast<size_t>(PyTuple_GET_SIZE(names))};
  }

  bool are_its_fields(nb::handle values) const {
    if (!PyDict_CheckExact(values.ptr()) || PyDict_GET_SIZE(values.ptr()) != std::ssize(fields())) {
      return false;
    }
    PyObject* key = nullptr;
    for (Py_ssize_t at = 0; PyObject* field : fields()) {
      PyDict_Next(values.ptr(), &at, &key, nullptr);
      if (key != field && (!PyUnicode_CheckExact(key) || PyUnicode_Compare(key, field) != 0))
        return false;
    }
    return true;
  }

  nb::object entry_;
};

bool leaves_unbuilt() {
  PyObject* answer = nullptr;
  if (PyContextVar_Get(hooks.leaves_unbuilt.ptr(), nullptr, &answer) != 0) throw nb::python_error();
  return nb::steal(answer).is(Py_True);
}

}  // namespace

nb::object flatten_slowly(PyObject* object) {
  const nb::object class_id = checked(PyLong_FromVoidPtr(Py_TYPE(object)));
  if (const PlainRecord record{hooks.by_class, class_id}) {
    if (const nb::object values = record.flatten(object)) return new_tuple(record.name(), values);
  }
  nb::object parts = checked(PyObject_CallOneArg(hooks.flatten.ptr(), object));
  return parts.is_none() ? nb::object() : parts;
}

nb::object unflatten(nb::handle name, nb::handle value, Building building) {
  if (building == Building::kNot) return hooks.unregistered_type(name, value);
  if (const PlainRecord record{hooks.by_name, name}; record && !leaves_unbuilt()) {
    if (nb::object object = record.unflatten(value)) return object;
  }
  const std::array arguments{name.ptr(), value.ptr(),
                             building == Building::kOrRaise ? Py_True : Py_False};
  return checked(
      PyObject_Vectorcall(hooks.unflatten.ptr(), arguments.data(), arguments.size(), nullptr));
}

bool is_refusal(const nb::python_error& error) { return error.matches(hooks.unbuilt_error); }

}  // namespace tw
