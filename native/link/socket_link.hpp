// A link as the engine sees it: something to sleep on, to judge and to shut down.
#pragma once

#include "link/link.hpp"

namespace tw {

// Where a rank last waited, and when.
struct Whereabouts {
  int cpu = -1;
  int64_t seen_ns = 0;
};

class SocketLink : public Link {
 public:
  // -1 for the link of a rank to itself.
  int socket() const { return socket_.get(); }
  // Which epoll events on the socket call for a `poll`.
  virtual uint32_t wanted_events() const = 0;
  virtual void on_events(uint32_t /*events*/) {}

  // Asks the peer to ring at its next frame. False if there is already something to do.
  virtual bool arm() { return true; }
  virtual void disarm() {}

  virtual void tell_whereabouts(Whereabouts /*ours*/) {}
  // Nowhere, if it is asleep.
  virtual Whereabouts peer_whereabouts() const { return {}; }

  // Throws LinkEnded if the peer's host has been silent for too long.
  virtual void check_host(int64_t /*now*/) {}
  // Call when nothing more will be written. True once all that was written has reached the peer.
  virtual bool finish_writing() { return !has_backlog(); }
  // In a forked child, whose copies of the descriptors would hide the parent's death.
  virtual void close_descriptors() { socket_.close(); }

 protected:
  explicit SocketLink(Descriptor socket) : socket_(std::move(socket)) {}

  Descriptor socket_;
};

}  // namespace tw
