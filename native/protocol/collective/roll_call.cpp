#include "protocol/collective/roll_call.hpp"

namespace tw {
namespace {

Text listed(const Group& group, const SureVector<int>& ranks) {
  const size_t named = std::min(ranks.size(), kMostNamed);
  Text text;
  for (size_t index = 0; index < named; ++index) {
    const char* joint = index + 1 == ranks.size() ? " and " : ", ";
    text += text_of(index == 0 ? "" : joint, group.name_of(ranks[index]));
  }
  return named == ranks.size() ? text : text_of(text, " and ", ranks.size() - named, " more");
}

}  // namespace

RollCall::RollCall(const PeerTable& peers, const Group& group)
    : group_(group), answers_(group.members.size(), Answer::kNone), unanswered_(answers_.size()) {
  for (const int member : group.members) {
    // One that has gone was not needed, or this collective would have failed for that reason.
    if (member == peers.rank || peers.is_gone(group, member)) note_answer(member, true);
  }
}

void RollCall::note_answer(int rank, bool has_entered) {
  const int place = group_.rank_of(rank);
  require(place >= 0, "a rank answered for a group that it is not in");
  Answer& answer = answers_[static_cast<size_t>(place)];
  if (answer == Answer::kNone) --unanswered_;
  answer = has_entered ? Answer::kEntered : Answer::kAbsent;
}

SureVector<int> RollCall::ranks_that_gave(Answer answer) const {
  SureVector<int> ranks;
  for (size_t place = 0; place < answers_.size(); ++place) {
    if (answers_[place] == answer) ranks.push_back(group_.members[place]);
  }
  return ranks;
}

Text RollCall::finding(const SureVector<int>& awaited) const {
  const SureVector<int> absent = ranks_that_gave(Answer::kAbsent);
  const SureVector<int> silent = ranks_that_gave(Answer::kNone);
  Text text;
  if (!absent.empty()) {
    text = text_of(", waiting for ", listed(group_, absent), ", which never entered it");
  }
  if (!silent.empty()) {
    text += text_of(absent.empty() ? ", waiting for " : ", and for ", listed(group_, silent),
                    ", which did not answer and may be stopped");
  }
  if (!text.empty()) return text;
  text = ", which every rank had entered";
  return awaited.empty() ? text : text_of(text, ", while it waited for ", listed(group_, awaited));
}

}  // namespace tw
