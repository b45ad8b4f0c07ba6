#include "os/copy.hpp"

#include <algorithm>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace tw {

#ifdef __x86_64__
namespace {

constexpr size_t kStep = 2 * kCacheLine;
constexpr size_t kRunBytes = 8192;
constexpr size_t kAhead = 1024;

__attribute__((target("avx2"))) __m256i load(const char* from) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
}

// These four copy an even number of steps.
__attribute__((target("avx2"))) void copy_plainly(char* to, const char* from, size_t nbytes) {
  for (size_t step = 0; step < nbytes; step += kStep) {
    for (size_t at = step; at < step + kStep; at += sizeof(__m256i)) {
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + at), load(from + at));
    }
    asm("");  // or the compiler would make a memcpy of it
  }
}

// The processor prefetches within each page that is being read, so reading two runs in turn keeps
// more lines on their way from another core than software prefetches do.
__attribute__((target("avx2"))) void copy_in_two_runs(char* to, const char* from, size_t nbytes) {
  for (size_t start = 0; start < nbytes; start += 2 * kRunBytes) {
    const size_t run_bytes = std::min(kRunBytes, (nbytes - start) / 2);
    for (size_t step = start; step < start + run_bytes; step += kStep) {
      for (const size_t run : {step, step + run_bytes}) {
        for (size_t at = run; at < run + kStep; at += sizeof(__m256i)) {
          _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + at), load(from + at));
        }
      }
    }
  }
}

__attribute__((target("avx2"))) void copy_with_prefetch(char* to, const char* from, size_t nbytes) {
  for (size_t step = 0; step < nbytes; step += kStep) {
    for (size_t ahead = step + kAhead; ahead < step + kAhead + kStep; ahead += kCacheLine) {
      __builtin_prefetch(from + ahead + kAhead);  // it may be in main memory
      if (ahead < nbytes) prefetch_for_writing(to + ahead);
    }
    for (size_t at = step; at < step + kStep; at += sizeof(__m256i)) {
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + at), load(from + at));
    }
  }
}

// `to` starts on a cache line. Alternating between runs makes these stores several times slower.
__attribute__((target("avx2"))) void copy_around_cache(char* to, const char* from, size_t nbytes) {
  for (size_t step = 0; step < nbytes; step += kStep) {
    if (step + kAhead < nbytes) {
      __builtin_prefetch(from + step + kAhead);
      __builtin_prefetch(from + step + kAhead + kCacheLine);
    }
    for (size_t at = step; at < step + kStep; at += sizeof(__m256i)) {
      _mm256_stream_si256(reinterpret_cast<__m256i*>(to + at), load(from + at));
    }
  }
  _mm_sfence();
}

bool has_avx2() {
  static const bool kSupported = __builtin_cpu_supports("avx2");
  return kSupported;
}

}  // namespace

void copy_large(char* to, const char* from, size_t nbytes, CopyLoop loop) {
  if (!has_avx2()) {
    std::memcpy(to, from, nbytes);
    return;
  }
  if (loop == CopyLoop::kString) {
    asm volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(nbytes) : : "memory");
    return;
  }
  const size_t lead = -reinterpret_cast<uintptr_t>(to) % kCacheLine;
  const size_t body = (nbytes - lead) / (2 * kStep) * (2 * kStep);
  std::memcpy(to, from, lead);
  switch (loop) {
    case CopyLoop::kTwoRuns: copy_in_two_runs(to + lead, from + lead, body); break;
    case CopyLoop::kPrefetching: copy_with_prefetch(to + lead, from + lead, body); break;
    case CopyLoop::kAroundCache: copy_around_cache(to + lead, from + lead, body); break;
    default: copy_plainly(to + lead, from + lead, body);
  }
  std::memcpy(to + lead + body, from + lead + body, nbytes - lead - body);
}

const char* copy_routine() { return has_avx2() ? "avx2" : "memcpy"; }

#else

void copy_large(char* to, const char* from, size_t nbytes, CopyLoop /*loop*/) {
  std::memcpy(to, from, nbytes);
}

const char* copy_routine() { return "memcpy"; }

#endif

}  // namespace tw
