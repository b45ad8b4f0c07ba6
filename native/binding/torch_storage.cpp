#include "binding/torch_storage.hpp"

#include <unordered_map>

namespace tw {
namespace {

using Counts = std::unordered_map<bool*, size_t>;

// Never destroyed: requests may outlive static objects.
Counts& counts = *new Counts;
auto& spare = *new Counts::node_type;  // so that one call after another allocates nothing

}  // namespace

bool forbid_resizing(bool* resizable) {
  if (!*resizable) {
    const auto found = counts.find(resizable);
    if (found != counts.end()) ++found->second;
    return found != counts.end();
  }
  if (spare) {
    spare.key() = resizable;
    ++counts.insert(std::move(spare)).position->second;
  } else {
    ++counts[resizable];
  }
  *resizable = false;
  return true;
}

void allow_resizing(bool* resizable) {
  const auto found = counts.find(resizable);
  if (--found->second > 0) return;
  *resizable = true;
  spare = counts.extract(found);
}

}  // namespace tw
