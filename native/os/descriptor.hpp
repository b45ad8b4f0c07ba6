// File descriptors. Each has one owner, which closes it.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <span>
#include <system_error>
#include <utility>

#include "os/containers.hpp"

namespace tw {

[[noreturn]] inline void throw_errno(const char* call) {
  throw std::system_error(errno, std::generic_category(), call);
}

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {}
  // Takes the result of a system call that returns a descriptor or -1.
  Descriptor(int fd, const char* call) : fd_(fd) {
    if (fd < 0) throw_errno(call);
  }
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor() { close(); }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  int release() { return std::exchange(fd_, -1); }
  void close() {
    if (fd_ >= 0) ::close(std::exchange(fd_, -1));
  }

 private:
  int fd_ = -1;
};

// The kernel passes at most 253 descriptors in one message.
inline constexpr size_t kMaxPassedDescriptors = 250;

// Passes descriptors over a Unix socket without blocking. False if none were passed.
bool pass_descriptors(int socket, std::span<const int> fds);

// Takes what one `pass_descriptors` passed; fewer if this process is at its limit.
SureVector<Descriptor> take_descriptors(int socket);

}  // namespace tw
