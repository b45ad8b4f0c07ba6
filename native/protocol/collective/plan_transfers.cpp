// The steps of a plan that send and receive.
#include "protocol/collective/plan_run.hpp"

namespace tw {
namespace {

// Below this, a copy costs less than waiting for the readers does.
constexpr size_t kSmallestLoan = size_t{16} << 10;
// Up to here a message is buffered, so a program may count on its call's returning.
constexpr size_t kBufferedBytes = size_t{32} << 10;

using Place = PostHead::Place;

}  // namespace

// The steps differ only in their peers.
bool PlanRun::send(std::span<const PlanStep> steps) {
  SmallVector<int, 16> readers;
  for (const PlanStep& step : steps) {
    const int peer = world_rank(step);
    if (!posts_.reaches(peer)) continue;
    if (p2p_.peers.is_silent(group_, peer)) return fail(Outcome::kPeerLost, peer);
    readers.push_back(peer);
  }
  bool posted = false;
  if (!readers.empty()) {
    const Posts::Sending sending{group_, tag_, round_, readers};
    const std::optional<bool> outcome = try_to_post(steps[0], sending);
    if (!outcome) return hold_up(Holdup::kRoom);
    posted = *outcome;
    is_overdue_ = false;
    if (!posted) posts_.announce_messages(sending);
  }
  if (posted && readers.size() == steps.size()) return true;
  for (const PlanStep& step : steps) {
    if (!posted || !posts_.reaches(world_rank(step))) start_message(step, repeat_);
  }
  return true;
}

// Null unless there is a swap, and its peer is still there.
LocalPeer* PlanRun::swap_partner() const {
  Link* link = swap_ ? p2p_.peers[swap_->peer].link : nullptr;
  return link != nullptr ? link->local_peer() : nullptr;
}

// For the piece of `nbytes` that this step sends.
bool PlanRun::swaps_through_link(const PlanStep& step, size_t nbytes) {
  if (nbytes < kSmallestSwap || group_.members.size() != 2) return false;
  const int peer = world_rank(step);
  // A send to this rank and to one on another host is a post too.
  if (peer == p2p_.peers.rank || !posts_.reaches(peer)) return false;
  if (!plan_.is_two_way[static_cast<size_t>(step.peer)]) return false;
  if (!swap_) {
    const size_t whole = buffers_.layout_of(step.slices[0].buffer).nbytes();
    LocalPeer& partner = *p2p_.peers[peer].link->local_peer();
    swap_ = {partner.choose_swap(whole, plan_.reducer.itemsize > 0), whole, peer};
  }
  return swap_->trial.streams;
}

// Only a post of this group's, from before the last wait, is sure to be read without our help.
// Waiting for any other could deadlock.
bool PlanRun::matters_for_room(const Area::Hold& hold) const {
  return hold.context == group_.context && hold.round < round_ &&
         !p2p_.peers.is_gone(group_, hold.reader);
}

// False if it has to go as a message, and nothing if it has to wait for room.
std::optional<bool> PlanRun::try_to_post(const PlanStep& step, const Posts::Sending& sending) {
  const auto until_posted = [&](size_t nbytes, auto post) -> std::optional<bool> {
    if (nbytes > posts_.area.largest_post()) return false;
    const auto matters = [&](const Area::Hold& hold) { return matters_for_room(hold); };
    while (!post()) {
      const bool may_wait = !is_overdue_ && (is_patient_ || nbytes > kBufferedBytes);
      if (!may_wait || std::ranges::none_of(posts_.area.holds(), matters)) return false;
      if (posts_.area.await(matters)) return std::nullopt;
    }
    effort_ += nbytes;
    return true;
  };
  const int buffer = step.slices[0].buffer;
  if (step.moves_value()) {
    const bool as_head = step.action == Action::kSendHead;
    if (!as_head && buffers_.packed_bytes(buffer) > posts_.area.largest_post()) return false;
    if (!as_head && swaps_through_link(step, buffers_.layout_of(buffer).nbytes())) return false;
    const PackedValue packed = buffers_.pack(buffer, as_head);
    const Range& payload = packed.payload;
    return until_posted(packed.prefix.size() + payload.nbytes, [&] {
      return posts_.write(sending, view(packed.prefix), payload.layout, 0, payload.nbytes);
    });
  }
  const Range data = buffers_.range(step.slices[0], repeat_);
  if (data.nbytes == 0) return until_posted(0, [&] { return posts_.signal(sending); });
  const bool may_lend = step.action == Action::kLend && data.nbytes >= kSmallestLoan;
  const std::shared_ptr<Pages>* pages = may_lend ? buffers_.pages_of(buffer, data) : nullptr;
  if (pages == nullptr && swaps_through_link(step, data.nbytes)) return false;
  return until_posted(data.nbytes, [&] {
    const auto sees = [&](int reader) { return posts_.shown.show(reader, **pages); };
    if (pages == nullptr ||
        std::ranges::count_if(sending.readers, sees) < std::ssize(sending.readers)) {
      return posts_.write(sending, {}, data.layout, data.offset, data.nbytes);
    }
    has_lent_ = true;
    return posts_.lend(sending, **pages, data.layout.run_at(data.offset, data.nbytes), data.nbytes);
  });
}

bool PlanRun::is_our_loan(const Area::Hold& hold) const {
  return hold.context == group_.context && hold.is_lent;
}

bool PlanRun::hold_up_for_loans() {
  for (const Area::Hold& hold : posts_.area.holds()) {
    if (is_our_loan(hold) && p2p_.peers.has_stance(hold.reader, Stance::kSilent)) {
      return fail(Outcome::kPeerLost, hold.reader);
    }
  }
  return hold_up(Holdup::kLoans);
}

bool PlanRun::await_loans() {
  const auto matters = [&](const Area::Hold& hold) { return is_our_loan(hold); };
  while (has_lent_) {
    if (posts_.area.await(matters)) return hold_up_for_loans();
    has_lent_ = std::ranges::any_of(posts_.area.holds(), matters);
  }
  return true;
}

void PlanRun::receive(const PlanStep& step) {
  const int peer = world_rank(step);
  if (!posts_.reaches(peer)) return start_message(step, repeat_);
  takes_.push_back({.step = &step, .repeat = repeat_, .peer = peer});
}

void PlanRun::describe(Transfer& transfer, size_t repeat) const {
  const PlanStep& step = *transfer.step;
  const int buffer = step.slices[0].buffer;
  Value& value = transfer.value;
  if (!step.moves_value()) {
    const Range data = buffers_.range(step.slices[0], repeat);
    describe_bytes(value.description, data.nbytes);
    value.layout.add_slice(data.layout, data.offset, data.nbytes);
    const std::shared_ptr<Pages>* pages = step.sends() ? buffers_.pages_of(buffer, data) : nullptr;
    if (pages != nullptr) value.shared.push_back({.region = 0, .pages = *pages});
  } else if (step.action == Action::kSendHead) {
    const PackedValue packed = buffers_.pack(buffer, true);
    const Range& payload = packed.payload;
    transfer.head.assign(packed.prefix);
    payload.layout.gather(0, transfer.head.extend(payload.nbytes), payload.nbytes);
    describe_bytes(value.description, transfer.head.size());
    value.layout.add(transfer.head.data(), transfer.head.size());
  } else if (step.sends() || (step.action == Action::kReceiveValue &&
                              collective_.buffers[static_cast<size_t>(buffer)] != nullptr)) {
    buffers_.describe_whole(buffer, value);
  }
}

void PlanRun::start_message(const PlanStep& step, size_t repeat) {
  Transfer& transfer = transfers_.emplace_back(step.sends() ? Kind::kSend : Kind::kReceive);
  transfer.step = &step;
  transfer.group = &group_;
  transfer.address = {.context = group_.context + 1, .tag = tag_, .peer = world_rank(step)};
  try {
    describe(transfer, repeat);
    p2p_.start(transfer);
  } catch (const std::exception&) {
    transfers_.pop_back();  // it has not started
    throw;
  }
}

bool PlanRun::unpack(const PlanStep& step, ByteView packed) {
  std::string misfit;
  try {
    misfit = buffers_.unpack(step.slices[0].buffer, packed, step.action == Action::kReceiveHead);
  } catch (const Malformed& fault) {
    misfit = Misfit{.text = fault.what(), .path = {}, .sent = {}, .expected = {}}.pack();
  }
  return misfit.empty() || fail(Outcome::kMismatch, world_rank(step), misfit);
}

bool PlanRun::close(const Post& post) {
  if (posts_.close(post)) return true;
  if (p2p_.peers.is_gone(group_, post.peer)) return fail(Outcome::kPeerLost, post.peer);
  spoiled_by_ = post.peer;
  return hold_up(Holdup::kArrivals);
}

bool PlanRun::take(const Take& take, const Post& post) {
  const PlanStep& step = *take.step;
  effort_ += post.head.nbytes + 1;
  context_.heard.add(post.peer);
  const bool is_message = post.head.place == Place::kMessage;
  if (LocalPeer* partner = swap_partner();
      swap_ && partner && (is_message || post.head.nbytes >= kSmallestSwap)) {
    partner->note_peers_swap(swap_->trial, is_message);
  }
  if (is_message) {
    start_message(step, take.repeat);
    return true;
  }
  posts_.count_received(post);
  // Among the borrowed, it is closed even if this throws.
  const char* data = posts_.open(post);
  borrowed_.push_back({.scratch_offset = SIZE_MAX, .data = data, .post = post});
  const size_t nbytes = post.head.nbytes;
  if (data == nullptr) {
    if (close(borrowed_.pop_back().post)) fail(Outcome::kPeerLost, post.peer);
    return false;
  }
  if (step.moves_value()) {
    if (!unpack(step, {data, nbytes})) return false;
  } else if (const Range to = buffers_.range(step.slices[0], take.repeat); to.nbytes != nbytes) {
    Bytes sent;
    Value expected;
    describe_bytes(sent, nbytes);
    describe_bytes(expected.description, to.nbytes);
    expected.layout.add_slice(to.layout, to.offset, to.nbytes);
    return fail(Outcome::kMismatch, post.peer, fit(Fit::kExact, view(sent), expected).misfit);
  } else if (step.action == Action::kBorrow && nbytes > 0) {
    borrowed_[borrowed_.size() - 1].scratch_offset = to.offset;
    return true;
  } else {
    context_.read_tuner.scatter(to.layout, to.offset, data, nbytes);
  }
  return close(borrowed_.pop_back().post);
}

bool PlanRun::take_posts() {
  size_t kept = 0;
  for (const Take& one : takes_) {
    const Post* first = holdup_ == Holdup::kNone ? posts_.first_from(queues_, one.peer) : nullptr;
    if (first != nullptr && first->head.tag == tag_) {
      take(one, posts_.take_first_from(queues_, one.peer));
      continue;
    }
    takes_[kept++] = one;
    if (first != nullptr && sent_for(first->head.tag, collective_.number)) {
      hold_up(Holdup::kStray);
    } else if (holdup_ == Holdup::kNone && p2p_.peers.is_silent(group_, one.peer)) {
      fail(Outcome::kPeerLost, one.peer);
    }
  }
  takes_.shrink_to(kept);
  return holdup_ == Holdup::kNone;
}

bool PlanRun::retire_messages() {
  for (auto transfer = transfers_.begin(); transfer != transfers_.end();) {
    if (!transfer->finished()) {
      ++transfer;
      continue;
    }
    if (transfer->outcome != Outcome::kDone) {
      return fail(transfer->outcome, transfer->address.peer, transfer->detail);
    }
    const PlanStep& step = *transfer->step;
    if (step.action == Action::kReceiveHead) {
      const Layout& packed = transfer->message->storage.layout();
      const char* run = packed.nbytes() > 0 ? packed.run_at(0, packed.nbytes()) : nullptr;
      if (!unpack(step, run != nullptr ? ByteView(run, packed.nbytes()) : "")) return false;
    } else if (transfer->message) {
      collective_.arrived[static_cast<size_t>(step.slices[0].buffer)] =
          std::move(transfer->message);
    } else if (transfer->arrangement) {
      collective_.arrangement = std::move(transfer->arrangement);
    }
    ++effort_;
    transfer = transfers_.erase(transfer);
  }
  return true;
}

// True once nothing is left to wait for.
bool PlanRun::collect(Awaited awaited) {
  if (!take_posts() || !retire_messages()) return false;
  const auto counts = [&](const auto& one) {
    if (awaited == Awaited::kAll) return true;
    // Plans send empty messages ahead of their receives, and there may be no credit to buffer them.
    const PlanStep& step = *one.step;
    const bool is_signal = step.sends() && !step.moves_value() && step.slices[0].nbytes == 0;
    return !is_signal && (awaited == Awaited::kData || step.is_near);
  };
  const bool waits = std::ranges::any_of(takes_, counts) || std::ranges::any_of(transfers_, counts);
  return !waits || hold_up(Holdup::kArrivals);
}

}  // namespace tw
