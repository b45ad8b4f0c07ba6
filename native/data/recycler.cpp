#include "data/recycler.hpp"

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
    lock.unlock();
    return std::make_shared<Block>(Mapping::anonymous(size));
  }
  kept_bytes_ -= size;
  auto newest = spares_.extract(std::prev(larger));
  lock.unlock();
  return std::make_shared<Block>(std::move(newest.mapped().mapping));
}

void Recycler::keep(Mapping mapping) {
  const std::scoped_lock lock(mutex_);
  const size_t size = mapping.size();
  if (engines_ == 0 || kept_bytes_ + size > limit_bytes_) return;
  kept_bytes_ += size;
  spares_.emplace(size, Spare{.mapping = std::move(mapping), .kept_in_period = period_});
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
  if (now - period_start_ < kSecond) return;
  period_start_ = now;
  unmapped_after_unlock = take_older_than(period_++);
}

size_t Recycler::kept_bytes() {
  const std::scoped_lock lock(mutex_);
  return kept_bytes_;
}

}  // namespace tw
