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
      : peers_(peers), operations_(operations), destinations_(peers.slots) {}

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
  bool has_work() const { return !moving_.empty() || can_offer_more(); }
  // What the unfinished sends to a peer hold.
  size_t backlog_bytes(int peer) const { return destinations_[peer].backlog_bytes; }
  // Grows whenever one of them moves or is received.
  uint64_t steps_towards(int peer) const { return destinations_[peer].steps; }
  // Whether a client has yet to offer some send of this group, or with null of any.
  bool holds_back(const Group* group) const;
  // Ends every send to a peer whose link has ended.
  void lose(int peer, Outcome outcome);
  // Lets peers drop their views of pages that this process has unmapped.
  void recall_freed_pages();

 private:
  struct Outgoing {
    Operation* send = nullptr;
    uint32_t slot = kNoSlot;
    bool is_offered = false;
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
    size_t offered_bytes = 0;  // as `offer_cost` counts them
    size_t backlog_bytes = 0;
    uint64_t steps = 0;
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

  Destination& destination(int peer) { return destinations_[peer]; }
  uint32_t next_id();
  bool has_room_to_offer(const Operation& send) const;
  bool can_offer_more() const {
    return !held_back_.empty() && has_room_to_offer(*held_back_.begin()->second->send);
  }
  void offer(Outgoing& outgoing);
  void write_offer(const Outgoing& outgoing);
  void read_route(Outgoing& outgoing, Route route, ByteView body);
  uint32_t take_slot(int peer);
  OfferSlot& slot_of(const Outgoing& outgoing);
  Outgoing* find(int peer, uint32_t id);
  void move(Outgoing& outgoing, Route route);
  void pass_pages(Outgoing& outgoing, Route route);
  bool advance(Destination& to, bool is_copying);
  Step stream(Outgoing& outgoing);
  Step push(Outgoing& outgoing);
  void forget(const Outgoing& outgoing);
  void finish(Outgoing& outgoing, Outcome outcome);

  PeerTable& peers_;
  OperationTable& operations_;
  PerPeer<Destination> destinations_;
  SureHashMap<uint32_t, Outgoing> outgoing_;
  uint32_t last_id_ = 0;
  SureVector<int> moving_;                  // the peers whose queue is not empty
  SureMap<uint64_t, Outgoing*> held_back_;  // a client's sends to its server, by sequence
  SureSet<int> viewers_;                    // the peers that have views of our pages
  bool is_awaited_ = false;
};

}  // namespace tw
