#include "binding/gifts.hpp"

#include <map>
#include <vector>

namespace tw {
namespace {

constexpr const char* kGiftsModule = "tensorwire._arrays.gifts";

// The GIL guards it.
struct Registry {
  std::multimap<uintptr_t, std::shared_ptr<Gift>> by_lowest;
  size_t longest = 0;
  size_t uses_since_sweep = 0;
  size_t left_by_sweep = 0;
};

Registry& registry() {
  // Never destroyed: it holds Python objects.
  static auto* const kRegistry = new Registry;
  return *kRegistry;
}

uintptr_t number_of(const char* address) { return reinterpret_cast<uintptr_t>(address); }

nb::tuple tuple_of(const Footprint& footprint) {
  return nb::make_tuple(number_of(footprint.lowest), number_of(footprint.highest),
                        footprint.strided);
}

}  // namespace

Footprint::Footprint(const ArrayView& view, const Region& region)
    : lowest(region.lowest()), highest(region.highest()), strided(nb::none()) {
  if (region.strides == nullptr) return;
  nb::list steps;
  for (size_t axis = 0; axis < view.shape.size(); ++axis) {
    steps.append(view.strides[axis] * view.stride_bytes);
  }
  strided = nb::make_tuple(number_of(view.data), shape_of(view.shape), steps, view.dtype.itemsize);
}

Gift::Gift(PyObject* array, Footprint footprint)
    : footprint_(std::move(footprint)), pages_(Pages::containing(footprint_.lowest)) {
  if (pages_.expired()) weak_owner_ = from_python(kGiftsModule, "weak_owner")(nb::handle(array));
}

bool Gift::stands() const {
  return weak_owner_.is_none() ? !pages_.expired() : !weak_owner_().is_none();
}

void Gift::take_back() {
  pages_.reset();
  weak_owner_ = nb::none();
}

void Gift::give(std::shared_ptr<Gift> gift) {
  const Footprint& footprint = gift->footprint_;
  Registry& all = registry();
  all.longest = std::max(all.longest, static_cast<size_t>(footprint.highest - footprint.lowest));
  all.by_lowest.emplace(number_of(footprint.lowest), std::move(gift));
  any_ = true;
}

// Seldom enough that each use pays for a constant share of it.
void Gift::forget_lapsed() {
  Registry& all = registry();
  if (++all.uses_since_sweep <= all.left_by_sweep) return;
  std::erase_if(all.by_lowest, [](const auto& entry) { return !entry.second->stands(); });
  all.uses_since_sweep = 0;
  all.left_by_sweep = all.by_lowest.size();
  any_ = !all.by_lowest.empty();
  if (!any_) all.longest = 0;
}

bool Gift::overlaps_any(const Footprint& footprint) {
  forget_lapsed();
  const Registry& all = registry();
  const uintptr_t lowest = number_of(footprint.lowest);
  // Copied out, since Python may let another thread in to change the registry.
  std::vector<std::shared_ptr<Gift>> near;
  for (auto entry = all.by_lowest.upper_bound(lowest - std::min(lowest, all.longest));
       entry != all.by_lowest.end() && entry->first < number_of(footprint.highest); ++entry) {
    const std::shared_ptr<Gift>& gift = entry->second;
    if (gift->footprint_.highest > footprint.lowest && gift->stands()) near.push_back(gift);
  }
  return std::ranges::any_of(near, [&](const std::shared_ptr<Gift>& gift) {
    const nb::object overlap = from_python(kGiftsModule, "overlap");
    return overlap(gift->weak_owner_, tuple_of(gift->footprint_), tuple_of(footprint)).is(Py_True);
  });
}

}  // namespace tw
