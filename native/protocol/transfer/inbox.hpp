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
#include "protocol/transfer/flow_control.hpp"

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
    return (!offers_.empty() && flow_control_.affords(offers_.begin()->first)) ||
           flow_control_.can_cover();
  }

  // Fails a posted receive if no rank is left that could satisfy it.
  void fail_if_hopeless(Operation& receive);
  // `peer_has_stopped` says that it can no longer write to our memory.
  void lose(int peer, Outcome outcome, bool peer_has_stopped);
  // Drops what waits for a group that this rank has left, or with null for all of them.
  void drop_unwanted(const Group* group);

  Fetcher& fetcher() { return fetcher_; }
  const Matcher& matcher() const { return matcher_; }
  const Message* first_for(const Address& receive) { return matcher_.first_message(receive); }
  size_t budget_used() const { return flow_control_.budget_used(); }

 private:
  enum class Pairing : uint8_t { kPaired, kMessageGone, kReceiveFailed };

  bool deliver_inline(const Address& from, ByteView description, ByteView payload);
  void read_transfer(Reader& reader, Message& message, bool offered);
  void arrive(Message& message);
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

  // inbox_rematch.cpp
  void pass_or_wait(Message& message);
  void match_again_if_due();
  void match_again(Messages unpaired);
  void arrive_again(Message& message);
  void pair_oldest(Message* message);
  void leave_pairing(Message& message, Outcome outcome);
  void note_overtaking(const Messages& broken);

  PeerTable& peers_;
  OperationTable& operations_;
  Matcher matcher_;
  FlowControl flow_control_;
  Fetcher fetcher_;
  ProvisionalPairings provisional_;
  FinalPairings final_;
  SureSet<std::pair<size_t, Message*>> offers_;  // unmatched and not taken in, cheapest first
  uint64_t arrivals_ = 0;
  int64_t take_in_again_ns_ = 0;
  bool has_void_pairings_ = false;
  size_t frames_since_void_ = 0;  // envelopes, acceptances and withdrawals
  size_t frames_seen_ = 0;        // of those, by the last `match_again_if_due`
};

}  // namespace tw
