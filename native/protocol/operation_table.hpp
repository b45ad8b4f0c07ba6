// Every operation begins and finishes here, and is in the pending lists in between. The engine's
// lock guards all but `has_finished`.
#pragma once

#include <functional>

#include "protocol/headroom.hpp"
#include "protocol/peer_table.hpp"
#include "protocol/plan.hpp"
#include "protocol/staging.hpp"

namespace tw {

// One finished operation, for a trace.
struct Event {
  Kind kind;
  Outcome outcome;
  Address address;
  size_t nbytes;
  int64_t started_ns;
  int64_t finished_ns;
  std::shared_ptr<const std::string> call;  // of a collective
};

class OperationTable {
 public:
  static constexpr size_t kMaxEvents = size_t{1} << 20;

  void begin(Operation& operation) {
    if (operation.staging != nullptr) [[unlikely]] {
      ++staged;
      operation.staging->operation = &operation;
      operation.staging->enter(Staging::Stage::kRunning);
    }
    operation.sequence = ++begun_;
    if (trace_clock != nullptr) operation.started_ns = trace_clock();
    pending_.insert(operation, Operation::kPendingHook);
    operation.group->pending.insert(operation, Operation::kGroupHook);
    headroom.add();
  }

  // The owner may free the operation as soon as it sees the outcome. A staged one may stay pending.
  void finish(Operation& operation, Outcome outcome) {
    if (operation.staging != nullptr) [[unlikely]] {
      if (operation.staging->holds_back(outcome)) return;
      --staged;
    }
    pending_.remove(operation, Operation::kPendingHook);
    operation.group->pending.remove(operation, Operation::kGroupHook);
    if (operation.belongs_to_collective()) ready_groups.add(*operation.group);
    tally_.add(outcome);
    if (operation.tally != nullptr) operation.tally->add(outcome);
    operation.finish_order = tally_.finishes;
    if (trace_clock != nullptr) {
      const bool met = operation.kind == Kind::kReceive && outcome == Outcome::kDone;
      record(operation.kind, outcome, met ? operation.matched : operation.address,
             met ? operation.matched_bytes : operation.value.layout.nbytes(), operation.started_ns,
             call_of(operation));
    }
    if (operation.ends_in != nullptr) [[unlikely]] {
      operation.ends_in->push_back(&operation);
      headroom.remove();
    } else if (operation.detached) {
      finished_.push_back(&operation);
      has_finished_.store(true, std::memory_order_relaxed);
    } else {
      headroom.remove();
    }
    const bool watched = operation.watched;
    operation.outcome.store(outcome, std::memory_order_release);
    if (watched) on_watched(operation);
  }

  // It now counts as the latest to have begun.
  void renew(Operation& operation) { operation.sequence = ++begun_; }

  bool any_pending() const { return pending_.front() != nullptr; }
  // Those of a group, or with null all.
  Operations pending(const Group* group = nullptr) const {
    Operations all;
    if (group == nullptr) {
      pending_.list(Operation::kPendingHook, all);
    } else {
      group->pending.list(Operation::kGroupHook, all);
    }
    return all;
  }
  const Tally& tally() const { return tally_; }
  // Grows with every finish, and whatever else may end a wait: a message waits, a rank goes.
  uint64_t changes() const { return tally_.finishes + other_changes_; }
  void note_change() { ++other_changes_; }

  // Detached operations that have finished. The first of these needs no lock.
  bool has_finished() const { return has_finished_.load(std::memory_order_relaxed); }
  void take_finished(SmallVector<Operation*, 64>& out) {
    out.assign(finished_);
    headroom.remove(finished_.size());
    finished_.clear();
    has_finished_.store(false, std::memory_order_relaxed);
  }

  void record(Kind kind, Outcome outcome, const Address& address, size_t nbytes, int64_t started_ns,
              std::shared_ptr<const std::string> call = nullptr) {
    const int64_t now = trace_clock();
    Event event{kind, outcome,        address, nbytes, started_ns != 0 ? started_ns : now,
                now,  std::move(call)};
    const auto keep = [&] { events.push_back(std::move(event)); };
    if (events.size() == kMaxEvents || !try_allocating(keep)) ++dropped_events;
  }

  Headroom headroom;
  GroupQueue<Group::kReadyHook> ready_groups;  // whose collective may be able to go on
  std::function<void(Operation&)> on_watched;
  int64_t (*trace_clock)() = nullptr;  // null unless tracing
  std::vector<Event> events;
  uint64_t dropped_events = 0;
  size_t staged = 0;  // of the pending operations

 private:
  static std::shared_ptr<const std::string> call_of(const Operation& operation) {
    if (operation.kind != Kind::kCollective) return nullptr;
    return static_cast<const Collective&>(operation).plan->call;
  }

  IntrusiveList<Operation> pending_;
  Operations finished_;
  std::atomic<bool> has_finished_ = false;
  uint64_t begun_ = 0;
  Tally tally_;
  uint64_t other_changes_ = 0;
};

}  // namespace tw
