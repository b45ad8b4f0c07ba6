#include "protocol/publishing/publishers.hpp"

#include <fcntl.h>

#include "os/clock.hpp"

namespace tw {
namespace {

// New pages cost several times the copy, so an old version's are kept for the next.
constexpr int64_t kRetirement = 2 * kSecond;
constexpr size_t kMostRetired = 8;  // of a topic, while subscribers hold them
// A live subscriber's engine takes a version at once. A stopped one must not hold up an exit.
constexpr int64_t kPatienceAtClose = 3 * kSecond;

}  // namespace

template <class Visit>
void Publishers::for_subscribers_of(const Topic& topic, Visit visit) {
  for (auto entry = by_topic_.lower_bound(std::pair(topic, Key()));
       entry != by_topic_.end() && entry->first == topic; ++entry) {
    visit(entry->second, subscribers_.at(entry->second));
  }
}

std::shared_ptr<Publication> Publishers::open(const std::shared_ptr<Group>& group, uint64_t name) {
  base_.operations.headroom.admit_call();
  auto publication = std::make_shared<Publication>();
  publication->group = group;
  publication->topic = {.context = group->context, .name = name};
  if (group->state != Group::State::kOpen) {
    publication->ending = Ending::kFailed;
    return publication;
  }
  std::shared_ptr<Publication>& listed = publications_[publication->topic];
  if (listed && listed->ending == Ending::kNone) return nullptr;
  listed = publication;
  ++open_;
  for_subscribers_of(publication->topic, [&](const Key& key, Subscriber& subscriber) {
    if (!subscriber.publication) attach(key, subscriber);
  });
  return publication;
}

std::unique_ptr<Segment> Publishers::take_spare(const Publication& publication, size_t nbytes,
                                                Surplus& surplus) {
  const auto is_spare = [&](const Retired& one) {
    return one.topic == publication.topic && one.is_unheld();
  };
  const auto fitting = std::ranges::find_if(retired_, [&](const Retired& one) {
    return is_spare(one) && one.snapshot->shared()->size() == nbytes;
  });
  if (fitting != retired_.end()) {
    std::unique_ptr<Segment> spare = fitting->snapshot->take_segment();
    retired_.erase(fitting);
    return spare;
  }
  size_t held = 0;
  retired_.remove_if([&](const Retired& one) {
    if (one.topic != publication.topic || (!is_spare(one) && ++held < kMostRetired)) return false;
    surplus.push_back(one.snapshot);
    return true;
  });
  return nullptr;
}

void Publishers::retire(Publication& publication, int64_t expires) {
  std::shared_ptr<Snapshot> old = std::move(publication.newest);
  if (!old || old->shared() == nullptr) return;
  retired_.push_front({.topic = publication.topic, .snapshot = std::move(old), .expires = expires});
}

Publishers::Surplus Publishers::take_surplus(int64_t now) {
  Surplus surplus;
  SureSet<Topic> has_spare;
  retired_.remove_if([&](const Retired& one) {
    if (one.snapshot.use_count() > 1) return false;  // or its last send would free it
    if (now < one.expires && (!one.is_unheld() || has_spare.insert(one.topic).second)) return false;
    surplus.push_back(one.snapshot);
    return true;
  });
  return surplus;
}

bool Publishers::publish(Publication& publication, const std::shared_ptr<Snapshot>& snapshot,
                         int64_t now) {
  if (publication.ending != Ending::kNone) return false;
  retire(publication, now + kRetirement);
  publication.newest = snapshot;
  ++publication.version;
  for_subscribers_of(publication.topic, [&](const Key& key, Subscriber& subscriber) {
    if (subscriber.publication.get() != &publication || subscriber.is_told) return;
    notify(key, subscriber, &publication);
  });
  return true;
}

void Publishers::end(Publication& publication, Ending ending, std::string_view reason) {
  if (publication.ending != Ending::kNone) return;
  publication.ending = ending;
  publication.reason = reason.substr(0, kMaxReasonBytes);
  --open_;
  for_subscribers_of(publication.topic, [&](const Key& key, Subscriber& subscriber) {
    if (subscriber.publication.get() != &publication) return;
    // A regroup ends the subscribers' communicator too, and that is what they should hear of.
    if (publication.group->state == Group::State::kReplaced) return withdraw_sends(key);
    subscriber.last = publication.newest;
    if (subscriber.sent < publication.version && !deliver(key, subscriber)) unanswered_.insert(key);
    notify(key, subscriber, &publication);
    base_.peers[key.first].link->wake_peer();
  });
  retire(publication, 0);
  for (Retired& one : retired_) {
    if (one.topic == publication.topic) one.expires = 0;
  }
}

// A client that asked and never read would fill the link's backlog.
void Publishers::count_answer(int peer) {
  Account& account = accounts_[peer];
  const uint64_t steps = base_.outbox.steps_towards(peer);
  const bool has_read = std::exchange(account.steps, steps) != steps;
  if (has_read || !base_.peers[peer].link->has_backlog()) account.unread_answers = 0;
  require(!base_.peers.is_our_client(peer) || ++account.unread_answers <= 4 * kMaxSubscriptions,
          "it subscribes or asks, and does not read the answers");
}

void Publishers::on_subscribe(int peer, uint32_t id, const Topic& topic) {
  base_.operations.headroom.admit_arrival();
  const Key key{peer, id};
  count_answer(peer);
  require(accounts_[peer].subscriptions < kMaxSubscriptions && !subscribers_.contains(key),
          "it has too many subscriptions, or one twice");
  ++accounts_[peer].subscriptions;
  base_.operations.headroom.add();
  Subscriber& subscriber = subscribers_[key];
  subscriber.topic = topic;
  by_topic_.emplace(topic, key);
  attach(key, subscriber);
}

void Publishers::attach(const Key& key, Subscriber& subscriber) {
  const auto found = publications_.find(subscriber.topic);
  if (found == publications_.end() || found->second->group->rank_of(key.first) < 0) {
    return notify(key, subscriber, nullptr);
  }
  if (found->second->ending == Ending::kNone) subscriber.publication = found->second;
  notify(key, subscriber, found->second.get());
}

void Publishers::notify(const Key& key, Subscriber& subscriber, const Publication* about) {
  const uint64_t version = subscriber.publication ? subscriber.publication->version.load() : 0;
  subscriber.is_told = version > subscriber.sent;
  const Notice notice{.ending = about != nullptr ? about->ending : Ending::kNone,
                      .is_final = subscriber.publication != nullptr};
  const Text body = text_of(bytes_of(notice), about != nullptr ? ByteView(about->reason) : "");
  base_.peers[key.first].send_control(FrameType::kNotice, key.second, version, body);
}

void Publishers::on_ask(int peer, uint32_t id, uint64_t deliveries, bool wants_message) {
  const Key key{peer, id};
  const auto found = subscribers_.find(key);
  // It may have crossed the last version, which is sent unasked.
  if (found == subscribers_.end() || found->second.deliveries != deliveries) return;
  count_answer(peer);
  withdraw_sends(key);  // one that it had no memory for
  found->second.wants_message = wants_message;
  answer(key, found->second);
}

void Publishers::answer(const Key& key, Subscriber& subscriber) {
  const int peer = key.first;
  const auto first = sends_.lower_bound(SendKey({peer, 0}, 0));
  const bool is_behind = first != sends_.end() && first->first.first.first == peer &&
                         base_.outbox.backlog_bytes(peer) > base_.peers.star.max_backlog_bytes;
  if (is_behind || !deliver(key, subscriber)) unanswered_.insert(key);
}

// The hold is the subscriber's from here on, so it needs nothing more from this process.
bool Publishers::pass_pages(int peer, Segment* segment) {
  if (segment == nullptr) return false;
  const int fd = segment->fd();
  segment->hold();
  if (peer == base_.peers.rank) {
    if (Descriptor copy(fcntl(fd, F_DUPFD_CLOEXEC, 0)); copy) {
      own_descriptors_.push_back(std::move(copy));
      return true;
    }
  } else if (LocalPeer* local_peer = base_.peers[peer].link->local_peer()) {
    if (local_peer->pass({&fd, 1})) return true;
  }
  segment->let_go();
  return false;
}

Descriptor Publishers::take_own_descriptor() {
  if (own_descriptors_.empty()) return {};
  Descriptor first = std::move(own_descriptors_.front());
  own_descriptors_.pop_front();
  return first;
}

// False if it must be tried again.
bool Publishers::deliver(const Key& key, Subscriber& subscriber) {
  unanswered_.erase(key);
  const Publication* publication = subscriber.publication.get();
  if (publication == nullptr) return true;
  const auto& snapshot = publication->newest ? publication->newest : subscriber.last;
  const Group& group = *publication->group;
  if (!snapshot || group.state != Group::State::kOpen || base_.peers.is_gone(group, key.first)) {
    return true;
  }
  const Value& value = snapshot->value();
  Peer& peer = base_.peers[key.first];
  const auto announce = [&](uint8_t is_mapped) {
    peer.send_control(FrameType::kVersion, key.second, publication->version, bytes_of(is_mapped));
    subscriber.sent = publication->version;
    subscriber.is_told = false;
    return ++subscriber.deliveries;
  };
  if (!subscriber.wants_message && pass_pages(key.first, snapshot->shared())) {
    announce(1);
    peer.traffic.count_sent(value.layout.nbytes());
    return true;
  }
  const SendKey send_key{key, ++sends_begun_};
  Send& send = sends_[send_key];
  send.key = send_key;
  send.snapshot = snapshot;
  const bool has_started = try_allocating([&] {
    base_.operations.headroom.admit_call();
    send.value.description.assign(view(value.description));
    send.value.layout.add_slice(value.layout, 0, value.layout.nbytes());
    send.aim(publication->group, address_of_delivery(key.first, key.second, announce(0)), ended_);
    base_.start(send);
  });
  if (!has_started) sends_.erase(send_key);
  return has_started;
}

void Publishers::withdraw_sends(const Key& key) {
  for (auto send = sends_.lower_bound(SendKey(key, 0));
       send != sends_.end() && send->first.first == key; ++send) {
    if (!send->second.finished()) base_.withdraw(send->second, Outcome::kCancelled);
  }
}

void Publishers::advance() {
  for (Operation* send : ended_) sends_.erase(SendKey(static_cast<Send*>(send)->key));
  ended_.clear();
}

void Publishers::tend(int64_t now) {
  for (const Key& key : std::exchange(unanswered_, {})) answer(key, subscribers_.at(key));
  for (auto& [key, send] : sends_) {
    if (send.finished() || send.group->state == Group::State::kOpen) continue;
    if (send.closing_since == 0) send.closing_since = now;
    if (now - send.closing_since > kPatienceAtClose) base_.withdraw(send, Outcome::kCancelled);
  }
}

void Publishers::remove(Key key) {
  withdraw_sends(key);
  by_topic_.erase(std::pair(subscribers_.at(key).topic, key));
  unanswered_.erase(key);
  subscribers_.erase(key);
  --accounts_[key.first].subscriptions;
  base_.operations.headroom.remove();
}

void Publishers::on_unsubscribe(int peer, uint32_t id) {
  require(subscribers_.contains(Key(peer, id)), "it ended a subscription that it never made");
  remove({peer, id});
}

void Publishers::lose(int peer) {
  for (;;) {
    const auto first = subscribers_.lower_bound(Key(peer, 0));
    if (first == subscribers_.end() || first->first.first != peer) break;
    remove(first->first);
  }
  accounts_.erase(peer);
}

void Publishers::leave(const Group* group) {
  auto entry = publications_.lower_bound(Topic{.context = group != nullptr ? group->context : 0});
  while (entry != publications_.end() &&
         (group == nullptr || entry->first.context == group->context)) {
    end(*entry->second, Ending::kFailed, "closed its communicator, or exited, without closing it");
    entry = publications_.erase(entry);
  }
}

void Publishers::free_memory() {
  const auto free = [](const std::shared_ptr<Snapshot>& snapshot) {
    if (snapshot) snapshot->take_segment();
  };
  for (const auto& [topic, publication] : publications_) free(publication->newest);
  for (const Retired& one : retired_) free(one.snapshot);
  own_descriptors_.clear();
}

}  // namespace tw
