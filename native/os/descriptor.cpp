#include "os/descriptor.hpp"

#include <sys/socket.h>

#include <cstring>

namespace tw {
namespace {

// One byte to carry the descriptors, and room for them.
struct RightsMessage {
  char byte = 0;
  iovec data{.iov_base = &byte, .iov_len = 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMaxPassedDescriptors * sizeof(int))> control{};
  msghdr header{};

  explicit RightsMessage(size_t count) {
    header.msg_iov = &data;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = CMSG_SPACE(count * sizeof(int));
  }
};

}  // namespace

bool pass_descriptors(int socket, std::span<const int> fds) {
  if (fds.empty() || fds.size() > kMaxPassedDescriptors) return false;
  RightsMessage message(fds.size());
  auto* rights = reinterpret_cast<cmsghdr*>(message.control.data());
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(fds.size_bytes());
  std::memcpy(CMSG_DATA(rights), fds.data(), fds.size_bytes());
  return sendmsg(socket, &message.header, MSG_DONTWAIT | MSG_NOSIGNAL) == 1;
}

SureVector<Descriptor> take_descriptors(int socket) {
  RightsMessage message(kMaxPassedDescriptors);
  SureVector<Descriptor> taken;
  if (recvmsg(socket, &message.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC) != 1) return taken;
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) return taken;
  for (size_t at = 0; CMSG_LEN(at) < rights->cmsg_len; at += sizeof(int)) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(rights) + at, sizeof fd);
    taken.emplace_back(fd);
  }
  return taken;
}

}  // namespace tw
