#include "protocol/transfer/fetcher.hpp"

#include "data/recycler.hpp"
#include "protocol/transfer/spans.hpp"

namespace tw {
namespace {

constexpr size_t kPieceBytes = size_t{512} << 10;
constexpr size_t kDirectPieceBytes = size_t{2} << 20;
constexpr size_t kMinSharedCopyBytes = size_t{32} << 10;  // less is not worth splitting
constexpr size_t kMaxViews = 1024;                        // of one peer's pages

// An even number of equal pieces, so that both sides finish together.
size_t direct_piece_bytes(size_t nbytes) {
  if (nbytes < kMinSharedCopyBytes) return nbytes;
  const size_t pieces = 2 * ((nbytes + 2 * kDirectPieceBytes - 1) / (2 * kDirectPieceBytes));
  return ((nbytes + pieces - 1) / pieces + 63) / 64 * 64;
}

bool all_shared(const Message& message) {
  size_t covered = 0;
  for (const SharedSpan& span : message.fetch->shared) {
    if (span.offset != covered) return false;
    covered += span.nbytes;
  }
  return covered == message.nbytes;
}

char* address_in(const Pages& pages, const SharedSpan& span) {
  require(span.nbytes <= pages.size() && span.pages_offset <= pages.size() - span.nbytes,
          "a leaf lies outside its pages");
  return pages.data() + span.pages_offset;
}

}  // namespace

Fetcher::Fetcher(PeerTable& peers, std::function<void(Message&)> on_landed)
    : peers_(peers), on_landed_(std::move(on_landed)), sources_(peers.slots) {}

void Fetcher::track(Message& message) {
  require(source(message.address.peer).tracked.emplace(message.fetch->id, &message).second,
          "a transfer's id is in use");
}

void Fetcher::untrack(Message& message) {
  if (message.fetch && find(message.address.peer, message.fetch->id) == &message) {
    source(message.address.peer).tracked.erase(message.fetch->id);
  }
}

Message* Fetcher::find(int peer, uint32_t id) {
  const auto found = source(peer).tracked.find(id);
  return found == source(peer).tracked.end() ? nullptr : found->second;
}

Message& Fetcher::moving(Message* message) {
  require(message != nullptr && message->stage == Message::Stage::kMoving,
          "a frame is about no transfer under way");
  return *message;
}

OfferSlot& Fetcher::slot_of(const Message& message) {
  return peers_[message.address.peer].link->local_peer()->their_slots()[message.fetch->slot];
}

void Fetcher::ask(Message& message, Route route, ByteView body) {
  message.fetch->route = route;
  message.fetch->asked_for_stream = route == Route::kStream;
  peers_[message.address.peer].send_control(FrameType::kGo, message.fetch->id,
                                            static_cast<uint64_t>(route), body);
}

void Fetcher::fall_back(Message& message) {
  message.fetch->landed = 0;
  ask(message, Route::kStream);
}

// A faster route may lack memory, address space or mappings. A stream needs none of them.
template <class Step>
void Fetcher::or_fall_back(Message& message, Step step) {
  try {
    step();
  } catch (const std::exception&) {
    message.fetch->pieces_unaccounted = 0;  // the sender was never told of them
    fall_back(message);
  }
}

void Fetcher::start_copying(Message& message) {
  message.fetch->copying = true;
  copying_.push_back(&message);
}

Fetch& Fetcher::aim_at(Message& message, const Layout& target) {
  message.stage = Message::Stage::kMoving;
  ++under_way_;
  message.fetch->target = &target;
  message.fetch->expected = message.nbytes;
  return *message.fetch;
}

void Fetcher::start(Message& message, const Layout& target) {
  Fetch& fetch = aim_at(message, target);
  if (message.nbytes == 0) {
    fetch.route = fetch.slot == kNoSlot ? Route::kLocal : Route::kView;
    // Its send is done, so the end of the link must not take it away.
    if (fetch.route == Route::kLocal) untrack(message);
    return start_copying(message);
  }
  if (fetch.is_stream_coming()) return;
  or_fall_back(message, [&] { choose_route(message); });
}

void Fetcher::choose_route(Message& message) {
  Fetch& fetch = *message.fetch;
  const Layout& target = *fetch.target;
  if (fetch.given_away && !fetch.shared.empty() && !message.into_buffer) {
    if (!start_from_idle_pages(message)) ask(message, Route::kHandOff);
    return;
  }
  LocalPeer& local_peer = *peers_[message.address.peer].link->local_peer();
  const bool is_mapped = all_shared(message);
  const bool takes_one_copy =
      is_mapped ||
      (fetch.remote.nbytes() > 0 && suits_direct_copy(target) && local_peer.can_copy() &&
       !target.regions_overlap());  // leaves that alias are written in order
  if (takes_one_copy && fetch.attended)
    fetch.trial = local_peer.choose_route(message.nbytes, is_mapped);
  if (!takes_one_copy || fetch.trial.streams) {
    ask(message, Route::kStream);
  } else if (!is_mapped) {
    start_direct(message);
  } else if (!start_from_views(message)) {
    ask(message, Route::kView);
  }
}

bool Fetcher::take_target_away(Message& message) {
  const Fetch& fetch = *message.fetch;
  if (fetch.route != Route::kStream || fetch.touched_target) return false;
  message.stage = Message::Stage::kCommitted;
  --under_way_;
  return true;
}

bool Fetcher::copy_stored(Message& message, const Layout& target) {
  const auto make_fetch = [&] {
    auto fetch = std::make_unique<Fetch>();
    fetch->local.add_slice(message.storage.layout(), 0, message.nbytes);
    message.fetch = std::move(fetch);
  };
  if (!try_allocating(make_fetch)) return false;
  aim_at(message, target).route = Route::kLocal;
  start_copying(message);
  return true;
}

void Fetcher::start_direct(Message& message) {
  Fetch& fetch = *message.fetch;
  fetch.route = Route::kDirect;
  if (message.into_buffer && fetch.target->nbytes() == message.nbytes) {
    for (const Region& region : fetch.target->regions()) {
      fetch.moves_pages |= huge_pages_.note_filling(region.data, region.nbytes);
    }
  }
  if (!fetch.moves_pages) deal_pieces(message);
  start_copying(message);
}

void Fetcher::deal_pieces(Message& message) {
  Fetch& fetch = *message.fetch;
  fetch.touched_target = true;
  fetch.piece_bytes = direct_piece_bytes(message.nbytes);
  fetch.pieces_unaccounted =
      static_cast<uint32_t>((message.nbytes + fetch.piece_bytes - 1) / fetch.piece_bytes);
  slot_of(message).deal(fetch.pieces_unaccounted);
  if (fetch.pieces_unaccounted == 1) return;
  Bytes body;
  put(body, static_cast<uint32_t>(fetch.piece_bytes));
  Layout filled;  // a lenient receive's buffer may be longer
  filled.add_slice(*fetch.target, 0, message.nbytes);
  put_spans(body, filled);
  ask(message, Route::kDirect, view(body));
}

bool Fetcher::start_from_views(Message& message) {
  Fetch& fetch = *message.fetch;
  const auto& views = source(message.address.peer).views;
  const auto is_mapped = [&](const SharedSpan& span) { return views.contains(span.pages_id); };
  if (!std::ranges::all_of(fetch.shared, is_mapped)) return false;
  for (const SharedSpan& span : fetch.shared) {
    const std::shared_ptr<Pages>& pages = views.at(span.pages_id);
    fetch.local.add(address_in(*pages, span), span.nbytes);
    fetch.views.push_back(pages);
  }
  fetch.route = Route::kView;
  start_copying(message);
  return true;
}

bool Fetcher::start_from_idle_pages(Message& message) {
  PagesById pages;
  for (const SharedSpan& span : message.fetch->shared) {
    if (pages.contains(span.pages_id)) continue;
    std::shared_ptr<Pages> idle = Pages::adopt_idle(span.pages_id);
    if (!idle) return false;
    pages.emplace(span.pages_id, std::move(idle));
  }
  message.fetch->route = Route::kHandOff;
  keep_pages(message, pages);
  return true;
}

void Fetcher::on_pages(int peer, uint32_t id, size_t count) {
  Message& message = moving(find(peer, id));
  const Fetch& fetch = *message.fetch;
  require((fetch.route == Route::kHandOff || fetch.route == Route::kView) && !fetch.copying,
          "pages came unasked");
  if (count == 0) return fall_back(message);
  or_fall_back(message, [&] { take_pages(message, peers_[peer].link->local_peer()->take()); });
}

void Fetcher::take_pages(Message& message, SureVector<Descriptor> fds) {
  const bool keeps = message.fetch->route == Route::kHandOff;
  PagesById pages;
  for (const SharedSpan& span : message.fetch->shared) {
    if (pages.contains(span.pages_id)) continue;
    if (pages.size() == fds.size()) {
      Recycler::instance().free_segments(INT64_MAX);  // so that the next descriptors find room
      return fall_back(message);
    }
    Descriptor fd = std::move(fds[pages.size()]);
    std::shared_ptr<Pages> one = keeps ? Pages::adopt_idle(span.pages_id) : Pages::view(fd);
    if (!one) one = Pages::adopt(std::move(fd));
    require(one->id() == span.pages_id, "other pages came than were offered");
    pages.emplace(span.pages_id, std::move(one));
  }
  if (keeps) return keep_pages(message, pages);
  PagesById& views = source(message.address.peer).views;
  while (views.size() > kMaxViews) views.erase(views.begin());
  views.merge(pages);
  start_from_views(message);
}

void Fetcher::keep_pages(Message& message, const PagesById& pages) {
  Fetch& fetch = *message.fetch;
  // A sender that gave up before we held the pages may have put another array in them.
  if (!slot_of(message).is_claimed(fetch.id)) return fall_back(message);
  size_t rest_from = 0;
  for (const SharedSpan& span : fetch.shared) {
    require(span.offset >= rest_from && message.storage.owner_of(span.offset, span.nbytes),
            "pages were given for what is not a large leaf");
    address_in(*pages.at(span.pages_id), span);  // or else a stream would land in the pages
    fetch.local.add_slice(message.storage.layout(), rest_from, span.offset - rest_from);
    rest_from = span.offset + span.nbytes;
  }
  fetch.local.add_slice(message.storage.layout(), rest_from, message.nbytes - rest_from);
  for (const SharedSpan& span : fetch.shared) {
    const std::shared_ptr<Pages>& owner = pages.at(span.pages_id);
    message.storage.replace(span.offset, owner, address_in(*owner, span));
  }
  fetch.target = &fetch.local;
  fetch.expected = fetch.local.nbytes();
  if (fetch.expected > 0) return ask(message, Route::kRest);
  start_copying(message);  // nothing, but it must not land from inside `start`
}

Landing Fetcher::landing(Message* message, size_t nbytes) {
  Fetch& fetch = *moving(message).fetch;
  require((fetch.route == Route::kStream || fetch.route == Route::kRest) &&
              nbytes <= fetch.expected - fetch.landed,
          "a stream has more data than was asked for");
  fetch.touched_target = true;
  return {.layout = fetch.target, .offset = fetch.landed};
}

void Fetcher::on_data(int peer, uint32_t id, size_t nbytes) {
  Message& message = moving(find(peer, id));
  message.fetch->landed += nbytes;
  message.fetch->progress += nbytes;
  if (message.fetch->landed == message.fetch->expected) land(message);
}

void Fetcher::on_pushed(int peer, uint32_t id, bool worked) {
  Message& message = moving(find(peer, id));
  Fetch& fetch = *message.fetch;
  fetch.pieces_unaccounted = 0;
  if (fetch.route == Route::kStream) return;  // our own pull failed first
  require(fetch.route == Route::kDirect && !fetch.moves_pages, "a push came unasked");
  if (!worked) {
    fetch.route = Route::kStream;
    if (std::exchange(fetch.copying, false)) std::erase(copying_, &message);
  } else if (!fetch.copying) {
    land(message);
  }
}

// These two return whether there is more for this side to copy.
bool Fetcher::pull_piece(Message& message) {
  Fetch& fetch = *message.fetch;
  if (fetch.moves_pages) {
    fetch.moves_pages = std::ranges::any_of(fetch.target->regions(), [&](const Region& region) {
      return huge_pages_.move_a_page(region.data, region.nbytes);
    });
    if (!fetch.moves_pages) or_fall_back(message, [&] { deal_pieces(message); });
    return fetch.route == Route::kDirect;
  }
  const Peer& peer = peers_[message.address.peer];
  LocalPeer& local_peer = *peer.link->local_peer();
  OfferSlot& slot = slot_of(message);
  if (const auto piece = slot.take_piece(local_peer.takes_front())) {
    const size_t offset = *piece * fetch.piece_bytes;
    --fetch.pieces_unaccounted;
    fetch.progress += fetch.piece_bytes;
    if (offset >= message.nbytes ||
        !local_peer.copy(Direction::kPull, *fetch.target, fetch.remote, offset,
                         std::min(fetch.piece_bytes, message.nbytes - offset)) ||
        !slot.is_claimed(fetch.id)) {
      fetch.pieces_unaccounted -= slot.take_all_pieces();
      fall_back(message);
      return false;
    }
    if (slot.has_pieces()) return true;
  }
  peer.send_control(FrameType::kDone, fetch.id, 0);
  return false;
}

bool Fetcher::copy_piece(Message& message) {
  Fetch& fetch = *message.fetch;
  if (fetch.route == Route::kHandOff) {
    peers_[message.address.peer].send_control(FrameType::kDone, fetch.id, 0);
    return false;
  }
  const size_t piece = std::min(kPieceBytes, fetch.expected - fetch.landed);
  fetch.touched_target = true;
  copy_tuner_.copy_between(*fetch.target, fetch.landed, fetch.local, fetch.landed, piece);
  fetch.landed += piece;
  fetch.progress += piece;
  if (fetch.landed < fetch.expected) return true;
  if (fetch.route == Route::kLocal) return false;
  if (message.nbytes == 0 || slot_of(message).is_claimed(fetch.id)) {
    peers_[message.address.peer].send_control(FrameType::kDone, fetch.id, 0);
  } else {
    fall_back(message);  // the sender gave up, so the end of its link is on the way
  }
  return false;
}

bool Fetcher::advance() {
  if (copying_.empty()) return false;
  Message& message = *copying_.front();
  Fetch& fetch = *message.fetch;
  const bool more = fetch.route == Route::kDirect ? pull_piece(message) : copy_piece(message);
  copying_.pop_front();
  if (more) {
    copying_.push_back(&message);
    return true;
  }
  fetch.copying = false;
  if (fetch.route != Route::kStream && fetch.pieces_unaccounted == 0) land(message);
  return true;
}

void Fetcher::land(Message& message) {
  Traffic& traffic = peers_[message.address.peer].traffic;
  if (const RouteTrial& trial = message.fetch->trial; trial.began_ns != 0) {
    peers_[message.address.peer].link->local_peer()->end_trial(trial, message.nbytes);
  }
  switch (message.fetch->route) {
    case Route::kStream: ++traffic.streamed; break;
    case Route::kDirect: ++traffic.copied_directly; break;
    case Route::kView: traffic.copied_from_view += message.nbytes > 0 ? 1 : 0; break;
    case Route::kHandOff:
    case Route::kRest: ++traffic.handed_off; break;
    case Route::kLocal: break;
  }
  --under_way_;
  untrack(message);
  message.fetch.reset();
  on_landed_(message);
}

Messages Fetcher::lose(int peer) {
  Messages broken;
  for (const auto& [id, message] : source(peer).tracked) {
    Fetch& fetch = *message->fetch;
    if (fetch.copying && fetch.route == Route::kDirect && fetch.pieces_unaccounted > 0) {
      fetch.pieces_unaccounted -= slot_of(*message).take_all_pieces();
    }
    if (message->stage == Message::Stage::kMoving) --under_way_;
    broken.push_back(message);
  }
  std::erase_if(copying_, [&](Message* one) { return find(peer, one->fetch->id) == one; });
  source(peer) = {};
  std::ranges::sort(broken, {}, &Message::sequence);
  return broken;
}

}  // namespace tw
