#include "engine/wait_ledger.hpp"

namespace tw {

// A wait for thousands of requests is looked through less often, and so spends as small a share on
// it, however often it or another thread's wait is opened.
constexpr int64_t kPeriodPerItem = kMicrosecond;
constexpr size_t kMostCheapItems = 256;

static bool is_large(const WaitLedger::Entry& entry) {
  return entry.operations.size() > kMostCheapItems;
}

WaitLedger::WaitLedger(Protocol& protocol) : protocol_(protocol), accounts_(protocol.peers.slots) {
  needed_.reserve(protocol.peers.slots.count());
}

void WaitLedger::open(Entry& entry, int64_t since) {
  entries_.insert(entry, 0);
  sample(since);
}

void WaitLedger::close(Entry& entry, int64_t now) {
  entries_.remove(entry, 0);
  sample(now);
}

void WaitLedger::charge(int64_t now) {
  // Another thread may have read its time later, and brought it first.
  const int64_t elapsed_ns = std::max<int64_t>(now - sampled_ns_, 0);
  sampled_ns_ += elapsed_ns;
  if (is_blocked_) total_ns_ += elapsed_ns;
  for (const int peer : needed_) accounts_[peer].waited_ns += elapsed_ns;
  forget_needs();
}

void WaitLedger::forget_needs() {
  is_blocked_ = false;
  for (const int peer : needed_) accounts_[peer].is_needed = false;
  needed_.clear();
}

void WaitLedger::sample(int64_t now) {
  charge(now);
  for_each_entry([&](Entry& entry) {
    if (is_large(entry) && sampled_ns_ >= entry.next_survey_ns) survey(entry);
  });
  size_t items = 0;
  for_each_entry([&](const Entry& entry) {
    items += is_large(entry) ? recall_needs(entry) : note_needs(entry);
  });
  const int64_t period = kShortestWait + kPeriodPerItem * static_cast<int64_t>(items);
  is_cheap_ = is_blocked_ && items <= kMostCheapItems;
  next_sample_ns_ = is_blocked_ ? sampled_ns_ + period : kNever;
}

// Nothing may be noted yet, or the entry would take others' needs for its own.
void WaitLedger::survey(Entry& entry) {
  entry.next_survey_ns = sampled_ns_ + kPeriodPerItem * static_cast<int64_t>(note_needs(entry));
  entry.surveyed_needs = needed_;
  entry.was_blocked = is_blocked_;
  forget_needs();
}

// Returns the number of operations, by which samples are spaced.
size_t WaitLedger::recall_needs(const Entry& entry) {
  is_blocked_ |= entry.was_blocked;
  for (const int peer : entry.surveyed_needs) note(peer);
  return entry.operations.size();
}

// Returns how many things it looked at.
size_t WaitLedger::note_needs(const Entry& entry) {
  size_t items = entry.operations.size();
  is_blocked_ |= entry.operations.empty();
  const Operation* previous = nullptr;
  for (const Operation* one : entry.operations) {
    if (one->finished()) continue;
    is_blocked_ = true;
    if (one->address.context == kAdmissionContext) continue;
    const bool is_collective = one->kind == Kind::kCollective;
    if (!is_collective && one->address.peer != kAny) {
      note(one->address.peer);
      continue;
    }
    const Group& group = *one->group;
    if (previous != nullptr && previous->group == &group && previous->kind == one->kind) continue;
    previous = one;
    items += group.members.size();
    if (!is_collective) {
      for (const int member : group.members) {
        if (member != protocol_.peers.rank && !protocol_.peers.is_gone(group, member)) note(member);
      }
    } else if (group.collectives && group.collectives->run) {
      // The run is that of the first in the queue, which holds up the others.
      for (const int peer : group.collectives->run->awaited()) note(peer);
    }
  }
  return items;
}

void WaitLedger::note(int peer) {
  if (!std::exchange(accounts_[peer].is_needed, true)) needed_.push_back(peer);
}

}  // namespace tw
