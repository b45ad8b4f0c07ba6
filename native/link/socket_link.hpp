// A link as the engine sees it: something to sleep on, to judge and to shut down.
#pragma once

#include <sys/socket.h>

#include "link/link.hpp"

namespace tw {

// Where a rank last waited, and when.
struct Whereabouts {
  int cpu = -1;
  int64_t seen_ns = 0;
};

// Spares the engine from asking every link whether it has something to write.
class OutputWatcher {
 public:
  virtual ~OutputWatcher() = default;
  // The link may have a backlog, or a stream that waits for room.
  virtual void on_output_waits(int peer) = 0;
};

class SocketLink : public Link {
 public:
  void report_to(OutputWatcher& watcher, int peer) {
    watcher_ = &watcher;
    known_as_ = peer;
  }

  // -1 for the link of a rank to itself.
  int socket() const { return socket_.get(); }
  // Which epoll events on the socket call for a `poll`.
  virtual uint32_t wanted_events() const = 0;
  virtual void on_events(uint32_t /*events*/) {}

  // What only this link's peer rings, or -1 if it rings the engine's doorbell.
  virtual int own_doorbell() const { return -1; }
  // Asks the peer to ring at its next frame. False if there is already something to do.
  virtual bool arm() { return true; }
  virtual void disarm() {}

  virtual bool is_on_this_host() const { return true; }
  virtual void tell_whereabouts(Whereabouts /*ours*/) {}
  // Nowhere, if it is asleep.
  virtual Whereabouts peer_whereabouts() const { return {}; }

  // Throws LinkEnded if the peer's host has been silent for too long.
  virtual void check_host(int64_t /*now*/) {}
  // Call now and then. If it has been idle since the last call, it gives back memory.
  virtual void rest() {}
  // Call when nothing more will be written. True once all that was written has reached the peer.
  virtual bool finish_writing() { return !has_backlog(); }
  // Ends the link for the peer too. The socket then shows when that has closed its end.
  Descriptor hang_up() {
    shutdown(socket(), SHUT_WR);
    return std::move(socket_);
  }
  // In a forked child, whose copies of the descriptors would hide the parent's death.
  virtual void close_descriptors() { socket_.close(); }

 protected:
  explicit SocketLink(Descriptor socket) : socket_(std::move(socket)) {}

  void note_output_waits() const {
    if (watcher_ != nullptr) watcher_->on_output_waits(known_as_);
  }

  Descriptor socket_;

 private:
  OutputWatcher* watcher_ = nullptr;
  int known_as_ = 0;
};

}  // namespace tw
