// Whom a collective that has timed out was really waiting for. The rank that it waits for directly
// is usually healthy and waits in turn, so every member is asked whether it has entered.
// Guarded by the engine's lock.
#pragma once

#include "protocol/peer_table.hpp"

namespace tw {

inline constexpr size_t kMostNamed = 32;  // ranks in an error's text

class RollCall {
 public:
  RollCall(const PeerTable& peers, const Group& group);

  void note_answer(int rank, bool has_entered);
  bool is_complete() const { return unanswered_ == 0; }
  // As in ", waiting for rank 3, which never entered it". `awaited` are the ranks waited for
  // directly. All ranks that come in are the world's, and those in the text are the group's.
  Text finding(const SureVector<int>& awaited) const;

 private:
  enum class Answer : uint8_t { kNone, kAbsent, kEntered };

  SureVector<int> ranks_that_gave(Answer answer) const;

  const Group& group_;
  SureVector<Answer> answers_;  // by rank in the group
  size_t unanswered_ = 0;
};

}  // namespace tw
