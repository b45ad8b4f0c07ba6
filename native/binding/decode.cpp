#include "binding/decode.hpp"

#include "binding/arrays.hpp"

namespace tw {
namespace {

nb::object str(ByteView text) {
  return checked(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "surrogatepass"));
}

nb::object scalar(const Node& node) {
  switch (node.type) {
    case NodeType::kFalse: return nb::borrow(Py_False);
    case NodeType::kTrue: return nb::borrow(Py_True);
    case NodeType::kInt: return checked(PyLong_FromLongLong(Reader(node.text).get<int64_t>()));
    case NodeType::kFloat: return checked(PyFloat_FromDouble(Reader(node.text).get<double>()));
    case NodeType::kComplex:
      return checked(PyComplex_FromCComplex(Reader(node.text).get<Py_complex>()));
    case NodeType::kBigInt:
      return checked(PyLong_FromString(std::string(node.text).c_str(), nullptr, 16));
    case NodeType::kKeyStr: return str(node.text);
    case NodeType::kKeyBytes: return to_bytes(node.text);
    default: return nb::none();
  }
}

// A leaf from its bytes. An array lies in `memory`, or if that is null gets a copy.
nb::object build_leaf(const Node& node, const char* data, std::shared_ptr<Memory> memory,
                      nb::handle placement) {
  const ByteView bytes(data, node.nbytes);
  if (node.type == NodeType::kStr) return str(bytes);
  if (node.type == NodeType::kBytes) return to_bytes(bytes);
  if (node.type == NodeType::kByteArray) {
    return checked(PyByteArray_FromStringAndSize(data, std::ssize(bytes)));
  }
  const auto fill = [&bytes](char* to) { copy_bytes(to, bytes.data(), bytes.size()); };
  return build_array(node, std::move(memory), const_cast<char*>(data), fill, placement);
}

// `leaf(node)` makes the next leaf.
template <class Leaf>
class Decoder {
 public:
  Decoder(ByteView description, Building building, Leaf leaf)
      : reader_(description), building_(building), leaf_(leaf) {}

  nb::object value() {
    const Node node = read_node(reader_);
    if (node.is_leaf()) return leaf_(node);
    switch (node.type) {
      case NodeType::kList: return items(node);
      case NodeType::kTuple: return checked(PyList_AsTuple(items(node).ptr()));
      case NodeType::kSet: return checked(PySet_New(items(node).ptr()));
      case NodeType::kFrozenSet: return checked(PyFrozenSet_New(items(node).ptr()));
      case NodeType::kDict: return dict(node);
      case NodeType::kObject: return unflatten(str(node.text), value(), building_);
      default: return scalar(node);
    }
  }

 private:
  nb::object items(const Node& node) {
    nb::list list = new_list();
    for (size_t index = 0; index < node.count; ++index) list.append(value());
    return list;
  }

  nb::object dict(const Node& node) {
    nb::object dict = checked(PyDict_New());
    for (size_t index = 0; index < node.count; ++index) {
      const nb::object key = value();
      if (PyDict_SetItem(dict.ptr(), key.ptr(), value().ptr()) != 0) throw nb::python_error();
    }
    return dict;
  }

  Reader reader_;
  Building building_;
  Leaf leaf_;
};

}  // namespace

nb::object decode(const Message& message, nb::handle placement, Building building) {
  const Storage& storage = message.storage;
  size_t offset = 0;
  const auto leaf = [&](const Node& node) {
    const size_t start = std::exchange(offset, offset + node.nbytes);
    // In storage every leaf is one run.
    const char* data = node.nbytes == 0 ? "" : storage.layout().run_at(start, node.nbytes);
    return build_leaf(node, data, storage.owner_of(start, node.nbytes), placement);
  };
  return Decoder(view(message.description), building, leaf).value();
}

nb::object decode_filled(ByteView description, const Arrangement* arrangement, nb::handle arrays,
                         Building building) {
  size_t leaves = 0;
  const auto leaf = [&](const Node& node) {
    const size_t number = leaves++;
    const size_t place = arrangement != nullptr ? arrangement->places[number] : number;
    if (arrangement == nullptr || place != Arrangement::kNotInBuffer) {
      return checked(PySequence_GetItem(arrays.ptr(), static_cast<Py_ssize_t>(place)));
    }
    return build_leaf(node, arrangement->layout.regions()[number].data, nullptr, {});
  };
  if (arrangement != nullptr) description = view(arrangement->description);
  return Decoder(description, building, leaf).value();
}

nb::object decode_key(ByteView description) {
  const auto no_leaf = [](const Node&) -> nb::object { return nb::none(); };
  return Decoder(description, Building::kIfPossible, no_leaf).value();
}

}  // namespace tw
