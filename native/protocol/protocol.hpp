// All that one rank knows of the job. It does no I/O and has no threads or clock of its own: links
// feed it, and the engine's lock guards it.
#pragma once

#include "protocol/collective/collectives.hpp"
#include "protocol/publishing/subscribers.hpp"

namespace tw {

class Protocol final : public LinkSink, public PointToPoint {
 public:
  Protocol(int rank, int size, size_t budget_bytes)
      : PointToPoint(rank, size, budget_bytes),
        collectives(*this),
        publishers(*this),
        subscribers(*this, publishers),
        arrears_(peers.slots) {}

  // `context` is even, and the same on all members. `members` are ranks in the world.
  // These three throw std::bad_alloc only before they have had any effect. No other call throws,
  // except as a `LinkSink` may.
  std::shared_ptr<Group> join(uint64_t context, std::vector<int> members);

  // The whole of a small send, where possible. False if it had no effect.
  bool try_eager(Group& group, const Address& to, const Value& value) {
    if (group.state != Group::State::kOpen || peers.is_gone(group, to.peer)) return false;
    operations.headroom.admit_call();
    if (!outbox.try_eager(to, value)) return false;
    if (operations.trace_clock != nullptr) {
      operations.record(Kind::kSend, Outcome::kDone, to, value.layout.nbytes(), 0);
    }
    return true;
  }
  void start(Operation& operation);
  // A send or receive that has not committed finishes with `outcome`. A collective fails.
  void withdraw(Operation& operation, Outcome outcome);

  // The thread that copies for a staged operation has made `nbytes` ready, or finished uploading.
  void publish(Staging& staging, size_t nbytes);
  void release(Staging& staging);

  // Copies or computes one piece of each kind of work.
  bool advance() {
    bool moved = inbox.advance();
    if (outbox.has_work()) moved |= outbox.advance(inbox.has_work());
    if (collectives.has_work()) moved |= collectives.advance();
    if (!has_ended_deliveries()) [[likely]] {
      return moved;
    }
    publishers.advance();
    subscribers.advance();
    return true;
  }
  bool has_work() {
    return inbox.has_work() || outbox.has_work() || collectives.has_work() ||
           has_ended_deliveries();
  }

  // A server or a client says which it is before anything else.
  void make_star(const Star& star);
  // The server's new client has been added to `peers`, and has its link.
  void admit(int client);
  // Call now and then: it tells a waiting `accept` what a shortage kept from it.
  void announce_clients();
  // Call before adding a client, where nothing holds a reference into a table of peers.
  void forget_old_departures();
  // What waits here from the clients that have gone.
  size_t bytes_left_behind() const;
  // Call before each send to a client. Whether it is past its limit, and will not catch up.
  bool is_too_far_behind(int client, int64_t now);
  bool is_closing() const { return closing_all_; }

  // The group is a job's first membership. Its members have their links, or have gone.
  void adopt_membership(const std::shared_ptr<Group>& job);
  // A regroup that is not over with its barrier begins, and is followed through its news.
  void begin_regroup();
  RegroupNews regroup_news();
  // It ends in one of three ways: nothing changes, it is refused, or there is a new membership.
  void pass_regroup(bool tells_all);
  void end_regroup();
  void replace_membership(const std::shared_ptr<Group>& job);

  // The link has ended or must end. `peer_has_stopped` says that it cannot write to our memory.
  void lose(int peer, std::string_view because, bool peer_has_stopped);
  // The link has long had no memory for its next record. A blocked call cannot free any, so those
  // that need the peer are withdrawn.
  void give_up_waiting_for(int peer);

  // Closing a group, or with null all of them. After `begin_close`, call `try_leave` until it is
  // true, wait for `is_settled`, and `end_close` whether or not those came about.
  void begin_close(Group* group);
  bool try_leave(Group* group);
  bool is_settled(const Group* group) const;
  // Returns the sends that it had to give up.
  SureVector<Address> end_close(Group* group);

  void on_frame(int peer, ByteView frame) override;
  Landing landing(int peer, uint32_t stream, size_t nbytes) override {
    return inbox.landing(peer, stream, nbytes);
  }
  void on_landed(int peer, uint32_t stream, size_t nbytes) override {
    if (operations.staged > 0) [[unlikely]] {
      note_arrival(peer, stream, nbytes);
    }
    inbox.fetcher().on_data(peer, stream, nbytes);
  }

  Collectives collectives;
  Publishers publishers;
  Subscribers subscribers;

 private:
  // Of a client whose backlog is past its limit.
  struct Arrears {
    int64_t moved_ns = 0;
    uint64_t steps = 0;
    uint64_t first_surplus = 0;  // of its messages over ours
  };

  bool has_ended_deliveries() const { return publishers.has_work() || subscribers.has_work(); }
  Operations pending_in(const Group* group) const;
  void withdraw_waiting_calls(const Group* group);
  void start_in_closed_group(Operation& operation);
  void note_arrival(int peer, uint32_t stream, size_t nbytes);
  const std::shared_ptr<Group>& group_in_frame(int peer, uint64_t context);
  void on_leave(int peer, uint64_t context, ByteView reason);
  void mark_gone(int peer, std::string_view because);
  void fail_what_needs_the_gone(const Group* group = nullptr);
  void forget_if_deserted(const Group& group);
  void end_link(int peer, Outcome outcome, bool peer_has_stopped);

  // protocol_serving.cpp
  void on_admit(int peer);
  void on_crowded(bool is_crowded);
  void note_departure(int client);

  // protocol_regrouping.cpp
  void fail_if_unplannable(Group& group);
  void heed(const RegroupPart& part);
  void update_stance();
  void on_expel(int peer);
  void on_regroup(int peer, const Control& head, ByteView body);

  bool closing_all_ = false;
  SureVector<std::shared_ptr<Group>> stars_;  // of a server, closed ones too
  PerPeer<std::optional<Arrears>> arrears_;
  SureDeque<int> departed_;  // former clients or members, until they are forgotten
};

}  // namespace tw
