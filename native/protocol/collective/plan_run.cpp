// The order of a plan's steps, and those that compute.
#include "protocol/collective/plan_run.hpp"

namespace tw {
namespace {

constexpr size_t kPieceBytes = size_t{512} << 10;
constexpr size_t kEffortOfAStep = 1024;

}  // namespace

std::optional<uint64_t> sent_for(int64_t tag, uint64_t number) {
  const uint32_t behind = static_cast<uint32_t>(number) - static_cast<uint32_t>(tag);
  if (behind > std::min<uint64_t>(number, INT32_MAX)) return std::nullopt;
  return number - behind;
}

PlanRun::PlanRun(RunContext& context, Collective& collective, PostQueues& queues)
    : context_(context),
      p2p_(context.p2p),
      posts_(context.posts),
      collective_(collective),
      group_(*collective.group),
      queues_(queues),
      plan_(*collective.plan),
      tag_(tag_for(plan_, collective.number)),
      buffers_(collective, context.spare_scratch),
      round_(posts_.next_round()),
      repeats_(plan_.phases.empty() ? 0 : plan_.phases[0].repeats) {
  context.heard = {};
}

bool PlanRun::fail(Outcome outcome, int peer, ByteView misfit) {
  fault_ = {.outcome = outcome, .peer = peer, .misfit = Text(misfit)};
  return hold_up(Holdup::kFault);
}

const PlanStep* PlanRun::current_step() const {
  return phase_ < plan_.phases.size() ? &plan_.phases[phase_].steps[step_] : nullptr;
}

void PlanRun::enter_phase() {
  if (plan_.has_head && !buffers_.payload_follows()) phase_ = plan_.phases.size();
  if (phase_ == plan_.phases.size()) return;
  const Phase& phase = plan_.phases[phase_];
  repeats_ = phase.repeats;
  if (repeats_ != Phase::kWholePayload) return;
  repeats_ = (buffers_.layout_of(0).nbytes() + phase.stride - 1) / phase.stride;
}

void PlanRun::go_on(size_t steps) {
  computed_bytes_ = 0;
  step_ += steps;
  if (step_ < plan_.phases[phase_].steps.size()) return;
  step_ = 0;
  if (++repeat_ < repeats_) return;
  repeat_ = 0;
  ++phase_;
  enter_phase();
}

// Does one piece of the step, and returns how much is left.
size_t PlanRun::compute(const PlanStep& step) {
  const Reducer& reducer = plan_.phases[phase_].reducer;
  const size_t left = step.slices[0].nbytes - computed_bytes_;
  const size_t itemsize = std::max<size_t>(reducer.itemsize, 1);
  const size_t nbytes = left <= kPieceBytes ? left : kPieceBytes / itemsize * itemsize;
  if (nbytes == 0) return 0;
  std::array<Layout, 2> views;
  const auto find_borrowed = [&](const Slice& slice) {
    return slice.buffer != Slice::kScratch
               ? borrowed_.end()
               : std::ranges::find(borrowed_, slice.offset, &Borrowed::scratch_offset);
  };
  const auto operand = [&](size_t index) -> Range {
    const Slice& slice = step.slices[index];
    if (const Borrowed* one = find_borrowed(slice); index > 0 && one != borrowed_.end()) {
      views[index - 1].add(const_cast<char*>(one->data), slice.nbytes);
      return {views[index - 1], computed_bytes_, nbytes};
    }
    const Range whole = buffers_.range(slice, repeat_);
    return {whole.layout, whole.offset + computed_bytes_, nbytes};
  };
  const Range out = operand(0);
  if (step.action == Action::kCopy) {
    const Range from = operand(1);
    context_.copy_tuner.copy_between(out.layout, out.offset, from.layout, from.offset, nbytes);
  } else if (step.action == Action::kDivide) {
    reduce_ranges(reducer, out, out, out, step.peer);
  } else {
    reduce_ranges(reducer, out, operand(1), operand(2));
  }
  effort_ += nbytes;
  computed_bytes_ += nbytes;
  for (size_t index = 1; index <= views.size() && nbytes == left; ++index) {
    if (views[index - 1].nbytes() == 0) continue;
    Borrowed* one = find_borrowed(step.slices[index]);
    const Post post = one->post;
    *one = borrowed_.pop_back();
    close(post);
  }
  return left - nbytes;
}

PlanRun::State PlanRun::run_steps() {
  while (effort_ < kPieceBytes && holdup_ == Holdup::kNone) {
    const PlanStep* step = current_step();
    if (step == nullptr) {
      if (!collect(Awaited::kAll) || !await_loans()) break;
      if (LocalPeer* partner = swap_partner(); swap_ && partner && swap_->trial.began_ns != 0) {
        partner->end_swap(swap_->trial, swap_->nbytes);
      }
      return State::kFinished;
    }
    if (step->sends()) {
      if (!send({step, step->fan_out})) break;
    } else if (step->receives()) {
      receive(*step);
    } else if (step->waits()) {
      if (!collect(step->action == Action::kWait ? Awaited::kData : Awaited::kNearData)) break;
      round_ = posts_.next_round();
      context_.heard = {};
    } else if (compute(*step) > 0) {
      continue;
    }
    effort_ += kEffortOfAStep;
    go_on(step->fan_out);
  }
  if (holdup_ == Holdup::kFault) return State::kFailed;
  if (holdup_ == Holdup::kStray) return State::kMetStray;
  return effort_ > 0 ? State::kMoved : State::kWaiting;
}

PlanRun::State PlanRun::advance() {
  if (spoiled_by_ != kAny) {
    if (!p2p_.peers.is_gone(group_, spoiled_by_)) return State::kWaiting;
    fail(Outcome::kPeerLost, spoiled_by_);
    return State::kFailed;
  }
  effort_ = 0;
  holdup_ = Holdup::kNone;
  // Whatever this run is held up by, its peers may be waiting for the room.
  if (!takes_.empty()) take_posts();
  return run_steps();
}

bool PlanRun::wind_down() {
  while (!borrowed_.empty()) posts_.close(borrowed_.pop_back().post);
  if (std::exchange(has_lent_, false)) posts_.area.revoke_lent(group_.context);
  bool quiet = true;
  for (Transfer& transfer : transfers_) {
    if (!transfer.finished() && !p2p_.withdraw(transfer, Outcome::kCancelled)) quiet = false;
    collective_.peer_may_write |= transfer.peer_may_write;
  }
  if (quiet && collective_.peer_may_write) buffers_.abandon_scratch();
  return quiet;
}

SureVector<int> PlanRun::awaited(bool with_messages) const {
  SureVector<int> peers;
  for (const Transfer& transfer : transfers_) {
    if (with_messages && !transfer.finished()) peers.push_back(transfer.address.peer);
  }
  for (const Take& take : takes_) peers.push_back(take.peer);
  for (const Area::Hold& hold : posts_.area.holds()) {
    if (holdup_ == Holdup::kRoom ? matters_for_room(hold)
                                 : holdup_ == Holdup::kLoans && is_our_loan(hold)) {
      peers.push_back(hold.reader);
    }
  }
  std::ranges::sort(peers);
  peers.erase(std::ranges::unique(peers).begin(), peers.end());
  return peers;
}

}  // namespace tw
