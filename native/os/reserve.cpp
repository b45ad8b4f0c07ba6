#include "os/reserve.hpp"

#include <algorithm>
#include <bit>
#include <exception>
#include <thread>

#include "os/mapping.hpp"

namespace tw {
namespace {

// Beyond what is reserved. Loans leave a part of it, so that they do not keep new work out.
constexpr size_t kSpareBytes = size_t{8} << 20;
constexpr size_t kNeverLentBytes = size_t{2} << 20;

size_t block_bytes(size_t nbytes) {
  return std::bit_ceil(std::max(nbytes, alignof(std::max_align_t)));
}

// Blocks of a power of two, cut from the front. Freed ones are listed by size.
struct Arena {
  Mapping mapping;
  size_t cut_bytes = 0;
  size_t blocks = 0;
  std::array<void*, 64> freed{};

  size_t room() const { return mapping.size() - cut_bytes; }
  bool holds(const char* block) const {
    return block >= mapping.data() && block < mapping.data() + mapping.size();
  }
  void* take(size_t nbytes, size_t leaving) {
    if (nbytes > mapping.size()) return nullptr;
    const size_t size = block_bytes(nbytes);
    void* block = freed[std::countr_zero(size)];
    if (block != nullptr) {
      freed[std::countr_zero(size)] = *static_cast<void**>(block);
    } else if (size + leaving <= room()) {
      block = mapping.data() + std::exchange(cut_bytes, cut_bytes + size);
    } else {
      return nullptr;
    }
    ++blocks;
    return block;
  }
  void give(void* block, size_t nbytes) {
    *static_cast<void**>(block) =
        std::exchange(freed[std::countr_zero(block_bytes(nbytes))], block);
    if (--blocks > 0) return;
    cut_bytes = 0;
    freed = {};
  }
};

}  // namespace

class Reserve::State {
 public:
  std::mutex mutex;
  size_t reserved_bytes = 0;

  void* take(size_t nbytes, size_t leaving) {
    void* block = current_->take(nbytes, leaving);
    publish();
    return block;
  }
  bool give(void* block, size_t nbytes) {
    auto* arena = std::ranges::find_if(
        arenas_, [&](const Arena& one) { return one.holds(static_cast<char*>(block)); });
    if (arena == arenas_.end()) return false;
    arena->give(block, nbytes);
    if (arena != current_ && arena->blocks == 0) *arena = {};
    publish();
    return true;
  }
  // Moves to an arena of the right size if it can. False if the reserve falls short.
  bool adjust() {
    const size_t wanted = reserved_bytes > 0 ? reserved_bytes + kSpareBytes : 0;
    if (current_->room() < wanted || current_->room() > 2 * wanted) move_to_new_arena(wanted);
    publish();
    return !falls_short_;
  }

 private:
  void move_to_new_arena(size_t nbytes) {
    auto* vacant = current_->blocks == 0 ? current_ : std::ranges::find(arenas_, 0, &Arena::blocks);
    if (vacant == arenas_.end()) return;
    Mapping mapping = Mapping::untouched(nbytes);
    if (mapping.size() != nbytes) return;
    vacant->mapping = std::move(mapping);
    current_ = vacant;
  }
  void publish() const {
    in_use_ = std::ranges::any_of(arenas_, [](const Arena& one) { return one.blocks > 0; });
    falls_short_ = current_->room() < reserved_bytes;
  }

  std::array<Arena, 32> arenas_;  // all but the current one only wait for their blocks
  Arena* current_ = arenas_.data();
};

Reserve::State& Reserve::state() {
  // Never destroyed: blocks may outlive static destructors.
  static auto* const kState = new State;
  return *kState;
}

std::mutex& Reserve::mutex() { return state().mutex; }

void* Reserve::lend(size_t nbytes) {
  const std::scoped_lock lock(mutex());
  void* block = state().take(nbytes, state().reserved_bytes + kNeverLentBytes);
  if (block == nullptr) throw std::bad_alloc();
  return block;
}

void* Reserve::spend(size_t nbytes) noexcept {
  for (;;) {
    {
      const std::scoped_lock lock(mutex());
      if (void* block = state().take(nbytes, 0)) return block;
    }
    // Only a reservation that was too small leads here. Waiting is then all that loses nothing.
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    if (void* block = operator new(nbytes, std::nothrow)) return block;
  }
}

bool Reserve::take_back(void* block, size_t nbytes) noexcept {
  const std::scoped_lock lock(mutex());
  return state().give(block, nbytes);
}

bool Reserve::make_whole() noexcept {
  const std::scoped_lock lock(mutex());
  return state().adjust();
}

void Reservation::resize(size_t nbytes) {
  if (nbytes == nbytes_) return;
  Reserve::State& state = Reserve::state();
  const std::scoped_lock lock(state.mutex);
  state.reserved_bytes += nbytes - nbytes_;
  if (!state.adjust() && nbytes > nbytes_) {
    state.reserved_bytes -= nbytes - nbytes_;
    state.adjust();
    throw std::bad_alloc();
  }
  nbytes_ = nbytes;
}

void prepare_thread_to_throw() {
  [[maybe_unused]] const volatile int kept_by_the_compiler = std::uncaught_exceptions();
}

}  // namespace tw
