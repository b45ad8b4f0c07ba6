#include "protocol/transfer/outbox.hpp"

#include "protocol/transfer/spans.hpp"

namespace tw {
namespace {

// Up to here the payload travels in its envelope's frame: always, and if no better room is free.
constexpr size_t kAlwaysInlineBytes = size_t{2} << 10;
constexpr size_t kInlineBytes = size_t{8} << 10;
constexpr size_t kLargestEagerPart = size_t{128} << 10;

Envelope envelope(FrameType type, const Address& to, const Value& value) {
  return {.type = type,
          .description_bytes = static_cast<uint32_t>(value.description.size()),
          .context = to.context,
          .tag = to.tag};
}

size_t cost_of(const Value& value) {
  return holding_cost(value.description.size(), value.layout.nbytes());
}

size_t backlog_cost_of(const Value& value) {
  return offer_cost(value.description.size()) + value.layout.nbytes();
}

}  // namespace

uint32_t Outbox::next_id() {
  do {
    ++last_id_;
  } while (last_id_ == 0 || outgoing_.contains(last_id_));
  return last_id_;
}

bool Outbox::lacks_credit(int peer, const Value& value) const {
  return cost_of(value) > destinations_[peer].credit &&
         value.layout.nbytes() <= peers_[peer].link->eager_limit();
}

bool Outbox::try_eager(const Address& to, const Value& value) {
  Link& link = *peers_[to.peer].link;
  const size_t nbytes = value.layout.nbytes();
  size_t& credit = destination(to.peer).credit;
  if (cost_of(value) > credit || (!held_back_.empty() && to.peer == kServerRank)) return false;
  const bool has_room = nbytes > kAlwaysInlineBytes && link.has_room_for(nbytes);
  if (nbytes <= kInlineBytes && !has_room) {
    link.write({.head = bytes_of(envelope(FrameType::kMessage, to, value)),
                .body = view(value.description),
                .payload = &value.layout});
  } else if (nbytes <= link.eager_limit() || (has_room && value.shared.empty())) {
    const struct {
      Envelope envelope;
      Transfer transfer;
    } head{envelope(FrameType::kStart, to, value), {nbytes, next_id(), kNoSlot, 0, 0, 0}};
    link.write_with_data({.head = bytes_of(head), .body = view(value.description)},
                         head.transfer.id, value.layout);
  } else {
    return false;
  }
  credit -= cost_of(value);
  peers_[to.peer].traffic.count_sent(nbytes);
  return true;
}

void Outbox::start(Operation& send) {
  // A collective gains nothing by returning early, so the receiver may choose the route.
  const bool is_offered =
      send.belongs_to_collective() && send.value.layout.nbytes() > kLargestEagerPart;
  if (send.staging == nullptr && !is_offered && try_eager(send.address, send.value)) {
    operations_.begin(send);
    return operations_.finish(send, Outcome::kDone);
  }
  send.transfer_id = next_id();
  Outgoing& outgoing = outgoing_[send.transfer_id];
  outgoing.send = &send;
  destination(send.address.peer).backlog_bytes += backlog_cost_of(send.value);
  const bool waits = peers_.is_client() && send.address.peer == kServerRank &&
                     (!held_back_.empty() || !has_room_to_offer(send));
  try {
    if (!waits) offer(outgoing);
  } catch (const std::bad_alloc&) {
    forget(outgoing);
    throw;
  }
  operations_.begin(send);
  if (waits) held_back_.emplace(send.sequence, &outgoing);
}

bool Outbox::has_room_to_offer(const Operation& send) const {
  const size_t offered = destinations_[send.address.peer].offered_bytes;
  return offered == 0 || offered + offer_cost(send.value.description.size()) <= kMaxOfferedBytes;
}

bool Outbox::holds_back(const Group* group) const {
  return std::ranges::any_of(held_back_, [&](const auto& entry) {
    return group == nullptr || entry.second->send->group == group;
  });
}

// If it throws std::bad_alloc, nothing was written.
void Outbox::offer(Outgoing& outgoing) {
  const Operation& send = *outgoing.send;
  if (outgoing.slot == kNoSlot) outgoing.slot = take_slot(send.address.peer);
  write_offer(outgoing);
  outgoing.is_offered = true;
  destination(send.address.peer).offered_bytes += offer_cost(send.value.description.size());
}

void Outbox::resume(const Operation& send) {
  Outgoing& outgoing = outgoing_.at(send.transfer_id);
  if (outgoing.route == Route::kStream) move(outgoing, Route::kStream);
}

uint32_t Outbox::take_slot(int peer) {
  LocalPeer* local_peer = peers_[peer].link->local_peer();
  Destination& to = destination(peer);
  if (!to.free_slots.empty()) {
    const uint32_t slot = to.free_slots.back();
    to.free_slots.pop_back();
    return slot;
  }
  if (local_peer == nullptr || to.fresh_slot == local_peer->our_slots().size()) return kNoSlot;
  return to.fresh_slot++;
}

OfferSlot& Outbox::slot_of(const Outgoing& outgoing) {
  return peers_[outgoing.send->address.peer].link->local_peer()->our_slots()[outgoing.slot];
}

void Outbox::write_offer(const Outgoing& outgoing) {
  const Operation& send = *outgoing.send;
  const Value& value = send.value;
  Link& link = *peers_[send.address.peer].link;
  Transfer transfer{value.layout.nbytes(), send.transfer_id, outgoing.slot, 0, 0, send.gives_away};
  if (outgoing.slot != kNoSlot) slot_of(outgoing).offer(send.transfer_id);
  if (outgoing.slot != kNoSlot && send.staging == nullptr) {
    // A program that waited for its last `isend` will probably wait for this one.
    transfer.attended = !send.detached || destination(send.address.peer).last_was_awaited;
    if (link.local_peer()->can_copy() && suits_direct_copy(value.layout)) {
      transfer.spans = static_cast<uint32_t>(value.layout.regions().size());
    }
    if (send.address.peer != peers_.rank && value.shared.size() <= kMaxPassedDescriptors) {
      transfer.shared_spans = static_cast<uint16_t>(value.shared.size());
    }
  }
  Bytes head;
  put(head, envelope(FrameType::kOffer, send.address, value));
  put(head, transfer);
  if (transfer.spans > 0) put_spans(head, value.layout);
  for (const SharedLeaf& leaf : std::span(value.shared).first(transfer.shared_spans)) {
    const Region& region = value.layout.regions()[leaf.region];
    put(head, SharedSpan{region.offset, region.nbytes, leaf.pages->id(),
                         static_cast<uint64_t>(region.data - leaf.pages->data())});
  }
  link.write({.head = view(head), .body = view(value.description)});
}

bool Outbox::has_committed(const Operation& send) {
  const Outgoing& outgoing = outgoing_.at(send.transfer_id);
  return outgoing.committed ||
         (outgoing.slot != kNoSlot && slot_of(outgoing).is_claimed(send.transfer_id));
}

bool Outbox::withdraw(Operation& send, Outcome outcome) {
  Outgoing& outgoing = outgoing_.at(send.transfer_id);
  if (outgoing.committed) return false;
  if (outgoing.slot != kNoSlot && !slot_of(outgoing).withdraw(send.transfer_id)) return false;
  if (outgoing.is_offered) {
    peers_[send.address.peer].send_control(FrameType::kWithdraw, send.transfer_id, 0);
  }
  finish(outgoing, outcome);
  return true;
}

Outbox::Outgoing* Outbox::find(int peer, uint32_t id) {
  const auto found = outgoing_.find(id);
  if (found == outgoing_.end() || found->second.send->address.peer != peer) return nullptr;
  return found->second.is_offered ? &found->second : nullptr;
}

void Outbox::on_go(int peer, const Control& head, ByteView body) {
  Outgoing* outgoing = find(peer, head.id);
  // It was withdrawn, or both sides of a direct copy failed and it is being streamed already.
  if (outgoing == nullptr || outgoing->route == Route::kStream) return;
  const auto route = static_cast<Route>(head.number);
  require(
      route == Route::kStream || (outgoing->slot != kNoSlot && outgoing->route == Route::kLocal),
      "an offer was asked for in a way that it does not allow");
  read_route(*outgoing, route, body);
  outgoing->committed = true;
  if (outgoing->slot == kNoSlot) peers_[peer].send_control(FrameType::kAccept, head.id, 0);
  if (route == Route::kView || route == Route::kHandOff) return pass_pages(*outgoing, route);
  // Its receiver needs nothing more, and may be gone before our next turn.
  if (outgoing->send->value.layout.nbytes() == 0) return finish(*outgoing, Outcome::kDone);
  move(*outgoing, route);
}

// If this finds no memory, the frame comes again.
void Outbox::read_route(Outgoing& outgoing, Route route, ByteView body) {
  const Value& value = outgoing.send->value;
  switch (route) {
    case Route::kStream:
    case Route::kView:
    case Route::kHandOff: return;
    case Route::kDirect: {
      Reader reader(body);
      outgoing.piece_bytes = reader.get<uint32_t>();
      require(value.layout.contiguous(), "a direct copy of a strided array");
      outgoing.other.clear();
      return read_spans(reader.rest(), value.layout.nbytes(), outgoing.other);
    }
    case Route::kRest: {
      outgoing.other.clear();
      auto shared = value.shared.begin();
      for (size_t index = 0; index < value.layout.regions().size(); ++index) {
        if (shared != value.shared.end() && shared->region == index) {
          ++shared;
        } else {
          outgoing.other.add(value.layout.regions()[index]);
        }
      }
      return;
    }
    default: throw Malformed("unknown route");
  }
}

void Outbox::move(Outgoing& outgoing, Route route) {
  outgoing.route = route;
  if (std::exchange(outgoing.moving, true)) return;
  const int peer = outgoing.send->address.peer;
  if (destination(peer).moving.empty()) moving_.push_back(peer);
  destination(peer).moving.push_back(&outgoing);
}

void Outbox::pass_pages(Outgoing& outgoing, Route route) {
  const Operation& send = *outgoing.send;
  const Peer& peer = peers_[send.address.peer];
  recall_freed_pages();
  SureVector<uint64_t> ids;  // two leases may have the same memory, under two descriptors
  SureVector<int> fds;
  for (const SharedLeaf& leaf : send.value.shared) {
    const Pages& pages = *leaf.pages;
    if (std::ranges::find(ids, pages.id()) != ids.end()) continue;
    ids.push_back(pages.id());
    fds.push_back(pages.fd());
    if (route == Route::kView) destination(send.address.peer).viewed[pages.id()] = pages.segment();
  }
  if (route == Route::kView) viewers_.insert(send.address.peer);
  const bool passed = peer.link->local_peer()->pass(fds);
  peer.send_control(FrameType::kPages, send.transfer_id, passed ? fds.size() : 0);
}

void Outbox::recall_freed_pages() {
  for (const int viewer : viewers_) {
    const Peer& peer = peers_[viewer];
    const auto recall = [&](const auto& viewed) {
      if (!viewed.second.expired()) return false;
      peer.send_control(FrameType::kForget, 0, viewed.first);
      return true;
    };
    if (std::erase_if(destination(viewer).viewed, recall) > 0) peer.link->wake_peer();
  }
}

void Outbox::on_done(int peer, uint32_t id) {
  Outgoing* outgoing = find(peer, id);
  // After a failed push the receiver still needs the stream, whatever it said before it knew.
  if (outgoing == nullptr || outgoing->route == Route::kStream) return;
  outgoing->committed = true;
  outgoing->receiver_done = true;
  if (!outgoing->moving) finish(*outgoing, Outcome::kDone);
}

void Outbox::on_credit(int peer, uint64_t nbytes) {
  size_t& credit = destination(peer).credit;
  require(nbytes <= kCreditBytes - credit, "it returned more credit than it was given");
  credit += nbytes;
}

Outbox::Step Outbox::stream(Outgoing& outgoing) {
  const Operation& send = *outgoing.send;
  const bool staged = send.staging != nullptr;
  const Layout& whole = send.value.layout;
  const Layout& data = staged || outgoing.route == Route::kRest ? outgoing.other : whole;
  Link& link = *peers_[send.address.peer].link;
  if (staged && outgoing.sent == data.nbytes() && outgoing.sent < whole.nbytes()) {
    if (link.borrows(data)) return Step::kBlocked;
    const size_t ready = std::min(send.staging->ready, whole.nbytes());
    if (ready == outgoing.sent) return Step::kRests;
    const auto add_ready = [&] {
      outgoing.other.add_slice(whole, outgoing.sent, ready - outgoing.sent);
    };
    // Without memory, the next turn goes on from what was added.
    if (!try_allocating(add_ready)) return Step::kBlocked;
  }
  size_t taken = 0;
  if (outgoing.sent < data.nbytes())
    taken = link.write_piece(send.transfer_id, data, outgoing.sent);
  outgoing.sent += taken;
  const bool all_taken = outgoing.sent == (staged ? whole : data).nbytes();
  if (all_taken && !link.borrows(data)) return Step::kFinished;
  if (taken == 0) return Step::kBlocked;
  return all_taken ? Step::kMovedLast : Step::kMoved;
}

Outbox::Step Outbox::push(Outgoing& outgoing) {
  const Operation& send = *outgoing.send;
  const Peer& peer = peers_[send.address.peer];
  LocalPeer& local_peer = *peer.link->local_peer();
  OfferSlot& slot = slot_of(outgoing);
  const size_t nbytes = send.value.layout.nbytes();
  // Having begun, it must go on until its copy fails: the receiver counts on that.
  const bool helps = local_peer.can_copy() || outgoing.pushed_any;
  const auto piece = helps ? slot.take_piece(local_peer.takes_front()) : std::nullopt;
  if (piece) {
    outgoing.pushed_any = true;
    const size_t offset = *piece * outgoing.piece_bytes;
    if (offset >= nbytes ||
        !local_peer.copy(Direction::kPush, send.value.layout, outgoing.other, offset,
                         std::min(outgoing.piece_bytes, nbytes - offset))) {
      slot.take_all_pieces();
      peer.send_control(FrameType::kPushed, send.transfer_id, 0);
      outgoing.route = Route::kStream;
      return Step::kMoved;
    }
    if (slot.has_pieces()) return Step::kMoved;
  }
  if (outgoing.pushed_any) peer.send_control(FrameType::kPushed, send.transfer_id, 1);
  return outgoing.receiver_done ? Step::kFinished : Step::kRests;
}

bool Outbox::advance(Destination& to, bool is_copying) {
  Outgoing& outgoing = *to.moving.front();
  if (outgoing.route == Route::kDirect && is_copying && to.moving.size() == 1) return false;
  const Step step = outgoing.route == Route::kDirect ? push(outgoing) : stream(outgoing);
  if (step == Step::kBlocked) return false;
  ++to.steps;
  if (step == Step::kMovedLast) return true;
  to.moving.pop_front();
  if (step == Step::kMoved) {
    to.moving.push_back(&outgoing);  // so that a short transfer need not wait out a long one
  } else {
    outgoing.moving = false;
    if (step == Step::kFinished) finish(outgoing, Outcome::kDone);
  }
  return true;
}

bool Outbox::advance(bool is_copying) {
  bool moved = false;
  for (const int peer : moving_) moved |= advance(destination(peer), is_copying);
  if (moved) std::erase_if(moving_, [&](int peer) { return destination(peer).moving.empty(); });
  while (can_offer_more() && try_allocating([&] { offer(*held_back_.begin()->second); })) {
    held_back_.erase(held_back_.begin());
    moved = true;
  }
  return moved;
}

void Outbox::forget(const Outgoing& outgoing) {
  const Operation& send = *outgoing.send;
  Destination& to = destination(send.address.peer);
  to.backlog_bytes -= backlog_cost_of(send.value);
  if (outgoing.is_offered) {
    to.offered_bytes -= offer_cost(send.value.description.size());
  } else {
    held_back_.erase(send.sequence);
  }
  if (outgoing.slot != kNoSlot) {
    slot_of(outgoing).vacate();
    to.free_slots.push_back(outgoing.slot);
  }
  outgoing_.erase(send.transfer_id);
}

void Outbox::finish(Outgoing& outgoing, Outcome outcome) {
  Operation& send = *outgoing.send;
  const int peer = send.address.peer;
  forget(outgoing);
  if (outcome == Outcome::kDone) {
    peers_[peer].traffic.count_sent(send.value.layout.nbytes());
    ++destination(peer).steps;
  }
  if (send.detached) destination(peer).last_was_awaited = is_awaited_;
  send.matched.peer =
      outcome == Outcome::kPeerLost ? peers_.cause_of_silence(*send.group, peer) : peer;
  operations_.finish(send, outcome);
}

void Outbox::lose(int peer, Outcome outcome) {
  std::erase(moving_, peer);
  viewers_.erase(peer);
  for (auto entry = outgoing_.begin(); entry != outgoing_.end();) {
    Outgoing& outgoing = (entry++)->second;
    if (outgoing.send->address.peer != peer) continue;
    const bool arrived = outgoing.receiver_done && outgoing.route != Route::kStream;
    outgoing.send->detail = peers_.why_gone(peer);
    finish(outgoing, arrived ? Outcome::kDone : outcome);
  }
  destination(peer) = {};
}

}  // namespace tw
