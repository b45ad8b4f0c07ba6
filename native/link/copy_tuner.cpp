#include "link/copy_tuner.hpp"

#include <bit>

#include "os/clock.hpp"

namespace tw {
namespace {

constexpr size_t kLargest = 3;
constexpr size_t kStrided = 4;
constexpr int64_t kRuledOut = 400;

// Below 128 KiB, 1 MiB and 8 MiB, or larger.
size_t kind_of(const Layout& data) {
  return std::min<size_t>((std::bit_width(data.nbytes() >> 17) + 2) / 3, kLargest);
}

}  // namespace

// Stores around the cache have effects that no timing here shows. Their cost counts as so many
// `quarters` of itself.
template <class Copy>
void CopyTuner::timed(size_t kind, size_t nbytes, int64_t quarters, Copy copy) {
  const Choice choice = choosers_[kind].next();
  const auto loop = static_cast<CopyLoop>(choice.way);
  const int64_t began = choice.is_timed ? now_ns() : 0;
  copy(loop);
  if (!choice.is_timed) return;
  int64_t cost = (now_ns() - began) * 65536 / static_cast<int64_t>(nbytes);
  if (loop == CopyLoop::kAroundCache) cost = cost * quarters / 4;
  choosers_[kind].note(choice.way, cost);
}

void CopyTuner::gather_tuned(const Layout& data, size_t offset, char* to, size_t nbytes) {
  const char* run = data.run_at(offset, nbytes);
  constexpr int64_t kSlowsTheReader = 6;
  timed(run != nullptr ? kind_of(data) : kStrided, nbytes, kSlowsTheReader, [&](CopyLoop loop) {
    if (run != nullptr) {
      copy_large(to, run, nbytes, loop);
    } else if (loop == CopyLoop::kPlain) {
      data.gather(offset, to, nbytes);
    } else {
      std::array<char, 16384> relay;
      for (size_t done = 0; done < nbytes; done += relay.size()) {
        const size_t part = std::min(relay.size(), nbytes - done);
        data.gather(offset + done, relay.data(), part);
        copy_bytes(to + done, relay.data(), part, loop);
      }
    }
  });
}

void CopyTuner::scatter_tuned(const Layout& data, size_t offset, const char* from, size_t nbytes) {
  char* run = data.run_at(offset, nbytes);
  if (run == nullptr) return data.scatter(offset, from, nbytes);
  // What fits in a cache should be there for the caller. What does not would only evict the rest.
  const bool fits = kind_of(data) < kLargest;
  timed(kind_of(data), nbytes, fits ? kRuledOut : 3, [&](CopyLoop loop) {
    // After `rep movsb` from a distant core, the refill has cost half as much again.
    const bool is_ruled_out =
        fits && (loop == CopyLoop::kAroundCache || (keeps_source_ && loop == CopyLoop::kString));
    copy_large(run, from, nbytes, is_ruled_out ? CopyLoop::kPlain : loop);
  });
}

void CopyTuner::copy_between(const Layout& to, size_t to_offset, const Layout& from,
                             size_t from_offset, size_t nbytes) {
  const char* run = nbytes > 0 ? from.run_at(from_offset, nbytes) : nullptr;
  if (run == nullptr) return tw::copy_between(to, to_offset, from, from_offset, nbytes);
  if (run != to.run_at(to_offset, nbytes)) scatter(to, to_offset, run, nbytes);
}

}  // namespace tw
