#include "os/copy.hpp"

#include <cstdint>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace tw {

#ifdef __x86_64__
namespace {

constexpr size_t kLine = 64;
constexpr size_t kStep = 2 * kLine;
constexpr size_t kAhead = 1024;

// Copies whole steps to a destination that starts on a cache line.
template <Reuse kReuse>
__attribute__((target("avx2"))) void copy_steps(char* to, const char* from, size_t nbytes) {
  for (size_t at = 0; at < nbytes; at += kStep) {
    if (at + kAhead < nbytes) {
      __builtin_prefetch(from + at + kAhead);
      __builtin_prefetch(from + at + kAhead + kLine);
    }
    for (size_t part = at; part < at + kStep; part += sizeof(__m256i)) {
      const __m256i bytes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + part));
      if constexpr (kReuse == Reuse::kSoon) {
        _mm256_store_si256(reinterpret_cast<__m256i*>(to + part), bytes);
      } else {
        _mm256_stream_si256(reinterpret_cast<__m256i*>(to + part), bytes);
      }
    }
  }
  if constexpr (kReuse == Reuse::kLate) _mm_sfence();
}

bool has_avx2() {
  static const bool kSupported = __builtin_cpu_supports("avx2");
  return kSupported;
}

}  // namespace

void copy_large(char* to, const char* from, size_t nbytes, Reuse reuse) {
  if (!has_avx2()) {
    std::memcpy(to, from, nbytes);
    return;
  }
  const size_t lead = -reinterpret_cast<uintptr_t>(to) % kLine;
  const size_t body = (nbytes - lead) / kStep * kStep;
  std::memcpy(to, from, lead);
  if (reuse == Reuse::kSoon) {
    copy_steps<Reuse::kSoon>(to + lead, from + lead, body);
  } else {
    copy_steps<Reuse::kLate>(to + lead, from + lead, body);
  }
  std::memcpy(to + lead + body, from + lead + body, nbytes - lead - body);
}

const char* copy_routine() { return has_avx2() ? "avx2" : "memcpy"; }

#else

void copy_large(char* to, const char* from, size_t nbytes, Reuse /*reuse*/) {
  std::memcpy(to, from, nbytes);
}

const char* copy_routine() { return "memcpy"; }

#endif

}  // namespace tw
