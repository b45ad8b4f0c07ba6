#include "data/pages.hpp"

#include <pthread.h>
#include <sys/sysinfo.h>

#include "data/recycler.hpp"

namespace tw {
namespace {

struct Registry {
  struct Lease {
    std::weak_ptr<Pages> pages;
    Segment* segment;
  };

  Registry();

  std::mutex mutex;
  std::map<const char*, Lease> by_address;
};

Registry& registry = *new Registry;  // never destroyed: arrays may outlive static destructors

// A child has its parent's arrays, so it is a holder too, from before the parent can drop them.
void before_fork() {
  registry.mutex.lock();
  for (const auto& [address, lease] : registry.by_address) lease.segment->hold();
}

void after_fork() { registry.mutex.unlock(); }

// At load, since arrays may come before any engine. It also makes this the last lock of a fork.
Registry::Registry() { pthread_atfork(before_fork, after_fork, after_fork); }

// Shared memory escapes the kernel's overcommit check, and would fail only when touched.
bool exceeds_machine(size_t nbytes) {
  struct sysinfo machine{};
  return sysinfo(&machine) == 0 && nbytes / machine.mem_unit > machine.totalram + machine.totalswap;
}

// Empty if the process has no descriptor left.
Descriptor try_creating_memory(size_t nbytes) {
  do {
    try {
      return Segment::create_memory(nbytes);
    } catch (const std::system_error& error) {
      if (error.code() != std::errc::too_many_files_open) throw;
    }
  } while (Recycler::instance().free_segments(INT64_MAX));
  return {};
}

std::shared_ptr<Segment> map_segment(const Descriptor& memory, Segment::Origin origin) {
  return Recycler::instance().making_room(
      [&] { return std::make_shared<Segment>(Mapping::shared(memory), origin); });
}

std::shared_ptr<Segment> map_and_hold(Descriptor memory, Segment::Origin origin) {
  std::shared_ptr<Segment> segment = map_segment(memory, origin);
  if (const int64_t spare = Segment::spare_descriptors(); spare <= 0) {
    Recycler::instance().free_segments(1 - spare);
  }
  if (Segment::spare_descriptors() > 0) segment->keep_descriptor(std::move(memory));
  segment->hold();
  return segment;
}

}  // namespace

std::shared_ptr<Pages> Pages::create(size_t nbytes) {
  const size_t size = Recycler::size_class(nbytes);
  if (auto idle = Recycler::instance().take_unheld_segment(size)) return lease(std::move(idle));
  if (exceeds_machine(nbytes)) throw std::bad_alloc();
  if (Descriptor memory = try_creating_memory(size)) {
    return lease(map_and_hold(std::move(memory), Segment::Origin::kHere));
  }
  auto segment = std::make_shared<Segment>(Segment::private_memory(size), Segment::Origin::kHere);
  segment->hold();
  return lease(std::move(segment));
}

std::shared_ptr<Pages> Pages::adopt(Descriptor memory) {
  return lease(map_and_hold(std::move(memory), Segment::Origin::kPeer));
}

std::shared_ptr<Pages> Pages::adopt_idle(uint64_t id) {
  std::shared_ptr<Segment> idle = Recycler::instance().take_segment(id);
  return idle ? lease(std::move(idle)) : nullptr;
}

std::shared_ptr<Pages> Pages::view(const Descriptor& memory) {
  return std::make_shared<Pages>(map_segment(memory, Segment::Origin::kPeer), Use::kView);
}

std::shared_ptr<Pages> Pages::take_over(const Descriptor& memory) {
  return lease(map_segment(memory, Segment::Origin::kPeer));
}

std::unique_ptr<Segment> Pages::create_unleased(size_t size) {
  if (exceeds_machine(size)) throw std::bad_alloc();
  if (const int64_t spare = Segment::spare_descriptors(); spare <= 0) {
    Recycler::instance().free_segments(1 - spare);
  }
  return Recycler::instance().making_room([size] {
    Descriptor memory;
    try {
      if (Segment::spare_descriptors() > 0) memory = try_creating_memory(size);
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): private memory will do
    }
    auto segment = std::make_unique<Segment>(
        memory ? Mapping::shared_aligned(memory) : Segment::private_memory(size),
        Segment::Origin::kHere);
    segment->keep_descriptor(std::move(memory));
    return segment;
  });
}

// A failure may leave the hold behind, which only keeps the memory from being reused.
std::shared_ptr<Pages> Pages::lease(std::shared_ptr<Segment> held) {
  auto pages = std::make_shared<Pages>(std::move(held), Use::kLease);
  const std::scoped_lock lock(registry.mutex);
  registry.by_address.emplace(pages->data(), Registry::Lease{pages, pages->segment_.get()});
  count_.store(registry.by_address.size(), std::memory_order_relaxed);
  return pages;
}

Pages::~Pages() {
  if (use_ == Use::kView) return;
  {
    const std::scoped_lock lock(registry.mutex);
    registry.by_address.erase(data());
    count_.store(registry.by_address.size(), std::memory_order_relaxed);
  }
  segment_->let_go();
  if (fd() >= 0) Recycler::instance().keep_segment(std::move(segment_));
}

std::shared_ptr<Pages> Pages::containing(const char* address) {
  std::shared_ptr<Pages> below;  // dropped after the unlock, since the destructor locks too
  const std::scoped_lock lock(registry.mutex);
  const auto after = registry.by_address.upper_bound(address);
  if (after != registry.by_address.begin()) below = std::prev(after)->second.pages.lock();
  return below && address < below->data() + below->size() ? below : nullptr;
}

}  // namespace tw
