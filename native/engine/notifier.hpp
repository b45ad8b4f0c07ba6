// Tells an event loop which requests have finished: its descriptor is readable while there are
// tokens to take. Its own mutex guards it, and may be taken under an engine's lock.
#pragma once

#include "os/containers.hpp"
#include "os/poller.hpp"

namespace tw {

class Notifier : public std::enable_shared_from_this<Notifier> {
 public:
  int fd() const { return doorbell_.fd(); }

  void post(uint64_t token) {
    const std::scoped_lock lock(mutex_);
    if (tokens_.empty()) doorbell_.ring();
    tokens_.push_back(token);
  }
  SureVector<uint64_t> take() {
    const std::scoped_lock lock(mutex_);
    doorbell_.clear();
    return std::exchange(tokens_, SureVector<uint64_t>());
  }

 private:
  std::mutex mutex_;
  Doorbell doorbell_;
  SureVector<uint64_t> tokens_;
};

}  // namespace tw
