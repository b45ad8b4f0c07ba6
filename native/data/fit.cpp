#include "data/fit.hpp"

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "data/description.hpp"

namespace tw {
namespace {

bool arrays_fit(Fit rule, const Node& sent, const Node& wanted) {
  if (sent.type != NodeType::kArray) return false;
  const bool same_count = sent.dtype == wanted.dtype && sent.count == wanted.count;
  switch (rule) {
    case Fit::kExact:
      return same_count && (sent.shape.size() == 1 || wanted.shape.size() == 1 ||
                            std::ranges::equal(sent.shape, wanted.shape));
    case Fit::kSameCount:
      return same_count ||
             ((sent.dtype == kUint8 || wanted.dtype == kUint8) && sent.nbytes == wanted.nbytes);
    case Fit::kAtMost: return sent.nbytes <= wanted.nbytes;
  }
  return false;
}

std::string both_sides(const Node& sent, const Node& wanted) {
  return "the message is " + summarize(sent) + ", but the buffer is " + summarize(wanted);
}

std::string key_text(ByteView key) {
  Reader reader(key);
  return read_key_text(reader);
}

// A place in the buffer's description, and the number of leaves before it.
struct Position {
  Reader reader;
  size_t leaf;

  // Reads past one subtree and returns its bytes.
  ByteView skip() {
    const ByteView before = reader.rest();
    read_subtree(reader, [this](size_t) { ++leaf; });
    return before.substr(0, before.size() - reader.rest().size());
  }
};

// Walks the two trees side by side, listing the buffer's leaves in the message's order.
class TreeMatch {
 public:
  explicit TreeMatch(ByteView sent) : sent_{Reader(sent), 0} {}

  bool match(Position& wanted) {
    const Node ours = read_node(wanted.reader);
    const Node theirs = read_node(sent_.reader);
    if (ours.type == NodeType::kArray && arrays_fit(Fit::kExact, theirs, ours)) {
      order.push_back(wanted.leaf++);
      return true;
    }
    if (ours.type == NodeType::kDict && theirs.type == NodeType::kDict) {
      return match_dict(wanted, ours.count, theirs.count);
    }
    if (!ours.is_sequence() || !theirs.is_sequence() || ours.count != theirs.count) {
      return refuse(both_sides(theirs, ours));
    }
    for (size_t index = 0; index < ours.count; ++index) {
      if (!match(wanted)) return within(std::to_string(index));
    }
    return true;
  }

  std::vector<size_t> order;
  std::string path;
  std::string misfit;

 private:
  bool match_dict(Position& wanted, size_t our_count, size_t their_count) {
    std::unordered_multimap<ByteView, Position> entries;
    for (size_t entry = 0; entry < our_count; ++entry) {
      const ByteView key = wanted.skip();
      entries.emplace(key, wanted);
      wanted.skip();
    }
    for (size_t entry = 0; entry < their_count; ++entry) {
      const ByteView key = sent_.skip();
      auto found = entries.extract(key);
      if (found.empty()) {
        return refuse("the message has the key " + key_text(key) + ", which the buffer lacks");
      }
      if (!match(found.mapped())) return within(key_text(key));
    }
    return entries.empty() || refuse("the buffer has the key " + key_text(entries.begin()->first) +
                                     ", which the message lacks");
  }
  bool refuse(std::string reason) {
    misfit = std::move(reason);
    return false;
  }
  bool within(const std::string& key) {
    path = "[" + key + "]" + path;
    return false;
  }

  Position sent_;
};

}  // namespace

Fitting fit(Fit rule, ByteView sent, const Value& buffer) {
  Fitting fitting;
  const ByteView wanted = view(buffer.description);
  if (sent == wanted) return fitting;
  if (static_cast<NodeType>(wanted[0]) == NodeType::kArray) {
    Reader our_reader(wanted);
    Reader their_reader(sent);
    const Node ours = read_node(our_reader);
    const Node theirs = read_node(their_reader);
    if (!arrays_fit(rule, theirs, ours)) fitting.misfit = both_sides(theirs, ours);
    return fitting;
  }
  TreeMatch trees(sent);
  Position start{Reader(wanted), 0};
  if (!trees.match(start)) {
    fitting.misfit = (trees.path.empty() ? "" : "at " + trees.path + " ") + trees.misfit;
  } else if (!std::ranges::is_sorted(trees.order)) {
    fitting.reordered = std::make_unique<Layout>();
    for (const size_t leaf : trees.order) fitting.reordered->add(buffer.layout.regions()[leaf]);
  }
  return fitting;
}

}  // namespace tw
