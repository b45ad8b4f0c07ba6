// Finds the oldest receive for a message, and the oldest message for a receive, in constant time.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "protocol/operation.hpp"

namespace tw {

class Matcher {
 public:
  void add(Operation& receive) {
    posted_[form(receive.address)].insert(receive.address, receive, Operation::kPostedHook);
  }
  static bool is_posted(const Operation& receive) {
    return receive.hooks[Operation::kPostedHook].next != nullptr;
  }
  // False if it was not posted.
  bool remove(Operation& receive) {
    if (!is_posted(receive)) return false;
    posted_[form(receive.address)].remove(receive.address, receive, Operation::kPostedHook);
    return true;
  }
  Operation* first_receive(const Address& message) const {
    Operation* first = posted_[0].front(message);
    for (int form = 1; form < kForms; ++form) {
      Operation* other = posted_[form].front(in_form(message, form));
      if (other != nullptr && (first == nullptr || other->sequence < first->sequence)) {
        first = other;
      }
    }
    return first;
  }

  void add(Message& message) {
    for (int form = 0; form < kForms; ++form) {
      if (indexed_[form]) waiting_[form].insert(in_form(message.address, form), message, form);
    }
  }
  void remove(Message& message) {
    if (!message.is_waiting()) return;
    for (int form = 0; form < kForms; ++form) {
      if (indexed_[form]) waiting_[form].remove(in_form(message.address, form), message, form);
    }
  }
  Message* first_message(const Address& receive) {
    const int wanted = form(receive);
    if (!indexed_[wanted]) [[unlikely]] {
      indexed_[wanted] = true;
      for (Message* message : waiting()) {
        waiting_[wanted].insert(in_form(message->address, wanted), *message, wanted);
      }
    }
    return waiting_[wanted].front(receive);
  }

  // All unmatched messages, oldest first.
  std::vector<Message*> waiting() const {
    std::vector<Message*> all;
    waiting_[0].for_each(0, [&](Message& message) { all.push_back(&message); });
    std::ranges::sort(all, {}, &Message::sequence);
    return all;
  }

 private:
  // A form says which of source (1) and tag (2) are wildcards.
  static constexpr int kForms = 4;

  static int form(const Address& address) {
    return (address.peer == kAny ? 1 : 0) | (address.tag == kAny ? 2 : 0);
  }
  static Address in_form(Address address, int form) {
    if ((form & 1) != 0) address.peer = kAny;
    if ((form & 2) != 0) address.tag = kAny;
    return address;
  }

  std::array<QueueTable<Operation>, kForms> posted_;
  std::array<QueueTable<Message>, kForms> waiting_;
  // Messages are filed under a wildcard only once some receive has used it.
  std::array<bool, kForms> indexed_ = {true, false, false, false};
};

}  // namespace tw
