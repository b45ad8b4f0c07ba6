#include "binding/outline.hpp"

#include "binding/arrays.hpp"
#include "binding/decode.hpp"

namespace tw {
namespace {

nb::object read_key(Reader& reader) {
  const ByteView key = read_subtree(reader, [](size_t /*nbytes*/) {});
  return new_tuple(decode_key(key), to_bytes(key));
}

nb::object read_outline(Reader& reader, size_t depth) {
  require(depth <= kMaxDepth, "a tree is too deep");
  const Node node = read_node(reader);
  nb::list keys = new_list();
  nb::list children = new_list();
  for (size_t child = 0; node.type != NodeType::kArray && child < node.count; ++child) {
    if (node.type == NodeType::kDict) keys.append(read_key(reader));
    children.append(read_outline(reader, depth + 1));
  }
  const auto made = [&](std::string_view kind, nb::handle detail = nb::none()) {
    return new_tuple(kind, detail, children);
  };
  switch (node.type) {
    case NodeType::kArray:
      return made("array",
                  new_tuple(name_of(node.dtype), shape_of(node.shape), node.dtype.itemsize));
    case NodeType::kNone: return made("none");
    case NodeType::kPlain: return made("number");
    case NodeType::kList:
    case NodeType::kTuple: return made("list");
    case NodeType::kDict: return made("dict", keys);
    case NodeType::kObject: return made("object", to_str(node.text));
    default: throw Malformed("this tree cannot be combined");
  }
}

}  // namespace

nb::object outline(ByteView description) {
  Reader reader(description);
  return read_outline(reader, 0);
}

}  // namespace tw
