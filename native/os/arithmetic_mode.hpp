// A thread may have been told to flush denormals or to round another way, as by
// `torch.set_flush_denormal`. A result's bits must not depend on which thread computes it.
#pragma once

#include <cfenv>
#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace tw {

// While it lives, this thread computes as IEEE 754 says, and traps on nothing.
class StandardArithmetic {
 public:
  StandardArithmetic() : changed_(!is_standard()) {
    if (!changed_) return;
    fegetenv(&before_);
    fesetenv(FE_DFL_ENV);
    stop_flushing();
  }
  StandardArithmetic(const StandardArithmetic&) = delete;
  StandardArithmetic& operator=(const StandardArithmetic&) = delete;
  ~StandardArithmetic() {
    if (changed_) fesetenv(&before_);
  }

 private:
  // Reading the control register costs far less than `fegetenv`.
#ifdef __x86_64__
  static constexpr unsigned kStandard = 0x1f80;
  static bool is_standard() { return (_mm_getcsr() & ~unsigned{_MM_EXCEPT_MASK}) == kStandard; }
  static void stop_flushing() { _mm_setcsr(kStandard); }
#elif defined(__aarch64__)
  static bool is_standard() {
    uint64_t control = 0;
    asm volatile("mrs %0, fpcr" : "=r"(control));
    return control == 0;
  }
  static void stop_flushing() { asm volatile("msr fpcr, xzr"); }
#else
  static bool is_standard() { return false; }
  static void stop_flushing() {}
#endif

  bool changed_;
  fenv_t before_;
};

}  // namespace tw
