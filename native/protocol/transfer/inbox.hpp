// The receiving side: pairs messages with receives, and owns each message until it is delivered.
//
// No posted receive ever accepts an unexpected message. Receives are not advertised before they
// match, so one that is still posted can be withdrawn without a word to anyone. Guarded by the
// engine's lock.
#pragma once

#include "protocol/matching/final_pairings.hpp"
#include "protocol/matching/provisional_pairings.hpp"
#include "protocol/operation_table.hpp"
#include "protocol/transfer/fetcher.hpp"
#include "protocol/transfer/intake.hpp"
#include "protocol/transfer/offers.hpp"

namespace tw {

class Inbox {
 public:
  Inbox(PeerTable& peers, OperationTable& operations, size_t budget_bytes);
  Inbox(const Inbox&) = delete;
  Inbox& operator=(const Inbox&) = delete;
  ~Inbox();

  void post(Operation& receive);
  // False if the receive has committed.
  bool withdraw(Operation& receive, Outcome outcome);
  // What would become of a receive, which is not started, if it took nothing.
  Outcome probe(Operation& look);
  // Undoes a receive that allocated, whose caller could not take the value.
  void put_back(std::unique_ptr<Message> message);
  // Ends a receive that has committed. Its message goes on arriving, for the next receive. Returns
  // the message's sequence, or 0 if the receive needs only `advance` or its buffer is being filled.
  uint64_t disown(Operation& receive, Outcome outcome = Outcome::kCancelled);
  // Starts a receive that allocates, for just this unexpected message, which has committed.
  void reclaim(Operation& receive, Message& message);
  // Starts a receive that fills its buffer from the stored message that it has brought along.
  void start_with_own_message(Operation& receive);

  void on_envelope(int peer, ByteView frame);
  void on_withdraw(int peer, uint32_t id);
  void on_accept(int peer, uint32_t id);
  Landing landing(int peer, uint32_t id, size_t nbytes);

  // Copies one piece, and frees the receives whose offers were withdrawn.
  bool advance() {
    const bool had_void = has_void_pairings_;
    if (had_void) [[unlikely]] {
      match_again_if_due();
    }
    return fetcher_.advance() || had_void;
  }
  bool has_work() const { return fetcher_.has_work() || has_void_pairings_; }

  // For a blocked rank. Returns when to call again, or kNever.
  int64_t take_in(int64_t now);
  bool can_take_in() const {
    const std::optional<Offers::Entry> cheapest = offers_.after();
    return (cheapest && flow_control_.affords(cheapest->first)) || flow_control_.can_cover();
  }
  // Whether offers wait, none of which it can take in.
  bool is_full() const { return offers_.after() && !can_take_in(); }

  // For a server: before any message has come, and whenever it `has_arrivals`. The last returns
  // when to call again, or kNever.
  void take_turns() { matcher_.take_turns(); }
  bool has_arrivals() const { return !arriving_.empty() || !intake_.empty(); }
  // Since the last `relieve_receives`.
  bool has_new_arrivals() const { return has_new_arrivals_ && !arriving_.empty(); }
  void judge_intake(int64_t now) { intake_.judge(now); }
  int64_t relieve_receives(int64_t now);
  // Makes a message of one integer. If it throws std::bad_alloc, it has not.
  void announce(const Address& from, int64_t number);
  size_t bytes_held_for(int peer) const { return flow_control_.bytes_held_for(peer); }
  void note_departure(int client) { flow_control_.take_off_budget(client); }
  // Drops what waits from the clients that have gone, and says how many messages that was.
  size_t discard_leftovers();
  // The storage that a client may still be writing to, after its link has ended.
  bool has_orphans(int client) const { return orphans_.contains(client); }
  void free_orphans(int client);
  void forget(int peer) { flow_control_.forget(peer); }

  // Fails a posted receive if no rank is left that could satisfy it.
  void fail_if_hopeless(Operation& receive);
  // `peer_has_stopped` says that it can no longer write to our memory.
  void lose(int peer, Outcome outcome, bool peer_has_stopped);
  // Drops what waits for a group that this rank has left, or with null for all of them.
  void drop_unwanted(const Group* group);
  void drop_unwanted_in(uint64_t context);

  Fetcher& fetcher() { return fetcher_; }
  const Matcher& matcher() const { return matcher_; }
  const Message* first_for(const Address& receive) { return matcher_.first_message(receive); }
  size_t budget_used() const { return flow_control_.budget_used(); }

 private:
  enum class Pairing : uint8_t { kPaired, kMessageGone, kReceiveFailed };
  // A message that one of a server's receives is waiting for.
  struct Arrival {
    int64_t since_ns = 0;
    bool is_overdue = false;
    bool is_overtaken = false;  // a later receive has a message that its receive accepts
  };

  bool is_servers_own(const Address& address) const {
    return peers_.is_server() && is_star_context(address.context);
  }
  bool serves(const Address& receive) const {
    return is_servers_own(receive) && receive.peer == kAny;
  }
  Message* next_for(const Address& receive) {
    return serves(receive) ? next_in_turn(receive) : matcher_.first_message(receive);
  }
  bool deliver_inline(const Address& from, ByteView description, ByteView payload);
  void read_transfer(Reader& reader, Message& message, bool offered);
  void arrive(Message& message);
  void arrive_unwanted(Message& message);
  Pairing pair(Operation& receive, Message& message);
  bool is_hopeless(Operation& receive) const;
  bool commit(Message& message);
  bool is_withdrawn(const Message& message);
  bool bind(Operation& receive, Message& message, Fitting fitting);
  void make_final(const Message& message);
  void deliver(Message& message);
  void keep_moving(Message& message);
  void on_landed(Message& message);
  void complete(Message& message);
  void unlist(Message& message);
  void drop(Message& message);
  void release(Message& message);

  // inbox_rematch.cpp
  void pass_or_wait(Message& message);
  void match_again_if_due();
  void match_again(Messages unpaired);
  void arrive_again(Message& message);
  void pair_oldest(Message* message);
  void leave_pairing(Message& message, Outcome outcome);
  void note_overtaking(const Messages& broken);

  // inbox_serving.cpp
  void check_clients_limits(const Message& message) const;
  Message* next_in_turn(const Address& receive, int except_peer = kAny);
  bool is_ready(const Message& message) const;
  void watch_arrival(Message& message);
  void keep_earlier_ones(const Message& message, const Operation& receive);
  bool can_part(const Message& message, bool despite_order = false) const;
  bool withdraw_from_slow_arrival(Operation& receive, Outcome outcome);
  bool try_another_sender(Message& slow);

  PeerTable& peers_;
  OperationTable& operations_;
  Matcher matcher_;
  FlowControl flow_control_;
  Fetcher fetcher_;
  ProvisionalPairings provisional_;
  FinalPairings final_;
  Offers offers_;
  SureMap<Message*, Arrival> arriving_;  // some may have lost their receives since
  bool has_new_arrivals_ = false;
  Intake intake_;
  SureMap<int, Messages> orphans_;
  uint64_t arrivals_ = 0;
  int64_t take_in_again_ns_ = 0;
  bool has_void_pairings_ = false;
  size_t frames_since_void_ = 0;  // envelopes, acceptances and withdrawals
  size_t frames_seen_ = 0;        // of those, by the last `match_again_if_due`
};

}  // namespace tw
