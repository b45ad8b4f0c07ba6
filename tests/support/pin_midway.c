// Preloaded, it stands in for a `taskset` that strikes while a thread moves itself to one of two
// cores, and pins the thread to the other.
#define _GNU_SOURCE
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

int sum_of_cores = -1;  // it does nothing until this is set
int pinned_to = -1;

int sched_setaffinity(pid_t thread, size_t size, const cpu_set_t* mask) {
  const int result = syscall(SYS_sched_setaffinity, thread, size, mask);
  if (result != 0 || sum_of_cores < 0 || CPU_COUNT_S(size, mask) != 1) return result;
  pinned_to = sum_of_cores - sched_getcpu();
  cpu_set_t other;
  CPU_ZERO(&other);
  CPU_SET(pinned_to, &other);
  return syscall(SYS_sched_setaffinity, thread, sizeof other, &other);
}
