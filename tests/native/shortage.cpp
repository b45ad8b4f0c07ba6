#include "shortage.hpp"

#include <sys/mman.h>
#include <sys/prctl.h>

#include <array>
#include <cerrno>
#include <string_view>

#include "dice.hpp"
#include "os/reserve.hpp"

namespace tw::test {
namespace {

constexpr size_t kDroughtBlockBytes = size_t{1} << 20;

thread_local int own_odds = 0;
thread_local Dice shortage_dice(0);
std::atomic<bool> in_drought = false;

bool is_progress_thread() {
  std::array<char, 16> name{};
  prctl(PR_GET_NAME, name.data());
  return std::string_view(name.data()) == "tensorwire";
}

bool is_refused() {
  const int odds = Shortage::odds_for_progress_threads > 0 && is_progress_thread()
                       ? Shortage::odds_for_progress_threads.load()
                       : own_odds;
  if (odds == 0 || !shortage_dice.one_in(odds)) return false;
  ++Shortage::failures;
  return true;
}

}  // namespace

Shortage::Shortage(int odds, uint64_t seed) : odds_before_(std::exchange(own_odds, odds)) {
  if (seed != 0) shortage_dice = Dice(seed);
}

Shortage::~Shortage() { own_odds = odds_before_; }

Drought::Drought() {
  in_drought = true;
  while (Reserve::is_whole()) blocks_.push_back(Reserve::spend(kDroughtBlockBytes));
}

Drought::~Drought() {
  in_drought = false;
  for (void* block : blocks_) deallocate(block, kDroughtBlockBytes);
}

extern "C" {

void* __real__Znwm(size_t nbytes);
void* __wrap__Znwm(size_t nbytes) {
  if (is_refused()) throw std::bad_alloc();
  return __real__Znwm(nbytes);
}

void* __real__ZnwmRKSt9nothrow_t(size_t nbytes, const std::nothrow_t& tag);
void* __wrap__ZnwmRKSt9nothrow_t(size_t nbytes, const std::nothrow_t& tag) {
  return is_refused() ? nullptr : __real__ZnwmRKSt9nothrow_t(nbytes, tag);
}

// Not as often as the heap, or with odds of 1 no loan would ever be made.
void* __real__ZN2tw7Reserve4lendEm(size_t nbytes);
void* __wrap__ZN2tw7Reserve4lendEm(size_t nbytes) {
  if (shortage_dice.one_in(2)) throw std::bad_alloc();
  return __real__ZN2tw7Reserve4lendEm(nbytes);
}

void* __real_mmap(void* at, size_t nbytes, int protection, int flags, int fd, off_t offset);
void* __wrap_mmap(void* at, size_t nbytes, int protection, int flags, int fd, off_t offset) {
  const bool for_reserve = (flags & MAP_NORESERVE) != 0;
  if (!(for_reserve && in_drought) && !is_refused()) {
    return __real_mmap(at, nbytes, protection, flags, fd, offset);
  }
  errno = ENOMEM;
  return MAP_FAILED;
}

}  // extern "C"

}  // namespace tw::test
