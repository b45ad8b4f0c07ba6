// Finds the oldest receive for a message, and the oldest message for a receive, in constant time.
// A message that came back from a receive belongs in the middle of its queues, so those are kept
// apart, in a search tree. Guarded by the engine's lock.
#pragma once

#include "protocol/matching/turns.hpp"
#include "protocol/star.hpp"

namespace tw {

class Matcher {
 public:
  void add(Operation& receive) { posted_.add(receive); }
  static bool is_posted(const Operation& receive) { return Posted::holds(receive); }
  // False if it was not posted.
  bool remove(Operation& receive) { return posted_.remove(receive); }
  Operation* first_receive(const Address& message) const { return posted_.first(message); }

  void add(Message& message) {
    ++unexpected_count_;
    if (has_turn(message)) turns_.add(message.address);
    if (message.came_back) [[unlikely]] {
      return add_returned(message);
    }
    for (int form = 0; form < kForms; ++form) {
      if (indexed_[form]) unexpected_[form].insert(in_form(message.address, form), message, form);
    }
  }
  // It need not be waiting.
  void remove(Message& message) {
    if (message.came_back) [[unlikely]] {
      return remove_returned(message);
    }
    if (message.hooks[0].next == nullptr) return;
    for (int form = 0; form < kForms; ++form) {
      if (indexed_[form]) unexpected_[form].remove(in_form(message.address, form), message, form);
    }
    count_out(message);
  }
  Message* first_message(const Address& receive) {
    const int wanted = form_of(receive);
    if (!indexed_[wanted]) [[unlikely]] {
      index(wanted);
    }
    Message* first = unexpected_[wanted].front(receive);
    return returned_.empty() ? first : oldest_with_returned(receive, first);
  }
  // Null unless that message came back, and is still waiting.
  Message* find_returned(const Address& from, uint64_t sequence) const;

  // For a server, before any message has come. Only those of its stars have turns.
  void take_turns() { takes_turns_ = true; }
  Turns& turns() { return turns_; }

  size_t unexpected_count() const { return unexpected_count_; }
  // Up to `most` unmatched messages, those of `context` first.
  Messages unexpected(uint64_t context = 0, size_t most = SIZE_MAX) const;

 private:
  using Posted = ReceiveIndex<Operation::kPostedHook>;
  using Place = std::pair<Address, uint64_t>;  // a queue, and a sequence in it
  static constexpr int kWholeContext = kForms - 1;

  bool has_turn(const Message& message) const {
    return takes_turns_ && is_star_context(message.address.context);
  }
  void count_out(const Message& message) {
    --unexpected_count_;
    if (has_turn(message)) turns_.remove(message.address);
  }
  void index(int form);
  void add_returned(Message& message);
  void remove_returned(const Message& message);
  Message* oldest_with_returned(const Address& receive, Message* first) const;

  Posted posted_;
  std::array<QueueTable<Message>, kForms> unexpected_;
  // Messages are filed under a single wildcard only once some receive has used it.
  std::array<bool, kForms> indexed_ = {true, false, false, true};
  SureMap<Place, Message*> returned_;  // each under all its forms
  size_t unexpected_count_ = 0;
  bool takes_turns_ = false;
  Turns turns_;
};

}  // namespace tw
