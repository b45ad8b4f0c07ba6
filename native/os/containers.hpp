// The standard containers on the reserve. The `Sure` ones never throw, and are for the bookkeeping
// of work that has a `Reservation`: a few hundred bytes for each operation or message.
#pragma once

#include <array>
#include <charconv>
#include <concepts>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "os/reserve.hpp"

namespace tw {

template <class T, Need kNeed>
struct Allocator {
  using value_type = T;
  template <class Other>
  struct rebind {
    using other = Allocator<Other, kNeed>;
  };

  Allocator() = default;
  template <class Other>
  Allocator(Allocator<Other, kNeed> /*other*/) {}  // NOLINT(google-explicit-constructor)

  // NOLINTBEGIN(bugprone-sizeof-expression): an element may be a pointer
  T* allocate(size_t count) { return static_cast<T*>(tw::allocate<kNeed>(count * sizeof(T))); }
  void deallocate(T* block, size_t count) { tw::deallocate(block, count * sizeof(T)); }
  // NOLINTEND(bugprone-sizeof-expression)
  bool operator==(const Allocator&) const = default;
};

template <class T>
using Sure = Allocator<T, Need::kSure>;
template <class T>
using SureVector = std::vector<T, Sure<T>>;
template <class T>
using SureDeque = std::deque<T, Sure<T>>;
template <class T>
using SureList = std::list<T, Sure<T>>;
template <class T>
using SureSet = std::set<T, std::less<>, Sure<T>>;
template <class Key, class T>
using SureMap = std::map<Key, T, std::less<>, Sure<std::pair<const Key, T>>>;
template <class Key, class T>
using SureHashMap =
    std::unordered_map<Key, T, std::hash<Key>, std::equal_to<>, Sure<std::pair<const Key, T>>>;

template <Need kNeed>
using Chars = std::basic_string<char, std::char_traits<char>, Allocator<char, kNeed>>;
using Text = Chars<Need::kSure>;

// Joins strings and integers.
template <class... Parts>
Text text_of(const Parts&... parts) {
  Text text;
  const auto append = [&text]<class Part>(const Part& part) {
    if constexpr (std::integral<Part>) {
      std::array<char, 24> digits{};
      text.append(digits.data(), std::to_chars(digits.begin(), digits.end(), part).ptr);
    } else {
      text += std::string_view(part);
    }
  };
  (append(parts), ...);
  return text;
}

}  // namespace tw
