// Where each peer's state is kept. A rank is never used twice, and may be any number, but its slot
// is used again once it has been forgotten. All forgotten ranks share one slot, so a stale rank
// finds a peer that has gone, and never another. Guarded by the engine's lock.
#pragma once

#include "os/containers.hpp"

namespace tw {

class PeerSlots {
 public:
  // Something with an entry for each slot.
  class Table {
   public:
    Table() = default;
    Table(const Table&) = delete;
    Table& operator=(const Table&) = delete;
    virtual ~Table() = default;
    virtual void resize(size_t slots) = 0;
    virtual void reset(size_t slot) = 0;
  };

  // The ranks below `founders` have the slots of their own numbers, for good.
  explicit PeerSlots(int founders) : founders_(static_cast<size_t>(founders)) {}

  size_t count() const { return founders_ + 1 + later_.size() + free_.size(); }
  size_t of_forgotten() const { return founders_; }
  size_t of(int peer) const {
    return static_cast<size_t>(peer) < founders_ ? static_cast<size_t>(peer) : of_later(peer);
  }
  [[gnu::noinline]] size_t of_later(int peer) const {
    if (peer != last_peer_) look_up(peer);
    return last_slot_;
  }
  bool is_founder(int peer) const { return static_cast<size_t>(peer) < founders_; }
  bool has(int peer) const { return of(peer) != of_forgotten(); }

  void enrol(Table& table) {
    table.resize(count());
    tables_.push_back(&table);
  }
  // If it throws std::bad_alloc, the peer has no slot. References into the tables do not survive.
  void add(int peer) {
    if (free_.empty()) {
      for (Table* table : tables_) table->resize(count() + 1);
      free_.push_back(count());
    }
    later_.emplace(peer, free_.back());
    free_.pop_back();
    look_up(peer);
  }
  void forget(int peer) {
    const size_t slot = of(peer);
    for (Table* table : tables_) table->reset(slot);
    free_.push_back(slot);
    later_.erase(peer);
    look_up(peer);
  }

 private:
  void look_up(int peer) const {
    const auto found = later_.find(peer);
    last_peer_ = peer;
    last_slot_ = found != later_.end() ? found->second : of_forgotten();
  }

  size_t founders_;
  SureHashMap<int, size_t> later_;
  SureVector<size_t> free_;
  std::vector<Table*> tables_;
  // A message asks for its peer a dozen times.
  mutable int last_peer_ = -1;
  mutable size_t last_slot_ = founders_;
};

// It must last for as long as peers are added or forgotten.
template <class Entry>
class PerPeer final : public PeerSlots::Table {
 public:
  explicit PerPeer(PeerSlots& slots) : founders_(slots.of_forgotten()), slots_(slots) {
    slots.enrol(*this);
  }

  Entry& operator[](int peer) { return entries_[slot_of(peer)]; }
  const Entry& operator[](int peer) const { return entries_[slot_of(peer)]; }
  Entry& forgotten() { return entries_[slots_.of_forgotten()]; }
  const Entry& forgotten() const { return entries_[slots_.of_forgotten()]; }

  // Over all slots, vacant ones too.
  auto begin() { return entries_.begin(); }
  auto end() { return entries_.end(); }
  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }

 private:
  [[gnu::always_inline]] size_t slot_of(int peer) const {
    if (static_cast<size_t>(peer) < founders_) [[likely]] {
      return static_cast<size_t>(peer);
    }
    return slots_.of_later(peer);
  }
  void resize(size_t slots) override { entries_.resize(slots); }
  void reset(size_t slot) override { entries_[slot] = Entry(); }

  size_t founders_;  // a copy, which spares each look-up a load
  const PeerSlots& slots_;
  std::vector<Entry> entries_;
};

}  // namespace tw
