// The sending side. A small message with credit is written at once. Any other is offered: only its
// envelope goes, and the send commits when the receiver claims the offer or asks for it.
// Guarded by the engine's lock.
#pragma once

#include "protocol/operation_table.hpp"
#include "protocol/transfer/flow_control.hpp"

namespace tw {

class Outbox {
 public:
  Outbox(PeerTable& peers, OperationTable& operations)
      : peers_(peers), operations_(operations), destinations_(peers.size()) {}

  // True if the message is on its way and `value` is free again. The peer must not be gone.
  bool try_eager(const Address& to, const Value& value);
  // Whether only a lack of credit stands in the way of `try_eager`.
  bool lacks_credit(int peer, const Value& value) const;
  // Begins it in the operation table too, unless it throws std::bad_alloc.
  void start(Operation& send);
  // More of a staged send's payload is ready.
  void resume(const Operation& send);
  bool has_committed(const Operation& send);
  // False if the send has committed.
  bool withdraw(Operation& send, Outcome outcome);

  void on_go(int peer, const Control& head, ByteView body);
  void on_done(int peer, uint32_t id);
  void on_credit(int peer, uint64_t nbytes);

  // Whether some call is blocked, and so moves every stream along.
  void set_awaited(bool is_awaited) { is_awaited_ = is_awaited; }
  // Moves one piece to each peer that is due one. A rank that `is_copying` for itself leaves direct
  // copies to their receivers, which then have the data in their own caches.
  bool advance(bool is_copying);
  bool has_work() const { return moving_ > 0; }
  // Ends every send to a peer whose link has ended.
  void lose(int peer, Outcome outcome);
  // Lets peers drop their views of pages that this process has unmapped.
  void recall_freed_pages();

 private:
  struct Outgoing {
    Operation* send = nullptr;
    uint32_t slot = kNoSlot;
    bool committed = false;
    bool moving = false;          // it is in its peer's queue
    Route route = Route::kLocal;  // kLocal until this side has something to move
    // The receiver's buffer (kDirect), the leaves not handed off (kRest), or what is ready of a
    // staged payload.
    Layout other;
    size_t sent = 0;
    size_t piece_bytes = 0;
    bool pushed_any = false;
    bool receiver_done = false;
  };
  struct Destination {
    size_t credit = kCreditBytes;
    SureDeque<Outgoing*> moving;
    SureVector<uint32_t> free_slots;
    uint32_t fresh_slot = 0;
    bool last_was_awaited = false;  // of the requests that were offered
    SureHashMap<uint64_t, std::weak_ptr<const Segment>> viewed;
  };
  enum class Step : uint8_t {
    kBlocked,
    kMoved,
    kMovedLast,  // but the link still borrows it
    kRests,      // until the receiver's next frame, or `resume`
    kFinished,
  };

  Destination& destination(int peer) { return destinations_[static_cast<size_t>(peer)]; }
  uint32_t next_id();
  void write_offer(const Outgoing& outgoing);
  void read_route(Outgoing& outgoing, Route route, ByteView body);
  uint32_t take_slot(int peer);
  OfferSlot& slot_of(const Outgoing& outgoing);
  Outgoing* find(int peer, uint32_t id);
  void move(Outgoing& outgoing, Route route);
  void pass_pages(Outgoing& outgoing, Route route);
  Step stream(Outgoing& outgoing);
  Step push(Outgoing& outgoing);
  void forget(const Outgoing& outgoing);
  void finish(Outgoing& outgoing, Outcome outcome);

  PeerTable& peers_;
  OperationTable& operations_;
  std::vector<Destination> destinations_;
  SureHashMap<uint32_t, Outgoing> outgoing_;
  uint32_t last_id_ = 0;
  size_t moving_ = 0;
  bool is_awaited_ = false;
};

}  // namespace tw
