// Copy loops, for ranges that do not overlap. They have no state, so any thread may call them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace tw {

inline constexpr size_t kCacheLine = 64;

enum class CopyLoop : uint8_t {
  kPlain,
  kString,       // `rep movsb`, which may store a line without fetching it first
  kTwoRuns,      // for a source in another core's cache
  kPrefetching,  // for a destination in another core's cache
  kAroundCache,  // for a destination that will have left the cache before it is read
};
inline constexpr uint8_t kCopyLoops = 5;

// Of at least 2 KiB.
void copy_large(char* to, const char* from, size_t nbytes, CopyLoop loop);

template <size_t kWidth>
[[gnu::always_inline]] inline void copy_both_ends(void* to, const void* from, size_t nbytes) {
  std::memcpy(to, from, kWidth);
  std::memcpy(static_cast<char*>(to) + nbytes - kWidth,
              static_cast<const char*>(from) + nbytes - kWidth, kWidth);
}

// memcpy without the call where there are at most 32 bytes, as in most heads and descriptions.
[[gnu::always_inline]] inline void copy_few(void* to, const void* from, size_t nbytes) {
  if (nbytes < 4 || nbytes > 32) {
    std::memcpy(to, from, nbytes);
  } else if (nbytes < 8) {
    copy_both_ends<4>(to, from, nbytes);
  } else if (nbytes < 16) {
    copy_both_ends<8>(to, from, nbytes);
  } else {
    copy_both_ends<16>(to, from, nbytes);
  }
}

// memcpy, but with vector loops where the C library would use `rep movsb`, which is slow when
// the lines are in another core's cache or the two sides are aligned differently.
inline void copy_bytes(char* to, const char* from, size_t nbytes,
                       CopyLoop loop = CopyLoop::kPlain) {
  if (nbytes < 2048) {
    copy_few(to, from, nbytes);
  } else {
    copy_large(to, from, nbytes, loop);
  }
}

// Starts to fetch a line that this core is about to write.
inline void prefetch_for_writing(const char* line) {
#ifdef __x86_64__
  asm volatile("prefetchw %0" : : "m"(*line));  // the builtin would need -mprfchw
#else
  __builtin_prefetch(line, 1);
#endif
}

// The name of the routine that `copy_large` uses on this processor.
const char* copy_routine();

}  // namespace tw
