// What a receiver holds ahead of its receives is bounded twice. Each sender has credit for what it
// sends unasked, and gets it back as that is received. All senders share a budget for what a
// blocked rank takes in. Links are always read: the one wanted message may be behind the others.
// Guarded by the engine's lock.
#pragma once

#include "protocol/message.hpp"
#include "protocol/peer_table.hpp"

namespace tw {

inline constexpr size_t kCreditBytes = size_t{1} << 20;

// What a message costs to hold, so that empty ones are not free.
inline size_t holding_cost(size_t description_bytes, size_t nbytes) {
  return 256 + description_bytes + nbytes;
}

// The receiver's side of both accounts.
class FlowControl {
 public:
  FlowControl(PeerTable& peers, size_t budget_bytes)
      : peers_(peers), budget_bytes_(budget_bytes), accounts_(peers.slots) {}

  size_t budget_used() const { return budget_used_; }
  bool affords(size_t cost) const { return cost <= budget_bytes_ - budget_used_; }
  // No client may use up a server's budget.
  bool is_within_share(int peer, size_t cost) const {
    return !peers_.is_our_client(peer) ||
           accounts_[peer].taken_in + cost <= budget_bytes_ / kClientsPerBudget;
  }
  size_t bytes_held_for(int peer) const {
    const Account& account = accounts_[peer];
    return account.held + account.covered + account.taken_in;
  }
  // What a client leaves behind has a limit of its own, and must not use up the others' budget.
  void take_off_budget(int client) {
    budget_used_ -= accounts_[client].taken_in;
    accounts_[client].is_off_budget = true;
  }
  // Its messages may still be waiting.
  void forget(int peer) {
    Account& forgotten = accounts_.forgotten();
    forgotten.is_off_budget = true;
    forgotten.held += accounts_[peer].held;
    forgotten.covered += accounts_[peer].covered;
    forgotten.taken_in += accounts_[peer].taken_in;
  }

  // For a message that was sent unasked and received at once.
  void refund(int peer, size_t cost) {
    Account& account = accounts_[peer];
    account.owed += cost;
    if (account.owed < kCreditBytes / 8) return;
    peers_[peer].send_control(FrameType::kCredit, 0, std::exchange(account.owed, 0));
  }
  void hold_on_credit(Message& message) {
    message.credit_cost = holding_cost(message.description.size(), message.nbytes);
    Account& account = accounts_[message.address.peer];
    account.held += message.credit_cost;
    held_ += message.credit_cost;
    require(account.held <= kCreditBytes, "it overspent its credit");
  }
  void hold_on_budget(Message& message, size_t cost) {
    message.budget_cost = cost;
    accounts_[message.address.peer].taken_in += cost;
    budget_used_ += cost;
  }
  void release(Message& message) {
    Account& account = accounts_[message.address.peer];
    account.taken_in -= message.budget_cost;
    budget_used_ -= account.is_off_budget ? 0 : message.budget_cost;
    message.budget_cost = 0;
    const size_t cost = std::exchange(message.credit_cost, 0);
    if (cost == 0) return;
    const size_t covered = std::min(account.covered, cost);
    account.covered -= covered;
    budget_used_ -= covered;
    account.held -= cost - covered;
    held_ -= cost - covered;
    refund(message.address.peer, cost - covered);
  }

  // Moving held messages to the budget returns their credit, which spares their senders from
  // offering each further one. A server has too many senders to look through.
  bool can_cover() const {
    return held_ >= kWorthCovering && !peers_.is_server() &&
           std::ranges::any_of(accounts_, [&](const Account& one) { return can_cover(one); });
  }
  void cover() {
    if (!can_cover()) return;
    for (const Peer& peer : peers_.entries) {
      Account& account = accounts_[peer.rank];
      if (!can_cover(account)) continue;
      const size_t moved = std::exchange(account.held, 0);
      held_ -= moved;
      account.covered += moved;
      budget_used_ += moved;
      refund(peer.rank, moved);
    }
  }

 private:
  static constexpr size_t kWorthCovering = kCreditBytes / 2;

  struct Account {
    size_t held = 0;     // on credit
    size_t covered = 0;  // sent on credit, now on the budget
    size_t owed = 0;     // credit not yet returned
    size_t taken_in = 0;
    bool is_off_budget = false;
  };

  bool can_cover(const Account& account) const {
    return account.held >= kWorthCovering && affords(account.held);
  }

  PeerTable& peers_;
  size_t budget_bytes_;
  size_t budget_used_ = 0;
  size_t held_ = 0;
  PerPeer<Account> accounts_;
};

}  // namespace tw
