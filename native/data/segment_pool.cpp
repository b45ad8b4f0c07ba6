#include "data/segment_pool.hpp"

#include <algorithm>

namespace tw {
namespace {

// This bounds the searches, and leaves the program descriptors that `select` can take.
constexpr size_t kMostIdle = 512;
constexpr int kWarmTries = 4;

}  // namespace

void SegmentPool::keep(List& list, size_t limit_bytes) {
  const size_t size = list.front().segment->size();
  if (size > limit_bytes) return;
  kept_bytes_ += size;
  idle_.splice(idle_.end(), list);
  while (kept_bytes_ > limit_bytes || idle_.size() > kMostIdle) evict_oldest(list);
}

// The newest are likeliest to be in a cache, and using them lets a surplus age out. If they are
// all held, a long queue has them, which frees the oldest first.
std::shared_ptr<Segment> SegmentPool::take_unheld(size_t size) {
  const auto suits = [size](const Idle& idle) {
    return idle.segment->size() == size && idle.segment->is_made_here();
  };
  auto tried = idle_.end();
  for (int tries = 0; tried != idle_.begin() && tries < kWarmTries;) {
    if (!suits(*--tried)) continue;
    if (tried->segment->hold_if_unheld()) return take(tried);
    ++tries;
  }
  for (auto idle = idle_.begin(); idle != tried; ++idle) {
    if (suits(*idle) && idle->segment->hold_if_unheld()) return take(idle);
  }
  return nullptr;
}

std::shared_ptr<Segment> SegmentPool::take_named(uint64_t id) {
  const auto found = std::find_if(idle_.rbegin(), idle_.rend(),
                                  [id](const Idle& idle) { return idle.segment->id() == id; });
  if (found == idle_.rend()) return nullptr;
  found->segment->hold();
  return take(std::prev(found.base()));
}

std::shared_ptr<Segment> SegmentPool::take(List::iterator idle) {
  std::shared_ptr<Segment> segment = std::move(idle->segment);
  idle_.erase(idle);
  kept_bytes_ -= segment->size();
  return segment;
}

void SegmentPool::evict_oldest(List& evicted) {
  kept_bytes_ -= idle_.front().segment->size();
  evicted.splice(evicted.end(), idle_, idle_.begin());
}

void SegmentPool::evict_older_than(uint64_t period, List& evicted) {
  while (!empty() && idle_.front().kept_in_period < period) evict_oldest(evicted);
}

}  // namespace tw
