// Whether a server and the busy clients on its host outnumber its cores. Those clients cannot see
// each other, so each is told, and then yields its core instead of polling.
// Guarded by the engine's lock.
#pragma once

#include "link/socket_link.hpp"
#include "os/clock.hpp"
#include "protocol/peer_table.hpp"

namespace tw {

class Crowding {
 public:
  explicit Crowding(PeerTable& peers) : peers_(peers), clients_(peers.slots) {}

  void note_busy(int peer, const SocketLink& link) {
    if (peer == peers_.rank || !link.is_on_this_host()) return;
    Client& client = clients_[peer];
    if (std::exchange(client.period, period_) != period_ && ++busy_ >= peers_.star.cores) {
      peers_.is_crowded = true;
    }
    if (std::exchange(client.was_told, peers_.is_crowded) != peers_.is_crowded) {
      peers_[peer].send_control(FrameType::kCrowded, 0, peers_.is_crowded ? 1 : 0);
    }
  }
  void judge_if_due(int64_t now) {
    if (now < period_ends_ns_) return;
    // A pause changes nothing: the same clients may all come back at once.
    if (busy_ > 0 && busy_ < peers_.star.cores) peers_.is_crowded = false;
    period_ends_ns_ = now + kPeriod;
    ++period_;
    busy_ = 0;
  }

 private:
  static constexpr int64_t kPeriod = 10 * kMillisecond;

  struct Client {
    uint64_t period = 0;  // in which it was last busy
    bool was_told = false;
  };

  PeerTable& peers_;
  PerPeer<Client> clients_;
  uint64_t period_ = 1;
  int64_t period_ends_ns_ = 0;
  int busy_ = 0;
};

}  // namespace tw
