#include "binding/tree_walk.hpp"

#include "binding/decode.hpp"
#include "binding/objects.hpp"

namespace tw {

void TreeWalk::refuse(PyObject* type, const Place& place, const std::string& reason) const {
  constexpr size_t kStepsShown = 16;
  std::string path;
  nb::list keys = new_list();
  for (const Place* step = &place; step->parent != nullptr; step = step->parent) {
    if (!step->is_step) continue;
    if (step->depth > kStepsShown) {
      path = "...";
    } else {
      path.insert(0, "[" + (step->key ? repr_of(step->key) : std::to_string(step->index)) + "]");
    }
    // From the description, since a key of the user's own class might not survive pickling.
    if (step->key == nullptr) {
      keys.append(to_python(step->index));
    } else if (step->index > 0) {
      keys.append(decode_key(view(out_).substr(static_cast<size_t>(step->index))));
    }
  }
  keys.reverse();
  const char* action = writes() ? "cannot receive into out" : "cannot send value";
  if (access_ == Access::kCombine) action = "cannot combine x";
  const nb::object error = nb::handle(type)(to_str(action + path + ": " + reason));
  error.attr("path") = checked(PyList_AsTuple(keys.ptr()));
  error.attr("reason") = to_str(reason);
  raise(error);
}

void TreeWalk::too_large(const Place& place) const {
  refuse(PyExc_ValueError, place,
         place.depth > kMaxDepth
             ? "the tree is nested more than " + std::to_string(kMaxDepth) + " deep"
             : "the tree is too large: the limits are " + std::to_string(kMaxLeaves) +
                   " arrays and strings, " + std::to_string(kMaxNodes) + " items in all, and " +
                   std::to_string(kMaxDescriptionBytes >> 20) + " MiB of keys and numbers");
}

void TreeWalk::other_key(PyObject* name, Place entry, bool is_in_object) {
  count_node(entry);
  ++entry.depth;
  if (const nb::object parts = flatten(name)) {
    put_name(out_, parts);
    other_key(PyTuple_GET_ITEM(parts.ptr(), 1), entry, true);
  } else if (PyUnicode_Check(name) || PyBytes_Check(name)) {
    nb::object owner;
    put(out_, PyUnicode_Check(name) ? NodeType::kKeyStr : NodeType::kKeyBytes);
    put_text(out_, bytes_in(name, owner));
  } else if (PyTuple_Check(name) || (is_in_object && PyList_Check(name))) {
    const nb::object items = checked(PySequence_Tuple(name));
    put(out_, PyTuple_Check(name) ? NodeType::kTuple : NodeType::kList);
    put_count(out_, nb::len(items));
    for (const nb::handle item : nb::borrow<nb::tuple>(items))
      other_key(item.ptr(), entry, is_in_object);
  } else if (is_in_object && PyDict_Check(name)) {
    const nb::object items = checked(PyDict_Items(name));
    put(out_, NodeType::kDict);
    put_count(out_, nb::len(items));
    for (const nb::handle item : nb::borrow<nb::list>(items)) {
      for (const nb::handle side : nb::borrow<nb::tuple>(item)) other_key(side.ptr(), entry, true);
    }
  } else if (PyFrozenSet_Check(name)) {
    set_as_key(name, entry, is_in_object);
  } else if (!put_number(out_, name)) {
    --entry.depth;
    refuse(PyExc_TypeError, entry,
           std::string("its key is of type ") + Py_TYPE(name)->tp_name +
               ", but a key is bytes, str, a number or None, or a tuple or frozenset of these, "
               "or of a class that was given to tw.register");
  }
}

// Sorted, since equal sets may have different orders.
void TreeWalk::set_as_key(PyObject* set, const Place& entry, bool is_in_object) {
  const nb::object items = checked(PySequence_Tuple(set));
  put(out_, NodeType::kFrozenSet);
  put_count(out_, nb::len(items));
  const size_t start = out_.size();
  std::multiset<std::string> sorted;
  for (const nb::handle item : nb::borrow<nb::tuple>(items)) {
    other_key(item.ptr(), entry, is_in_object);
    sorted.emplace(view(out_).substr(start));
    out_.shrink_to(start);
  }
  for (const std::string& item : sorted) out_.append(item.data(), item.size());
}

}  // namespace tw
