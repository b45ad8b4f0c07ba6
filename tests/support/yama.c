// Preloaded, it applies Yama's rules for a user without CAP_SYS_PTRACE, on any kernel.
// The folder in YAMA_FOLDER holds the file "scope", and for each process that has named a ptracer
// a link from its id to the ptracer's.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { kSetPtracer = 0x59616d61, kPath = 4096 };

static int open_scope(void) {
  char path[kPath];
  snprintf(path, kPath, "%s/scope", getenv("YAMA_FOLDER"));
  return syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
}

static void grant_of(int pid, char* path) {
  snprintf(path, kPath, "%s/%d", getenv("YAMA_FOLDER"), pid);
}

static int descends(int pid, int ancestor) {
  while (pid > 0 && pid != ancestor) {
    char text[512] = "";
    snprintf(text, sizeof text, "/proc/%d/stat", pid);
    const int fd = open(text, O_RDONLY);
    const ssize_t size = read(fd, text, sizeof text - 1);
    close(fd);
    if (size <= 0) return 0;
    pid = atoi(strrchr(text, ')') + 4);
  }
  return pid > 0;
}

static int allowed(int pid) {
  char scope = 0, path[kPath], named[32] = "";
  const int fd = open_scope();
  if (read(fd, &scope, 1) != 1) abort();
  close(fd);
  if (pid == getpid() || scope == '0') return 1;
  if (scope != '1') return 0;
  if (descends(pid, getpid())) return 1;
  grant_of(pid, path);
  if (readlink(path, named, sizeof named - 1) < 0) return 0;
  return atoi(named) == -1 || descends(getpid(), atoi(named));
}

int prctl(int option, long a, long b, long c, long d) {
  if (option == kSetPtracer) {
    char path[kPath], named[32];
    grant_of(getpid(), path);
    snprintf(named, sizeof named, "%ld", a);
    unlink(path);
    if (symlink(named, path)) abort();
  }
  // A kernel that has Yama must hear of it too.
  const int result = syscall(SYS_prctl, option, a, b, c, d);
  return option == kSetPtracer ? 0 : result;
}

static ssize_t copy(long call, int pid, void* ours, long n, void* theirs, long m, long flags) {
  if (allowed(pid)) return syscall(call, pid, ours, n, theirs, m, flags);
  errno = EPERM;
  return -1;
}

ssize_t process_vm_readv(int pid, void* ours, long n, void* theirs, long m, long flags) {
  return copy(SYS_process_vm_readv, pid, ours, n, theirs, m, flags);
}

ssize_t process_vm_writev(int pid, void* ours, long n, void* theirs, long m, long flags) {
  return copy(SYS_process_vm_writev, pid, ours, n, theirs, m, flags);
}

int open64(const char* path, int flags, ...) {
  if (!strcmp(path, "/proc/sys/kernel/yama/ptrace_scope")) return open_scope();
  va_list rest;
  va_start(rest, flags);
  const int mode = va_arg(rest, int);
  va_end(rest);
  return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}
