#include "protocol/inbox.hpp"

#include <ranges>

#include "data/description.hpp"
#include "os/clock.hpp"
#include "protocol/spans.hpp"

namespace tw {
namespace {

using Stage = Message::Stage;

// Up to here a stored message is copied out in one go, and an offer is taken in without delay.
constexpr size_t kSmallBytes = size_t{128} << 10;
// A large offer often meets its receive a moment later, and taking it in would cost a copy.
constexpr int64_t kTakeInDelay = 300 * kMicrosecond;
constexpr int64_t kPauseInShortage = 50 * kMillisecond;

size_t cost_of(const Message& message) {
  return holding_cost(message.description.size(), message.nbytes);
}

void note_match(Operation& receive, const Address& from, ByteView description, size_t nbytes) {
  receive.matched = from;
  receive.matched_bytes = nbytes;
  const bool is_array = static_cast<NodeType>(description[0]) == NodeType::kArray;
  receive.matched_description.assign(is_array ? description : description.substr(0, 1));
}

bool try_allocate(Message& message) {
  try {
    if (!message.storage.allocated()) {
      message.storage.allocate(view(message.description), message.nbytes);
    }
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

// A payload that is in the link already holds up all that is behind it.
bool try_borrow(Message& message) {
  if (!message.fetch->is_stream_coming() || message.nbytes > kCreditBytes) return false;
  try {
    message.storage.allocate_packed(message.nbytes);
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

bool try_fit(const Operation& receive, const Message& message, Fitting& fitting) {
  try {
    if (!receive.allocates()) fitting = fit(receive.fit, view(message.description), receive.value);
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

ByteView misfit_of(const Fitting& fitting) {
  constexpr size_t kLongest = size_t{16} << 10;  // it quotes keys, which may be of any length
  return ByteView(fitting.misfit).substr(0, kLongest);
}

// A receive that discards a misfit takes it as one that allocates would.
bool fills_buffer(const Operation& receive) {
  return !receive.allocates() && receive.detail.empty();
}

}  // namespace

Inbox::Inbox(Roster& roster, Ledger& ledger, size_t budget_bytes)
    : roster_(roster),
      ledger_(ledger),
      allowance_(roster, budget_bytes),
      fetcher_(roster, [this](Message& message) { on_landed(message); }) {}

Inbox::~Inbox() {
  for (const Message* message : matcher_.waiting()) delete message;
}

void Inbox::post(Operation& receive) {
  while (Message* message = matcher_.first_message(receive.address)) {
    if (pair(receive, *message) != Pairing::kMessageGone) return;
  }
  matcher_.add(receive);
  if (roster_.departures > 0) fail_if_hopeless(receive);
}

bool Inbox::withdraw(Operation& receive, Outcome outcome) {
  if (matcher_.remove(receive)) {
    ledger_.finish(receive, outcome);
    return true;
  }
  Message* message = pairings_.held_up(receive);
  if (message == nullptr) return false;
  Messages unpaired = pairings_.release(*message);
  message->receive = nullptr;
  ledger_.finish(receive, outcome);
  match_again(std::move(unpaired));
  return true;
}

// If so, it also notes whom to blame.
bool Inbox::is_hopeless(Operation& receive) const {
  const Group& group = *receive.group;
  int lost = receive.address.peer;
  if (lost != kAny) {
    if (!roster_.is_gone(group, lost)) return false;
  } else {
    if (group.members.size() == 1 || !roster_.all_others_gone(group)) return false;
    lost = std::ranges::max(group.members, {}, [&](int member) {
      return std::pair(member != roster_.rank, roster_[member].gone_order);
    });
  }
  receive.matched.peer = lost;
  receive.detail = roster_.why_gone(lost);
  return true;
}

void Inbox::fail_if_hopeless(Operation& receive) {
  if (Matcher::is_posted(receive) && is_hopeless(receive)) withdraw(receive, Outcome::kPeerLost);
}

Outcome Inbox::probe(Operation& look) {
  if (look.group->state != Group::State::kOpen) return Outcome::kClosed;
  while (Message* message = matcher_.first_message(look.address)) {
    if (!is_withdrawn(*message)) {
      note_match(look, message->address, view(message->description), message->nbytes);
      return Outcome::kDone;
    }
    drop(*message);
  }
  return is_hopeless(look) ? Outcome::kPeerLost : Outcome::kPending;
}

void Inbox::put_back(std::unique_ptr<Message> message) {
  Traffic& traffic = roster_[message->address.peer].traffic;
  --traffic.messages_received;
  traffic.bytes_received -= message->nbytes;
  ledger_.headroom.add();
  arrive(*message.release());
}

uint64_t Inbox::disown(Operation& receive, Outcome outcome) {
  Message* message = fetcher_.find(receive.matched.peer, receive.transfer_id);
  if (message != nullptr && message->receive != &receive) message = nullptr;
  if (message != nullptr && !message->provisional) {
    if (message->into_buffer && !fetcher_.take_target_away(*message)) return 0;
    const uint64_t sequence = message->sequence;
    pairings_.end(receive);
    message->receive = nullptr;
    message->into_buffer = false;
    ledger_.finish(receive, outcome);
    arrive(*message);
    return sequence;
  }
  // The fetcher does not know a message that is whole, and only follows a provisional one.
  Messages unpaired = message != nullptr ? pairings_.release(*message) : pairings_.release_all();
  uint64_t sequence = 0;
  if (const auto own = std::ranges::find(unpaired, &receive, &Message::receive);
      own != unpaired.end()) {
    sequence = (*own)->sequence;
    (*own)->receive = nullptr;
    ledger_.finish(receive, outcome);
  }
  match_again(std::move(unpaired));
  return sequence;
}

Message* Inbox::find_waiting(const Address& from, uint64_t sequence) {
  Message* const first = matcher_.first_message(from);
  Message* message = first;
  while (message != nullptr && message->sequence < sequence) {
    message = message->hooks[0].next != first ? message->hooks[0].next : nullptr;
  }
  return message != nullptr && message->sequence == sequence ? message : nullptr;
}

void Inbox::reclaim(Operation& receive, Message& message) {
  ledger_.begin(receive);
  receive.outcome = Outcome::kPending;
  pair(receive, message);
}

void Inbox::count_received(int peer, size_t nbytes) {
  ++roster_[peer].traffic.messages_received;
  roster_[peer].traffic.bytes_received += nbytes;
}

// The usual case: a small message, and a buffer of just its description waiting for it.
bool Inbox::deliver_inline(const Address& from, ByteView description, ByteView payload) {
  Operation* receive = matcher_.first_receive(from);
  if (receive == nullptr || description != view(receive->value.description) ||
      receive->allocates() || payload.size() != receive->value.layout.nbytes() ||
      !pairings_.empty()) {
    return false;
  }
  receive->value.layout.scatter(0, payload.data(), payload.size());
  matcher_.remove(*receive);
  note_match(*receive, from, description, payload.size());
  count_received(from.peer, payload.size());
  ledger_.finish(*receive, Outcome::kDone);
  allowance_.refund(from.peer, holding_cost(description.size(), payload.size()));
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

  ledger_.headroom.admit_arrival();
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
  if (whole) {
    message->storage.allocate(view(message->description), message->nbytes);
    message->storage.layout().scatter(0, reader.rest().data(), message->nbytes);
  }
  // Nothing from here on can lack memory.
  if (message->stage != Stage::kOffered) allowance_.hold_on_credit(*message);
  if (!whole) fetcher_.track(*message);
  ledger_.headroom.add();
  ++news_;
  arrive(*message.release());
}

void Inbox::read_transfer(Reader& reader, Message& message, bool offered) {
  const auto transfer = reader.get<Transfer>();
  Neighbor* neighbor = roster_[message.address.peer].link->neighbor();
  require(transfer.slot == kNoSlot ||
              (offered && neighbor != nullptr && transfer.slot < neighbor->their_slots().size()),
          "an offer has no such slot");
  require(transfer.id != 0, "a transfer has no id");
  message.stage = offered ? Stage::kOffered : Stage::kCommitted;
  message.nbytes = transfer.nbytes;
  message.fetch = std::make_unique<Fetch>();
  Fetch& fetch = *message.fetch;
  fetch.id = transfer.id;
  fetch.slot = transfer.slot;
  fetch.given_away = transfer.given_away != 0;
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
  if (roster_.has_left(message.address.context)) {
    if (message.stage == Stage::kOffered || message.stage == Stage::kStored) return drop(message);
    if (message.stage == Stage::kCommitted && !message.fetch->is_stream_coming()) {
      roster_[message.address.peer].tell(FrameType::kDone, message.fetch->id, 0);
      return drop(message);
    }
    message.unwanted = true;
  } else {
    matcher_.add(message);
    ledger_.note_change();
    if (message.stage == Stage::kOffered) offers_.emplace(cost_of(message), &message);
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
  offers_.erase({cost_of(message), &message});
  message.stage = fetch.slot != kNoSlot ? Stage::kCommitted : Stage::kAsked;
  if (message.stage == Stage::kAsked) {
    roster_[message.address.peer].tell(FrameType::kGo, fetch.id,
                                       static_cast<uint64_t>(Route::kStream));
  }
  return true;
}

Inbox::Pairing Inbox::pair(Operation& receive, Message& message) {
  Fitting fitting;
  const bool compared = try_fit(receive, message, fitting);
  const bool refused = !fitting.misfit.empty() && !receive.discards_misfit;
  const bool needs_storage = receive.allocates() || !fitting.misfit.empty();
  const bool fails = !compared || refused || (needs_storage && !try_allocate(message));
  if (fails ? is_withdrawn(message) : !commit(message)) {
    drop(message);
    return Pairing::kMessageGone;
  }
  matcher_.remove(receive);
  if (fails) {
    note_match(receive, message.address, view(message.description), message.nbytes);
    receive.detail = misfit_of(fitting);
    ledger_.finish(receive, refused ? Outcome::kMismatch : Outcome::kNoMemory);
    return Pairing::kReceiveFailed;
  }
  matcher_.remove(message);
  if (bind(receive, message, std::move(fitting)) && !let_pass(message)) keep_moving(message);
  return Pairing::kPaired;
}

// True if the pairing is provisional. Otherwise the message may be gone.
bool Inbox::bind(Operation& receive, Message& message, Fitting fitting) {
  note_match(receive, message.address, view(message.description), message.nbytes);
  if (!fitting.misfit.empty()) receive.detail = misfit_of(fitting);
  receive.reordered = std::move(fitting.reordered);
  receive.transfer_id = message.fetch ? message.fetch->id : 0;
  message.receive = &receive;
  if (pairings_.hold_if_unsure(message)) return true;
  pairings_.begin(message);
  deliver(message);
  return false;
}

// True if the message was paired anew, and may be gone.
bool Inbox::let_pass(const Message& message) {
  const Messages messages = pairings_.release_to_let_pass(message, matcher_);
  const Operations receives = take_receives(messages);
  for (size_t index = 0; index < messages.size(); ++index) {
    Message& one = *messages[index];
    if (bind(*receives[index], one, {})) keep_moving(one);
  }
  return !messages.empty();
}

void Inbox::on_accept(int peer, uint32_t id) {
  Message* message = fetcher_.find(peer, id);
  require(message != nullptr && message->stage == Stage::kAsked && !message->is_void,
          "an answer came unasked");
  message->stage = Stage::kCommitted;
  ++news_;
  if (message->provisional) {
    const Messages confirmed = pairings_.confirm(*message);
    for (const Message* one : confirmed) pairings_.begin(*one);
    for (Message* one : confirmed) deliver(*one);
    if (!confirmed.empty() || let_pass(*message)) return;
  }
  keep_moving(*message);
}

void Inbox::on_withdraw(int peer, uint32_t id) {
  Message* message = fetcher_.find(peer, id);
  if (message == nullptr) return;
  require(message->stage == Stage::kOffered || message->stage == Stage::kAsked,
          "a committed send was withdrawn");
  if (!message->provisional) return drop(*message);
  // It stays paired for now, just as if this frame were still on its way.
  message->is_void = true;
  if (!std::exchange(has_void_pairings_, true)) news_ = news_seen_ = 0;
  ++news_;
}

// Matching again takes time in proportion to the provisional pairings. So while frames keep coming
// it waits for as many of them, and a run of withdrawals takes linear time in all.
void Inbox::match_again_if_due() {
  const bool quiet = std::exchange(news_seen_, news_) == news_;
  if (!quiet && news_ < pairings_.provisional_count()) return;
  has_void_pairings_ = false;
  match_again(pairings_.release_all());
}

// Pairs the oldest message that stands in this one's way, or else this one. Some receive must be
// posted that accepts it.
void Inbox::pair_oldest(Message* message) {
  for (;;) {
    Operation& receive = *matcher_.first_receive(message->address);
    Message* oldest = matcher_.first_message(receive.address);
    if (oldest == message) return void(pair(receive, *message));
    message = oldest;
  }
}

// Unlike a new message, it may find a freed receive that an older, waiting one is due to.
void Inbox::arrive_again(Message& message) {
  while (Operation* receive = matcher_.first_receive(message.address)) {
    Message* waiting = matcher_.first_message(receive->address);
    if (waiting != nullptr && waiting->sequence < message.sequence) {
      pair_oldest(waiting);
    } else if (pair(*receive, message) != Pairing::kReceiveFailed) {
      return;
    }
  }
  arrive(message);
}

// Frees the receives of these messages, and matches as though the void ones had never come.
void Inbox::match_again(Messages unpaired) {
  Operations receives = take_receives(unpaired);
  std::erase_if(receives, [&](Operation* receive) {
    if (!receive->unwanted) return false;
    ledger_.finish(*receive, Outcome::kCancelled);
    return true;
  });
  std::erase_if(unpaired, [&](Message* message) {
    if (!message->is_void) return false;
    drop(*message);
    return true;
  });
  std::ranges::sort(unpaired, {}, &Message::sequence);
  // The last first, so that each goes to the front of its queue.
  for (Operation* receive : std::views::reverse(receives)) matcher_.add(*receive);
  for (Message* message : unpaired) arrive_again(*message);
  for (const Operation* receive : receives) {
    while (Matcher::is_posted(*receive)) {
      Message* waiting = matcher_.first_message(receive->address);
      if (waiting == nullptr) break;
      pair_oldest(waiting);
    }
  }
  for (Operation* receive : receives) {
    // A close passed over it while it was paired. A collective goes on during a close.
    const bool closed = receive->group->state != Group::State::kOpen &&
                        receive->address.context == receive->group->context;
    if (closed && Matcher::is_posted(*receive)) withdraw(*receive, Outcome::kClosed);
    fail_if_hopeless(*receive);
  }
}

// The pairing is final.
void Inbox::deliver(Message& message) {
  const Operation& receive = *message.receive;
  if (!fills_buffer(receive)) {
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
  pairings_.end(receive);
  pairings_.overtake_with(receive);
  count_received(message.address.peer, message.nbytes);
  allowance_.release(message);
  ledger_.headroom.remove();
  if (receive.allocates()) receive.message = std::move(owned);
  ledger_.finish(receive, receive.detail.empty() ? Outcome::kDone : Outcome::kMismatch);
}

int64_t Inbox::take_in(int64_t now) {
  allowance_.cover();
  if (now < take_in_again_ns_) return take_in_again_ns_;
  int64_t due = kNever;
  for (auto offer = offers_.begin(); offer != offers_.end() && allowance_.affords(offer->first);) {
    const auto [cost, message] = *offer++;
    if (message->noticed_ns == 0) message->noticed_ns = now;
    if (message->nbytes > kSmallBytes && now < message->noticed_ns + kTakeInDelay) {
      due = std::min(due, message->noticed_ns + kTakeInDelay);
    } else if (!try_allocate(*message)) {
      return take_in_again_ns_ = now + kPauseInShortage;  // the rest are larger still
    } else if (!commit(*message)) {
      drop(*message);
    } else {
      allowance_.hold_on_budget(*message, cost);
      ++roster_[message->address.peer].traffic.taken_in;
      keep_moving(*message);
    }
  }
  return due;
}

void Inbox::unlist(Message& message) {
  matcher_.remove(message);
  if (message.stage == Stage::kOffered) offers_.erase({cost_of(message), &message});
}

void Inbox::drop(Message& message) {
  unlist(message);
  fetcher_.untrack(message);
  allowance_.release(message);
  ledger_.headroom.remove();
  if (!message.peer_may_write) delete &message;
}

void Inbox::lose(int peer, Outcome outcome, bool peer_has_stopped) {
  const Messages broken = fetcher_.lose(peer);
  for (Message* message : broken) message->is_void = true;
  pairings_.overtake_with_all_but(broken, ledger_.pending());
  Messages unpaired;
  for (Message* message : broken) {
    message->peer_may_write = !peer_has_stopped && Fetcher::peer_may_write(*message);
    if (message->provisional) continue;
    unpaired.push_back(message);
    Operation* receive = message->receive;
    if (receive == nullptr) continue;
    receive->wrote_partly = message->into_buffer && message->fetch->touched_target;
    // Where it can, a receive goes back to waiting: another message may serve it.
    if (pairings_.end(*receive) && !receive->wrote_partly) continue;
    message->receive = nullptr;
    receive->peer_may_write = receive->wrote_partly && message->peer_may_write;
    receive->detail = roster_.why_gone(peer);
    if (receive->wrote_partly) receive->detail += "; the buffer may be partly written";
    ledger_.finish(*receive, outcome);
  }
  std::ranges::copy(pairings_.release_all(), std::back_inserter(unpaired));
  match_again(std::move(unpaired));
}

void Inbox::drop_unwanted(const Group* group) {
  const auto discard = [&](Message& message) {
    unlist(message);
    arrive(message);
  };
  if (group == nullptr) {
    for (Message* message : matcher_.waiting()) discard(*message);
    return;
  }
  for (const uint64_t context : {group->context, group->context + 1}) {
    while (Message* message = matcher_.first_message(anything_in(context))) discard(*message);
  }
}

}  // namespace tw
