// Sleeping and waking. The kernel holds all the state, so no lock is needed except to close.
#pragma once

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>

#include "os/clock.hpp"
#include "os/descriptor.hpp"

namespace tw {

// Wakes whoever polls it. Any thread, or any process with a copy of the descriptor, may ring.
class Doorbell {
 public:
  Doorbell() : event_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd") {}
  explicit Doorbell(Descriptor event) : event_(std::move(event)) {}

  int fd() const { return event_.get(); }
  void ring() const { eventfd_write(fd(), 1); }
  void clear() const {
    eventfd_t count = 0;
    eventfd_read(fd(), &count);
  }
  // Sleeps until it rings or the time is up.
  void wait(int64_t duration_ns) const {
    pollfd wanted{.fd = fd(), .events = POLLIN, .revents = 0};
    const timespec limit{.tv_sec = duration_ns / kSecond, .tv_nsec = duration_ns % kSecond};
    if (ppoll(&wanted, 1, &limit, nullptr) > 0) clear();
  }
  void close() { event_.close(); }

 private:
  Descriptor event_;
};

// Level-triggered epoll. Each descriptor is known by a number of the caller's choice.
class Poller {
 public:
  using Events = std::array<epoll_event, 64>;

  Poller() : epoll_(epoll_create1(EPOLL_CLOEXEC), "epoll_create1") {}

  void add(int fd, uint32_t events, int key) {
    if (control(EPOLL_CTL_ADD, fd, events, key) != 0) throw_errno("epoll_ctl");
  }
  void change(int fd, uint32_t events, int key) { control(EPOLL_CTL_MOD, fd, events, key); }
  void remove(int fd) { control(EPOLL_CTL_DEL, fd, 0, 0); }

  // Rounds the time up to whole milliseconds. A signal ends the wait early.
  std::span<epoll_event> wait(Events& events, int64_t duration_ns) const {
    const int64_t milliseconds =
        (std::clamp<int64_t>(duration_ns, 0, 60 * kSecond) + kMillisecond - 1) / kMillisecond;
    const int count = epoll_wait(epoll_.get(), events.data(), static_cast<int>(events.size()),
                                 static_cast<int>(milliseconds));
    return {events.data(), static_cast<size_t>(std::max(count, 0))};
  }
  void close() { epoll_.close(); }

 private:
  int control(int action, int fd, uint32_t events, int key) {
    epoll_event event{.events = events, .data = {.fd = key}};
    return epoll_ctl(epoll_.get(), action, fd, &event);
  }

  Descriptor epoll_;
};

}  // namespace tw
