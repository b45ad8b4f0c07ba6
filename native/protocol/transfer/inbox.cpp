#include "protocol/transfer/inbox.hpp"

#include "data/description.hpp"
#include "os/clock.hpp"
#include "protocol/transfer/spans.hpp"

namespace tw {
namespace {

using Stage = Message::Stage;

// Up to here a stored message is copied out in one go, and an offer is taken in without delay.
constexpr size_t kSmallBytes = size_t{128} << 10;
// A large offer often meets its receive a moment later, and taking it in would cost a copy.
constexpr int64_t kTakeInDelay = 300 * kMicrosecond;
constexpr int64_t kPauseInShortage = 50 * kMillisecond;

void note_match(Operation& receive, const Address& from, ByteView description, size_t nbytes) {
  receive.matched = from;
  receive.matched_bytes = nbytes;
  const bool is_array = static_cast<NodeType>(description[0]) == NodeType::kArray;
  receive.matched_description.assign(is_array ? description : description.substr(0, 1));
}

bool try_allocate(Message& message) {
  if (message.storage.allocated()) return true;
  return try_allocating(
      [&] { message.storage.allocate(view(message.description), message.nbytes); });
}

// A payload that is in the link already holds up all that is behind it.
bool try_borrow(Message& message) {
  if (!message.fetch->is_stream_coming() || message.nbytes > kCreditBytes) return false;
  return try_allocating([&] { message.storage.allocate_packed(message.nbytes); });
}

// A receive that discards a misfit takes it as one that allocates would.
bool fills_buffer(const Operation& receive) {
  return !receive.allocates() && receive.detail.empty();
}

}  // namespace

Inbox::Inbox(PeerTable& peers, OperationTable& operations, size_t budget_bytes)
    : peers_(peers),
      operations_(operations),
      flow_control_(peers, budget_bytes),
      fetcher_(peers, [this](Message& message) { on_landed(message); }),
      offers_(peers.slots) {}

Inbox::~Inbox() {
  for (const Message* message : matcher_.unexpected()) delete message;
}

void Inbox::post(Operation& receive) {
  while (Message* message = next_for(receive.address)) {
    if (pair(receive, *message) != Pairing::kMessageGone) return;
  }
  matcher_.add(receive);
  if (peers_.departures > 0) fail_if_hopeless(receive);
}

bool Inbox::withdraw(Operation& receive, Outcome outcome) {
  if (matcher_.remove(receive)) {
    operations_.finish(receive, outcome);
    return true;
  }
  if (!arriving_.empty() && withdraw_from_slow_arrival(receive, outcome)) return true;
  Message* message = provisional_.message_of(receive);
  if (message == nullptr || !provisional_.is_held_up(*message)) return false;
  leave_pairing(*message, outcome);
  return true;
}

// If so, it also notes whom to blame.
bool Inbox::is_hopeless(Operation& receive) const {
  const Group& group = *receive.group;
  int lost = receive.address.peer;
  // Others let go of the groups that a regroup replaces, and are not lost for that.
  if (group.state == Group::State::kReplaced ||
      (peers_.regrouping.stance != Stance::kNone && !receive.belongs_to_collective())) {
    if (lost == kAny || !peers_[lost].gone()) return false;
  } else if (lost != kAny) {
    if (!peers_.is_silent(group, lost)) return false;
  } else {
    const auto may_send = [&](int one) {
      return one != peers_.rank && !peers_.is_silent(group, one);
    };
    if (group.members.size() == 1 || std::ranges::any_of(group.members, may_send)) return false;
    lost = std::ranges::max(group.members, {}, [&](int member) {
      return std::pair(member != peers_.rank, peers_[member].gone_order);
    });
  }
  receive.matched.peer = peers_.cause_of_silence(group, lost);
  receive.detail = peers_.why_silent(group, receive.matched.peer);
  return true;
}

void Inbox::fail_if_hopeless(Operation& receive) {
  if (Matcher::is_posted(receive) && is_hopeless(receive)) withdraw(receive, Outcome::kPeerLost);
}

Outcome Inbox::probe(Operation& look) {
  if (!look.group->receives()) return Outcome::kClosed;
  while (Message* message = next_for(look.address)) {
    if (!is_withdrawn(*message)) {
      note_match(look, message->address, view(message->description), message->nbytes);
      return Outcome::kDone;
    }
    drop(*message);
  }
  if (is_hopeless(look)) return Outcome::kPeerLost;
  return look.group->state == Group::State::kOpen ? Outcome::kPending : Outcome::kClosed;
}

void Inbox::put_back(std::unique_ptr<Message> message) {
  if (message->is_traffic) {
    Traffic& traffic = peers_[message->address.peer].traffic;
    --traffic.messages_received;
    traffic.bytes_received -= message->nbytes;
  }
  operations_.headroom.add();
  message->came_back = true;
  arrive(*message.release());
}

void Inbox::reclaim(Operation& receive, Message& message) {
  operations_.begin(receive);
  receive.outcome = Outcome::kPending;
  pair(receive, message);
}

void Inbox::start_with_own_message(Operation& receive) {
  operations_.headroom.admit_call();
  operations_.begin(receive);
  operations_.headroom.add();
  Message& message = *receive.message.release();
  message.address = receive.address;
  message.sequence = ++arrivals_;
  message.is_traffic = false;
  if (pair(receive, message) == Pairing::kReceiveFailed) drop(message);
}

// The usual case: a small message, and a buffer of just its description waiting for it.
bool Inbox::deliver_inline(const Address& from, ByteView description, ByteView payload) {
  Operation* receive = matcher_.first_receive(from);
  if (receive == nullptr || description != view(receive->value.description) ||
      receive->allocates() || payload.size() != receive->value.layout.nbytes() ||
      !provisional_.empty() || !final_.empty() || !arriving_.empty()) {
    return false;
  }
  receive->value.layout.scatter(0, payload.data(), payload.size());
  matcher_.remove(*receive);
  note_match(*receive, from, description, payload.size());
  peers_[from.peer].traffic.count_received(payload.size());
  operations_.finish(*receive, Outcome::kDone);
  flow_control_.refund(from.peer, holding_cost(description.size(), payload.size()));
  return true;
}

void Inbox::on_envelope(int peer, ByteView frame) {
  Reader reader(frame);
  const auto envelope = reader.get<Envelope>();
  require(envelope.tag >= 0, "a tag is negative");
  const Address from{.context = envelope.context, .tag = envelope.tag, .peer = peer};
  const bool whole = envelope.type == FrameType::kMessage;
  ByteView description;
  if (whole) {
    description = reader.take(envelope.description_bytes);
    if (deliver_inline(from, description, reader.rest())) return;
  }

  operations_.headroom.admit_arrival();
  auto message = std::make_unique<Message>();
  message->address = from;
  message->sequence = ++arrivals_;
  message->nbytes = reader.rest().size();
  if (!whole) {
    read_transfer(reader, *message, envelope.type == FrameType::kOffer);
    description = reader.take(envelope.description_bytes);
  }
  message->description.assign(description);
  check_description(view(message->description), message->nbytes);
  if (peers_.is_our_client(peer)) check_clients_limits(*message);
  if (whole) {
    message->storage.allocate(view(message->description), message->nbytes);
    message->storage.layout().scatter(0, reader.rest().data(), message->nbytes);
  }
  // Nothing from here on can lack memory.
  if (message->stage != Stage::kOffered) flow_control_.hold_on_credit(*message);
  if (!whole) fetcher_.track(*message);
  operations_.headroom.add();
  ++frames_since_void_;
  arrive(*message.release());
}

void Inbox::read_transfer(Reader& reader, Message& message, bool offered) {
  const auto transfer = reader.get<Transfer>();
  LocalPeer* local_peer = peers_[message.address.peer].link->local_peer();
  require(transfer.slot == kNoSlot || (offered && local_peer != nullptr &&
                                       transfer.slot < local_peer->their_slots().size()),
          "an offer has no such slot");
  require(transfer.id != 0, "a transfer has no id");
  message.stage = offered ? Stage::kOffered : Stage::kCommitted;
  message.nbytes = transfer.nbytes;
  message.fetch = std::make_unique<Fetch>();
  Fetch& fetch = *message.fetch;
  fetch.id = transfer.id;
  fetch.slot = transfer.slot;
  fetch.given_away = transfer.given_away != 0;
  fetch.attended = transfer.attended != 0;
  if (transfer.spans > 0) {
    read_spans(reader.take(transfer.spans * sizeof(Span)), transfer.nbytes, fetch.remote);
  }
  for (size_t index = 0; index < transfer.shared_spans; ++index) {
    const auto span = reader.get<SharedSpan>();
    require(span.nbytes <= transfer.nbytes, "a leaf exceeds its payload");
    fetch.shared.push_back(span);
  }
}

void Inbox::arrive(Message& message) {
  while (Operation* receive = matcher_.first_receive(message.address)) {
    if (pair(*receive, message) != Pairing::kReceiveFailed) return;
  }
  if (message.address.context == kPublicationContext ||
      peers_.has_left(message.address.context, message.address.peer)) {
    if (message.stage == Stage::kOffered || message.stage == Stage::kStored) return drop(message);
    if (message.stage == Stage::kCommitted && !message.fetch->is_stream_coming()) {
      peers_[message.address.peer].send_control(FrameType::kDone, message.fetch->id, 0);
      return drop(message);
    }
    message.unwanted = true;
  } else {
    matcher_.add(message);
    operations_.note_change();
    if (message.stage == Stage::kOffered) offers_.add(message);
  }
  keep_moving(message);
}

bool Inbox::is_withdrawn(const Message& message) {
  return message.stage == Stage::kOffered && message.fetch->slot != kNoSlot &&
         !fetcher_.slot_of(message).is_offered(message.fetch->id);
}

// Claims an offer or asks for it. False if it turns out to be withdrawn.
bool Inbox::commit(Message& message) {
  if (message.stage != Stage::kOffered) return true;
  const Fetch& fetch = *message.fetch;
  if (fetch.slot != kNoSlot && !fetcher_.slot_of(message).claim(fetch.id)) return false;
  offers_.remove(message);
  message.stage = fetch.slot != kNoSlot ? Stage::kCommitted : Stage::kAsked;
  if (message.stage == Stage::kAsked) {
    peers_[message.address.peer].send_control(FrameType::kGo, fetch.id,
                                              static_cast<uint64_t>(Route::kStream));
  }
  return true;
}

Inbox::Pairing Inbox::pair(Operation& receive, Message& message) {
  Fitting fitting;
  const auto compare = [&] {
    fitting = fit(receive.fit, view(message.description), receive.value);
  };
  const bool compared = receive.allocates() || try_allocating(compare);
  const bool refused = !fitting.misfit.empty() && !receive.discards_misfit;
  const bool needs_storage =
      receive.allocates() || !fitting.misfit.empty() || serves(receive.address);
  const bool fails = !compared || refused || (needs_storage && !try_allocate(message));
  if (!fails && serves(receive.address) && Intake::would_join(message)) intake_.add(message);
  if (fails ? is_withdrawn(message) : !commit(message)) {
    drop(message);
    return Pairing::kMessageGone;
  }
  matcher_.remove(receive);
  if (fails) {
    note_match(receive, message.address, view(message.description), message.nbytes);
    receive.detail = fitting.misfit;
    if (serves(receive.address)) matcher_.turns().pass(message.address);
    operations_.finish(receive, refused ? Outcome::kMismatch : Outcome::kNoMemory);
    return Pairing::kReceiveFailed;
  }
  matcher_.remove(message);
  if (bind(receive, message, std::move(fitting))) pass_or_wait(message);
  return Pairing::kPaired;
}

// True if the pairing is provisional. Otherwise the message may be gone.
bool Inbox::bind(Operation& receive, Message& message, Fitting fitting) {
  note_match(receive, message.address, view(message.description), message.nbytes);
  if (!fitting.misfit.empty()) receive.detail = fitting.misfit;
  receive.arrangement = std::move(fitting.arrangement);
  receive.transfer_id = message.fetch ? message.fetch->id : 0;
  receive.matched_sequence = message.sequence;
  message.receive = &receive;
  const bool is_provisional = provisional_.try_add(message);
  if (is_servers_own(receive.address)) watch_arrival(message);
  if (is_provisional) return true;
  make_final(message);
  deliver(message);
  return false;
}

void Inbox::make_final(const Message& message) {
  provisional_.note_final(message);
  if (message.stage != Stage::kStored) final_.add(*message.receive);
}

// The pairing is final.
void Inbox::deliver(Message& message) {
  const Operation& receive = *message.receive;
  // A server's buffer stays untouched until the message is whole, so that another can take its
  // place.
  if (!fills_buffer(receive) || (serves(receive.address) && message.stage != Stage::kStored)) {
    return message.stage == Stage::kStored ? complete(message) : keep_moving(message);
  }
  if (message.stage == Stage::kMoving) return;  // to storage; we are back when it has landed
  message.into_buffer = true;
  if (message.stage == Stage::kCommitted) {
    message.storage.release();
    fetcher_.start(message, receive.buffer());
  } else if (message.nbytes <= kSmallBytes || !fetcher_.copy_stored(message, receive.buffer())) {
    copy_between(receive.buffer(), 0, message.storage.layout(), 0, message.nbytes);
    complete(message);
  }
}

// A committed payload that has no buffer to go to goes to storage. If there is none, it waits for
// its receive, or for its stream to ask again.
void Inbox::keep_moving(Message& message) {
  if (message.stage == Stage::kCommitted && (try_allocate(message) || try_borrow(message))) {
    fetcher_.start(message, message.storage.layout());
  }
}

Landing Inbox::landing(int peer, uint32_t id, size_t nbytes) {
  Message* message = fetcher_.find(peer, id);
  if (message != nullptr && message->stage == Stage::kCommitted) [[unlikely]] {
    keep_moving(*message);
    if (message->stage == Stage::kCommitted) throw std::bad_alloc();
  }
  return Fetcher::landing(message, nbytes);
}

void Inbox::on_landed(Message& message) {
  message.stage = Stage::kStored;
  message.lags = false;
  if (!intake_.empty()) intake_.remove(message);
  if (message.unwanted) {
    drop(message);
  } else if (message.into_buffer) {
    complete(message);
  } else if (message.receive != nullptr && !message.provisional) {
    deliver(message);
  }
}

void Inbox::complete(Message& message) {
  std::unique_ptr<Message> owned(&message);
  Operation& receive = *std::exchange(message.receive, nullptr);
  final_.remove(receive);
  final_.overtake_with(receive);
  if (!arriving_.empty()) keep_earlier_ones(message, receive);
  if (message.is_traffic) peers_[message.address.peer].traffic.count_received(message.nbytes);
  release(message);
  if (receive.allocates()) receive.message = std::move(owned);
  operations_.finish(receive, receive.detail.empty() ? Outcome::kDone : Outcome::kMismatch);
}

int64_t Inbox::take_in(int64_t now) {
  flow_control_.cover();
  if (now < take_in_again_ns_) return take_in_again_ns_;
  int64_t due = kNever;
  for (auto offer = offers_.after(); offer && flow_control_.affords(offer->first);
       offer = offers_.after(*offer)) {
    const auto [cost, message] = *offer;
    if (message->noticed_ns == 0) message->noticed_ns = now;
    if (!flow_control_.is_within_share(message->address.peer, cost)) {
      offers_.set_aside(*offer);
    } else if (message->nbytes > kSmallBytes && now < message->noticed_ns + kTakeInDelay) {
      due = std::min(due, message->noticed_ns + kTakeInDelay);
    } else if (!try_allocate(*message)) {
      return take_in_again_ns_ = now + kPauseInShortage;  // the rest are larger still
    } else if (!commit(*message)) {
      drop(*message);
    } else {
      flow_control_.hold_on_budget(*message, cost);
      ++peers_[message->address.peer].traffic.taken_in;
      keep_moving(*message);
    }
  }
  return due;
}

void Inbox::unlist(Message& message) {
  matcher_.remove(message);
  if (message.stage == Stage::kOffered) offers_.remove(message);
}

void Inbox::drop(Message& message) {
  unlist(message);
  fetcher_.untrack(message);
  release(message);
  if (!message.peer_may_write) {
    delete &message;
  } else if (peers_.is_server()) {
    orphans_[message.address.peer].push_back(&message);
  }
}

void Inbox::release(Message& message) {
  flow_control_.release(message);
  operations_.headroom.remove();
  if (!peers_.is_server()) return;
  offers_.reconsider(message.address.peer);
  arriving_.erase(&message);
  intake_.remove(message);
}

void Inbox::arrive_unwanted(Message& message) {
  unlist(message);
  arrive(message);
}

void Inbox::drop_unwanted(const Group* group) {
  if (group == nullptr) {
    for (Message* message : matcher_.unexpected()) arrive_unwanted(*message);
    return;
  }
  drop_unwanted_in(group->context);
  drop_unwanted_in(group->context + 1);
}

void Inbox::drop_unwanted_in(uint64_t context) {
  while (Message* message = matcher_.first_message(anything_in(context))) arrive_unwanted(*message);
}

}  // namespace tw
