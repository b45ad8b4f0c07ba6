#include "protocol/publishing/subscribers.hpp"

namespace tw {
namespace {

// The one that was asked for, and the last, which comes unasked.
constexpr size_t kMostArriving = 2;

void land(Subscription& subscription, uint64_t version, std::shared_ptr<Message> message) {
  if (version <= subscription.landed) return;
  subscription.landed = version;
  subscription.message = std::move(message);
  subscription.lacked_memory = false;
}

}  // namespace

void Subscribers::tell(const Subscription& subscription, FrameType type, uint64_t number,
                       ByteView body) {
  const Peer& peer = base_.peers[subscription.publisher];
  if (peer.link == nullptr || peer.gone()) return;
  peer.send_control(type, subscription.id, number, body);
  peer.link->wake_peer();
}

std::shared_ptr<Subscription> Subscribers::open(const std::shared_ptr<Group>& group, int publisher,
                                                uint64_t name) {
  base_.operations.headroom.admit_call();
  auto subscription = std::make_shared<Subscription>();
  subscription->group = group;
  subscription->publisher = publisher;
  if (group->state != Group::State::kOpen) return subscription;
  if (counts_[publisher] == kMaxSubscriptions) return nullptr;
  ++counts_[publisher];
  do {
    subscription->id = ++last_id_;
  } while (!subscriptions_.emplace(last_id_, subscription).second);
  base_.operations.headroom.add();
  subscription->is_open = subscription->is_listed = true;
  tell(*subscription, FrameType::kSubscribe, group->context, bytes_of(name));
  return subscription;
}

void Subscribers::unlist(Subscription& subscription) {
  if (std::exchange(subscription.is_listed, false)) tell(subscription, FrameType::kUnsubscribe, 0);
}

void Subscribers::close(Subscription& subscription) {
  if (!std::exchange(subscription.is_open, false)) return;
  for (Receive* receive : receives_of(subscription)) {
    if (!receive->finished() && !base_.withdraw(*receive, Outcome::kCancelled)) {
      base_.inbox.disown(*receive);
    }
  }
  subscription.message.reset();
  unlist(subscription);
  note_change(subscription);
  if (--counts_[subscription.publisher] == 0) counts_.erase(subscription.publisher);
  base_.operations.headroom.remove();
  subscriptions_.erase(uint32_t{subscription.id});
}

void Subscribers::leave(const Group* group) {
  for (auto entry = subscriptions_.begin(); entry != subscriptions_.end();) {
    Subscription& subscription = *(entry++)->second;
    if (group == nullptr || subscription.group.get() == group) close(subscription);
  }
}

Subscription* Subscribers::find(int peer, uint32_t id) {
  const auto found = subscriptions_.find(id);
  if (found == subscriptions_.end()) return nullptr;
  require(found->second->publisher == peer, "it answered another rank's subscription");
  return found->second->is_listed ? found->second.get() : nullptr;
}

SureVector<Subscribers::Receive*> Subscribers::receives_of(const Subscription& subscription) {
  SureVector<Receive*> found;
  for (auto entry = receives_.lower_bound(ReceiveKey(subscription.id, 0));
       entry != receives_.end() && entry->first.first == subscription.id; ++entry) {
    found.push_back(&entry->second);
  }
  return found;
}

std::optional<size_t> Subscribers::arriving(const Subscription& subscription) {
  std::optional<size_t> nbytes;
  for (const Receive* receive : receives_of(subscription)) {
    const Message* message =
        base_.inbox.fetcher().find(subscription.publisher, receive->transfer_id);
    nbytes = nbytes.value_or(0) + (message != nullptr ? message->fetch->progress : 0);
  }
  return nbytes;
}

void Subscribers::ask(Subscription& subscription, bool wants_message) {
  if (!subscription.is_listed || subscription.is_asking || arriving(subscription)) return;
  subscription.is_asking = true;
  tell(subscription, FrameType::kAsk, subscription.deliveries,
       bytes_of(static_cast<uint8_t>(wants_message)));
}

// A publisher that has closed its communicator counts as gone, while its last version still moves.
Address Subscribers::address_of_changes(const Subscription& subscription) {
  const bool outlasts =
      base_.peers.is_gone(*subscription.group, subscription.publisher) && arriving(subscription);
  return address_of_delivery(outlasts ? base_.peers.rank : subscription.publisher, subscription.id,
                             0);
}

void Subscribers::wake(const Subscription& subscription) {
  for (const int peer : {subscription.publisher, base_.peers.rank}) {
    const Address from = address_of_delivery(peer, subscription.id, 0);
    while (Operation* waiting = base_.inbox.matcher().first_receive(from)) {
      if (!try_allocating([&] { base_.inbox.announce(from, 0); })) {
        base_.withdraw(*waiting, Outcome::kNoMemory);
      }
    }
  }
}

void Subscribers::note_change(Subscription& subscription) {
  const bool has_ended = subscription.notice.ending != Ending::kNone;
  if (has_ended && subscription.notice.is_final != 0 &&
      subscription.landed >= subscription.newest) {
    unlist(subscription);  // so that the publisher can free its last version
  }
  ++subscription.changes;
  wake(subscription);
}

void Subscribers::on_notice(int peer, uint32_t id, uint64_t version, ByteView body) {
  Reader reader(body);
  const auto notice = reader.get<Notice>();
  require(notice.ending <= Ending::kFailed && reader.rest().size() <= kMaxReasonBytes,
          "a notice makes no sense");
  Subscription* subscription = find(peer, id);
  if (subscription == nullptr) return;
  subscription->is_answered = true;
  subscription->newest = std::max(subscription->newest, version);
  subscription->notice = notice;
  subscription->reason = reader.rest();
  note_change(*subscription);
}

// Null if this process lacks a descriptor, a mapping or memory. A message needs only the last.
std::shared_ptr<Message> Subscribers::map(const Subscription& subscription,
                                          const Descriptor& memory) {
  if (!memory) return nullptr;
  std::shared_ptr<Message> message;
  try {
    message = std::make_unique<Message>();
    map_snapshot(memory, message->description, message->storage);
  } catch (const std::bad_alloc&) {
    return nullptr;
  } catch (const std::system_error&) {
    return nullptr;
  }
  message->address.peer = subscription.publisher;
  message->nbytes = message->storage.layout().nbytes();
  require(!base_.peers.is_our_client(subscription.publisher) ||
              (message->nbytes <= base_.peers.star.max_message_bytes &&
               message->description.size() <= kMaxClientDescriptionBytes),
          "a message is larger than the server's max_message_bytes allows");
  Traffic& traffic = base_.peers[subscription.publisher].traffic;
  traffic.count_received(message->nbytes);
  ++traffic.handed_off;
  return message;
}

void Subscribers::on_version(int peer, uint32_t id, uint64_t version, bool is_mapped) {
  advance();
  if (!is_mapped) base_.operations.headroom.admit_arrival();
  // Nothing from here on can lack memory. The descriptor is taken in any case, to keep their order.
  Descriptor memory;
  if (is_mapped && peer == base_.peers.rank) {
    memory = own_.take_own_descriptor();
  } else if (is_mapped) {
    LocalPeer* local_peer = base_.peers[peer].link->local_peer();
    require(local_peer != nullptr, "pages came from another host");
    for (Descriptor& one : local_peer->take()) memory = std::move(one);
  }
  Subscription* subscription = find(peer, id);
  if (subscription == nullptr) return;
  // The publisher had no memory to send what it announced before.
  for (Receive* earlier : receives_of(*subscription)) {
    if (Matcher::is_posted(*earlier)) base_.withdraw(*earlier, Outcome::kCancelled);
  }
  advance();
  require(receives_of(*subscription).size() < kMostArriving, "versions came unasked");
  const ReceiveKey key{id, ++subscription->deliveries};
  subscription->is_asking = false;
  subscription->newest = std::max(subscription->newest, version);
  if (!is_mapped) {
    Receive& receive = receives_[key];
    receive.key = key;
    receive.version = version;
    receive.aim(subscription->group, address_of_delivery(peer, id, key.second), ended_);
    base_.operations.begin(receive);
    return base_.inbox.post(receive);
  }
  if (std::shared_ptr<Message> message = map(*subscription, memory)) {
    land(*subscription, version, std::move(message));
  } else {
    ask(*subscription, true);
  }
  note_change(*subscription);
}

void Subscribers::advance() {
  while (!ended_.empty()) {
    auto node = receives_.extract(static_cast<Receive*>(ended_.back())->key);
    ended_.pop_back();
    Receive& receive = node.mapped();
    const auto found = subscriptions_.find(receive.key.first);
    if (found == subscriptions_.end()) continue;
    Subscription& subscription = *found->second;
    if (receive.outcome == Outcome::kDone) {
      land(subscription, receive.version,
           {receive.message.release(), std::default_delete<Message>(), Sure<Message>()});
    }
    subscription.lacked_memory = receive.outcome == Outcome::kNoMemory;
    note_change(subscription);
  }
}

}  // namespace tw
