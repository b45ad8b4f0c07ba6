#include "data/pages.hpp"

#include <sys/resource.h>
#include <sys/sysinfo.h>

#include <algorithm>

#include "data/recycler.hpp"

namespace tw {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<const char*, std::weak_ptr<Pages>> by_address;
  size_t descriptors = 0;
  uint64_t last_id = 0;
};

Registry& registry = *new Registry;  // never destroyed: arrays may outlive static destructors

// Arrays get a quarter of the process's descriptors, so that holding many starves nothing else.
size_t descriptor_allowance() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur / 4;
}

// Shared memory escapes the kernel's overcommit check, and would fail only when touched.
bool exceeds_machine(size_t nbytes) {
  struct sysinfo machine{};
  return sysinfo(&machine) == 0 && nbytes / machine.mem_unit > machine.totalram + machine.totalswap;
}

}  // namespace

std::shared_ptr<Pages> Pages::create(size_t nbytes) {
  nbytes = std::max<size_t>(nbytes, 1);
  if (exceeds_machine(nbytes)) throw std::bad_alloc();
  try {
    return adopt(create_shared_memory("tensorwire-array", nbytes));
  } catch (const std::system_error& error) {
    if (error.code() != std::errc::too_many_files_open) throw;
    return enlist(Mapping::anonymous(nbytes), {});
  }
}

std::shared_ptr<Pages> Pages::adopt(Descriptor memory) {
  Mapping mapping = Recycler::instance().making_room([&] { return Mapping::shared(memory); });
  return enlist(std::move(mapping), std::move(memory));
}

std::shared_ptr<Pages> Pages::view(const Descriptor& memory) {
  return std::shared_ptr<Pages>(new Pages(Mapping::shared(memory)));
}

std::shared_ptr<Pages> Pages::enlist(Mapping mapping, Descriptor memory) {
  const size_t allowance = descriptor_allowance();
  std::shared_ptr<Pages> pages(new Pages(std::move(mapping)));
  const std::scoped_lock lock(mutex());
  if (registry.descriptors < allowance) pages->memory_ = std::move(memory);
  if (pages->memory_) ++registry.descriptors;
  pages->id_ = ++registry.last_id;
  registry.by_address[pages->data()] = pages;
  count_ = registry.by_address.size();
  return pages;
}

Pages::~Pages() {
  const std::scoped_lock lock(mutex());
  if (memory_) --registry.descriptors;
  registry.by_address.erase(data());
  count_ = registry.by_address.size();
}

std::mutex& Pages::mutex() { return registry.mutex; }

std::shared_ptr<Pages> Pages::containing(const char* address) {
  std::shared_ptr<Pages> below;  // dropped after the unlock, since the destructor locks too
  const std::scoped_lock lock(mutex());
  const auto after = registry.by_address.upper_bound(address);
  if (after != registry.by_address.begin()) below = std::prev(after)->second.lock();
  return below && address < below->data() + below->size() ? below : nullptr;
}

}  // namespace tw
