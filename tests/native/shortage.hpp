// Allocations that fail. The linker sends every `operator new`, `mmap` and loan from the reserve
// through shortage.cpp, so no site of the core is left out.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

namespace tw::test {

// While it lives, one in `odds` of this thread's allocations fails; with 0, none.
class Shortage {
 public:
  explicit Shortage(int odds, uint64_t seed = 0);
  Shortage(const Shortage&) = delete;
  Shortage& operator=(const Shortage&) = delete;
  ~Shortage();

  static inline std::atomic<int> odds_for_progress_threads = 0;  // the engines' own threads
  static inline std::atomic<uint64_t> failures = 0;

 private:
  int odds_before_;
};

// While it lives, the reserve falls short and cannot be mapped anew, so all new work is refused.
class Drought {
 public:
  Drought();
  Drought(const Drought&) = delete;
  Drought& operator=(const Drought&) = delete;
  ~Drought();

 private:
  std::vector<void*> blocks_;
};

}  // namespace tw::test
