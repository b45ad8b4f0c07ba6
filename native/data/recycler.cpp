#include "data/recycler.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <bit>

#include "os/clock.hpp"

namespace tw {
namespace {

// The program cannot ask for what we keep, so where it may map only so much we keep little.
size_t share_of_address_space() {
  constexpr size_t kShares = 32;
  size_t share = SIZE_MAX;
  for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) == 0) share = std::min<size_t>(share, limit.rlim_cur / kShares);
  }
  return share;
}

}  // namespace

class Recycler::Block final : public Memory {
 public:
  explicit Block(Mapping mapping)
      : Memory(mapping.data(), mapping.size()), mapping_(std::move(mapping)) {}
  ~Block() override { instance().keep(std::move(mapping_)); }

 private:
  Mapping mapping_;
};

Recycler& Recycler::instance() {
  // Never destroyed: arrays may outlive static destructors.
  static auto* const kRecycler = new Recycler;
  return *kRecycler;
}

size_t Recycler::size_class(size_t nbytes) {
  const size_t step = std::max(std::bit_floor(nbytes) / 8, static_cast<size_t>(getpagesize()));
  return (std::max<size_t>(nbytes, 1) + step - 1) / step * step;
}

void Recycler::note_address_space() {
  const size_t share = share_of_address_space();
  const std::scoped_lock lock(mutex_);
  share_bytes_ = share;
}

std::shared_ptr<Memory> Recycler::allocate(size_t nbytes) {
  const size_t size = size_class(nbytes);
  std::unique_lock lock(mutex_);
  const auto larger = spares_.upper_bound(size);
  if (larger == spares_.begin() || std::prev(larger)->first != size) {
    lock.unlock();
    return making_room([size] { return std::make_shared<Block>(Mapping::anonymous(size)); });
  }
  spare_bytes_ -= size;
  auto newest = spares_.extract(std::prev(larger));
  lock.unlock();
  return std::allocate_shared<Block>(Allocator<Block, Need::kMayFail>(),
                                     std::move(newest.mapped().mapping));
}

void Recycler::keep(Mapping mapping) noexcept {
  const std::scoped_lock lock(mutex_);
  const size_t size = mapping.size();
  if (total_bytes() + size > limit()) return;
  const auto list = [&] { spares_.emplace(size, Spare{std::move(mapping), period_}); };
  if (try_allocating(list)) spare_bytes_ += size;  // or else it is better freed
}

// Segments come before blocks: a hand-off sets aside a block of its size, and never touches it.
void Recycler::keep_segment(std::shared_ptr<Segment> segment) noexcept {
  Evicted evicted;
  if (!try_allocating([&] { evicted.segments.push_back({std::move(segment), 0}); })) return;
  const std::scoped_lock lock(mutex_);
  evicted.segments.front().kept_in_period = period_;
  segments_.keep(evicted.segments, limit());
  while (total_bytes() > limit() && !spares_.empty()) evict(std::prev(spares_.end()), evicted);
}

std::shared_ptr<Segment> Recycler::take_unheld_segment(size_t size) {
  const std::scoped_lock lock(mutex_);
  return segments_.take_unheld(size);
}

std::shared_ptr<Segment> Recycler::take_segment(uint64_t id) {
  const std::scoped_lock lock(mutex_);
  return segments_.take_named(id);
}

bool Recycler::free_segments(int64_t count) {
  Evicted evicted;
  const std::scoped_lock lock(mutex_);
  for (; count > 0 && !segments_.empty(); --count) segments_.evict_oldest(evicted.segments);
  return !evicted.segments.empty();
}

bool Recycler::free_all() {
  Evicted evicted;
  const std::scoped_lock lock(mutex_);
  evict_older_than(period_ + 1, evicted);
  return !evicted.spares.empty() || !evicted.segments.empty();
}

void Recycler::evict(Spares::iterator spare, Evicted& evicted) {
  spare_bytes_ -= spare->first;
  evicted.spares.insert(spares_.extract(spare));
}

void Recycler::evict_older_than(uint64_t period, Evicted& evicted) {
  for (auto spare = spares_.begin(); spare != spares_.end();) {
    const auto current = spare++;
    if (current->second.kept_in_period < period) evict(current, evicted);
  }
  segments_.evict_older_than(period, evicted.segments);
}

void Recycler::attach(size_t limit_bytes) {
  const std::scoped_lock lock(mutex_);
  ++engines_;
  limit_bytes_ = limit_bytes;
}

void Recycler::detach() {
  Evicted evicted;
  const std::scoped_lock lock(mutex_);
  if (--engines_ == 0) evict_older_than(period_ + 1, evicted);
}

void Recycler::trim(int64_t now) {
  free_segments(-Segment::spare_descriptors());
  note_address_space();
  Evicted evicted;
  const std::scoped_lock lock(mutex_);
  if (total_bytes() > share_bytes_) {
    evict_older_than(period_ + 1, evicted);
  } else if (now - period_start_ >= kSecond) {
    period_start_ = now;
    evict_older_than(period_++, evicted);
  }
}

size_t Recycler::kept_bytes() {
  const std::scoped_lock lock(mutex_);
  return total_bytes();
}

}  // namespace tw
