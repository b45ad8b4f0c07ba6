// The order of `kDtypes` is part of the wire format.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace tw {

// A dtype that travels as one byte, its index here. Any other travels by name, as code 0.
struct KnownDtype {
  std::string_view name;
  uint8_t itemsize;
  uint8_t dlpack_code;
};

inline constexpr auto kDtypes = std::to_array<KnownDtype>({
    {"", 0, 0xff},
    {"uint8", 1, 1},
    {"float32", 4, 2},
    {"bfloat16", 2, 4},
    {"float16", 2, 2},
    {"int64", 8, 0},
    {"float64", 8, 2},
    {"int32", 4, 0},
    {"bool", 1, 6},
    {"int8", 1, 0},
    {"int16", 2, 0},
    {"uint16", 2, 1},
    {"uint32", 4, 1},
    {"uint64", 8, 1},
    {"complex64", 8, 5},
    {"complex128", 16, 5},
    {"float8_e4m3fn", 1, 10},
    {"float8_e4m3fnuz", 1, 11},
    {"float8_e5m2", 1, 12},
    {"float8_e5m2fnuz", 1, 13},
    {"float8_e8m0fnu", 1, 14},
});

struct Dtype {
  uint8_t code = 0;
  size_t itemsize = 0;
  std::string_view name;

  static constexpr Dtype known(uint8_t code) {
    return {.code = code, .itemsize = kDtypes[code].itemsize, .name = kDtypes[code].name};
  }
  static constexpr Dtype named(std::string_view name, size_t itemsize) {
    for (size_t code = 1; code < kDtypes.size(); ++code) {
      if (kDtypes[code].name == name && kDtypes[code].itemsize == itemsize) {
        return known(static_cast<uint8_t>(code));
      }
    }
    return {.code = 0, .itemsize = itemsize, .name = name};
  }
  bool operator==(const Dtype& other) const {
    return code == other.code && (code != 0 || (name == other.name && itemsize == other.itemsize));
  }
};

inline constexpr Dtype kUint8 = Dtype::named("uint8", 1);

}  // namespace tw
