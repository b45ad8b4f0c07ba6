// Finds the oldest receive for a message, and the oldest message for a receive, in constant time.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "protocol/receive_index.hpp"

namespace tw {

class Matcher {
 public:
  void add(Operation& receive) { posted_.add(receive); }
  static bool is_posted(const Operation& receive) { return Posted::holds(receive); }
  // False if it was not posted.
  bool remove(Operation& receive) { return posted_.remove(receive); }
  Operation* first_receive(const Address& message) const { return posted_.first(message); }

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
    const int wanted = form_of(receive);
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
  using Posted = ReceiveIndex<Operation::kPostedHook>;

  Posted posted_;
  std::array<QueueTable<Message>, kForms> waiting_;
  // Messages are filed under a wildcard only once some receive has used it.
  std::array<bool, kForms> indexed_ = {true, false, false, false};
};

}  // namespace tw
