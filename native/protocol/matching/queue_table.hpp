// A queue for each address. Open addressing, because a queue is usually made and emptied by one
// message, and a node-based map would allocate each time.
#pragma once

#include <cstdint>
#include <utility>

#include "protocol/address.hpp"
#include "protocol/intrusive_list.hpp"

namespace tw {

template <class Node>
class QueueTable {
 public:
  bool empty() const { return used_ == 0; }
  Node* front(const Address& key) const {
    return empty() ? nullptr : slots_[find(key)].queue.front();
  }

  void insert(const Address& key, Node& node, int hook) {
    if (2 * (used_ + 1) > slots_.size()) resize(2 * slots_.size());
    Slot& slot = slots_[find(key)];
    if (slot.queue.front() == nullptr) {
      slot.key = key;
      ++used_;
    }
    slot.queue.insert(node, hook);
  }

  void remove(const Address& key, Node& node, int hook) {
    const size_t index = find(key);
    slots_[index].queue.remove(node, hook);
    if (slots_[index].queue.front() != nullptr) return;
    close_gap(index);
    if (--used_ == 0 && slots_.size() > kKeptSlots) resize(kFirstSlots);
  }

  // These two append nodes to `out` until it has `most`: one queue's, or all but one's.
  void list(const Address& key, int hook, SureVector<Node*>& out, size_t most) const {
    slots_[find(key)].queue.list(hook, out, most);
  }
  void list_all_but(const Address& key, int hook, SureVector<Node*>& out, size_t most) const {
    for (auto slot = slots_.begin(); slot != slots_.end() && out.size() < most; ++slot) {
      if (slot->key != key) slot->queue.list(hook, out, most);
    }
  }

 private:
  static constexpr size_t kFirstSlots = 16;
  static constexpr size_t kKeptSlots = 4096;

  struct Slot {
    Address key;
    IntrusiveList<Node> queue;
  };

  size_t wrap(size_t index) const { return index & (slots_.size() - 1); }
  size_t home(const Address& key) const {
    constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;
    uint64_t hash = (static_cast<uint64_t>(key.tag) ^ key.context) * kGolden;
    hash = (hash ^ hash >> 32 ^ static_cast<uint32_t>(key.peer)) * kGolden;
    return wrap(hash >> 32);
  }
  // The key's slot, or the empty one where it belongs.
  size_t find(const Address& key) const {
    size_t index = home(key);
    while (slots_[index].queue.front() != nullptr && slots_[index].key != key) {
      index = wrap(index + 1);
    }
    return index;
  }
  void close_gap(size_t gap) {
    for (size_t index = wrap(gap + 1); slots_[index].queue.front() != nullptr;
         index = wrap(index + 1)) {
      if (wrap(index - home(slots_[index].key)) >= wrap(index - gap)) {
        slots_[gap] = std::exchange(slots_[index], {});
        gap = index;
      }
    }
  }
  void resize(size_t count) {
    for (const Slot& slot : std::exchange(slots_, SureVector<Slot>(count))) {
      if (slot.queue.front() != nullptr) slots_[find(slot.key)] = slot;
    }
  }

  SureVector<Slot> slots_ = SureVector<Slot>(kFirstSlots);
  size_t used_ = 0;
};

}  // namespace tw
