// A rank's links: polling them, sleeping on them, and turning their end into a lost peer.
// The engine's lock guards all but `block`.
#pragma once

#include "link/socket_link.hpp"
#include "os/poller.hpp"
#include "protocol/protocol.hpp"

namespace tw {

class LinkSet {
 public:
  explicit LinkSet(Protocol& protocol);

  void attach(int peer, std::unique_ptr<SocketLink> link);
  const Doorbell& doorbell() const { return doorbell_; }

  // Gives each link one turn, and says whether anything moved.
  bool poll();
  // Reads a little of what has arrived from one peer.
  void poll_peer(int peer, int most_turns);
  // Notices the deaths that polling a ring does not show.
  void check_sockets();
  void check_hosts(int64_t now);
  void end(int peer, std::string_view because, bool peer_has_stopped);
  bool has_backlog() const;
  // Whether a link has no memory for its next record. Nothing will announce the end of that.
  bool is_starved() const { return starved_; }
  // Fails the blocked calls that such a link has held up for long.
  void check_starved(int64_t now);
  // This rank is among them.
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
  };

  Entry& entry(int peer) { return entries_[static_cast<size_t>(peer)]; }
  template <class Action>
  bool guarded(int peer, Action action);
  bool turn(int peer);
  bool retry_starved();

  Protocol& protocol_;
  Poller poller_;
  Doorbell doorbell_;
  std::vector<Entry> entries_;
  std::vector<int> local_;
  std::vector<int> remote_;
  size_t first_turn_ = 0;
  bool armed_ = false;
  bool starved_ = false;
};

}  // namespace tw
