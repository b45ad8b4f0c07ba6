// A rank's own area: shared memory that it writes and every rank on its host reads. It is dealt out
// in units. A post's units are used again only once each of its readers has signed its receipt, or
// is known to have stopped. Guarded by the engine's lock; readers share only the receipts.
#pragma once

#include <optional>

#include "os/mapping.hpp"
#include "protocol/peer_table.hpp"

namespace tw {

// One line follows the units. It holds the last regroup whose barrier the owner has passed, so that
// the others can tell even if it dies.
inline size_t area_size_for(size_t unit_bytes_in_all) { return unit_bytes_in_all + kCacheLine; }
inline size_t unit_bytes_of(const Mapping& area) { return area.size() / kAreaUnits; }
inline std::atomic_ref<uint64_t> passed_in(const Mapping& area) {
  return std::atomic_ref(*reinterpret_cast<uint64_t*>(area.data() + area.size() - kCacheLine));
}

class Area {
 public:
  // One reader's hold on one post.
  struct Hold {
    uint64_t context;
    uint64_t round;
    int reader;
    uint16_t unit;
    bool is_lent;  // its data is in the caller's own array
  };

  explicit Area(PeerTable& peers) : peers_(peers) { free_.fill(UINT64_MAX); }

  void attach(Mapping memory) { memory_ = std::move(memory); }
  bool exists() const { return memory_.data() != nullptr; }
  size_t largest_post() const { return unit_bytes_of(memory_) * (kAreaUnits / 4); }
  void publish_passed(uint64_t call) {
    if (exists()) passed_in(memory_).store(call, std::memory_order_relaxed);
  }
  char* data(uint16_t unit) const { return memory_.data() + unit * unit_bytes_of(memory_); }

  // At least one unit. A `hold` must follow before the lock is let go.
  std::optional<uint16_t> take(size_t nbytes);
  void hold(const Hold& hold);
  // Wins back from its last readers' caches the start of the unit that is likely to be next.
  void prepare_for(size_t nbytes) const;

  // Asks the live readers of the holds that `matters` picks to tell us when they let go of one.
  // False if there are none, or if one has just let go: either way there is no reason to wait.
  template <class Matters>
  bool await(Matters matters) {
    bool any = false;
    for (const Hold& hold : holds_) {
      Receipts* receipts = receipts_of(hold.reader);
      if (receipts == nullptr || !matters(hold)) continue;
      receipts->ask_for_notice();
      any = true;
    }
    return any && !reclaim();
  }
  std::span<const Hold> holds() const { return holds_; }
  // Frees what has been read, and says whether any hold has ended.
  bool reclaim();
  // Tells the readers of a group's lent posts that what they read cannot be trusted.
  void revoke_lent(uint64_t context);
  // Call while the link is still there.
  void lose(int reader, bool has_stopped);

 private:
  struct Block {
    uint16_t units;
    uint16_t readers;
  };

  Receipts* receipts_of(int reader) const;
  std::optional<uint16_t> find_free(size_t units) const;
  void mark(uint16_t unit, size_t units, bool is_free);
  void end(const Hold& hold);

  PeerTable& peers_;
  Mapping memory_;
  std::array<uint64_t, kAreaUnits / 64> free_;
  std::array<Block, kAreaUnits> blocks_{};  // by first unit
  SureVector<Hold> holds_;
  size_t taken_since_reclaim_ = 0;
};

}  // namespace tw
