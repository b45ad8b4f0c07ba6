// Memory that other ranks on the host can map: what `tw.empty` returns, and what a hand-off brings.
// The kernel frees it when the last process drops its mapping and descriptor, or dies.
// One process-wide mutex guards the list of all pages.
#pragma once

#include <cstdint>

#include "data/memory.hpp"

namespace tw {

class Pages final : public Memory {
 public:
  // These throw std::bad_alloc or std::system_error.
  static std::shared_ptr<Pages> create(size_t nbytes);
  static std::shared_ptr<Pages> adopt(Descriptor memory);
  // For reading a peer's pages only: it keeps no descriptor, and `containing` does not find it.
  static std::shared_ptr<Pages> view(const Descriptor& memory);
  ~Pages() override;

  // Whether this process has any, which spares most sends the search.
  static bool any() { return count_.load(std::memory_order_relaxed) > 0; }
  static std::shared_ptr<Pages> containing(const char* address);
  static std::mutex& mutex();  // held across a fork

  // Never reused within a process.
  uint64_t id() const { return id_; }
  // -1 if there was no descriptor to spare. Such pages are copied like any other memory.
  int fd() const { return memory_.get(); }

 private:
  explicit Pages(Mapping mapping) : Memory(std::move(mapping)) {}
  static std::shared_ptr<Pages> enlist(Mapping mapping, Descriptor memory);

  static inline std::atomic<size_t> count_ = 0;

  Descriptor memory_;
  uint64_t id_ = 0;
};

}  // namespace tw
