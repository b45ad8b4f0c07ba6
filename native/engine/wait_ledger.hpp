// How long this rank has been blocked, and on whom. A moment counts once in the total, and once for
// each peer that some blocked thread needs. Those peers are sampled by whoever drives the engine,
// with the time that it has read anyway. Guarded by the engine's lock.
#pragma once

#include "os/clock.hpp"
#include "protocol/protocol.hpp"

namespace tw {

class WaitLedger {
 public:
  // A shorter wait would pay noticeably for being counted.
  static constexpr int64_t kShortestWait = 20 * kMicrosecond;

  // One blocked thread. With no operations it counts only in the total.
  struct Entry {
    bool is_open() const { return hooks[0].next != nullptr; }

    std::span<Operation* const> operations;
    uint64_t token = 0;  // of a wait outside the engine, which has no `Waiter`
    std::array<Hook<Entry>, 1> hooks;
    static constexpr uint64_t sequence = 0;

    // With many operations: whom they needed at the last survey. It outlasts `close`, since a
    // wait is closed and opened again between its slices. So an entry serves one list only.
    SureVector<int> surveyed_needs;
    bool was_blocked = false;
    int64_t next_survey_ns = 0;
  };

  explicit WaitLedger(Protocol& protocol);

  // Its operations have needed the same peers ever since `since`.
  void open(Entry& entry, int64_t since);
  void close(Entry& entry, int64_t now);

  void sample_if_due(int64_t now) {
    if (now >= next_sample_ns_) sample(now);
  }
  // The peers that are noted now will be charged with the whole sleep.
  void sample_before_sleep(int64_t now) {
    if (is_cheap_ || now >= next_sample_ns_) sample(now);
  }
  void sample(int64_t now);

  template <class Visit>
  void for_each_entry(Visit visit) const {
    for (Entry* entry = entries_.front(); entry != nullptr;) {
      visit(*entry);
      entry = entry->hooks[0].next == entries_.front() ? nullptr : entry->hooks[0].next;
    }
  }

  // Up to the latest sample.
  int64_t total_ns() const { return total_ns_; }
  int64_t waited_ns_for(int peer) const { return accounts_[peer].waited_ns; }

 private:
  struct Account {
    int64_t waited_ns = 0;
    bool is_needed = false;
  };

  void charge(int64_t now);
  void survey(Entry& entry);
  size_t recall_needs(const Entry& entry);
  size_t note_needs(const Entry& entry);
  void note(int peer);
  void forget_needs();

  const Protocol& protocol_;
  IntrusiveList<Entry> entries_;
  int64_t total_ns_ = 0;
  PerPeer<Account> accounts_;
  SureVector<int> needed_;  // as the latest sample found
  bool is_blocked_ = false;
  bool is_cheap_ = false;
  int64_t sampled_ns_ = 0;
  int64_t next_sample_ns_ = kNever;
};

}  // namespace tw
