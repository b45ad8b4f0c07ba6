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
      : peers_(peers), budget_bytes_(budget_bytes), accounts_(peers.size()) {}

  size_t budget_used() const { return budget_used_; }
  bool affords(size_t cost) const { return cost <= budget_bytes_ - budget_used_; }

  // For a message that was sent unasked and received at once.
  void refund(int peer, size_t cost) {
    Account& account = accounts_[static_cast<size_t>(peer)];
    account.owed += cost;
    if (account.owed < kCreditBytes / 8) return;
    peers_[peer].send_control(FrameType::kCredit, 0, std::exchange(account.owed, 0));
  }
  void hold_on_credit(Message& message) {
    message.credit_cost = holding_cost(message.description.size(), message.nbytes);
    Account& account = accounts_[static_cast<size_t>(message.address.peer)];
    account.held += message.credit_cost;
    held_ += message.credit_cost;
    require(account.held <= kCreditBytes, "it overspent its credit");
  }
  void hold_on_budget(Message& message, size_t cost) {
    message.budget_cost = cost;
    budget_used_ += cost;
  }
  void release(Message& message) {
    budget_used_ -= std::exchange(message.budget_cost, 0);
    const size_t cost = std::exchange(message.credit_cost, 0);
    if (cost == 0) return;
    Account& account = accounts_[static_cast<size_t>(message.address.peer)];
    const size_t covered = std::min(account.covered, cost);
    account.covered -= covered;
    budget_used_ -= covered;
    account.held -= cost - covered;
    held_ -= cost - covered;
    refund(message.address.peer, cost - covered);
  }

  // Moving held messages to the budget returns their credit, which spares their senders from
  // offering each further one.
  bool can_cover() const {
    return held_ >= kWorthCovering &&
           std::ranges::any_of(accounts_, [&](const Account& one) { return can_cover(one); });
  }
  void cover() {
    for (size_t peer = 0; peer < accounts_.size(); ++peer) {
      Account& account = accounts_[peer];
      if (!can_cover(account)) continue;
      const size_t moved = std::exchange(account.held, 0);
      held_ -= moved;
      account.covered += moved;
      budget_used_ += moved;
      refund(static_cast<int>(peer), moved);
    }
  }

 private:
  static constexpr size_t kWorthCovering = kCreditBytes / 2;

  struct Account {
    size_t held = 0;     // on credit
    size_t covered = 0;  // sent on credit, now on the budget
    size_t owed = 0;     // credit not yet returned
  };

  bool can_cover(const Account& account) const {
    return account.held >= kWorthCovering && affords(account.held);
  }

  PeerTable& peers_;
  size_t budget_bytes_;
  size_t budget_used_ = 0;
  size_t held_ = 0;
  std::vector<Account> accounts_;
};

}  // namespace tw
