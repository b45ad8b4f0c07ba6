#include "binding/gifts.hpp"

#include "binding/hooks.hpp"

namespace tw {
namespace {

// Gifts of like length that start near each other and have like teeth, as a matrix's columns do.
// Few that are disjoint can share a shelf and a phase, so a search meets few in vain.
struct Shelf {
  int length_bits = 0;  // they are at most 2**length_bits long
  uintptr_t tile = 0;   // lowest >> length_bits
  size_t period = 0;
  size_t most_width = 0;

  auto operator<=>(const Shelf&) const = default;
};

// By shelf, and then by phase: where in the period a gift's teeth start.
using Shelves = std::multimap<std::pair<Shelf, size_t>, std::shared_ptr<Gift>>;

// The GIL guards these.
Shelves& shelves = *new Shelves;  // never destroyed: it holds Python objects
size_t uses_since_sweep = 0;
size_t left_by_sweep = 0;

Shelves::key_type place_of(const Footprint& footprint) {
  const auto bits = static_cast<int>(std::bit_width(footprint.highest - footprint.lowest - 1));
  return {{bits, footprint.lowest >> bits, footprint.period, std::bit_ceil(footprint.width)},
          footprint.period == 0 ? 0 : footprint.lowest % footprint.period};
}

// Calls visit(shelf) for each one whose gifts may reach into the footprint's bounds.
template <class Visit>
void for_shelves_near(const Footprint& footprint, Visit visit) {
  for (auto entry = shelves.begin(); entry != shelves.end();) {
    const Shelf shelf = entry->first.first;
    const uintptr_t first_tile = std::max<uintptr_t>(footprint.lowest >> shelf.length_bits, 1) - 1;
    if (shelf.tile < first_tile) {
      entry = shelves.lower_bound({{.length_bits = shelf.length_bits, .tile = first_tile}, 0});
    } else if (shelf.tile > (footprint.highest - 1) >> shelf.length_bits) {
      entry = shelves.lower_bound({{.length_bits = shelf.length_bits + 1}, 0});
    } else {
      visit(shelf);
      entry = shelves.upper_bound({shelf, SIZE_MAX});
    }
  }
}

// Calls visit(first, end) for the phases at which a gift on the shelf may touch the footprint.
template <class Visit>
void for_phases_near(const Shelf& shelf, const Footprint& footprint, Visit visit) {
  const size_t period = shelf.period;
  const size_t count = shelf.most_width - 1 + footprint.width;
  if (count >= period || footprint.period % period != 0) return visit(0, SIZE_MAX);
  const size_t first = (footprint.lowest % period + period - (shelf.most_width - 1)) % period;
  visit(first, first + count);
  if (first + count > period) visit(0, first + count - period);
}

}  // namespace

Gift::Gift(PyObject* array, Footprint footprint)
    : footprint_(std::move(footprint)),
      pages_(Pages::containing(reinterpret_cast<const char*>(footprint_.lowest))) {
  if (pages_.expired()) weak_owner_ = gift_hooks().weak_owner(nb::handle(array));
}

bool Gift::stands() const {
  return weak_owner_.is_none() ? !pages_.expired() : !weak_owner_().is_none();
}

bool Gift::has_moved() const {
  if (weak_owner_.is_none()) return false;
  const nb::object address = checked(PyLong_FromSize_t(footprint_.lowest));
  return gift_hooks().has_moved(weak_owner_, address).is(Py_True);
}

void Gift::take_back() {
  pages_.reset();
  weak_owner_ = nb::none();
}

void Gift::give(std::shared_ptr<Gift> gift) {
  const Shelves::key_type place = place_of(gift->footprint_);
  shelves.emplace(place, std::move(gift));
  any_ = true;
}

// Seldom enough that each use pays for a constant share of it.
void Gift::forget_lapsed() {
  if (++uses_since_sweep <= left_by_sweep) return;
  std::erase_if(shelves, [](const auto& entry) { return !entry.second->stands(); });
  uses_since_sweep = 0;
  left_by_sweep = shelves.size();
  any_ = !shelves.empty();
}

bool Gift::overlaps_any(const Footprint& footprint) {
  forget_lapsed();
  // Copied out, since Python may let another thread in to change the shelves.
  std::vector<std::shared_ptr<Gift>> near;
  for_shelves_near(footprint, [&](const Shelf& shelf) {
    for_phases_near(shelf, footprint, [&](size_t first, size_t end) {
      const auto last = shelves.lower_bound({shelf, end});
      for (auto entry = shelves.lower_bound({shelf, first}); entry != last;) {
        // An address that is used again and again would collect lapsed gifts.
        if (entry->second->stands()) {
          near.push_back((entry++)->second);
        } else {
          entry = shelves.erase(entry);
        }
      }
    });
  });
  return std::ranges::any_of(near, [&](const std::shared_ptr<Gift>& gift) {
    if (!gift->footprint_.overlaps(footprint)) return false;
    if (gift->has_moved()) gift->take_back();
    return gift->stands();
  });
}

}  // namespace tw
