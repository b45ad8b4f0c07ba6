#include "binding/status.hpp"

#include "binding/arrays.hpp"
#include "binding/decode.hpp"
#include "binding/hooks.hpp"
#include "protocol/peer_table.hpp"

namespace tw {
namespace {

// What `decode_filled` needs. It runs only when asked, so that no `unflatten` can fail a receive
// whose buffer is already written.
struct FilledTree {
  nb::object arrays;
  Bytes description;
  std::unique_ptr<Arrangement> arrangement;
  nb::object value;
};

// Every `recv_into` makes one, so the shape and dtype are worked out only when asked for.
struct Status {
  PyObject base;
  int source;
  int64_t tag;
  size_t nbytes;
  Bytes array;       // the description, if it is of one array
  FilledTree* tree;  // owned. The garbage collector tracks only a status that has one.
};

PyTypeObject* status_type = nullptr;
// Dropped ones, with their arrays' room, since most are dropped at once.
std::array<PyObject*, 128> spares;
size_t spare_count = 0;
constexpr size_t kLongestSpareBytes = 4096;

Status& self_of(PyObject* self) { return *reinterpret_cast<Status*>(self); }

// Like a request, it needs no `tp_clear`.
int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (const FilledTree* tree = self_of(self).tree) {
    Py_VISIT(tree->arrays.ptr());
    Py_VISIT(tree->value.ptr());
  }
  return 0;
}

void dealloc(PyObject* self) {
  if (self_of(self).tree != nullptr) {
    PyObject_GC_UnTrack(self);
    delete std::exchange(self_of(self).tree, nullptr);
  }
  if (spare_count < spares.size() && self_of(self).array.size() <= kLongestSpareBytes) {
    spares[spare_count++] = self;
    Py_DECREF(status_type);
    return;
  }
  std::destroy_at(&self_of(self).array);
  free_instance(self);
}

nb::object new_status() {
  if (spare_count > 0) return nb::steal(PyObject_Init(spares[--spare_count], status_type));
  nb::object object = checked(as_object(PyObject_GC_New(Status, status_type)));
  std::construct_at(&self_of(object.ptr()).array);
  self_of(object.ptr()).tree = nullptr;
  return object;
}

bool is_one_array(ByteView description) {
  return !description.empty() && static_cast<NodeType>(description[0]) == NodeType::kArray;
}

void fill(Status& status, int source, int64_t tag, size_t nbytes, ByteView description) {
  status.source = source;
  status.tag = tag;
  status.nbytes = nbytes;
  status.array.assign(is_one_array(description) ? description : ByteView());
}

template <class Get>
nb::object of_array(const Status& status, Get get) {
  if (status.array.empty()) return nb::none();
  Reader reader(view(status.array));
  return get(read_node(reader));
}

nb::object source(const Status& status) { return to_python(status.source); }
nb::object tag(const Status& status) { return to_python(status.tag); }
nb::object nbytes(const Status& status) { return to_python(status.nbytes); }
nb::object shape(const Status& status) {
  return of_array(status, [](const Node& node) { return shape_of(node.shape); });
}
nb::object dtype(const Status& status) {
  return of_array(status, [](const Node& node) {
    return hooks.dtype_of(static_cast<int>(node.library), name_of(node.dtype));
  });
}
nb::object value(const Status& status) {
  FilledTree* tree = status.tree;
  if (tree == nullptr) return nb::none();
  if (tree->value) return tree->value;
  // Building it may let another thread in to do the same.
  nb::object built = decode_filled(view(tree->description), tree->arrangement.get(), tree->arrays);
  if (!tree->value) tree->value = std::move(built);
  return tree->value;
}
nb::object text(const Status& status) {
  return nb::str("Status(source={}, tag={}, nbytes={}, shape={}, dtype={})")
      .format(source(status), tag(status), nbytes(status), shape(status), dtype(status));
}
nb::object fields(const Status& status) {
  return new_tuple(source(status), tag(status), nbytes(status), to_bytes(view(status.array)));
}
nb::object reduce(const Status& status) {
  return new_tuple(nb::handle(as_object(status_type)), fields(status));
}

template <nb::object (*kGet)(const Status&), class... Unused>
PyObject* get(PyObject* self, Unused... /*unused*/) {
  return guarded([&] { return kGet(self_of(self)); });
}

nb::object with_match(nb::object status, const Operation& receive) {
  fill(self_of(status.ptr()), receive.group->rank_of(receive.matched.peer), receive.matched.tag,
       receive.matched_bytes, view(receive.matched_description));
  return status;
}

PyObject* compare(PyObject* self, PyObject* other, int operation) {
  if (Py_TYPE(other) != status_type || (operation != Py_EQ && operation != Py_NE)) {
    Py_RETURN_NOTIMPLEMENTED;
  }
  return guarded([&] {
    return checked(
        PyObject_RichCompare(fields(self_of(self)).ptr(), fields(self_of(other)).ptr(), operation));
  });
}

Py_hash_t hash(PyObject* self) {
  const Status& status = self_of(self);
  return static_cast<Py_hash_t>((static_cast<size_t>(status.tag) * 31 + status.nbytes) >> 1);
}

// Only for unpickling, so that a status can be returned from `spawn`.
PyObject* create(PyTypeObject* /*type*/, PyObject* arguments, PyObject* /*keywords*/) {
  int source = 0;
  long long tag = 0;
  Py_ssize_t nbytes = 0;
  PyObject* array = nullptr;
  if (PyArg_ParseTuple(arguments, "iLnS", &source, &tag, &nbytes, &array) == 0) return nullptr;
  return guarded([&] {
    return make_status(source, tag, static_cast<size_t>(nbytes),
                       {PyBytes_AS_STRING(array), static_cast<size_t>(PyBytes_GET_SIZE(array))});
  });
}

PyGetSetDef attributes[] = {
    {"source", get<source, void*>, nullptr, "The sender's rank.", nullptr},
    {"tag", get<tag, void*>, nullptr, "The message's tag.", nullptr},
    {"nbytes", get<nbytes, void*>, nullptr, "The size of its arrays, strings and bytes.", nullptr},
    {"shape", get<shape, void*>, nullptr, "For one array, its shape; else None.", nullptr},
    {"dtype", get<dtype, void*>, nullptr, "For one array, its dtype; else None.", nullptr},
    {"value", get<value, void*>, nullptr,
     "After a recv_into a tree, the message's tree with that one's arrays in it; else None.",
     nullptr},
    {},
};

PyMethodDef methods[] = {{"__reduce__", get<reduce, PyObject*>, METH_NOARGS, nullptr}, {}};

}  // namespace

void add_status_type(nb::module_& module) {
  status_type = add_type(
      module, "Status", sizeof(Status), Py_TPFLAGS_HAVE_GC,
      {slot(Py_tp_doc, "Who sent a message, and what it is."), slot(Py_tp_new, create),
       slot(Py_tp_dealloc, dealloc), slot(Py_tp_traverse, traverse), slot(Py_tp_repr, get<text>),
       slot(Py_tp_richcompare, compare), slot(Py_tp_hash, hash), slot(Py_tp_getset, attributes),
       slot(Py_tp_methods, methods)});
}

nb::object make_status(int source, int64_t tag, size_t nbytes, ByteView description) {
  nb::object status = new_status();
  fill(self_of(status.ptr()), source, tag, nbytes, description);
  return status;
}

nb::object status_of(const Operation& receive) { return with_match(new_status(), receive); }

nb::object blank_status(const Value& buffer, nb::handle arrays) {
  // An array that fits differs from the buffer only in its shape.
  constexpr size_t kLongestShapeBytes = kMaxDimensions * 10;
  nb::object status = new_status();
  Bytes& array = self_of(status.ptr()).array;
  array.clear();
  if (is_one_array(view(buffer.description))) {
    array.extend(buffer.description.size() + kLongestShapeBytes);
  } else {
    self_of(status.ptr()).tree = new FilledTree{nb::borrow(arrays), buffer.description, {}, {}};
    PyObject_GC_Track(status.ptr());
  }
  return status;
}

nb::object filled(nb::object status, Operation& receive) {
  if (receive.arrangement) self_of(status.ptr()).tree->arrangement = std::move(receive.arrangement);
  return with_match(std::move(status), receive);
}

}  // namespace tw
