// Seeded choices. A failure names its seed, and `SEED=n` runs that one alone.
#pragma once

#include <doctest/doctest.h>

#include <cstdint>
#include <cstdlib>
#include <initializer_list>
#include <iterator>

namespace tw::test {

// SplitMix64, which unlike the standard distributions gives the same numbers everywhere.
class Dice {
 public:
  explicit Dice(uint64_t seed) : state_(seed) {}

  uint64_t next() {
    uint64_t mixed = state_ += 0x9e3779b97f4a7c15;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
    return mixed ^ mixed >> 31;
  }
  template <class Number>
  Number below(Number bound) {
    return static_cast<Number>(next() % static_cast<uint64_t>(bound));
  }
  bool one_in(int odds) { return below(odds) == 0; }
  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return pick(choices);
  }
  template <class Range>
  auto& pick(Range& range) {
    return std::begin(range)[below(std::ssize(range))];
  }

 private:
  uint64_t state_;
};

inline uint64_t number_from(const char* variable, uint64_t otherwise) {
  const char* text = std::getenv(variable);
  return text != nullptr && *text != '\0' ? std::strtoull(text, nullptr, 10) : otherwise;
}

// `EFFORT=n` multiplies the count.
template <class Run>
void for_each_seed(uint64_t count, Run run) {
  const uint64_t only = number_from("SEED", 0);
  const uint64_t last = only != 0 ? only : count * number_from("EFFORT", 1);
  for (uint64_t seed = only != 0 ? only : 1; seed <= last; ++seed) {
    INFO("SEED=", seed);
    Dice dice(seed);
    run(dice);
  }
}

inline bool runs_every_seed() { return number_from("SEED", 0) == 0; }

}  // namespace tw::test
