#include "data/recycler.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <bit>

#include "os/clock.hpp"

namespace tw {
namespace {

// Eight sizes for each doubling, so that messages of similar size share blocks.
size_t size_class(size_t nbytes) {
  const size_t step = std::max(std::bit_floor(nbytes) / 8, static_cast<size_t>(getpagesize()));
  return (std::max<size_t>(nbytes, 1) + step - 1) / step * step;
}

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
  explicit Block(Mapping mapping) : Memory(std::move(mapping)) {}
  ~Block() override { instance().keep(std::move(mapping_)); }
};

Recycler& Recycler::instance() {
  // Never destroyed: arrays may outlive static destructors.
  static auto* const kRecycler = new Recycler;
  return *kRecycler;
}

std::shared_ptr<Memory> Recycler::allocate(size_t nbytes) {
  const size_t size = size_class(nbytes);
  std::unique_lock lock(mutex_);
  const auto larger = spares_.upper_bound(size);
  if (larger == spares_.begin() || std::prev(larger)->first != size) {
    share_bytes_ = share_of_address_space();
    lock.unlock();
    return making_room([size] { return std::make_shared<Block>(Mapping::anonymous(size)); });
  }
  kept_bytes_ -= size;
  auto newest = spares_.extract(std::prev(larger));
  lock.unlock();
  return std::allocate_shared<Block>(Allocator<Block, Need::kMayFail>(),
                                     std::move(newest.mapped().mapping));
}

void Recycler::keep(Mapping mapping) noexcept {
  const std::scoped_lock lock(mutex_);
  const size_t size = mapping.size();
  if (engines_ == 0 || kept_bytes_ + size > std::min(limit_bytes_, share_bytes_)) return;
  const auto list = [&] { spares_.emplace(size, Spare{std::move(mapping), period_}); };
  if (try_allocating(list)) kept_bytes_ += size;  // or else it is better freed
}

bool Recycler::free_all() {
  Spares unmapped_after_unlock;
  const std::scoped_lock lock(mutex_);
  unmapped_after_unlock = take_older_than(period_ + 1);
  return !unmapped_after_unlock.empty();
}

Recycler::Spares Recycler::take_older_than(uint64_t period) {
  Spares old;
  for (auto spare = spares_.begin(); spare != spares_.end();) {
    const auto current = spare++;
    if (current->second.kept_in_period >= period) continue;
    kept_bytes_ -= current->first;
    old.insert(spares_.extract(current));
  }
  return old;
}

void Recycler::attach(size_t limit_bytes) {
  const std::scoped_lock lock(mutex_);
  ++engines_;
  limit_bytes_ = limit_bytes;
}

void Recycler::detach() {
  Spares unmapped_after_unlock;
  const std::scoped_lock lock(mutex_);
  if (--engines_ == 0) unmapped_after_unlock = take_older_than(period_ + 1);
}

void Recycler::trim(int64_t now) {
  Spares unmapped_after_unlock;
  const std::scoped_lock lock(mutex_);
  share_bytes_ = share_of_address_space();
  if (kept_bytes_ > share_bytes_) {
    unmapped_after_unlock = take_older_than(period_ + 1);
  } else if (now - period_start_ >= kSecond) {
    period_start_ = now;
    unmapped_after_unlock = take_older_than(period_++);
  }
}

size_t Recycler::kept_bytes() {
  const std::scoped_lock lock(mutex_);
  return kept_bytes_;
}

}  // namespace tw
