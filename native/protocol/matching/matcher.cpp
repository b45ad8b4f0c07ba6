#include "protocol/matching/matcher.hpp"

namespace tw {

void Matcher::index(int form) {
  indexed_[form] = true;
  for (Message* message : unexpected()) {
    if (!message->came_back)
      unexpected_[form].insert(in_form(message->address, form), *message, form);
  }
}

void Matcher::add_returned(Message& message) {
  for (int form = 0; form < kForms; ++form) {
    returned_.emplace(Place{in_form(message.address, form), message.sequence}, &message);
  }
}

void Matcher::remove_returned(const Message& message) {
  for (int form = 0; form < kForms; ++form) {
    if (returned_.erase({in_form(message.address, form), message.sequence}) == 0) return;
  }
  count_out(message);
}

Message* Matcher::oldest_with_returned(const Address& receive, Message* first) const {
  const auto found = returned_.lower_bound(Place{receive, 0});
  if (found == returned_.end() || found->first.first != receive) return first;
  return first != nullptr && first->sequence < found->second->sequence ? first : found->second;
}

Message* Matcher::find_returned(const Address& from, uint64_t sequence) const {
  const auto found = returned_.find(Place{from, sequence});
  return found != returned_.end() ? found->second : nullptr;
}

Messages Matcher::unexpected(uint64_t context, size_t most) const {
  most = std::min(most, unexpected_count_);
  Messages found;
  found.reserve(most);
  const Address own = anything_in(context);
  for (auto one = returned_.lower_bound(Place{own, 0});
       one != returned_.end() && one->first.first == own && found.size() < most; ++one) {
    found.push_back(one->second);
  }
  unexpected_[kWholeContext].list(own, kWholeContext, found, most);
  unexpected_[kWholeContext].list_all_but(own, kWholeContext, found, most);
  for (auto one = returned_.begin(); one != returned_.end() && found.size() < most; ++one) {
    const Address& queue = one->first.first;
    if (form_of(queue) == kWholeContext && queue != own) found.push_back(one->second);
  }
  return found;
}

}  // namespace tw
