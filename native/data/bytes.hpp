// Writing and reading the little-endian bytes that ranks exchange. A reader never leaves its input.
#pragma once

#include <bit>
#include <exception>
#include <string_view>

#include "data/small_vector.hpp"

namespace tw {

static_assert(std::endian::native == std::endian::little);

using Bytes = SmallVector<char, 40>;
using ByteView = std::string_view;

// A peer sent something that no correct peer sends.
struct Malformed : std::exception {
  explicit Malformed(const char* fault) : fault(fault) {}
  const char* what() const noexcept override { return fault; }

  const char* fault;  // a literal, so that throwing needs no memory
};

[[noreturn, gnu::noinline]] inline void throw_malformed(const char* fault) {
  throw Malformed(fault);
}

inline void require(bool condition, const char* fault) {
  if (!condition) [[unlikely]] {
    throw_malformed(fault);
  }
}

template <size_t kInline, Need kNeed>
ByteView view(const SmallVector<char, kInline, kNeed>& bytes) {
  return {bytes.data(), bytes.size()};
}

template <class T>
ByteView bytes_of(const T& value) {
  static_assert(std::is_trivially_copyable_v<T>);
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

template <class T>
void put(Bytes& out, const T& value) {
  std::memcpy(out.extend(sizeof value), &value, sizeof value);
}

// Seven bits a byte, lowest first.
inline void put_count(Bytes& out, uint64_t count) {
  for (; count >= 0x80; count >>= 7) out.push_back(static_cast<char>(count | 0x80));
  out.push_back(static_cast<char>(count));
}

inline void put_text(Bytes& out, ByteView text) {
  put_count(out, text.size());
  out.append(text.data(), text.size());
}

// FNV-1a, which unlike std::hash is the same in every build.
inline uint64_t hash_of(ByteView text) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char letter : text) hash = (hash ^ static_cast<uint8_t>(letter)) * 0x100000001b3;
  return hash;
}

class Reader {
 public:
  explicit Reader(ByteView input) : rest_(input) {}

  ByteView rest() const { return rest_; }
  ByteView take(size_t nbytes) {
    require(nbytes <= rest_.size(), "a field runs past the end");
    const ByteView taken(rest_.data(), nbytes);
    rest_.remove_prefix(nbytes);
    return taken;
  }
  template <class T>
  T get() {
    T value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }
  uint64_t count() {
    uint64_t value = 0;
    for (int shift = 0;; shift += 7) {
      require(shift < 63, "a count is too large");
      const auto byte = get<uint8_t>();
      value |= uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) return value;
    }
  }
  ByteView text() { return take(count()); }

 private:
  ByteView rest_;
};

}  // namespace tw
