#include "binding/overlap.hpp"

#include "binding/footprint.hpp"

namespace tw {
namespace {

constexpr size_t kScratchAlignment = 64;

struct Bounds {
  const char* lowest;
  const char* highest;
  int buffer;
};
using SortedBounds = SmallVector<Bounds, 16>;

SortedBounds bounds_of(const Collective& collective, char role) {
  SortedBounds all;
  for (size_t buffer = 0; buffer < collective.buffers.size(); ++buffer) {
    if (collective.plan->roles[buffer] != role) continue;
    for (const Region& region : collective.buffers[buffer]->layout.regions()) {
      if (region.nbytes == 0) continue;
      all.push_back({region.lowest(), region.highest(), static_cast<int>(buffer)});
    }
  }
  std::ranges::sort(all, {}, &Bounds::lowest);
  return all;
}

bool any_meet(const SortedBounds& all) {
  const auto meet = [](const Bounds& low, const Bounds& high) { return high.lowest < low.highest; };
  return std::ranges::adjacent_find(all, meet) != all.end();
}

// The usual case, without sorting.
bool are_two_apart(const Collective& collective) {
  if (collective.buffers.size() != 2) return false;
  const std::span<const Region> one = collective.buffers[0]->layout.regions();
  const std::span<const Region> other = collective.buffers[1]->layout.regions();
  return one.size() == 1 && other.size() == 1 &&
         (one[0].highest() <= other[0].lowest() || other[0].highest() <= one[0].lowest());
}

void refuse_overlapping(const Plan& plan, std::span<PyObject* const> arrays) {
  std::vector<Footprint> footprints;
  for (size_t taken = 0; const char role : plan.roles) {
    if (role == Role::kNew) continue;
    PyObject* array = arrays[taken++];
    ArrayView view;
    if (role == Role::kWritten && view_array(array, false, view) && !view.on_device &&
        std::ranges::count(view.shape, 0) == 0) {
      std::ranges::move(Footprint::exactly(view), std::back_inserter(footprints));
    }
  }
  std::ranges::sort(footprints, {}, &Footprint::lowest);
  for (auto low = footprints.begin(); low != footprints.end(); ++low) {
    for (auto high = low + 1; high != footprints.end() && high->lowest < low->highest; ++high) {
      if (!low->overlaps(*high)) continue;
      raise(PyExc_ValueError, "the outputs of " + *plan.call +
                                  " overlap in memory; each rank's part needs an array of its own");
    }
  }
}

// Whether all that the two buffers share is this rank's own part, byte for byte.
bool is_in_place(const Collective& collective, const InPlace& own, const Bounds& input,
                 const Bounds& output) {
  if (input.buffer != own.input.buffer || output.buffer != own.output.buffer) return false;
  const auto is_dense = [&](const Bounds& bounds) {
    return collective.buffers[static_cast<size_t>(bounds.buffer)]->layout.contiguous();
  };
  const char* start = input.lowest + own.input.offset;
  return is_dense(input) && is_dense(output) && start == output.lowest + own.output.offset &&
         start == std::max(input.lowest, output.lowest) &&
         start + own.input.nbytes == std::min(input.highest, output.highest);
}

// The copy is a step of the plan, because an earlier collective may still be writing the input.
std::shared_ptr<const Plan> with_copies_of(const Plan& plan, std::span<const int> inputs) {
  std::vector<size_t> copy_at(plan.roles.size(), SIZE_MAX);
  size_t scratch_bytes = plan.scratch_bytes;
  Phase copying{.repeats = 1, .steps = {}};
  for (const int input : inputs) {
    const size_t nbytes = plan.needed_bytes[static_cast<size_t>(input)];
    const size_t offset = (scratch_bytes + kScratchAlignment - 1) & -kScratchAlignment;
    copy_at[static_cast<size_t>(input)] = offset;
    scratch_bytes = offset + nbytes;
    copying.steps.push_back(
        {Action::kCopy, 0, {Slice{Slice::kScratch, offset, nbytes}, Slice{input, 0, nbytes}}});
  }
  std::vector<Phase> phases = plan.phases;
  for (Phase& phase : phases) {
    for (PlanStep& step : phase.steps) {
      for (Slice& slice : step.slices) {
        if (slice.buffer == Slice::kScratch) continue;
        const size_t offset = copy_at[static_cast<size_t>(slice.buffer)];
        if (offset == SIZE_MAX) continue;
        slice.buffer = Slice::kScratch;
        slice.offset += offset;
      }
    }
  }
  phases.insert(phases.begin(), std::move(copying));
  return std::make_shared<const Plan>(*plan.call, plan.roles, std::move(phases), scratch_bytes,
                                      plan.reducer);
}

}  // namespace

void separate_buffers(Collective& collective, const InPlace& in_place,
                      std::span<PyObject* const> arrays) {
  if (are_two_apart(collective)) return;
  const Plan& plan = *collective.plan;
  const SortedBounds outputs = bounds_of(collective, Role::kWritten);
  if (outputs.empty()) return;
  if (any_meet(outputs)) refuse_overlapping(plan, arrays);
  // Bounds suffice here, since a needless copy does no harm.
  SmallVector<int, 16> endangered;
  const Bounds* first = outputs.begin();
  for (const Bounds& input : bounds_of(collective, Role::kRead)) {
    while (first != outputs.end() && first->highest <= input.lowest) ++first;
    for (const Bounds* output = first; output != outputs.end() && output->lowest < input.highest;
         ++output) {
      if (output->highest <= input.lowest || is_in_place(collective, in_place, input, *output)) {
        continue;
      }
      endangered.push_back(input.buffer);
      break;
    }
  }
  if (!endangered.empty()) collective.plan = with_copies_of(plan, endangered);
}

}  // namespace tw
