#include "protocol/collective/plan_run.hpp"

#include "data/description.hpp"
#include "os/arithmetic_mode.hpp"

namespace tw {
namespace {

constexpr size_t kPieceBytes = size_t{512} << 10;
constexpr size_t kRelayBytes = 8192;

// Members that disagree on the call use different tags, so their messages never meet. The number
// may wrap around, because a message that is left over fails the next collective.
int64_t tag_for(const Collective& collective) {
  const auto number = static_cast<uint32_t>(collective.number);
  return static_cast<int64_t>((collective.plan->call_hash << 32 | number) & INT64_MAX);
}

void describe_bytes(Bytes& description, size_t nbytes) {
  const auto extent = static_cast<int64_t>(nbytes);
  put_array(description, Library::kNumpy, kUint8, {&extent, 1});
}

}  // namespace

std::optional<uint64_t> sent_for(int64_t tag, uint64_t number) {
  const uint32_t behind = static_cast<uint32_t>(number) - static_cast<uint32_t>(tag);
  if (behind > std::min<uint64_t>(number, INT32_MAX)) return std::nullopt;
  return number - behind;
}

PlanRun::PlanRun(PointToPoint& p2p, Collective& collective)
    : p2p_(p2p), collective_(collective), plan_(*collective.plan), tag_(tag_for(collective)) {
  if (plan_.scratch_bytes == 0) return;
  Bytes description;
  describe_bytes(description, plan_.scratch_bytes);
  scratch_ = std::make_unique<Storage>();
  scratch_->allocate(view(description), plan_.scratch_bytes);
}

PlanRun::Place PlanRun::place(const Slice& slice) const {
  const Layout& layout = slice.buffer == Slice::kScratch
                             ? (scratch_ ? scratch_->layout() : collective_.value.layout)
                             : collective_.buffers[static_cast<size_t>(slice.buffer)]->layout;
  return {.layout = layout, .offset = slice.offset + repeat_ * slice.stride + computed_bytes_};
}

void PlanRun::describe(const PlanStep& step, Value& value) const {
  const Slice& slice = step.slices[0];
  if (step.action == Action::kSend || step.action == Action::kReceive) {
    const Place bytes = place(slice);
    describe_bytes(value.description, slice.nbytes);
    value.layout.add_slice(bytes.layout, bytes.offset, slice.nbytes);
    return;
  }
  const auto buffer = static_cast<size_t>(slice.buffer);
  if (const Value* given = collective_.buffers[buffer]) {
    value.description = given->description;
    for (const Region& region : given->layout.regions()) value.layout.add(region);
  } else if (step.action == Action::kSendValue) {
    const Message* message = collective_.arrived[buffer].get();
    if (message == nullptr) return put(value.description, NodeType::kNone);
    value.description = message->description;
    value.layout.add_slice(message->storage.layout(), 0, message->nbytes);
  }
}

void PlanRun::transfer(const PlanStep& step) {
  const bool sends = step.action == Action::kSend || step.action == Action::kSendValue;
  Group& group = *collective_.group;
  Transfer& transfer = transfers_.emplace_back(sends ? Kind::kSend : Kind::kReceive);
  transfer.group = &group;
  transfer.address = {.context = group.context + 1,
                      .tag = tag_,
                      .peer = group.members[static_cast<size_t>(step.peer)]};
  try {
    describe(step, transfer.value);
    if (transfer.allocates()) transfer.new_buffer = step.slices[0].buffer;
    p2p_.start(transfer);
  } catch (const std::bad_alloc&) {
    transfers_.pop_back();  // it has not started
    throw;
  }
}

void PlanRun::compute(const PlanStep& step, size_t nbytes) {
  const Place out = place(step.slices[0]);
  if (step.action == Action::kCopy) {
    const Place from = place(step.slices[1]);
    return copy_between(out.layout, out.offset, from.layout, from.offset, nbytes);
  }
  const StandardArithmetic on_any_thread;
  const Reducer& reducer = plan_.reducer;
  const bool divides = step.action == Action::kDivide;
  const Place left = divides ? out : place(step.slices[1]);
  const Place right = divides ? out : place(step.slices[2]);
  const auto is_run = [&](const Place& one) { return one.layout.run_at(one.offset, nbytes); };
  const bool in_place =
      is_run(out) != nullptr && is_run(left) != nullptr && is_run(right) != nullptr;
  const size_t most = in_place ? nbytes : kRelayBytes / reducer.itemsize * reducer.itemsize;

  // Strided data passes through these.
  alignas(kCacheLine) std::array<std::array<char, kRelayBytes>, 2> relays;
  for (size_t done = 0; done < nbytes; done += most) {
    const size_t part = std::min(most, nbytes - done);
    const auto read = [&](const Place& from, char* relay) {
      if (char* run = from.layout.run_at(from.offset + done, part)) return run;
      from.layout.gather(from.offset + done, relay, part);
      return relay;
    };
    char* run = out.layout.run_at(out.offset + done, part);
    char* result = run != nullptr ? run : relays[0].data();
    const char* first = read(left, relays[0].data());
    if (divides) {
      reducer.divide(result, part / reducer.itemsize, step.peer);
    } else {
      reducer.combine(result, first, read(right, relays[1].data()), part / reducer.itemsize);
    }
    if (run == nullptr) out.layout.scatter(out.offset + done, result, part);
  }
}

void PlanRun::next_step() {
  computed_bytes_ = 0;
  const Phase& phase = plan_.phases[phase_];
  if (++step_ < phase.steps.size()) return;
  step_ = 0;
  if (++repeat_ < phase.repeats) return;
  repeat_ = 0;
  ++phase_;
}

// Retires finished transfers. True if none is left.
bool PlanRun::collect() {
  for (auto transfer = transfers_.begin(); transfer != transfers_.end();) {
    if (!transfer->finished()) {
      ++transfer;
    } else if (transfer->outcome != Outcome::kDone) {
      failed_ = &*transfer;
      return false;
    } else {
      if (transfer->new_buffer >= 0) {
        collective_.arrived[static_cast<size_t>(transfer->new_buffer)] =
            std::move(transfer->message);
      }
      transfer = transfers_.erase(transfer);
    }
  }
  return transfers_.empty();
}

bool PlanRun::can_advance() const {
  const bool waits =
      phase_ == plan_.phases.size() || plan_.phases[phase_].steps[step_].action == Action::kWait;
  return !waits || transfers_.empty() || std::ranges::any_of(transfers_, &Operation::finished);
}

PlanRun::State PlanRun::advance() {
  State state = State::kWaiting;
  size_t effort = 0;
  while (effort < kPieceBytes) {
    const bool at_end = phase_ == plan_.phases.size();
    if (at_end || plan_.phases[phase_].steps[step_].action == Action::kWait) {
      if (!collect()) return failed_ != nullptr ? State::kFailed : state;
      if (at_end) return State::kFinished;
    }
    state = State::kMoved;
    const PlanStep& step = plan_.phases[phase_].steps[step_];
    if (step.action >= Action::kCopy) {
      const size_t itemsize = std::max<size_t>(plan_.reducer.itemsize, 1);
      const size_t piece =
          std::min(step.slices[0].nbytes - computed_bytes_, kPieceBytes / itemsize * itemsize);
      if (piece > 0) compute(step, piece);
      effort += piece;
      computed_bytes_ += piece;
      if (computed_bytes_ < step.slices[0].nbytes) continue;
    } else if (step.action != Action::kWait) {
      transfer(step);
    }
    effort += 1024;
    next_step();
  }
  return state;
}

bool PlanRun::wind_down() {
  bool quiet = true;
  for (Transfer& transfer : transfers_) {
    if (!transfer.finished() && !p2p_.withdraw(transfer, Outcome::kCancelled)) quiet = false;
    collective_.peer_may_write |= transfer.peer_may_write;
  }
  // NOLINTNEXTLINE(bugprone-unused-return-value): it must never be freed
  if (quiet && collective_.peer_may_write) (void)scratch_.release();
  return quiet;
}

SureVector<int> PlanRun::awaited() const {
  SureVector<int> peers;
  for (const Transfer& transfer : transfers_) {
    const int peer = transfer.address.peer;
    if (!transfer.finished() && std::ranges::find(peers, peer) == peers.end()) {
      peers.push_back(peer);
    }
  }
  return peers;
}

}  // namespace tw
