// Copy loops, for ranges that do not overlap. They have no state, so any thread may call them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace tw {

inline constexpr size_t kCacheLine = 64;

// When the destination of a copy will be read.
enum class Reuse : uint8_t {
  kSoon,
  kSoonByPeer,  // so the source is ours, and not in another core's cache
  kLate,        // after it would have left the cache
};

void copy_large(char* to, const char* from, size_t nbytes, Reuse reuse);

// memcpy without the call where there are at most 32 bytes, as in most heads and descriptions.
[[gnu::always_inline]] inline void copy_few(void* to, const void* from, size_t nbytes) {
  const auto copy_both_ends = [&](size_t width) {
    std::memcpy(to, from, width);
    std::memcpy(static_cast<char*>(to) + nbytes - width,
                static_cast<const char*>(from) + nbytes - width, width);
  };
  if (nbytes < 4 || nbytes > 32) {
    std::memcpy(to, from, nbytes);
  } else if (nbytes < 8) {
    copy_both_ends(4);
  } else if (nbytes < 16) {
    copy_both_ends(8);
  } else {
    copy_both_ends(16);
  }
}

// memcpy, but with vector loops where the C library would use `rep movsb`, which is slow when
// the lines are in another core's cache or the two sides are aligned differently.
inline void copy_bytes(char* to, const char* from, size_t nbytes, Reuse reuse = Reuse::kSoon) {
  if (nbytes < 2048) {
    copy_few(to, from, nbytes);
  } else {
    copy_large(to, from, nbytes, reuse);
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
