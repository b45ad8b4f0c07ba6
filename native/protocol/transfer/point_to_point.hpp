// Point-to-point messages: what collectives are built on. Guarded by the engine's lock.
#pragma once

#include "protocol/transfer/inbox.hpp"
#include "protocol/transfer/outbox.hpp"

namespace tw {

struct PointToPoint {
  PointToPoint(int rank, int size, size_t budget_bytes)
      : peers(rank, size), outbox(peers, operations), inbox(peers, operations, budget_bytes) {}

  // Starts a send or a receive, which may finish at once. If it throws std::bad_alloc, it has not.
  void start(Operation& operation) {
    const bool receives = operation.kind == Kind::kReceive;
    if (!try_allocating([&] { operations.headroom.admit_call(); })) {
      // Receiving what waits is how a rank that is full gets room again.
      if (!receives || inbox.first_for(operation.address) == nullptr) throw std::bad_alloc();
    }
    const int peer = operation.address.peer;
    if (receives) {
      operations.begin(operation);
      inbox.post(operation);
    } else if (peers.is_deaf(*operation.group, peer, operation.detached)) {
      operations.begin(operation);
      operation.matched.peer = peers.cause_of_silence(*operation.group, peer);
      operation.detail = peers.why_silent(*operation.group, operation.matched.peer);
      operations.finish(operation, Outcome::kPeerLost);
    } else {
      outbox.start(operation);
    }
  }

  // Finishes a pending send or receive with `outcome`, unless it has committed.
  bool withdraw(Operation& operation, Outcome outcome) {
    return operation.kind == Kind::kReceive ? inbox.withdraw(operation, outcome)
                                            : outbox.withdraw(operation, outcome);
  }

  PeerTable peers;
  OperationTable operations;
  Outbox outbox;
  Inbox inbox;
};

}  // namespace tw
