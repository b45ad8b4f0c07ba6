#include "data/description.hpp"

#include <array>
#include <charconv>

namespace tw {
namespace {

size_t checked_product(size_t left, size_t right) {
  size_t product = 0;
  require(!__builtin_mul_overflow(left, right, &product), "an array is too large");
  return product;
}

void read_array(Reader& reader, Node& node) {
  node.library = reader.get<Library>();
  const auto code = reader.get<uint8_t>();
  const auto dimensions = reader.get<uint8_t>();
  require(code < kDtypes.size(), "unknown dtype");
  require(dimensions <= kMaxDimensions, "too many dimensions");
  node.count = 1;
  for (size_t axis = 0; axis < dimensions; ++axis) {
    const uint64_t extent = reader.count();
    node.shape.push_back(static_cast<int64_t>(extent));
    node.count = checked_product(node.count, extent);
  }
  node.dtype = Dtype::known(code);
  if (code == 0) {
    node.dtype.itemsize = reader.count();
    node.dtype.name = reader.text();
  }
  node.nbytes = checked_product(node.count, node.dtype.itemsize);
}

struct Tally {
  size_t nodes = 0;
  bool is_of_buffer = false;
};

void read_subtree(Reader& reader, const std::function<void(size_t)>& on_leaf, size_t depth,
                  Tally& tally) {
  require(depth <= kMaxDepth, "a tree is too deep");
  require(++tally.nodes <= kMaxNodes, "a tree is too large");
  const Node node = read_node(reader);
  tally.is_of_buffer |= node.type == NodeType::kPlain;
  if (node.is_leaf()) on_leaf(node.nbytes);
  for (size_t child = 0; child < node.children(); ++child) {
    read_subtree(reader, on_leaf, depth + 1, tally);
  }
}

template <class Number>
std::string number_text(ByteView bytes) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.begin(), text.end(), Reader(bytes).get<Number>()).ptr};
}

std::string counted(const char* container, size_t count) {
  return std::string(container) + " of " + std::to_string(count) +
         (count == 1 ? " entry" : " entries");
}

std::string read_items_text(Reader& reader, const Node& container) {
  std::string items;
  for (size_t child = 0; child < container.children(); ++child) {
    if (child > 0) items += container.type == NodeType::kDict && child % 2 == 1 ? ": " : ", ";
    items += read_key_text(reader);
  }
  return items;
}

}  // namespace

Node read_node(Reader& reader) {
  Node node;
  node.type = reader.get<NodeType>();
  switch (node.type) {
    case NodeType::kArray: read_array(reader, node); break;
    case NodeType::kNone:
    case NodeType::kFalse:
    case NodeType::kTrue:
    case NodeType::kPlain: break;
    case NodeType::kComplex: node.text = reader.take(16); break;
    case NodeType::kObject:
      node.text = reader.text();
      node.count = 1;
      break;
    case NodeType::kInt:
    case NodeType::kFloat: node.text = reader.take(8); break;
    case NodeType::kBigInt:
    case NodeType::kKeyStr:
    case NodeType::kKeyBytes: node.text = reader.text(); break;
    case NodeType::kStr:
    case NodeType::kBytes:
    case NodeType::kByteArray: node.nbytes = reader.count(); break;
    case NodeType::kList:
    case NodeType::kTuple:
    case NodeType::kSet:
    case NodeType::kFrozenSet:
    case NodeType::kDict:
      node.count = reader.count();
      require(node.count <= reader.rest().size(), "a container runs past the end");
      break;
    default: throw Malformed("unknown kind of node");
  }
  require(node.nbytes <= kMaxPayloadBytes, "a leaf is too large");
  return node;
}

ByteView read_subtree(Reader& reader, const std::function<void(size_t)>& on_leaf) {
  const ByteView before = reader.rest();
  Tally tally;
  read_subtree(reader, on_leaf, 0, tally);
  return before.substr(0, before.size() - reader.rest().size());
}

void check_description(ByteView description, size_t nbytes) {
  Reader reader(description);
  size_t leaves = 0;
  size_t found_bytes = 0;
  const auto count_leaf = [&](size_t leaf_bytes) {
    require(++leaves <= kMaxLeaves, "a tree has too many leaves");
    found_bytes += leaf_bytes;
  };
  Tally tally;
  read_subtree(reader, count_leaf, 0, tally);
  require(!tally.is_of_buffer, "a message has an empty place");
  require(reader.rest().empty(), "a description goes on past its tree");
  require(found_bytes == nbytes && nbytes <= kMaxPayloadBytes, "a payload has the wrong size");
}

std::string summarize(const Node& node) {
  switch (node.type) {
    case NodeType::kArray: {
      std::string extents;
      for (const int64_t extent : node.shape) {
        extents += (extents.empty() ? "" : ", ") + std::to_string(extent);
      }
      const char* comma = node.shape.size() == 1 ? "," : "";
      return std::string(node.dtype.name) + " of shape (" + extents + comma + ")";
    }
    case NodeType::kNone: return "None";
    case NodeType::kFalse:
    case NodeType::kTrue: return "a bool";
    case NodeType::kInt:
    case NodeType::kBigInt: return "an int";
    case NodeType::kFloat: return "a float";
    case NodeType::kKeyStr:
    case NodeType::kStr: return "a str";
    case NodeType::kKeyBytes:
    case NodeType::kBytes: return "bytes";
    case NodeType::kList: return counted("a list", node.count);
    case NodeType::kTuple: return counted("a tuple", node.count);
    case NodeType::kDict: return counted("a dict", node.count);
    case NodeType::kComplex: return "a complex";
    case NodeType::kByteArray: return "a bytearray";
    case NodeType::kSet: return counted("a set", node.count);
    case NodeType::kFrozenSet: return counted("a frozenset", node.count);
    case NodeType::kObject:
      return "an object of the type '" + std::string(node.text.substr(0, 200)) + "'";
    case NodeType::kPlain: return "a plain value";
  }
  return {};
}

std::string summarize(ByteView description) {
  Reader reader(description);
  return summarize(read_node(reader));
}

std::string read_key_text(Reader& reader) {
  const Node node = read_node(reader);
  switch (node.type) {
    case NodeType::kFalse: return "False";
    case NodeType::kTrue: return "True";
    case NodeType::kInt: return number_text<int64_t>(node.text);
    case NodeType::kFloat: return number_text<double>(node.text);
    case NodeType::kBigInt: return std::string(node.text);
    case NodeType::kKeyStr: return "'" + std::string(node.text) + "'";
    case NodeType::kKeyBytes: return "b'" + std::string(node.text) + "'";
    case NodeType::kComplex:
      return "complex(" + number_text<double>(node.text) + ", " +
             number_text<double>(node.text.substr(8)) + ")";
    case NodeType::kTuple:
      return "(" + read_items_text(reader, node) + (node.count == 1 ? ",)" : ")");
    case NodeType::kList: return "[" + read_items_text(reader, node) + "]";
    case NodeType::kSet:
    case NodeType::kFrozenSet:
    case NodeType::kDict: return "{" + read_items_text(reader, node) + "}";
    case NodeType::kObject: return std::string(node.text) + "(" + read_key_text(reader) + ")";
    default: return summarize(node);
  }
}

}  // namespace tw
