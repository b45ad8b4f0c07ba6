// A description says what a message is: its tree, keys and scalars, and each array's dtype and
// shape. It is a sequence of nodes in depth-first order. The contents of arrays, strings and bytes
// (the leaves) are not in it: they follow each other in the payload, in the same order.
#pragma once

#include <functional>
#include <string>

#include "data/bytes.hpp"
#include "data/dtypes.hpp"

namespace tw {

inline constexpr size_t kMaxDepth = 256;
inline constexpr size_t kMaxDimensions = 64;
inline constexpr size_t kMaxLeaves = size_t{1} << 22;
inline constexpr size_t kMaxNodes = size_t{1} << 24;
inline constexpr size_t kMaxDescriptionBytes = size_t{256} << 20;
inline constexpr size_t kMaxPayloadBytes = size_t{1} << 40;

enum class NodeType : uint8_t {
  kArray,  // library, dtype, dimensions
  kNone,
  kFalse,
  kTrue,
  kInt,        // 8 bytes
  kFloat,      // 8 bytes
  kBigInt,     // text, in hexadecimal
  kKeyStr,     // text
  kKeyBytes,   // text
  kStr,        // a count of payload bytes
  kBytes,      // a count of payload bytes
  kList,       // a count, then that many nodes
  kTuple,      // likewise
  kDict,       // a count, then that many pairs of nodes
  kComplex,    // 16 bytes
  kByteArray,  // a count of payload bytes
  kSet,        // a count, then that many nodes
  kFrozenSet,  // likewise
  kObject,     // the name of a registered class, then one node
  kPlain,      // only in a buffer: a place for any value that is no array and no container
};

// An array's library. The core builds the first two by itself, and passes on any other number.
enum class Library : uint8_t { kNumpy = 0, kTorch = 1, kNumpyScalar = 2 };

struct Node {
  NodeType type = NodeType::kNone;
  size_t count = 0;   // children, or an array's elements
  size_t nbytes = 0;  // of payload
  ByteView text;      // of a scalar, or an object's name
  Library library = Library::kNumpy;
  Dtype dtype;
  SmallVector<int64_t, 6> shape;

  bool is_leaf() const {
    return type == NodeType::kArray || type == NodeType::kStr || type == NodeType::kBytes ||
           type == NodeType::kByteArray;
  }
  bool is_sequence() const { return type == NodeType::kList || type == NodeType::kTuple; }
  size_t children() const {
    if (type == NodeType::kArray) return 0;
    return type == NodeType::kDict ? 2 * count : count;
  }
};

inline void put_array(Bytes& out, Library library, const Dtype& dtype,
                      std::span<const int64_t> shape) {
  char* head = out.extend(4);
  head[0] = static_cast<char>(NodeType::kArray);
  head[1] = static_cast<char>(library);
  head[2] = static_cast<char>(dtype.code);
  head[3] = static_cast<char>(shape.size());
  for (const int64_t extent : shape) put_count(out, static_cast<uint64_t>(extent));
  if (dtype.code == 0) {
    put_count(out, dtype.itemsize);
    put_text(out, dtype.name);
  }
}

// Reads one node, without its children. Throws Malformed.
Node read_node(Reader& reader);

// Reads past one node and all that is under it, reporting the size of each leaf. Returns its bytes.
ByteView read_subtree(Reader& reader, const std::function<void(size_t)>& on_leaf);

// Throws Malformed unless this is one tree, within the limits, whose leaves add up to `nbytes`.
void check_description(ByteView description, size_t nbytes);

// "float32 of shape (2, 3)", "a dict of 4 entries" and the like.
std::string summarize(const Node& node);
std::string summarize(ByteView description);

// Reads a dict key and writes it as Python would.
std::string read_key_text(Reader& reader);

}  // namespace tw
