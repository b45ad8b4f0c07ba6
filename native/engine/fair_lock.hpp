// A mutex that a polling thread can hold for as long as nobody else wants it.
#pragma once

#include <sched.h>

#include <atomic>
#include <mutex>

#include "os/clock.hpp"

namespace tw {

class FairLock {
 public:
  void lock() {
    if (!mutex_.try_lock()) [[unlikely]] {
      contend();
    }
  }
  void unlock() { mutex_.unlock(); }

  // Call while holding it, between pieces of work.
  void let_others_in() {
    if (contenders_.load(std::memory_order_relaxed) == 0) return;
    const unsigned turn = turns_.load(std::memory_order_relaxed);
    unlock();
    while (contenders_.load() > 0 && turns_.load() == turn) sched_yield();
    lock();
  }
  // In a forked child the contenders no longer exist.
  void unlock_after_fork() {
    contenders_ = 0;
    unlock();
  }

 private:
  void contend() {
    constexpr int kSpins = 100;
    ++contenders_;
    int spins = 0;
    for (; spins < kSpins && !mutex_.try_lock(); ++spins) cpu_relax();
    if (spins == kSpins) mutex_.lock();
    ++turns_;
    --contenders_;
  }

  std::mutex mutex_;
  std::atomic<int> contenders_ = 0;
  std::atomic<unsigned> turns_ = 0;
};

}  // namespace tw
