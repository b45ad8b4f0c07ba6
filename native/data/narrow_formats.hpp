// Number formats that the processor cannot compute in. Each widens to a type that it can, without
// loss, and narrows back to the nearest value (ties to even), as NumPy and ml_dtypes do.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

namespace tw::formats {

constexpr uint32_t float_infinity = 0x7f800000;
constexpr uint32_t float_nan = 0x7fc00000;
constexpr uint32_t float_magnitude = 0x7fffffff;

// A choice by masks: a branch around float arithmetic would keep the loop from being vectorised.
constexpr uint32_t pick(bool condition, uint32_t yes, uint32_t no) {
  const uint32_t mask = 0U - static_cast<uint32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

constexpr uint32_t round_off(uint32_t bits, unsigned dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped;
}

constexpr uint32_t power_of_two(int exponent) {
  return static_cast<uint32_t>(127 + exponent) << 23;
}

enum class Specials : uint8_t {
  ieee,               // the top exponent holds infinity and NaN
  nan_all_ones,       // no infinity; overflow gives NaN
  nan_negative_zero,  // likewise, and zero has no sign
  none,               // overflow saturates
};

template <unsigned Exponent, unsigned Mantissa, int Bias, Specials Kind, bool Signed = true>
struct SmallFloat {
  static constexpr unsigned width = Exponent + Mantissa;
  using Stored = std::conditional_t<(width > 8), uint16_t, uint8_t>;
  using Wide = float;

  static constexpr uint32_t sign_bit = Signed ? 1U << width : 0;
  static constexpr uint32_t all_ones = (1U << width) - 1;
  static constexpr uint32_t top_exponent = all_ones >> Mantissa << Mantissa;
  static constexpr uint32_t largest = Kind == Specials::ieee           ? top_exponent - 1
                                      : Kind == Specials::nan_all_ones ? all_ones - 1
                                                                       : all_ones;
  static constexpr uint32_t overflow = Kind == Specials::none ? largest : largest + 1;
  static constexpr uint32_t nan =
      Kind == Specials::ieee ? top_exponent | (1U << (Mantissa - 1)) : overflow;
  // Floats next to this one are as far apart as this format's subnormals.
  static constexpr uint32_t subnormal_anchor = power_of_two(24 - Bias - int{Mantissa});

  static float widen(Stored stored) {
    const uint32_t magnitude = stored & all_ones;
    const float subnormal =
        std::bit_cast<float>(subnormal_anchor + magnitude) - std::bit_cast<float>(subnormal_anchor);
    uint32_t bits = pick(magnitude < (1U << Mantissa), std::bit_cast<uint32_t>(subnormal),
                         (magnitude << (23 - Mantissa)) + power_of_two(-Bias));
    bits = pick(magnitude > largest, float_nan, bits);
    if constexpr (Kind == Specials::ieee) {
      bits = pick(magnitude == top_exponent, float_infinity, bits);
    } else if constexpr (Kind == Specials::nan_negative_zero) {
      bits = pick(stored == sign_bit, float_nan, bits);
    }
    return std::bit_cast<float>(bits | ((stored & sign_bit) << (31 - width)));
  }

  static Stored narrow(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t absolute = bits & float_magnitude;
    const float anchored = std::bit_cast<float>(absolute) + std::bit_cast<float>(subnormal_anchor);
    uint32_t magnitude = pick(absolute < power_of_two(1 - Bias),
                              std::bit_cast<uint32_t>(anchored) - subnormal_anchor,
                              round_off(absolute - power_of_two(-Bias), 23 - Mantissa));
    magnitude = pick(magnitude > largest, overflow, magnitude);
    magnitude = pick(absolute > float_infinity, nan, magnitude);
    uint32_t sign = (bits >> (31 - width)) & sign_bit;
    if constexpr (Kind == Specials::nan_negative_zero) {
      sign = pick(magnitude == 0, 0, sign);
    }
    return static_cast<Stored>(sign | magnitude);
  }
};

using Float16 = SmallFloat<5, 10, 15, Specials::ieee>;

struct BFloat16 {
  using Stored = uint16_t;
  using Wide = float;

  static float widen(Stored stored) { return std::bit_cast<float>(uint32_t{stored} << 16); }

  // Arithmetic on widened values leaves a NaN's low half zero, so rounding keeps it a NaN.
  static Stored narrow(float value) {
    return static_cast<Stored>(round_off(std::bit_cast<uint32_t>(value), 16));
  }
};

// float8_e8m0fnu: a float's exponent alone. It has no zero, and its ties round up.
struct PowerOfTwo {
  using Stored = uint8_t;
  using Wide = float;
  static constexpr uint32_t smallest = 0x00400000;
  static constexpr uint32_t nan = 0xff;

  static float widen(Stored stored) {
    const uint32_t bits = pick(stored == 0, smallest, uint32_t{stored} << 23);
    return std::bit_cast<float>(pick(stored == nan, float_nan, bits));
  }

  static Stored narrow(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t rounded = pick(bits < smallest * 3 / 2, 0, (bits + smallest) >> 23);
    return static_cast<Stored>(pick(bits - 1 >= float_infinity - 1, nan, rounded));
  }
};

// An integer in the low bits of a byte. It wraps around like any other.
template <unsigned Bits, bool Signed>
struct SmallInteger {
  using Stored = uint8_t;
  using Wide = int8_t;
  static constexpr int mask = (1 << Bits) - 1;
  static constexpr int sign_bit = Signed ? 1 << (Bits - 1) : 0;

  static Wide widen(Stored stored) {
    return static_cast<Wide>(((stored & mask) ^ sign_bit) - sign_bit);
  }
  static Stored narrow(Wide value) { return static_cast<Stored>(value & mask); }
};

// Any byte but zero is true.
struct Bool {
  using Stored = uint8_t;
  using Wide = int8_t;

  static Wide widen(Stored stored) { return static_cast<Wide>(stored != 0); }
  static Stored narrow(Wide value) { return static_cast<Stored>(value != 0); }
};

}  // namespace tw::formats
