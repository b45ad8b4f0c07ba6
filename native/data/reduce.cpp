// Plain loops that the compiler vectorises: once for the baseline and, on x86-64, again for AVX2.
// Neither uses fused multiply-add there, so both give the same bits.
#include "data/reduce.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "data/narrow_formats.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace tw {
namespace {

using formats::SmallFloat;
using formats::SmallInteger;
using formats::Specials;

enum class Op : uint8_t { sum, prod, min, max, mean, bit_and, bit_or, bit_xor };
constexpr std::array<std::string_view, 8> op_names = {"sum",  "prod", "min", "max",
                                                      "mean", "and",  "or",  "xor"};

template <class Part>
struct Complex {
  Part real, imag;
};

template <class T>
constexpr bool is_complex = requires(T value) { value.imag; };

template <class T>
T load(const char* data, size_t index) {
  T value;
  std::memcpy(&value, data + (index * sizeof(T)), sizeof(T));
  return value;
}

template <class T>
void store(char* data, size_t index, T value) {
  if constexpr (is_complex<T>) {
    store(data, 2 * index, value.real);
    store(data, (2 * index) + 1, value.imag);
  } else {
    // x87 numbers fill 10 of their 16 bytes. The rest must not differ from rank to rank.
    constexpr bool padded = sizeof(T) > 10 && std::numeric_limits<T>::digits == 64;
    if constexpr (padded) std::memset(data + (index * sizeof(T)), 0, sizeof(T));
    std::memcpy(data + (index * sizeof(T)), &value, padded ? 10 : sizeof(T));
  }
}

template <Op O, class T>
T apply(T a, T b) {
  if constexpr (is_complex<T> && O == Op::sum) {
    return {a.real + b.real, a.imag + b.imag};
  } else if constexpr (is_complex<T>) {
    return {(a.real * b.real) - (a.imag * b.imag), (a.real * b.imag) + (a.imag * b.real)};
  } else if constexpr (O == Op::min || O == Op::max) {
    const T chosen = O == Op::min ? (a < b ? a : b) : (a > b ? a : b);
    return a != a ? a : chosen;  // NOLINT(misc-redundant-expression): a NaN always wins
  } else if constexpr (std::is_floating_point_v<T>) {
    return O == Op::sum ? a + b : a * b;
  } else {
    // Unsigned, because signed overflow is undefined.
    using Wrapping = std::common_type_t<std::make_unsigned_t<T>, unsigned>;
    const Wrapping x = static_cast<std::make_unsigned_t<T>>(a);
    const Wrapping y = static_cast<std::make_unsigned_t<T>>(b);
    if constexpr (O == Op::sum) return static_cast<T>(x + y);
    if constexpr (O == Op::prod) return static_cast<T>(x * y);
    if constexpr (O == Op::bit_and) return static_cast<T>(x & y);
    return static_cast<T>(O == Op::bit_or ? x | y : x ^ y);
  }
}

template <Op O, class T>
void combine_loop(char* out, const char* left, const char* right, size_t count) {
#ifndef __clang__
#pragma GCC ivdep
#endif
  for (size_t i = 0; i < count; ++i) {
    store(out, i, apply<O>(load<T>(left, i), load<T>(right, i)));
  }
}

template <class T>
void divide_loop(char* data, size_t count, int divisor) {
  if constexpr (is_complex<T>) {
    divide_loop<decltype(T::real)>(data, 2 * count, divisor);
  } else {
    for (size_t i = 0; i < count; ++i) store(data, i, load<T>(data, i) / static_cast<T>(divisor));
  }
}

template <class Format>
void widen_loop(char* __restrict to, const char* __restrict from, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    store(to, i, Format::widen(load<typename Format::Stored>(from, i)));
  }
}

template <class Format>
void narrow_loop(char* __restrict to, const char* __restrict from, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    store(to, i, Format::narrow(load<typename Format::Wide>(from, i)));
  }
}

// Two at a time, each in its own half of a word, so that the vector loop has nothing to shuffle.
void add_bfloat16_pairs(char* out, const char* left, const char* right, size_t pairs) {
  const auto add = [](uint32_t a, uint32_t b) {
    const float sum = std::bit_cast<float>(a) + std::bit_cast<float>(b);
    return formats::round_off(std::bit_cast<uint32_t>(sum), 16);
  };
#ifndef __clang__
#pragma GCC ivdep
#endif
  for (size_t i = 0; i < pairs; ++i) {
    const auto a = load<uint32_t>(left, i);
    const auto b = load<uint32_t>(right, i);
    store<uint32_t>(out, i, add(a << 16, b << 16) | add(a & 0xffff0000, b & 0xffff0000) << 16);
  }
}

#ifdef __x86_64__
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c"); }

template <auto Loop, class... Args>
[[gnu::target("avx2,f16c"), gnu::flatten]] void with_avx2(Args... args) {
  Loop(args...);
}

template <>
[[gnu::target("avx2,f16c")]] void with_avx2<widen_loop<formats::Float16>>(char* to,
                                                                          const char* from,
                                                                          size_t count) {
  for (; count >= 8; count -= 8, to += 32, from += 16) {
    const __m256 wide = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
    _mm256_storeu_ps(reinterpret_cast<float*>(to), wide);
  }
  for (size_t i = 0; i < count; ++i) store(to, i, _cvtsh_ss(load<uint16_t>(from, i)));
}

template <>
[[gnu::target("avx2,f16c")]] void with_avx2<narrow_loop<formats::Float16>>(char* to,
                                                                           const char* from,
                                                                           size_t count) {
  for (; count >= 8; count -= 8, to += 16, from += 32) {
    const __m256 wide = _mm256_loadu_ps(reinterpret_cast<const float*>(from));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                     _mm256_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT));
  }
  for (size_t i = 0; i < count; ++i) {
    store<uint16_t>(to, i, _cvtss_sh(load<float>(from, i), _MM_FROUND_TO_NEAREST_INT));
  }
}

// Returns how many it combined, which is all but the last few.
[[gnu::target("avx2,f16c")]] size_t add_float16(char* out, const char* left, const char* right,
                                                size_t count) {
  for (size_t at = 0; at + 16 <= 2 * count; at += 16) {
    const __m256 a = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(left + at)));
    const __m256 b = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(right + at)));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out + at),
                     _mm256_cvtps_ph(a + b, _MM_FROUND_TO_NEAREST_INT));
  }
  return count / 8 * 8;
}
#endif

template <auto Loop, class... Args>
[[gnu::noinline]] void fastest(Args... args) {
#ifdef __x86_64__
  if (has_avx2()) return with_avx2<Loop>(args...);
#endif
  Loop(args...);
}

// The kernels for a type that the processor computes in.
template <class T>
struct Native {
  using Value = T;
  static constexpr size_t itemsize = sizeof(T);

  template <Op O>
  static void combine(char* out, const char* left, const char* right, size_t count) {
    fastest<combine_loop<O, T>>(out, left, right, count);
  }
  static void divide(char* data, size_t count, int divisor) {
    fastest<divide_loop<T>>(data, count, divisor);
  }
};

// The kernels for a narrow format, or a complex pair of it: they widen a block at a time.
template <class Format, class T = Format::Wide>
struct Widened {
  using Value = T;
  static constexpr size_t parts = is_complex<T> ? 2 : 1;
  static constexpr size_t itemsize = parts * sizeof(typename Format::Stored);
  using Block = std::array<char, 1024>;
  static constexpr size_t block_count = sizeof(Block) / sizeof(T);

  template <Op O>
  static void combine(char* out, const char* left, const char* right, size_t count) {
    size_t done = 0;
    // Sums of gradients are worth doing in one pass.
    constexpr bool adds_reals = O == Op::sum && !is_complex<T>;
    if constexpr (adds_reals && std::is_same_v<Format, formats::BFloat16>) {
      fastest<add_bfloat16_pairs>(out, left, right, count / 2);
      done = count / 2 * 2;
    }
#ifdef __x86_64__
    if constexpr (adds_reals && std::is_same_v<Format, formats::Float16>) {
      if (has_avx2()) done = add_float16(out, left, right, count);
    }
#endif
    alignas(64) Block a;
    alignas(64) Block b;
    for (; done < count; done += block_count) {
      const size_t n = std::min(block_count, count - done);
      fastest<widen_loop<Format>>(a.data(), left + (done * itemsize), n * parts);
      fastest<widen_loop<Format>>(b.data(), right + (done * itemsize), n * parts);
      Native<T>::template combine<O>(a.data(), a.data(), b.data(), n);
      narrow(out + (done * itemsize), a, n);
    }
  }

  static void divide(char* data, size_t count, int divisor) {
    alignas(64) Block a;
    for (size_t done = 0; done < count; done += block_count) {
      const size_t n = std::min(block_count, count - done);
      const char* from = data + (done * itemsize);
      fastest<widen_loop<Format>>(a.data(), from, n * parts);
      Native<T>::divide(a.data(), n, divisor);
      narrow(data + (done * itemsize), a, n);
    }
  }

  // The source is const here and in `divide`, or the F16C loops would not be chosen.
  static void narrow(char* to, const Block& from, size_t count) {
    fastest<narrow_loop<Format>>(to, from.data(), count * parts);
  }
};

template <class Kernels, Op O>
constexpr Reducer reducer = {Kernels::itemsize, Kernels::template combine<O>, nullptr};

// `combine` is null where the op has no meaning for the type.
template <class Kernels>
Reducer choose(Op op) {
  using T = Kernels::Value;
  if (op == Op::sum) return reducer<Kernels, Op::sum>;
  if (op == Op::prod) return reducer<Kernels, Op::prod>;
  if constexpr (!is_complex<T>) {
    if (op == Op::min) return reducer<Kernels, Op::min>;
    if (op == Op::max) return reducer<Kernels, Op::max>;
  }
  if constexpr (std::is_integral_v<T>) {
    if (op == Op::bit_and) return reducer<Kernels, Op::bit_and>;
    if (op == Op::bit_or) return reducer<Kernels, Op::bit_or>;
    if (op == Op::bit_xor) return reducer<Kernels, Op::bit_xor>;
  } else if (op == Op::mean) {
    return {Kernels::itemsize, Kernels::template combine<Op::sum>, Kernels::divide};
  }
  return {};
}

struct Dtype {
  std::string_view name;
  Reducer (*choose)(Op);
};

constexpr auto dtypes = std::to_array<Dtype>({
    {"float32", choose<Native<float>>},
    {"float64", choose<Native<double>>},
    {"float128", choose<Native<long double>>},
    {"float16", choose<Widened<formats::Float16>>},
    {"bfloat16", choose<Widened<formats::BFloat16>>},
    {"bool", choose<Widened<formats::Bool>>},
    {"int8", choose<Native<int8_t>>},
    {"int16", choose<Native<int16_t>>},
    {"int32", choose<Native<int32_t>>},
    {"int64", choose<Native<int64_t>>},
    {"uint8", choose<Native<uint8_t>>},
    {"uint16", choose<Native<uint16_t>>},
    {"uint32", choose<Native<uint32_t>>},
    {"uint64", choose<Native<uint64_t>>},
    {"complex64", choose<Native<Complex<float>>>},
    {"complex128", choose<Native<Complex<double>>>},
    {"complex256", choose<Native<Complex<long double>>>},
    {"complex32", choose<Widened<formats::Float16, Complex<float>>>},
    {"bcomplex32", choose<Widened<formats::BFloat16, Complex<float>>>},
    {"float8_e3m4", choose<Widened<SmallFloat<3, 4, 3, Specials::ieee>>>},
    {"float8_e4m3", choose<Widened<SmallFloat<4, 3, 7, Specials::ieee>>>},
    {"float8_e4m3fn", choose<Widened<SmallFloat<4, 3, 7, Specials::nan_all_ones>>>},
    {"float8_e4m3fnuz", choose<Widened<SmallFloat<4, 3, 8, Specials::nan_negative_zero>>>},
    {"float8_e4m3b11fnuz", choose<Widened<SmallFloat<4, 3, 11, Specials::nan_negative_zero>>>},
    {"float8_e5m2", choose<Widened<SmallFloat<5, 2, 15, Specials::ieee>>>},
    {"float8_e5m2fnuz", choose<Widened<SmallFloat<5, 2, 16, Specials::nan_negative_zero>>>},
    {"float8_e5m3fnu", choose<Widened<SmallFloat<5, 3, 15, Specials::nan_all_ones, false>>>},
    {"float8_e8m0fnu", choose<Widened<formats::PowerOfTwo>>},
    {"float6_e2m3fn", choose<Widened<SmallFloat<2, 3, 1, Specials::none>>>},
    {"float6_e3m2fn", choose<Widened<SmallFloat<3, 2, 3, Specials::none>>>},
    {"float4_e2m1fn", choose<Widened<SmallFloat<2, 1, 1, Specials::none>>>},
    {"int1", choose<Widened<SmallInteger<1, true>>>},
    {"int2", choose<Widened<SmallInteger<2, true>>>},
    {"int4", choose<Widened<SmallInteger<4, true>>>},
    {"uint1", choose<Widened<SmallInteger<1, false>>>},
    {"uint2", choose<Widened<SmallInteger<2, false>>>},
    {"uint4", choose<Widened<SmallInteger<4, false>>>},
});

}  // namespace

Reducer find_reducer(std::string_view dtype, std::string_view op) {
  const auto* const name = std::find(op_names.begin(), op_names.end(), op);
  if (name == op_names.end()) {
    throw std::invalid_argument("op must be sum, prod, min, max, mean, and, or or xor, not '" +
                                std::string(op) + "'");
  }
  for (const Dtype& entry : dtypes) {
    if (entry.name != dtype) continue;
    const Reducer found = entry.choose(static_cast<Op>(name - op_names.begin()));
    if (found.combine != nullptr) return found;
  }
  throw std::invalid_argument("op '" + std::string(op) + "' is not defined for dtype " +
                              std::string(dtype));
}

}  // namespace tw
