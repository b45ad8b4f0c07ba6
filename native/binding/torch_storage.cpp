#include "binding/torch_storage.hpp"

#include <unordered_map>

namespace tw {
namespace {

using Counts = std::unordered_map<bool*, size_t>;

struct Forbidden {
  Counts counts;
  Counts::node_type spare;  // so that one call after another allocates nothing
};

Forbidden& forbidden() {
  static auto* const kForbidden = new Forbidden;  // requests may outlive static objects
  return *kForbidden;
}

}  // namespace

bool forbid_resizing(bool* resizable) {
  auto& [counts, spare] = forbidden();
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
  auto& [counts, spare] = forbidden();
  const auto found = counts.find(resizable);
  if (--found->second > 0) return;
  *resizable = true;
  spare = counts.extract(found);
}

}  // namespace tw
