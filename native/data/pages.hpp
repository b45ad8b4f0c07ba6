// Memory that other ranks on the host can map: what `tw.empty` returns, and what a hand-off brings.
// It is a lease on a segment, and counts as one of its holders. No two leases share an address, and
// when one ends its segment goes to the recycler, still mapped.
// One process-wide mutex guards the list of all leases. No other lock is taken under it.
#pragma once

#include <cstdint>

#include "data/memory.hpp"
#include "data/segment.hpp"

namespace tw {

class Pages final : public Memory {
  enum class Use : bool { kLease, kView };

 public:
  // These throw std::bad_alloc or std::system_error, and Malformed for what is no segment.
  static std::shared_ptr<Pages> create(size_t nbytes);
  // These two lease a peer's pages, which are safe from reuse only if the peer held them until
  // afterwards. The second is null unless they are mapped here and idle.
  static std::shared_ptr<Pages> adopt(Descriptor memory);
  static std::shared_ptr<Pages> adopt_idle(uint64_t id);
  // For reading a peer's pages while it holds them. This is no lease: it keeps no descriptor, and
  // `containing` does not find it.
  static std::shared_ptr<Pages> view(const Descriptor& memory);
  // A lease whose hold the peer has added already. It keeps no descriptor, and is not recycled.
  static std::shared_ptr<Pages> take_over(const Descriptor& memory);
  // New memory that nobody holds, for an owner that reuses it by itself. It is private if there is
  // no descriptor to spare. Throws only std::bad_alloc.
  static std::unique_ptr<Segment> create_unleased(size_t size);

  Pages(std::shared_ptr<Segment> segment, Use use)
      : Memory(segment->data(), segment->size()), segment_(std::move(segment)), use_(use) {}
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages() override;

  // Whether this process has any, which spares most sends the search.
  static bool any() { return count_.load(std::memory_order_relaxed) > 0; }
  static std::shared_ptr<Pages> containing(const char* address);

  // Names the memory, in every process. Other leases, at once or later, may have the same.
  uint64_t id() const { return segment_->id(); }
  // -1 if there was no descriptor to spare. Such pages are copied like any other memory.
  int fd() const { return segment_->fd(); }
  // Expires when the memory is unmapped here, which may be long after this lease has ended.
  std::weak_ptr<const Segment> segment() const { return segment_; }

 private:
  static std::shared_ptr<Pages> lease(std::shared_ptr<Segment> held);

  static inline std::atomic<size_t> count_ = 0;

  std::shared_ptr<Segment> segment_;
  Use use_;
};

}  // namespace tw
