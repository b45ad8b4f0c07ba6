// Both ends of a real link in one process.
#pragma once

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <memory>

#include "dice.hpp"
#include "link/shm/shm_link.hpp"
#include "link/tcp/tcp_link.hpp"

namespace tw::test {

inline Descriptor copy_of(int fd) { return {fcntl(fd, F_DUPFD_CLOEXEC, 0), "dup"}; }

inline std::array<Descriptor, 2> unix_pair() {
  std::array<int, 2> fds{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, fds.data()) != 0)
    throw_errno("socketpair");
  return {Descriptor(fds[0]), Descriptor(fds[1])};
}

inline std::array<Descriptor, 2> loopback_pair() {
  const Descriptor listener(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket");
  Descriptor caller(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket");
  sockaddr_in place{};
  place.sin_family = AF_INET;
  place.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  auto* address = reinterpret_cast<sockaddr*>(&place);
  socklen_t size = sizeof place;
  if (bind(listener.get(), address, size) != 0 || listen(listener.get(), 1) != 0 ||
      getsockname(listener.get(), address, &size) != 0 ||
      connect(caller.get(), address, size) != 0) {
    throw_errno("connect");
  }
  return {std::move(caller), Descriptor(accept(listener.get(), nullptr, nullptr), "accept")};
}

inline Descriptor link_memory(Dice& dice) {
  return ShmLink::create_memory(size_t{64} << 10, dice.one_of<size_t>({0, 2, 9, 64}));
}

inline std::unique_ptr<SocketLink> shm_end(int rank, int peer, Descriptor socket,
                                           const Descriptor& memory, int their_doorbell,
                                           bool cross_memory) {
  return std::make_unique<ShmLink>(ShmLink::Setup{.rank = rank,
                                                  .peer = peer,
                                                  .socket = std::move(socket),
                                                  .memory = copy_of(memory.get()),
                                                  .doorbell = copy_of(their_doorbell),
                                                  .pid = cross_memory ? getpid() : 0});
}

inline std::unique_ptr<SocketLink> tcp_end(int peer, Descriptor socket) {
  return std::make_unique<TcpLink>(peer, std::move(socket), 600 * kSecond);
}

}  // namespace tw::test
