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
    case NodeType::kBigInt:
      return checked(PyLong_FromString(std::string(node.text).c_str(), nullptr, 16));
    case NodeType::kKeyStr: return str(node.text);
    case NodeType::kKeyBytes: return to_bytes(node.text);
    default: return nb::none();
  }
}

nb::object read_key(Reader& reader) {
  const Node node = read_node(reader);
  if (node.type != NodeType::kTuple) return scalar(node);
  nb::list parts = new_list();
  for (size_t index = 0; index < node.count; ++index) parts.append(read_key(reader));
  return checked(PyList_AsTuple(parts.ptr()));
}

class Decoder {
 public:
  Decoder(const Message& message, nb::handle placement)
      : reader_(view(message.description)), storage_(message.storage), placement_(placement) {}

  nb::object value() {
    const Node node = read_node(reader_);
    switch (node.type) {
      case NodeType::kArray: return array(node);
      case NodeType::kStr: return str(leaf(node));
      case NodeType::kBytes: return to_bytes(leaf(node));
      case NodeType::kList:
      case NodeType::kTuple: return sequence(node);
      case NodeType::kDict: return dict(node);
      default: return scalar(node);
    }
  }

 private:
  // In storage every leaf is one run.
  ByteView leaf(const Node& node) {
    if (node.nbytes == 0) return "";
    const char* data = storage_.layout().run_at(offset_, node.nbytes);
    offset_ += node.nbytes;
    return {data, node.nbytes};
  }

  nb::object array(const Node& node) {
    std::shared_ptr<Memory> memory = storage_.owner_of(offset_, node.nbytes);
    const ByteView data = leaf(node);
    char* start = const_cast<char*>(data.data());
    const auto fill = [&data](char* to) { copy_bytes(to, data.data(), data.size()); };
    return build_array(node, std::move(memory), start, fill, placement_);
  }

  nb::object sequence(const Node& node) {
    nb::list list = new_list();
    for (size_t index = 0; index < node.count; ++index) list.append(value());
    return node.type == NodeType::kList ? list : checked(PyList_AsTuple(list.ptr()));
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
  const Storage& storage_;
  nb::handle placement_;
  size_t offset_ = 0;
};

}  // namespace

nb::object decode(const Message& message, nb::handle placement) {
  return Decoder(message, placement).value();
}

nb::object decode_key(ByteView description) {
  Reader reader(description);
  return read_key(reader);
}

}  // namespace tw
