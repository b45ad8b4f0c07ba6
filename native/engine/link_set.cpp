#include "engine/link_set.hpp"

namespace tw {

constexpr int kDoorbellKey = -1;
constexpr int64_t kPatienceWithShortage = kSecond;

LinkSet::LinkSet(Protocol& protocol) : protocol_(protocol), entries_(protocol.peers.size()) {
  poller_.add(doorbell_.fd(), EPOLLIN, kDoorbellKey);
}

void LinkSet::attach(int peer, std::unique_ptr<SocketLink> link) {
  if (link->socket() >= 0) poller_.add(link->socket(), link->wanted_events(), peer);
  (link->local_peer() != nullptr ? local_ : remote_).push_back(peer);
  protocol_.peers[peer].link = link.get();
  entry(peer).events = link->wanted_events();
  entry(peer).link = std::move(link);
}

void LinkSet::end(int peer, std::string_view because, bool peer_has_stopped) {
  protocol_.lose(peer, because, peer_has_stopped);
  poller_.remove(entry(peer).link->socket());
  entry(peer).link.reset();
  std::erase(local_, peer);
  std::erase(remote_, peer);
}

// Whatever goes wrong on a link costs that peer and nothing else, and a shortage only time.
template <class Action>
bool LinkSet::guarded(int peer, Action action) {
  try {
    return action(*entry(peer).link);
  } catch (const LinkEnded& ended) {
    end(peer, ended.what(), true);
  } catch (const Malformed& fault) {
    end(peer, text_of("it broke the protocol: ", fault.what()), false);
  } catch (const std::bad_alloc&) {
    entry(peer).starved = starved_ = true;
    return false;
  }
  return true;
}

bool LinkSet::turn(int peer) {
  return guarded(peer, [this](SocketLink& link) { return link.poll(protocol_); });
}

// What such a link has read already does not show in epoll.
bool LinkSet::retry_starved() {
  bool moved = false;
  starved_ = false;
  for (int peer = 0; peer < static_cast<int>(entries_.size()); ++peer) {
    Entry& one = entry(peer);
    if (!std::exchange(one.starved, false) || !one.link) continue;
    moved |= turn(peer);
    if (!one.starved) one.starved_since = 0;
  }
  return moved;
}

void LinkSet::check_starved(int64_t now) {
  for (int peer = 0; peer < static_cast<int>(entries_.size()); ++peer) {
    Entry& one = entry(peer);
    if (!one.starved) continue;
    if (one.starved_since == 0) one.starved_since = now;
    if (now - one.starved_since < kPatienceWithShortage) continue;
    one.starved_since = now;
    protocol_.give_up_waiting_for(peer);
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
  if (remote_.size() == 1) {
    moved |= turn(remote_[0]);
  } else if (!remote_.empty()) {
    prepare_to_block();
    Poller::Events events;
    for (const epoll_event& event : block(events, 0)) {
      const int peer = event.data.fd;
      if (peer == kDoorbellKey || !entry(peer).link) continue;
      entry(peer).link->on_events(event.events);
      moved |= turn(peer);
    }
  }
  return moved;
}

void LinkSet::poll_peer(int peer, int most_turns) {
  while (most_turns-- > 0 && entry(peer).link && turn(peer)) {
  }
}

void LinkSet::handle(std::span<epoll_event> events, bool was_blocked) {
  for (const epoll_event& event : events) {
    const int peer = event.data.fd;
    if (peer == kDoorbellKey) {
      // Only the thread that slept may clear it, or another's wake-up could be swallowed.
      if (was_blocked) doorbell_.clear();
    } else if (entry(peer).link) {
      entry(peer).link->on_events(event.events);
    }
  }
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

bool LinkSet::has_backlog() const {
  return std::ranges::any_of(entries_,
                             [](const Entry& one) { return one.link && one.link->has_backlog(); });
}

bool LinkSet::arm() {
  armed_ = true;
  bool quiet = true;
  for (const int peer : local_) quiet &= entry(peer).link->arm();
  return quiet;
}

void LinkSet::disarm() {
  if (!std::exchange(armed_, false)) return;
  for (const int peer : local_) entry(peer).link->disarm();
}

void LinkSet::prepare_to_block() {
  for (const int peer : remote_) {
    Entry& one = entry(peer);
    const uint32_t wanted = one.link->wanted_events();
    if (std::exchange(one.events, wanted) != wanted)
      poller_.change(one.link->socket(), wanted, peer);
  }
}

SureVector<int> LinkSet::unflushed() {
  SureVector<int> peers;
  for (int peer = 0; peer < static_cast<int>(entries_.size()); ++peer) {
    const auto& link = entry(peer).link;
    if (link && !link->finish_writing() && !protocol_.peers[peer].gone()) peers.push_back(peer);
  }
  return peers;
}

void LinkSet::destroy_links() {
  for (Entry& one : entries_) one.link.reset();
  local_.clear();
  remote_.clear();
}

void LinkSet::close_descriptors() {
  for (const Entry& one : entries_) {
    if (one.link) one.link->close_descriptors();
  }
  poller_.close();
  doorbell_.close();
}

}  // namespace tw
