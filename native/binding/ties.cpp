#include "binding/ties.hpp"

#include "binding/hooks.hpp"

namespace tw {
namespace {

// Returns the arrays whose bounds leave it open.
std::vector<size_t> compare_bounds(std::span<const Region> regions, std::span<size_t> by_address,
                                   std::vector<Tie>& ties) {
  const auto position = [&](size_t leaf) { return std::pair(regions[leaf].lowest(), leaf); };
  if (!std::ranges::is_sorted(by_address, {}, position))
    std::ranges::sort(by_address, {}, position);
  std::vector<size_t> doubtful;
  for (auto first = by_address.begin(), last = first; first != by_address.end(); first = last) {
    const Region& one = regions[*first];
    const char* end = one.highest();
    bool are_same = true;
    for (++last; last != by_address.end() && regions[*last].lowest() < end; ++last) {
      const Region& other = regions[*last];
      end = std::max(end, other.highest());
      are_same = are_same && one.strides == nullptr && other.strides == nullptr &&
                 one.data == other.data && one.nbytes == other.nbytes;
    }
    if (!are_same) doubtful.insert(doubtful.end(), first, last);
    for (auto later = first + 1; are_same && later != last; ++later) {
      ties.emplace_back(*later, *first);
    }
  }
  return doubtful;
}

void ask_python(const Value& tree, const Hold& hold, std::span<const size_t> leaves,
                std::vector<Tie>& ties) {
  const nb::dict arrays = new_dict();
  for (const size_t leaf : leaves) arrays[to_python(leaf)] = hold.arrays()[leaf];
  for (const nb::handle tie : tree_hooks().find_ties(to_bytes(view(tree.description)), arrays)) {
    ties.emplace_back(nb::cast<size_t>(tie[0]), nb::cast<size_t>(tie[1]));
  }
}

}  // namespace

std::vector<size_t> with_elements(const Layout& layout) {
  std::vector<size_t> leaves;
  for (size_t leaf = 0; leaf < layout.regions().size(); ++leaf) {
    if (layout.regions()[leaf].nbytes > 0) leaves.push_back(leaf);
  }
  return leaves;
}

std::vector<Tie> find_ties(const Value& tree, const Hold& hold, std::span<size_t> by_address) {
  std::vector<Tie> ties;
  // Mirrors lie apart, even if their arrays do not.
  const std::vector<size_t> doubtful =
      hold.on_device() != nullptr ? with_elements(tree.layout)
                                  : compare_bounds(tree.layout.regions(), by_address, ties);
  if (doubtful.size() > 1) ask_python(tree, hold, doubtful, ties);
  std::ranges::sort(ties);
  return ties;
}

}  // namespace tw
