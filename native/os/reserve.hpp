// Any allocation can fail, and work that has been accepted must be seen through all the same. So
// address space is set aside beforehand: accepting work takes a `Reservation`, which may fail and
// then changes nothing, and the work's bookkeeping allocates `surely`, which cannot fail.
//
// The reserve is touched only while the heap refuses. One serves the process, under its own mutex.
#pragma once

#include <atomic>
#include <cstddef>
#include <mutex>
#include <new>

namespace tw {

class Reserve {
 public:
  // These two serve an allocation that the heap has refused. `lend` throws std::bad_alloc rather
  // than touch what is reserved.
  static void* lend(size_t nbytes);
  static void* spend(size_t nbytes) noexcept;
  static bool is_in_use() { return in_use_.load(std::memory_order_relaxed); }
  // False if the block is not from here.
  static bool take_back(void* block, size_t nbytes) noexcept;

  // Whether all that is reserved is there, if need be after mapping more.
  static bool is_whole() { return !falls_short_.load(std::memory_order_relaxed) || make_whole(); }
  // Makes up for what has been lent or spent, if there is memory again.
  static void replenish() {
    if (is_in_use()) make_whole();
  }
  static std::mutex& mutex();  // held across a fork

 private:
  friend class Reservation;
  class State;

  static State& state();
  static bool make_whole() noexcept;

  static inline std::atomic<bool> in_use_ = false;
  static inline std::atomic<bool> falls_short_ = false;
};

class Reservation {
 public:
  // These two throw std::bad_alloc, but never when they shrink it.
  explicit Reservation(size_t nbytes) {
    if (nbytes > 0) resize(nbytes);
  }
  void resize(size_t nbytes);
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;
  ~Reservation() {  // NOLINT(bugprone-exception-escape)
    if (nbytes_ > 0) resize(0);
  }

 private:
  size_t nbytes_ = 0;
};

// Throwing needs thread-local storage, which glibc allocates at its first use, and aborts the
// process if it cannot. Call this in each thread while there is still memory.
void prepare_thread_to_throw();

// Runs `step`, and returns false if that found no memory.
template <class Step>
bool try_allocating(Step step) {
  try {
    step();
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

// How an allocation ends that the heap refuses.
enum class Need : bool { kMayFail, kSure };

template <Need kNeed>
void* allocate(size_t nbytes) {
  if (void* block = operator new(nbytes, std::nothrow)) [[likely]] {
    return block;
  }
  return kNeed == Need::kSure ? Reserve::spend(nbytes) : Reserve::lend(nbytes);
}

inline void deallocate(void* block, size_t nbytes) noexcept {
  if (!Reserve::is_in_use() || !Reserve::take_back(block, nbytes)) operator delete(block);
}

// A base for what a link must be able to store during a shortage, to get at the frames behind it.
struct BorrowsFromReserve {
  static void* operator new(size_t nbytes) { return allocate<Need::kMayFail>(nbytes); }
  static void operator delete(void* block, size_t nbytes) { deallocate(block, nbytes); }
};

}  // namespace tw
