// The subscribing side: keeps what each subscription has heard, and the latest version that has
// landed whole. Guarded by the engine's lock.
#pragma once

#include "protocol/publishing/publishers.hpp"

namespace tw {

struct Subscription {
  std::shared_ptr<Group> group;
  int publisher = 0;  // in the world
  uint32_t id = 0;
  bool is_open = false;
  bool is_listed = false;  // at the publisher
  bool is_answered = false;
  bool is_asking = false;
  bool lacked_memory = false;
  uint64_t changes = 0;
  uint64_t deliveries = 0;
  Notice notice;
  Text reason;

  // Versions. `newest` may lag, but exceeds `landed` whenever the publisher's does.
  uint64_t newest = 0;
  uint64_t landed = 0;
  std::atomic<uint64_t> taken = 0;   // may be read without the lock
  std::shared_ptr<Message> message;  // of `landed`, until it is taken
};

class Subscribers {
 public:
  Subscribers(PointToPoint& base, Publishers& own) : base_(base), own_(own) {}

  // Null if there are too many. Throws std::bad_alloc only before it has had any effect.
  std::shared_ptr<Subscription> open(const std::shared_ptr<Group>& group, int publisher,
                                     uint64_t name);
  void close(Subscription& subscription);
  // For the newest version, unless one is on its way.
  void ask(Subscription& subscription, bool wants_message = false);
  // How many bytes have come of the versions that are on their way, if there are any.
  std::optional<size_t> arriving(const Subscription& subscription);

  // A receive from this address finishes at the next change, and fails if none can come.
  Address address_of_changes(const Subscription& subscription);
  void wake(const Subscription& subscription);
  void note_change(Subscription& subscription);

  void on_notice(int peer, uint32_t id, uint64_t version, ByteView body);
  void on_version(int peer, uint32_t id, uint64_t version, bool is_mapped);

  bool has_work() const { return !ended_.empty(); }
  void advance();
  // The group, or with null every one, is closing, or has been replaced.
  void leave(const Group* group);

 private:
  using ReceiveKey = std::pair<uint32_t, uint64_t>;  // a subscription, and its nth delivery

  struct Receive : OwnTransfer {
    Receive() : OwnTransfer(Kind::kReceive) {}

    ReceiveKey key;
    uint64_t version = 0;
  };

  Subscription* find(int peer, uint32_t id);
  SureVector<Receive*> receives_of(const Subscription& subscription);
  void tell(const Subscription& subscription, FrameType type, uint64_t number, ByteView body = {});
  std::shared_ptr<Message> map(const Subscription& subscription, const Descriptor& memory);
  void unlist(Subscription& subscription);

  PointToPoint& base_;
  Publishers& own_;
  SureMap<uint32_t, std::shared_ptr<Subscription>> subscriptions_;
  uint32_t last_id_ = 0;
  SureMap<int, size_t> counts_;  // by publisher
  SureMap<ReceiveKey, Receive> receives_;
  Operations ended_;
};

}  // namespace tw
