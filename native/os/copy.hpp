#pragma once

#include <cstddef>
#include <cstring>

namespace tw {

// Whether the destination of a copy is likely to be read while it could still be in a cache.
enum class Reuse : bool { kSoon, kLate };

void copy_large(char* to, const char* from, size_t nbytes, Reuse reuse);

// memcpy, but with vector loops where the C library would use `rep movsb`, which is slow when
// the lines are in another core's cache or the two sides are aligned differently.
inline void copy_bytes(char* to, const char* from, size_t nbytes, Reuse reuse = Reuse::kSoon) {
  if (nbytes < 2048) {
    std::memcpy(to, from, nbytes);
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
