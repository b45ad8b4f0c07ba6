#include "protocol/matcher.hpp"

namespace tw {

void Matcher::add_again(Message& message) {
  for (int form = 0; form < kForms; ++form) {
    if (!indexed_[form]) continue;
    const Address queue = in_form(message.address, form);
    const auto own = returned_.emplace(Place{queue, message.sequence}, &message).first;
    const auto is_in_queue = [&](auto other) {
      return other != returned_.end() && other->first.first == queue;
    };
    const auto older = own == returned_.begin() ? returned_.end() : std::prev(own);
    const auto near = is_in_queue(older) ? older : std::next(own);
    if (is_in_queue(near)) {
      waiting_[form].insert_near(queue, *near->second, message, form);
    } else {
      waiting_[form].insert(queue, message, form);
    }
  }
}

void Matcher::forget_return(const Message& message) {
  for (int form = 0; form < kForms; ++form) {
    returned_.erase({in_form(message.address, form), message.sequence});
  }
}

}  // namespace tw
