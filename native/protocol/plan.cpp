#include "protocol/plan.hpp"

#include <stdexcept>

namespace tw {
namespace {

void check(bool condition, const char* fault) {
  if (!condition) throw std::invalid_argument(std::string("bad plan: ") + fault);
}

uint64_t folded_hash_of(ByteView text) {
  const uint64_t hash = hash_of(text);
  return hash ^ hash >> 32;
}

size_t slice_count(Action action) {
  switch (action) {
    case Action::kWait:
    case Action::kWaitNear: return 0;
    case Action::kCopy: return 2;
    case Action::kReduce: return 3;
    default: return 1;
  }
}

void check_step(Plan& plan, const Phase& phase, const PlanStep& step) {
  const Reducer& reducer = phase.reducer;
  const Action action = step.action;
  const bool sends = step.sends();
  const bool whole = step.moves_value() || plan.has_head;
  const bool computes = action == Action::kReduce || action == Action::kDivide;
  if (sends || step.receives()) {
    check(step.peer >= 0, "a peer is negative");
    plan.highest_peer = std::max(plan.highest_peer, step.peer);
  }
  check(!computes || (reducer.itemsize > 0 && step.slices[0].nbytes % reducer.itemsize == 0),
        "a reduction is not of whole elements");
  check(action != Action::kDivide || (reducer.divide != nullptr && step.peer > 0),
        "a division is not possible");
  for (size_t index = 0; index < slice_count(action); ++index) {
    const Slice& slice = step.slices[index];
    const size_t end = slice.offset + (phase.repeats - 1) * slice.stride + slice.nbytes;
    check(slice.nbytes == step.slices[0].nbytes, "a step's spans differ in size");
    if (slice.buffer == Slice::kScratch) {
      check(!step.moves_value() && end <= plan.scratch_bytes,
            "a span lies outside the scratch memory");
      continue;
    }
    const auto buffer = static_cast<size_t>(slice.buffer);
    check(buffer < plan.roles.size(), "there is no such buffer");
    check(action != Action::kBorrow, "only scratch memory can stand for what is borrowed");
    check(!plan.has_head || action < Action::kWait, "a payload of unknown size can only be moved");
    check(sends || index > 0 || plan.roles[buffer] != Role::kRead,
          "a step writes a buffer that is read");
    check(whole || plan.roles[buffer] != Role::kNew, "a new value can only be moved whole");
    if (!whole) plan.needed_bytes[buffer] = std::max(plan.needed_bytes[buffer], end);
  }
}

// A reader has one receipt for a post, so no fan-out has a peer twice.
void count_fan_outs(std::vector<PlanStep>& steps) {
  for (size_t index = steps.size(); index-- > 0;) {
    PlanStep& step = steps[index];
    const PlanStep* next = index + 1 < steps.size() ? &steps[index + 1] : nullptr;
    const bool repeats = next != nullptr && step.sends() && next->action == step.action &&
                         next->slices[0] == step.slices[0];
    const std::span<const PlanStep> alike(next, repeats ? next->fan_out : 0);
    if (std::ranges::count(alike, step.peer, &PlanStep::peer) == 0) {
      step.fan_out = static_cast<uint32_t>(alike.size()) + 1;
    }
  }
}

bool is_one_meeting(const Plan& plan) {
  if (!plan.roles.empty() || plan.phases.size() != 1 || plan.phases[0].repeats != 1) return false;
  const std::vector<PlanStep>& steps = plan.phases[0].steps;
  const size_t peers = steps[0].fan_out;
  if (steps[0].action != Action::kSend || steps.size() != 2 * peers) return false;
  for (size_t index = 0; index < peers; ++index) {
    const PlanStep& receive = steps[peers + index];
    if (receive.action != Action::kReceive || receive.peer != steps[index].peer) return false;
  }
  return plan.scratch_bytes == 0;
}

bool moves_data_both_ways(const Plan& plan, int peer) {
  bool sends = false;
  bool receives = false;
  for (const Phase& phase : plan.phases) {
    for (const PlanStep& step : phase.steps) {
      if (step.peer != peer || (!step.moves_value() && step.slices[0].nbytes == 0)) continue;
      sends |= step.sends();
      receives |= step.receives();
    }
  }
  return sends && receives;
}

}  // namespace

Plan::Plan(std::string call, std::string roles, std::vector<Phase> phases, size_t scratch_bytes,
           Reducer reducer, std::string contents)
    : call(std::make_shared<const std::string>(std::move(call))),
      call_hash(folded_hash_of(*this->call)),
      contents(std::move(contents)),
      roles(std::move(roles)),
      phases(std::move(phases)),
      scratch_bytes(scratch_bytes),
      reducer(reducer),
      needed_bytes(this->roles.size()) {
  check(
      this->roles.find_first_not_of({Role::kRead, Role::kWritten, Role::kNew}) == std::string::npos,
      "unknown role");
  std::erase_if(this->phases,
                [](const Phase& phase) { return phase.repeats == 0 || phase.steps.empty(); });
  new_values = static_cast<size_t>(std::ranges::count(this->roles, Role::kNew));
  has_head =
      !this->phases.empty() && std::ranges::any_of(this->phases[0].steps, &PlanStep::moves_head);
  for (Phase& phase : this->phases) {
    if (phase.reducer.itemsize == 0) phase.reducer = reducer;
    for (const PlanStep& step : phase.steps) {
      check_step(*this, phase, step);
      phase.stride = std::max(phase.stride, step.slices[0].stride);
    }
    check(phase.repeats != Phase::kWholePayload ||
              (has_head && phase.stride > 0 && &phase != this->phases.data()),
          "a phase never ends");
    count_fan_outs(phase.steps);
  }
  is_meeting = is_one_meeting(*this);
  is_two_way = {moves_data_both_ways(*this, 0), moves_data_both_ways(*this, 1)};
}

}  // namespace tw
