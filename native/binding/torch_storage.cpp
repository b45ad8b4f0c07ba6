#include "binding/torch_storage.hpp"

#include <vector>

namespace tw {
namespace {

// How many calls forbid resizing each storage. Open addressing, since a tree has hundreds of
// storages, and allocating for each would cost more than reducing a small tensor.
class Counts {
 public:
  struct Slot {
    bool* flag = nullptr;
    size_t count = 0;
  };

  // An empty one if it is not there.
  Slot& slot_of(const bool* flag) {
    size_t place = home_of(flag);
    while (slots_[place].flag != flag && slots_[place].flag != nullptr) place = after(place);
    return slots_[place];
  }

  // If this throws, nothing has changed.
  void add(bool* flag) {
    if (4 * used_ >= slots_.size()) grow();
    Slot& slot = slot_of(flag);
    if (std::exchange(slot.flag, flag) == nullptr) ++used_;
    ++slot.count;
  }

  // Those behind it are placed anew, so that no search stops at the gap.
  void erase(Slot& slot) {
    slot = {};
    --used_;
    for (size_t place = after(static_cast<size_t>(&slot - slots_.data()));
         slots_[place].flag != nullptr; place = after(place)) {
      const Slot moved = std::exchange(slots_[place], {});
      slot_of(moved.flag) = moved;
    }
  }

 private:
  size_t after(size_t place) const { return (place + 1) & (slots_.size() - 1); }
  size_t home_of(const bool* flag) const {
    return after(reinterpret_cast<uintptr_t>(flag) * 0x9e3779b97f4a7c15 >> 32);
  }
  void grow() {
    for (const Slot& slot : std::exchange(slots_, std::vector<Slot>(2 * slots_.size()))) {
      if (slot.flag != nullptr) slot_of(slot.flag) = slot;
    }
  }

  std::vector<Slot> slots_ = std::vector<Slot>(64);  // a power of two
  size_t used_ = 0;
};

Counts& counts = *new Counts;  // never destroyed: requests may outlive static objects

}  // namespace

bool forbid_resizing(bool* resizable) {
  if (!*resizable && counts.slot_of(resizable).count == 0) return false;
  counts.add(resizable);
  *resizable = false;
  return true;
}

void allow_resizing(bool* resizable) {
  Counts::Slot& slot = counts.slot_of(resizable);
  if (--slot.count > 0) return;
  *resizable = true;
  counts.erase(slot);
}

}  // namespace tw
