// A rank's links: polling them, sleeping on them, and turning their end into a lost peer.
// A server parks its idle local links: they stay armed, and are not polled until their own
// doorbells ring. The engine's lock guards all but `block`.
#pragma once

#include "engine/crowding.hpp"
#include "link/socket_link.hpp"
#include "os/poller.hpp"
#include "protocol/protocol.hpp"

namespace tw {

class LinkSet final : public OutputWatcher {
 public:
  explicit LinkSet(Protocol& protocol);

  // A peer that is new is added to the protocol. If it throws, it is not.
  void attach(int peer, std::unique_ptr<SocketLink> link);
  const Doorbell& doorbell() const { return doorbell_; }

  // Gives each link one turn, and says whether anything moved.
  bool poll();
  // So that a server with messages to hand still hears of other clients'.
  void poll_if_due() {
    if (now_ns() >= next_look_ns_) poll();
  }
  // Reads a little of what has arrived from one peer.
  void poll_peer(int peer, int most_turns);
  // Notices the deaths that polling a ring does not show.
  void check_sockets();
  void check_hosts(int64_t now);
  void rest();
  void end(int peer, std::string_view because, bool peer_has_stopped);
  // Ends a client's link, and tells it why if the link has room.
  void dismiss(int client, std::string_view because);
  bool has_backlog() const;
  void on_output_waits(int peer) override;
  // Whether a link has no memory for its next record. Nothing will announce the end of that.
  bool is_starved() const { return starved_; }
  // Fails the blocked calls that such a link has held up for long.
  void check_starved(int64_t now);
  // Those that are not parked. This rank is among them.
  std::span<const int> local_peers() const { return local_; }
  SocketLink& link_to(int peer) { return *entry(peer).link; }
  bool has_remote() const { return !remote_.empty(); }

  // Asks peers to ring the doorbell. False if there is already something to do.
  bool arm();
  void disarm();
  bool is_armed() const { return armed_; }
  // Sleeping: `prepare_to_block`, then `block` without the lock, then `handle`.
  void prepare_to_block();
  std::span<epoll_event> block(Poller::Events& events, int64_t duration_ns) const {
    return poller_.wait(events, duration_ns);
  }
  void handle(std::span<epoll_event> events, bool was_blocked);

  // Call when nothing more will be written. The peers that have not yet got all that was.
  SureVector<int> unflushed();
  void destroy_links();
  void close_descriptors();

 private:
  struct Entry {
    std::unique_ptr<SocketLink> link;
    uint32_t events = 0;
    bool starved = false;
    int64_t starved_since = 0;
    bool is_writer = false;
    bool is_parked = false;
    bool has_moved = true;  // since `park_the_idle`
  };

  Entry& entry(int peer) { return entries_[peer]; }
  template <class Action>
  bool guarded(int peer, Action action);
  bool turn(int peer);
  void note_busy(int client);
  bool retry_starved();
  bool poll_sockets();
  bool poll_the_quiet();
  void park_the_idle();
  void unpark(int peer);
  int notice(const epoll_event& event, bool was_blocked);
  void refresh_writers();
  void unwatch(const SocketLink& link);

  Protocol& protocol_;
  Poller poller_;
  Doorbell doorbell_;
  PerPeer<Entry> entries_;
  Crowding crowding_;
  SureVector<int> local_;
  SureVector<int> remote_;
  SureVector<int> writers_;  // all that have a backlog, and some that had one
  // The clients that were dropped in a direct copy, and may go on with it until they notice.
  SureMap<int, Descriptor> hung_up_on_;
  size_t parked_ = 0;
  int64_t next_look_ns_ = 0;
  int64_t next_parking_ns_ = 0;
  int64_t remote_moved_ns_ = 0;
  bool is_blocked_ = false;  // some thread is
  size_t first_turn_ = 0;
  bool armed_ = false;  // all of `local_` are
  bool some_armed_ = false;
  bool starved_ = false;
};

}  // namespace tw
