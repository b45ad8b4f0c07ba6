#include "binding/plan_cache.hpp"

#include "binding/arrays.hpp"

namespace tw {
namespace {

// All that planning and its checks can see of one argument.
struct Likeness {
  enum Kind : uint64_t { kNone = 1, kTree, kValues, kArray, kArrays };

  uint64_t traits = 0;  // its kind, dtype and whether it is writable
  uint64_t number = 0;  // its count of elements, or a root, or an op's identity

  bool operator==(const Likeness&) const = default;
};

struct Key {
  const Form* form = nullptr;
  PyObject* placement = nullptr;
  std::array<Likeness, Form::kMostParameters> arguments{};

  bool operator==(const Key&) const = default;
  size_t hash() const {
    uint64_t hash = reinterpret_cast<uintptr_t>(form) ^ reinterpret_cast<uintptr_t>(placement);
    for (const Likeness& one : arguments) hash = 31 * hash + one.traits + one.number;
    return hash * 0x9e3779b97f4a7c15 >> 32;
  }
};

// How an argument gives buffers.
enum class Gives : uint8_t { kNothing, kItself, kItems };

struct Entry {
  Key key;
  nb::object plan;
  std::array<Gives, 2> gives{};  // in the order of the buffers
  nb::object placement, op;      // so that their identities stay theirs
};

struct Set {
  std::array<Entry, 4> entries;
  size_t next_evicted = 0;
};

auto& sets = *new std::array<Set, 128>();  // never destroyed: it holds Python objects

bool is_sequence(PyObject* object) {
  return PyList_CheckExact(object) || PyTuple_CheckExact(object);
}

std::span<PyObject*> items_of(PyObject* sequence) {
  return {PySequence_Fast_ITEMS(sequence), static_cast<size_t>(PySequence_Fast_GET_SIZE(sequence))};
}

// These two are false if it takes Python to tell.
bool liken_array(PyObject* object, Use use, Likeness& likeness) {
  ArrayView view;
  if (!view_quickly(object, view) || view.dtype.code == 0) return false;
  likeness = {Likeness::kArray | uint64_t{view.dtype.code} << 8 | uint64_t{view.writable} << 4, 1};
  for (const int64_t extent : view.shape) likeness.number *= static_cast<uint64_t>(extent);
  if (use != Use::kRows) return true;
  if (view.shape.empty() || view.library != Library::kNumpy) return false;
  likeness.traits |= static_cast<uint64_t>(view.shape[0]) << 16;
  return true;
}

bool liken(PyObject* object, Use use, size_t size, Likeness& likeness) {
  if (object == nullptr || use == Use::kValue) return true;
  if (use == Use::kRoot) {
    int overflow = 0;
    if (!PyLong_CheckExact(object)) return false;
    likeness.number = static_cast<uint64_t>(PyLong_AsLongLongAndOverflow(object, &overflow));
    return overflow == 0;
  }
  if (use == Use::kOp || use == Use::kFlag) {
    likeness.number = reinterpret_cast<uintptr_t>(object);
    return use == Use::kOp ? PyUnicode_CheckExact(object) : PyBool_Check(object);
  }
  if (object == Py_None) {
    likeness.traits = Likeness::kNone;
    return true;
  }
  if (use == Use::kTree && (PyDict_Check(object) || is_sequence(object))) {
    likeness.traits = Likeness::kTree;
    return true;
  }
  if (!is_sequence(object)) return use != Use::kValues && liken_array(object, use, likeness);
  if (items_of(object).size() != size || use == Use::kRows) return false;
  if (use == Use::kValues) {
    likeness.traits = Likeness::kValues;
    return true;
  }
  for (size_t index = 0; index < size; ++index) {
    Likeness item;
    if (!liken_array(items_of(object)[index], use, item) || (index > 0 && item != likeness)) {
      return false;
    }
    likeness = item;
  }
  likeness.traits ^= Likeness::kArray ^ Likeness::kArrays;
  return true;
}

// The argument that gives the buffers in this place, or null.
PyObject* giver(const Form& form, std::span<PyObject* const> arguments, size_t place) {
  const size_t index = form.input_is_first_buffer ? 1 - place : place;
  if (index >= arguments.size() || form.parameters[index].use >= Use::kRoot) return nullptr;
  return or_none(arguments[index]).ptr();
}

nb::object own_rows_of(PyObject* array, const Endpoint& self) {
  ArrayView view;
  view_quickly(array, view);
  Node node;
  node.type = NodeType::kArray;
  node.dtype = view.dtype;
  node.shape.assign(view.shape);
  const auto size = std::ssize(self.group().members);
  node.shape[0] = view.shape[0] / size + (self.state.rank < view.shape[0] % size ? 1 : 0);
  return build_array(node, nullptr, nullptr, [](char*) {});
}

void use(const Entry& entry, const Endpoint& self, std::span<PyObject* const> arguments,
         Planned& planned) {
  const Form& form = *entry.key.form;
  const std::array<Gives, 2> gives = entry.gives;  // allocating may run Python, which may evict it
  planned.plan = entry.plan;
  if (form.returns == Returns::kOwnRows) {
    planned.keepers[1] = own_rows_of(arguments[0], self);
    planned.buffers.push_back(planned.keepers[1].ptr());
  }
  for (size_t place = 0; place < gives.size(); ++place) {
    if (gives[place] == Gives::kNothing) continue;
    PyObject* argument = giver(form, arguments, place);
    if (gives[place] == Gives::kItself) {
      planned.buffers.push_back(argument);
      continue;
    }
    planned.keepers[place] = checked(PySequence_Tuple(argument));
    const std::span<PyObject*> items = items_of(planned.keepers[place].ptr());
    planned.buffers.append(items.data(), items.size());
  }
}

// Nothing unless all the buffers come from the arguments.
std::optional<std::array<Gives, 2>> trace_buffers(const Form& form,
                                                  std::span<PyObject* const> arguments,
                                                  std::span<PyObject* const> buffers) {
  std::array<Gives, 2> gives{};
  if (form.returns == Returns::kOwnRows) buffers = buffers.subspan(1);
  for (size_t place = 0; place < gives.size() && !buffers.empty(); ++place) {
    PyObject* argument = giver(form, arguments, place);
    if (argument == nullptr) continue;
    if (argument == buffers[0] && form.parameters[0].use != Use::kValues) {
      gives[place] = Gives::kItself;
      buffers = buffers.subspan(1);
    } else if (is_sequence(argument) && items_of(argument).size() <= buffers.size() &&
               std::ranges::equal(items_of(argument), buffers.first(items_of(argument).size()))) {
      gives[place] = Gives::kItems;
      buffers = buffers.subspan(items_of(argument).size());
    }
  }
  return buffers.empty() ? std::optional(gives) : std::nullopt;
}

void ask_python(Endpoint& self, const Form& form, std::span<PyObject* const> arguments,
                PyObject* stream, Planned& planned) {
  static PyObject* const sum = to_str("sum").release().ptr();
  const nb::object zero = to_python(0);
  SmallVector<PyObject*, Form::kMostParameters + 2> given;
  given.push_back(self.object());
  for (size_t index = 0; index < arguments.size(); ++index) {
    const Use use = form.parameters[index].use;
    PyObject* by_default = use == Use::kFlag ? Py_False : Py_None;
    if (use == Use::kRoot || use == Use::kOp) by_default = use == Use::kOp ? sum : zero.ptr();
    given.push_back(arguments[index] != nullptr ? arguments[index] : by_default);
  }
  if (form.returns == Returns::kOwnRows) given.push_back(or_none(stream).ptr());
  const nb::object planner = checked(PyObject_GetAttrString(hooks.prepare.ptr(), form.name));
  const nb::object call =
      checked(PyObject_Vectorcall(planner.ptr(), given.data(), given.size(), nullptr));
  planned.plan = call[0];
  planned.keepers[0] = call[1];
  planned.finish = call[2];
  planned.buffers.assign(items_of(planned.keepers[0].ptr()));
}

bool make_key(Endpoint& self, const Form& form, std::span<PyObject* const> arguments, Key& key) {
  key.form = &form;
  key.placement = self.state.placement.ptr();
  for (size_t index = 0; index < arguments.size(); ++index) {
    if (!liken(arguments[index], form.parameters[index].use, self.group().members.size(),
               key.arguments[index])) {
      return false;
    }
  }
  return true;
}

[[gnu::noinline]] void plan_and_remember(Endpoint& self, const Form& form,
                                         std::span<PyObject* const> arguments, PyObject* stream,
                                         const Key* key, Planned& planned) {
  ask_python(self, form, arguments, stream, planned);
  // Another thread may have changed an argument meanwhile.
  Key now;
  if (key == nullptr || !make_key(self, form, arguments, now) || now != *key) return;
  const auto gives = trace_buffers(form, arguments, planned.buffers);
  if (!gives) return;
  Entry entry{now, planned.plan, *gives, self.state.placement, {}};
  for (size_t index = 0; index < arguments.size(); ++index) {
    if (form.parameters[index].use == Use::kOp) entry.op = nb::borrow(arguments[index]);
  }
  Set& set = sets[now.hash() % sets.size()];
  std::swap(entry, set.entries[set.next_evicted++ % set.entries.size()]);
}

}  // namespace

void find_plan(Endpoint& self, const Form& form, std::span<PyObject* const> arguments,
               PyObject* stream, Planned& planned) {
  Key key;
  if (!make_key(self, form, arguments, key)) {
    return plan_and_remember(self, form, arguments, stream, nullptr, planned);
  }
  for (const Entry& entry : sets[key.hash() % sets.size()].entries) {
    if (entry.key == key) return use(entry, self, arguments, planned);
  }
  plan_and_remember(self, form, arguments, stream, &key, planned);
}

}  // namespace tw
