#include "binding/arguments.hpp"

#include <cmath>

#include "binding/hooks.hpp"

namespace tw {

namespace {

[[noreturn, gnu::noinline]] void refuse_integer(PyObject* value, const char* name) {
  if (PyErr_Occurred() != nullptr && PyErr_ExceptionMatches(PyExc_TypeError) == 0) {
    throw nb::python_error();
  }
  PyErr_Clear();
  raise(PyExc_TypeError, std::string(name) + " must be an integer, not " + repr_of(value));
}

[[noreturn, gnu::noinline]] void refuse_rank(PyObject* rank, const Group& group, const char* name) {
  const char* hint = group.size() == 1 && !group.is_star()
                         ? ". A script has one rank, unless a launcher starts more, as "
                           "`tensorwire run -n 2 SCRIPT` does"
                         : "";
  raise(PyExc_ValueError, std::string(name) + "=" + repr_of(rank) +
                              " is not a rank of this communicator, whose ranks are 0 to " +
                              std::to_string(group.size() - 1) + hint);
}

// Negative if it is out of range.
int64_t integer_of(PyObject* value, const char* name) {
  int overflow = 0;
  const int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
  if (PyBool_Check(value) || (number == -1 && PyErr_Occurred() != nullptr)) {
    refuse_integer(value, name);
  }
  return number;
}

[[gnu::noinline]] int member_of_star(PyObject* rank, size_t number, const Group& group,
                                     const char* name) {
  if (group.takes_clients()) {
    if (number >= group.size()) refuse_rank(rank, group, name);
  } else if (number != kServerRank && std::cmp_not_equal(number, group.members.back())) {
    raise(PyExc_ValueError, std::string(name) + "=" + repr_of(rank) +
                                " is out of reach: a client talks only to its server, rank 0");
  }
  return static_cast<int>(number);
}

int member_of(PyObject* rank, const Group& group, const char* name) {
  const auto number = static_cast<size_t>(integer_of(rank, name));
  if (group.is_star()) return member_of_star(rank, number, group, name);
  if (number >= group.members.size()) refuse_rank(rank, group, name);
  return group.members[number];
}

}  // namespace

void bind_slowly(const Call& call, const Signature& signature, std::span<const char* const> names,
                 std::span<PyObject*> values) {
  const auto refuse = [&](const std::string& fault) {
    raise(PyExc_TypeError, std::string(signature.function) + "() " + fault);
  };
  if (static_cast<size_t>(call.positional) > signature.positional) {
    refuse("takes at most " + std::to_string(signature.positional) + " positional arguments");
  }
  std::copy_n(call.arguments, call.positional, values.begin());
  const Py_ssize_t keywords = call.keywords != nullptr ? PyTuple_GET_SIZE(call.keywords) : 0;
  for (Py_ssize_t index = 0; index < keywords; ++index) {
    PyObject* keyword = PyTuple_GET_ITEM(call.keywords, index);
    const auto name = std::ranges::find_if(names, [&](const char* one) {
      return PyUnicode_CompareWithASCIIString(keyword, one) == 0;
    });
    if (name == names.end()) refuse("got an unexpected keyword argument " + repr_of(keyword));
    PyObject*& value = values[static_cast<size_t>(name - names.begin())];
    if (value != nullptr) refuse("got multiple values for argument " + repr_of(keyword));
    value = call.arguments[call.positional + index];
  }
  for (size_t index = 0; index < signature.required; ++index) {
    if (values[index] == nullptr) refuse(std::string("needs the argument '") + names[index] + "'");
  }
}

int destination_of(PyObject* rank, const Group& group) {
  if (rank == hooks.any.ptr()) raise(PyExc_ValueError, "dst cannot be ANY: a send needs one rank");
  return member_of(rank, group, "dst");
}

int source_of(PyObject* rank, const Group& group) {
  return rank == nullptr || rank == hooks.any.ptr() ? kAny : member_of(rank, group, "src");
}

int64_t tag_of(PyObject* tag, bool may_be_any) {
  if (tag == nullptr) return 0;
  if (tag == hooks.any.ptr()) {
    if (!may_be_any) raise(PyExc_ValueError, "tag cannot be ANY in a send");
    return kAny;
  }
  const int64_t number = integer_of(tag, "tag");
  if (number < 0) raise(PyExc_ValueError, "tag must be from 0 to 2**63 - 1, not " + repr_of(tag));
  return number;
}

int64_t timeout_ns_of(PyObject* seconds, int64_t default_ns) {
  constexpr double kAsGoodAsNever = 1e9;
  if (seconds == nullptr || seconds == hooks.default_timeout.ptr()) return default_ns;
  if (seconds == Py_None) return kNever;
  const double number = PyFloat_AsDouble(seconds);
  if (PyErr_Occurred() != nullptr || PyBool_Check(seconds)) {
    const bool unrelated =
        PyErr_Occurred() != nullptr && (PyErr_ExceptionMatches(PyExc_Exception) == 0 ||
                                        PyErr_ExceptionMatches(PyExc_MemoryError) != 0);
    if (unrelated) throw nb::python_error();
    PyErr_Clear();
    raise(PyExc_TypeError, "timeout must be a number of seconds or None, not " + repr_of(seconds));
  }
  if (std::isnan(number) || number < 0) {
    raise(PyExc_ValueError, "timeout must be zero or more seconds, not " + repr_of(seconds));
  }
  return number >= kAsGoodAsNever ? kNever : std::llround(number * kSecond);
}

nb::object seconds_of(int64_t timeout_ns) {
  return timeout_ns == kNever ? nb::none() : to_python(static_cast<double>(timeout_ns) / kSecond);
}

}  // namespace tw
