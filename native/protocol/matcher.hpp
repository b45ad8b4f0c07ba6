// Finds the oldest receive for a message, and the oldest message for a receive, in constant time.
#pragma once

#include <algorithm>
#include <array>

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
    ++waiting_count_;
    if (message.came_back) [[unlikely]] {
      return add_again(message);
    }
    for (int form = 0; form < kForms; ++form) {
      if (indexed_[form]) waiting_[form].insert(in_form(message.address, form), message, form);
    }
  }
  void remove(Message& message) {
    if (!message.is_waiting()) return;
    for (int form = 0; form < kForms; ++form) {
      if (indexed_[form]) waiting_[form].remove(in_form(message.address, form), message, form);
    }
    --waiting_count_;
    if (message.came_back) [[unlikely]] {
      forget_return(message);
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

  // Null unless that message came back, and is still waiting.
  Message* find_returned(const Address& from, uint64_t sequence) const {
    const auto found = returned_.find(Place{from, sequence});
    return found != returned_.end() ? found->second : nullptr;
  }

  size_t waiting_count() const { return waiting_count_; }
  // Up to `most` unmatched messages, those of `context` first. Each context's are oldest first.
  Messages waiting(uint64_t context = 0, size_t most = SIZE_MAX) const {
    most = std::min(most, waiting_count_);
    Messages found;
    found.reserve(most);
    waiting_[kWholeContext].list(anything_in(context), kWholeContext, found, most);
    waiting_[kWholeContext].list_all_but(anything_in(context), kWholeContext, found, most);
    return found;
  }

 private:
  using Posted = ReceiveIndex<Operation::kPostedHook>;
  static constexpr int kWholeContext = kForms - 1;

  using Place = std::pair<Address, uint64_t>;  // a queue, and a sequence in it

  void add_again(Message& message);
  void forget_return(const Message& message);

  Posted posted_;
  std::array<QueueTable<Message>, kForms> waiting_;
  // Messages are filed under a single wildcard only once some receive has used it.
  std::array<bool, kForms> indexed_ = {true, false, false, true};
  size_t waiting_count_ = 0;
  // Messages that came back belong in the middle of their queues, and are each other's landmarks.
  SureMap<Place, Message*> returned_;
};

}  // namespace tw
