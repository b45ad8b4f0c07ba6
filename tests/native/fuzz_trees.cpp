// Whatever `check_description` lets through must be safe for all that trusts it.
#include <vector>

#include "data/description.hpp"
#include "data/fit.hpp"
#include "data/storage.hpp"
#include "mutation.hpp"

namespace tw::test {
namespace {

void put_container(Bytes& out, NodeType type, size_t count) {
  put(out, type);
  put_count(out, count);
}

void put_scalar(Bytes& out, Dice& dice) {
  const auto type = static_cast<NodeType>(1 + dice.below(10));
  put(out, type);
  if (type == NodeType::kInt || type == NodeType::kFloat) {
    put(out, dice.next());
  } else if (type >= NodeType::kStr) {
    put_count(out, dice.below(9));
  } else if (type >= NodeType::kBigInt) {
    put_text(out, "1f");
  }
}

// `buffer` gets the same tree, with an empty place for each plain value.
void put_tree(Bytes& out, Bytes& buffer, Dice& dice, int depth) {
  const auto put_in_both = [&](const auto& write) {
    const size_t start = out.size();
    write();
    buffer.append(out.data() + start, out.size() - start);
  };
  if (depth > 0 && dice.one_in(5)) {
    put_in_both([&] {
      put(out, NodeType::kObject);
      put_text(out, "Batch");
    });
    put_tree(out, buffer, dice, depth - 1);
  } else if (depth > 0 && !dice.one_in(4)) {
    const auto type = dice.one_of({NodeType::kList, NodeType::kTuple, NodeType::kDict});
    const size_t count = dice.below(4U);
    put_in_both([&] { put_container(out, type, count); });
    for (size_t index = 0; index < count; ++index) {
      if (type == NodeType::kDict) {
        put_in_both([&] {
          put(out, NodeType::kKeyStr);
          put_text(out, std::to_string(index));
        });
      }
      put_tree(out, buffer, dice, depth - 1);
    }
  } else if (!dice.one_in(3)) {
    std::vector<int64_t> shape(dice.below(3U));
    for (int64_t& extent : shape) extent = dice.one_of({0, 1, 2, 3, 130});
    const Dtype dtype = dice.one_in(5) ? Dtype::named("<U3", 12)
                                       : Dtype::known(1 + dice.below<uint8_t>(kDtypes.size() - 1));
    put_in_both([&] { put_array(out, Library::kNumpy, dtype, shape); });
  } else {
    const size_t scalars = dice.one_in(4) ? dice.below(3U) : 1;
    if (scalars != 1) put_container(out, NodeType::kSet, scalars);
    for (size_t index = 0; index < scalars; ++index) put_scalar(out, dice);
    put(buffer, NodeType::kPlain);
  }
}

std::vector<size_t> leaves_of(ByteView description) {
  std::vector<size_t> leaves;
  Reader reader(description);
  read_subtree(reader, [&](size_t nbytes) { leaves.push_back(nbytes); });
  return leaves;
}

// Throws Malformed.
size_t checked_bytes(ByteView description) {
  size_t nbytes = 0;
  for (const size_t leaf : leaves_of(description)) nbytes += leaf;
  check_description(description, nbytes);
  return nbytes;
}

// Returns whether it fits. Each leaf is an allocation of its own, so an overrun is caught.
bool receive_into(ByteView wanted, ByteView sent, const Storage& payload, Fit rule) {
  Value buffer;
  buffer.description.assign(wanted);
  std::vector<std::vector<char>> leaves;
  for (const size_t nbytes : leaves_of(wanted)) {
    buffer.layout.add(leaves.emplace_back(nbytes).data(), nbytes);
  }
  const Fitting fitting = fit(rule, sent, buffer);
  if (!fitting.misfit.empty()) return false;
  const Layout& target = fitting.arrangement ? fitting.arrangement->layout : buffer.layout;
  const size_t nbytes = payload.layout().nbytes();
  REQUIRE((rule == Fit::kAtMost ? nbytes <= target.nbytes() : nbytes == target.nbytes()));
  copy_between(target, 0, payload.layout(), 0, nbytes);
  return true;
}

TEST_CASE("a damaged description is refused, or safe to store and to fit") {
  size_t refused = 0;
  size_t fitted = 0;
  for_each_seed(500, [&](Dice& dice) {
    Bytes original;
    Bytes buffer;
    put_tree(original, buffer, dice, dice.below(4));
    checked_bytes(view(original));
    for (int round = 0; round < 40; ++round) {
      std::string damaged(view(original));
      mutate(damaged, dice);
      size_t nbytes = 0;
      try {
        nbytes = checked_bytes(damaged);
      } catch (const Malformed&) {
        ++refused;
        continue;
      }
      REQUIRE_FALSE(summarize(damaged).empty());
      if (nbytes > size_t{1} << 18) continue;
      Storage storage;
      storage.allocate(damaged, nbytes);
      REQUIRE(storage.layout().nbytes() == nbytes);
      const Fit rule = dice.one_of({Fit::kExact, Fit::kSameCount, Fit::kAtMost});
      if (receive_into(view(buffer), damaged, storage, rule)) ++fitted;
    }
  });
  if (runs_every_seed()) CHECK((refused > 0 && fitted > 0));
}

Bytes nested(size_t depth) {
  Bytes out;
  for (size_t level = 0; level < depth; ++level) put_container(out, NodeType::kList, 1);
  put(out, NodeType::kNone);
  return out;
}

Bytes array_of(const std::vector<int64_t>& shape) {
  Bytes out;
  put_array(out, Library::kNumpy, kUint8, shape);
  return out;
}

void check_limit(const Bytes& at_the_limit, const Bytes& past_it, const char* fault) {
  CHECK_NOTHROW(checked_bytes(view(at_the_limit)));
  CHECK_THROWS_WITH_AS(checked_bytes(view(past_it)), fault, Malformed);
}

TEST_CASE("a description is refused just past each limit") {
  constexpr auto kMostBytes = static_cast<int64_t>(kMaxPayloadBytes);
  check_limit(nested(kMaxDepth), nested(kMaxDepth + 1), "a tree is too deep");
  check_limit(array_of(std::vector<int64_t>(kMaxDimensions, 1)),
              array_of(std::vector<int64_t>(kMaxDimensions + 1, 1)), "too many dimensions");
  check_limit(array_of({kMostBytes}), array_of({kMostBytes + 1}), "a leaf is too large");
  check_limit(array_of({0, kMostBytes, kMostBytes}), array_of({kMostBytes, kMostBytes}),
              "an array is too large");
}

TEST_CASE("a description with one leaf too many is refused") {
  Bytes description;
  put_container(description, NodeType::kList, kMaxLeaves + 1);
  std::string leaves{static_cast<char>(NodeType::kBytes), 0};
  while (leaves.size() < 2 * (kMaxLeaves + 1)) leaves += leaves;
  description.append(leaves.data(), 2 * (kMaxLeaves + 1));
  CHECK_THROWS_WITH_AS(check_description(view(description), 0), "a tree has too many leaves",
                       Malformed);
}

}  // namespace
}  // namespace tw::test
