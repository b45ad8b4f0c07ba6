#include "binding/python.hpp"

#include <system_error>
#include <vector>

#include "binding/hooks.hpp"
#include "engine/engine.hpp"

namespace tw {

void raise(PyObject* type, const std::string& message) {
  PyErr_SetObject(type, to_str(message).ptr());
  throw nb::python_error();
}

void raise(nb::handle exception) {
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
  throw nb::python_error();
}

void translate_exception() {
  try {
    throw;
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const ForkedError&) {
    const nb::object error = nb::steal(PyObject_CallNoArgs(hooks.forked.ptr()));
    if (error) PyErr_SetObject(error.type().ptr(), error.ptr());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const nb::cast_error&) {
    PyErr_SetString(PyExc_TypeError, "an argument has the wrong type");
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
}

std::string repr_of(nb::handle object) {
  constexpr size_t kLongest = 80;
  const nb::object shown = nb::steal(PyObject_Repr(object.ptr()));
  const char* utf8 = shown ? PyUnicode_AsUTF8(shown.ptr()) : nullptr;
  if (utf8 == nullptr) {  // as for an int of thousands of digits; it must not hide our error
    if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
    PyErr_Clear();
    return std::string("<") + Py_TYPE(object.ptr())->tp_name + ">";
  }
  const std::string text = utf8;
  return text.size() <= kLongest ? text : text.substr(0, kLongest) + "...";
}

Record::Record(nb::module_& module, const char* name, const char* fields)
    : type_(nb::module_::import_("collections").attr("namedtuple")(name, fields).release()) {
  type_.attr("__module__") = module.attr("__name__");
  module.attr(name) = type_;
}

PyTypeObject* add_type(nb::module_& module, const char* name, size_t size, unsigned long flags,
                       std::initializer_list<PyType_Slot> slots) {
  std::vector<PyType_Slot> ended(slots);
  ended.push_back({0, nullptr});
  const std::string full_name = std::string(PyModule_GetName(module.ptr())) + "." + name;
  PyType_Spec spec{full_name.c_str(), static_cast<int>(size), 0,
                   static_cast<unsigned>(Py_TPFLAGS_DEFAULT | flags), ended.data()};
  nb::object type = checked(PyType_FromSpec(&spec));
  module.attr(name) = type;
  return reinterpret_cast<PyTypeObject*>(type.release().ptr());
}

}  // namespace tw
