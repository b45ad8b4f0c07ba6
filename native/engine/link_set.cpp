#include "engine/link_set.hpp"

namespace tw {

namespace {

constexpr int64_t kPatienceWithShortage = kSecond;
// A server that is busy with local clients asks the kernel about the others only this often.
constexpr int64_t kLookPeriod = 20 * kMicrosecond;
constexpr int64_t kIdleAfter = 2 * kMillisecond;
constexpr size_t kNeverParked = 4;  // so few cost less to poll than to ask about

// A socket's key is its peer. This turns a peer into the key of its own doorbell, and back.
constexpr int kDoorbellKey = -1;
int flipped(int key) { return -2 - key; }

}  // namespace

LinkSet::LinkSet(Protocol& protocol)
    : protocol_(protocol), entries_(protocol.peers.slots), crowding_(protocol.peers) {
  poller_.add(doorbell_.fd(), EPOLLIN, kDoorbellKey);
}

void LinkSet::attach(int peer, std::unique_ptr<SocketLink> link) {
  try {
    if (link->socket() >= 0) poller_.add(link->socket(), link->wanted_events(), peer);
    // Every ring is an edge, so it never has to be cleared.
    if (link->own_doorbell() >= 0) {
      poller_.add(link->own_doorbell(), EPOLLIN | EPOLLET, flipped(peer));
    }
    if (!protocol_.peers.slots.has(peer)) protocol_.peers.add(peer);
  } catch (const std::exception&) {
    unwatch(*link);
    throw;
  }
  (link->local_peer() != nullptr ? local_ : remote_).push_back(peer);
  armed_ = false;
  link->report_to(*this, peer);
  protocol_.peers[peer].link = link.get();
  entry(peer).events = link->wanted_events();
  entry(peer).link = std::move(link);
  on_output_waits(peer);
}

void LinkSet::unwatch(const SocketLink& link) {
  poller_.remove(link.socket());
  if (link.own_doorbell() >= 0) poller_.remove(link.own_doorbell());
}

void LinkSet::end(int peer, std::string_view because, bool peer_has_stopped) {
  protocol_.lose(peer, because, peer_has_stopped);
  unwatch(*entry(peer).link);
  if (protocol_.inbox.has_orphans(peer)) hung_up_on_.emplace(peer, entry(peer).link->hang_up());
  parked_ -= entry(peer).is_parked ? 1 : 0;
  entry(peer) = {};
  for (SureVector<int>* peers : {&local_, &remote_, &writers_}) std::erase(*peers, peer);
}

void LinkSet::dismiss(int client, std::string_view because) {
  if (!entry(client).link) return;
  protocol_.peers[client].send_control(FrameType::kLeave, 0, kAllGroups,
                                       text_of("it disconnected this client: ", because));
  end(client, text_of("it was disconnected: ", because), false);
}

// Whatever goes wrong on a link costs that peer and nothing else, and a shortage only time.
template <class Action>
bool LinkSet::guarded(int peer, Action action) {
  try {
    return action(*entry(peer).link);
  } catch (const LinkEnded& ended) {
    end(peer, ended.what(), true);
  } catch (const Malformed& fault) {
    const Text because = text_of("it broke the protocol: ", fault.what());
    protocol_.peers.is_our_client(peer) ? dismiss(peer, because) : end(peer, because, false);
  } catch (const std::bad_alloc&) {
    entry(peer).starved = starved_ = true;
    return false;
  }
  return true;
}

[[gnu::noinline]] void LinkSet::note_busy(int client) {
  entry(client).has_moved = true;
  crowding_.note_busy(client, *entry(client).link);
}

bool LinkSet::turn(int peer) {
  return guarded(peer, [&](SocketLink& link) {
    const bool moved = link.poll(protocol_);
    if (moved && protocol_.peers.is_server()) [[unlikely]] {
      note_busy(peer);
    }
    return moved;
  });
}

// What such a link has read already does not show in epoll.
bool LinkSet::retry_starved() {
  bool moved = false;
  starved_ = false;
  for (const Peer& peer : protocol_.peers.entries) {
    Entry& one = entry(peer.rank);
    if (!std::exchange(one.starved, false) || !one.link) continue;
    moved |= turn(peer.rank);
    if (!one.starved) one.starved_since = 0;
  }
  return moved;
}

void LinkSet::check_starved(int64_t now) {
  for (const Peer& peer : protocol_.peers.entries) {
    Entry& one = entry(peer.rank);
    if (!one.starved) continue;
    if (one.starved_since == 0) one.starved_since = now;
    if (now - one.starved_since < kPatienceWithShortage) continue;
    one.starved_since = now;
    protocol_.give_up_waiting_for(peer.rank);
  }
}

bool LinkSet::poll() {
  bool moved = starved_ && retry_starved();
  // Start with another link after each delivery, so that no sender is always served first.
  for (size_t turns = local_.size(), index = first_turn_; turns > 0; --turns, ++index) {
    if (index >= local_.size()) index = 0;
    if (turn(local_[index])) {
      moved = true;
      first_turn_ = index + 1;
    }
  }
  if (protocol_.peers.is_server()) return poll_the_quiet() || moved;
  return (!remote_.empty() && poll_sockets()) || moved;
}

[[gnu::noinline]] bool LinkSet::poll_sockets() {
  if (remote_.size() == 1 && parked_ == 0) return turn(remote_[0]);
  refresh_writers();
  bool moved = false;
  Poller::Events events;
  for (const epoll_event& event : block(events, 0)) {
    if (const int peer = notice(event, false); peer != kAny) moved |= turn(peer);
  }
  return moved;
}

// A server's links that are remote or parked.
[[gnu::noinline]] bool LinkSet::poll_the_quiet() {
  const int64_t now = now_ns();
  if (now < next_look_ns_) return false;
  if (now >= next_parking_ns_) {
    next_parking_ns_ = now + kIdleAfter;
    park_the_idle();
    crowding_.judge_if_due(now);
  }
  const bool moved = (parked_ > 0 || !remote_.empty()) && poll_sockets();
  if (moved && !remote_.empty()) remote_moved_ns_ = now;
  next_look_ns_ = now - remote_moved_ns_ < kIdleAfter ? now : now + kLookPeriod;
  return moved;
}

void LinkSet::park_the_idle() {
  if (local_.size() <= kNeverParked) return;
  parked_ += std::erase_if(local_, [&](int peer) {
    Entry& one = entry(peer);
    if (std::exchange(one.has_moved, false) || one.link->own_doorbell() < 0) return false;
    return one.is_parked = !one.starved && !one.link->has_backlog() && one.link->arm();
  });
}

void LinkSet::unpark(int peer) {
  Entry& one = entry(peer);
  if (!std::exchange(one.is_parked, false)) return;
  --parked_;
  one.link->disarm();
  one.has_moved = true;
  local_.push_back(peer);
  // Whoever sleeps has armed the others, and will not hear of this one.
  armed_ = false;
}

void LinkSet::poll_peer(int peer, int most_turns) {
  while (most_turns-- > 0 && entry(peer).link && turn(peer)) {
  }
}

// Returns the peer whose link may have something to do, or kAny.
int LinkSet::notice(const epoll_event& event, bool was_blocked) {
  const int key = event.data.fd;
  if (key == kDoorbellKey) {
    // Only the thread that slept may clear it, or another's wake-up could be swallowed.
    if (was_blocked) doorbell_.clear();
    return kAny;
  }
  const int peer = key < 0 ? flipped(key) : key;
  if (!entry(peer).link) return kAny;
  if (key >= 0) entry(peer).link->on_events(event.events);
  if (key < 0 && is_blocked_) doorbell_.ring();  // the edge was meant for that thread
  unpark(peer);
  return peer;
}

void LinkSet::handle(std::span<epoll_event> events, bool was_blocked) {
  if (was_blocked) is_blocked_ = false;
  if (!events.empty()) next_look_ns_ = 0;
  for (const epoll_event& event : events) notice(event, was_blocked);
}

void LinkSet::check_sockets() {
  Poller::Events events;
  handle(block(events, 0), false);
}

void LinkSet::check_hosts(int64_t now) {
  for (size_t index = remote_.size(); index-- > 0;) {  // backwards, since a link may end
    guarded(remote_[index], [now](SocketLink& link) {
      link.check_host(now);
      return false;
    });
  }
}

void LinkSet::rest() {
  for (const Entry& one : entries_) {
    if (one.link) one.link->rest();
  }
  std::erase_if(hung_up_on_, [&](const auto& client) {
    pollfd wanted{.fd = client.second.get(), .events = POLLRDHUP, .revents = 0};
    if (::poll(&wanted, 1, 0) <= 0) return false;
    protocol_.inbox.free_orphans(client.first);
    return true;
  });
}

bool LinkSet::has_backlog() const {
  return std::ranges::any_of(writers_,
                             [&](int peer) { return entries_[peer].link->has_backlog(); });
}

void LinkSet::on_output_waits(int peer) {
  if (!std::exchange(entry(peer).is_writer, true)) writers_.push_back(peer);
  unpark(peer);
}

bool LinkSet::arm() {
  armed_ = some_armed_ = true;
  bool quiet = true;
  for (const int peer : local_) quiet &= entry(peer).link->arm();
  return quiet;
}

void LinkSet::disarm() {
  armed_ = false;
  if (!std::exchange(some_armed_, false)) return;
  for (const int peer : local_) entry(peer).link->disarm();
}

void LinkSet::refresh_writers() {
  std::erase_if(writers_, [&](int peer) {
    Entry& one = entry(peer);
    const uint32_t wanted = one.link->wanted_events();
    if (std::exchange(one.events, wanted) != wanted)
      poller_.change(one.link->socket(), wanted, peer);
    one.is_writer = one.link->has_backlog() || (wanted & EPOLLOUT) != 0;
    return !one.is_writer;
  });
}

void LinkSet::prepare_to_block() {
  refresh_writers();
  is_blocked_ = true;
}

SureVector<int> LinkSet::unflushed() {
  SureVector<int> peers;
  for (const Peer& peer : protocol_.peers.entries) {
    const auto& link = entry(peer.rank).link;
    if (link && !link->finish_writing() && !peer.gone()) peers.push_back(peer.rank);
  }
  return peers;
}

void LinkSet::destroy_links() {
  for (Entry& one : entries_) one = {};
  for (SureVector<int>* peers : {&local_, &remote_, &writers_}) peers->clear();
  parked_ = 0;
}

void LinkSet::close_descriptors() {
  for (const Entry& one : entries_) {
    if (one.link) one.link->close_descriptors();
  }
  for (auto& [client, socket] : hung_up_on_) socket.close();
  poller_.close();
  doorbell_.close();
}

}  // namespace tw
