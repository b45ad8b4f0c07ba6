#include "data/segment.hpp"

#include <sys/random.h>
#include <sys/resource.h>

#include "data/bytes.hpp"

namespace tw {
namespace {

size_t page_bytes() { return static_cast<size_t>(getpagesize()); }

// From the kernel each time, since a forked child would repeat a generator's numbers.
uint64_t random_id() {
  uint64_t id = 0;
  while (getrandom(&id, sizeof id, 0) < 0) {
    if (errno != EINTR) throw_errno("getrandom");
  }
  return id;
}

}  // namespace

Descriptor Segment::create_memory(size_t nbytes) {
  return create_shared_memory("tensorwire-array", nbytes + page_bytes());
}

Mapping Segment::private_memory(size_t nbytes) { return Mapping::anonymous(nbytes + page_bytes()); }

Segment::Segment(Mapping mapping, Origin origin)
    : mapping_(std::move(mapping)), size_(mapping_.size() - page_bytes()), origin_(origin) {
  require(mapping_.size() > page_bytes() && size_ % page_bytes() == 0, "pages have no trailer");
  if (origin == Origin::kHere) trailer().id = random_id();
  id_ = trailer().id;
}

Segment::~Segment() {
  if (memory_) --descriptors_;
}

void Segment::keep_descriptor(Descriptor memory) {
  memory_ = std::move(memory);
  if (memory_) ++descriptors_;
}

// Arrays get a quarter of the process's descriptors, so that holding many starves nothing else.
int64_t Segment::spare_descriptors() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<int64_t>(limit.rlim_cur / 4) - descriptors_;
}

}  // namespace tw
