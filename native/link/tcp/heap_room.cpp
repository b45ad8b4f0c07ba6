#include "link/tcp/heap_room.hpp"

#include <atomic>
#include <cstdlib>

namespace tw {
namespace {

// A change of keys needs the most: room for a whole record, and some small blocks.
constexpr size_t kNeededBytes = size_t{48} << 10;
// Below the size that malloc maps by itself, so that freeing it leaves it in the heap.
constexpr size_t kSpareBytes = size_t{96} << 10;
constexpr size_t kStepBytes = size_t{8} << 10;

std::atomic<void*> spare = nullptr;

bool heap_has_room() {
  void* volatile block = std::malloc(kNeededBytes);  // volatile, or the compiler drops the pair
  const bool found = block != nullptr;
  std::free(block);
  return found;
}

}  // namespace

HeapRoom::HeapRoom() : found_(heap_has_room()) {
  if (found_) return;
  std::free(spare.exchange(nullptr));
  found_ = heap_has_room();
}

// Small blocks that were cut from the spare may stay in malloc's caches, and leave less of it.
HeapRoom::~HeapRoom() {
  for (size_t nbytes = kSpareBytes; nbytes >= kNeededBytes && spare == nullptr;
       nbytes -= kStepBytes) {
    if (void* block = std::malloc(nbytes)) std::free(spare.exchange(block));
  }
}

}  // namespace tw
