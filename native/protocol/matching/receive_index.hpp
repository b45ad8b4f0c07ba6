// A set of receives, which finds those that accept a message in constant time. Each is in the
// queue of its own address, in the order posted.
#pragma once

#include "protocol/matching/queue_table.hpp"
#include "protocol/operation.hpp"

namespace tw {

// A form says which of source (1) and tag (2) are wildcards.
inline constexpr int kForms = 4;

inline int form_of(const Address& address) {
  return (address.peer == kAny ? 1 : 0) | (address.tag == kAny ? 2 : 0);
}

inline Address in_form(Address address, int form) {
  if ((form & 1) != 0) address.peer = kAny;
  if ((form & 2) != 0) address.tag = kAny;
  return address;
}

inline Address anything_in(uint64_t context) {
  return {.context = context, .tag = kAny, .peer = kAny};
}

template <int kHook>
class ReceiveIndex {
 public:
  // Whether it is in any index that uses this hook.
  static bool holds(const Operation& receive) { return receive.hooks[kHook].next != nullptr; }

  void add(Operation& receive) {
    queues_[form_of(receive.address)].insert(receive.address, receive, kHook);
  }
  // False if it was not here.
  bool remove(Operation& receive) {
    if (!holds(receive)) return false;
    queues_[form_of(receive.address)].remove(receive.address, receive, kHook);
    return true;
  }

  Operation* first(const Address& message) const {
    Operation* first = queues_[0].front(message);
    for (int form = 1; form < kForms; ++form) {
      Operation* other = first_of_form(message, form);
      if (other != nullptr && (first == nullptr || other->sequence < first->sequence)) {
        first = other;
      }
    }
    return first;
  }
  Operation* first_of_form(const Address& message, int form) const {
    return queues_[form].front(in_form(message, form));
  }
  // The last receive with the same address as `first`.
  static Operation& last_like(const Operation& first) { return *first.hooks[kHook].previous; }

 private:
  std::array<QueueTable<Operation>, kForms> queues_;
};

}  // namespace tw
