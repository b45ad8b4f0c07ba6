#include "data/fit.hpp"

#include <numeric>

#include "data/description.hpp"

namespace tw {
namespace {

// Of each part of a misfit, which may have to fit in the reserve. A key may be of any length.
constexpr size_t kLongestPart = size_t{16} << 10;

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

std::string key_text(ByteView key) {
  Reader reader(key);
  return read_key_text(reader);
}

// What two trees have at the first place where they differ. A side that lacks the key is empty.
struct Difference {
  std::string sent;
  std::string expected;
  std::vector<std::string> steps;  // the description of each key or index, the innermost first
  std::string type{};              // the name of the innermost registered object around it

  std::string text() const {
    const bool lacks_key = sent.empty() || expected.empty();
    std::string place;
    for (const std::string& step : std::span(steps).subspan(lacks_key ? 1 : 0)) {
      place.insert(0, "[" + key_text(step) + "]");
    }
    if (!place.empty()) place = "at " + place + " ";
    if (!type.empty()) place = "in the type '" + type + "', " + place;
    if (!lacks_key) return place + "the message is " + sent + ", but the buffer is " + expected;
    return place + (sent.empty() ? "the buffer" : "the message") + " has the key " +
           key_text(steps[0]) + ", which the " + (sent.empty() ? "message" : "buffer") + " lacks";
  }

  std::string misfit() const {
    Bytes path;
    put(path, NodeType::kTuple);
    put_count(path, steps.size());
    for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
      if (path.size() + step->size() <= kLongestPart) {
        path.append(step->data(), step->size());
      } else {
        put(path, NodeType::kKeyStr);
        put_text(path, "...");
      }
    }
    return Misfit{text(), view(path), sent, expected}.pack();
  }
};

// A place in the buffer's description, and the number of leaves before it.
struct Position {
  Reader reader;
  size_t leaf;

  // Reads past one subtree and returns its bytes.
  ByteView skip() {
    return read_subtree(reader, [this](size_t) { ++leaf; });
  }
};

// Whether the tree that comes next has no array to fill, and no container. An enum's member is
// such.
bool is_plain(Reader reader) {
  const Node node = read_node(reader);
  if (node.type == NodeType::kObject) return is_plain(reader);
  if (node.type == NodeType::kArray) return node.library == Library::kNumpyScalar;
  return !node.is_sequence() && node.type != NodeType::kDict;
}

// Walks the two trees side by side, listing the buffer's leaves in the message's order.
class TreeMatch {
 public:
  explicit TreeMatch(ByteView sent) : sent_{Reader(sent), 0} {}

  bool match(Position& wanted) {
    const bool may_be_plain = static_cast<NodeType>(wanted.reader.rest()[0]) >= NodeType::kObject;
    if (may_be_plain && is_plain(wanted.reader) && is_plain(sent_.reader)) return set_aside(wanted);
    const Node ours = read_node(wanted.reader);
    const Node theirs = read_node(sent_.reader);
    if (ours.type == NodeType::kArray && arrays_fit(Fit::kExact, theirs, ours)) {
      order.push_back(wanted.leaf++);
      return true;
    }
    if (ours.type == NodeType::kDict && theirs.type == NodeType::kDict) {
      return match_dict(wanted, ours.count, theirs.count);
    }
    if (ours.type == NodeType::kObject && theirs.type == ours.type && theirs.text == ours.text) {
      if (match(wanted)) return true;
      if (difference.type.empty()) difference.type = ours.text;
      return false;
    }
    if (!ours.is_sequence() || !theirs.is_sequence() || ours.count != theirs.count) {
      return refuse(summarize(theirs), summarize(ours));
    }
    for (size_t index = 0; index < ours.count; ++index) {
      if (!match(wanted))
        return within(std::string(bytes_of(NodeType::kInt)).append(bytes_of(index)));
    }
    return true;
  }

  std::vector<size_t> order;
  std::vector<size_t> plain_bytes;  // of each leaf that is not in the buffer
  bool has_plain = false;
  Difference difference;

 private:
  bool set_aside(Position& wanted) {
    wanted.skip();
    read_subtree(sent_.reader, [this](size_t nbytes) {
      order.push_back(Arrangement::kNotInBuffer);
      plain_bytes.push_back(nbytes);
    });
    has_plain = true;
    return true;
  }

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
      if (found.empty()) return refuse(summarize(sent_.reader.rest()), "") || within(key);
      if (!match(found.mapped())) return within(key);
    }
    if (entries.empty()) return true;
    const auto& [key, place] = *entries.begin();
    return refuse("", summarize(place.reader.rest())) || within(key);
  }
  bool refuse(std::string sent, std::string expected) {
    difference = {std::move(sent), std::move(expected), {}};
    return false;
  }
  bool within(ByteView step) {
    difference.steps.emplace_back(step);
    return false;
  }

  Position sent_;
};

std::unique_ptr<Arrangement> arrange(TreeMatch& trees, ByteView sent, const Layout& buffer) {
  auto arrangement = std::make_unique<Arrangement>();
  arrangement->description.assign(sent);
  arrangement->places = std::move(trees.order);
  char* spare =
      arrangement->plain.extend(std::reduce(trees.plain_bytes.begin(), trees.plain_bytes.end()));
  auto nbytes = trees.plain_bytes.begin();
  for (const size_t place : arrangement->places) {
    if (place != Arrangement::kNotInBuffer) {
      arrangement->layout.add(buffer.regions()[place]);
    } else {
      arrangement->layout.add(spare, *nbytes);
      spare += *nbytes++;
    }
  }
  return arrangement;
}

}  // namespace

std::string Misfit::pack() const {
  Bytes packed;
  put_text(packed, path);
  for (const ByteView words : {text, sent, expected})
    put_text(packed, words.substr(0, kLongestPart));
  return std::string(view(packed));
}

Misfit Misfit::unpack(ByteView packed) {
  Reader reader(packed);
  const ByteView path = reader.text();
  return {.text = reader.text(), .path = path, .sent = reader.text(), .expected = reader.text()};
}

Fitting fit(Fit rule, ByteView sent, const Value& buffer) {
  Fitting fitting;
  const ByteView wanted = view(buffer.description);
  if (sent == wanted) return fitting;
  if (static_cast<NodeType>(wanted[0]) == NodeType::kArray) {
    Reader our_reader(wanted);
    Reader their_reader(sent);
    const Node ours = read_node(our_reader);
    const Node theirs = read_node(their_reader);
    if (!arrays_fit(rule, theirs, ours)) {
      fitting.misfit = Difference{summarize(theirs), summarize(ours), {}}.misfit();
    }
    return fitting;
  }
  TreeMatch trees(sent);
  Position start{Reader(wanted), 0};
  if (!trees.match(start)) {
    fitting.misfit = trees.difference.misfit();
  } else if (trees.has_plain || !std::ranges::is_sorted(trees.order)) {
    fitting.arrangement = arrange(trees, sent, buffer.layout);
  }
  return fitting;
}

}  // namespace tw
