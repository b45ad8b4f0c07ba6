// The short way through a barrier of one round, whose bookkeeping would cost more than its signals.
#include "protocol/collective/collectives.hpp"

namespace tw {
namespace {

std::span<const PlanStep> signals_of(const Plan& plan) {
  const std::vector<PlanStep>& steps = plan.phases[0].steps;
  return {steps.data(), steps[0].fan_out};
}

bool is_undisturbed(const CollectiveQueue& queue) {
  return queue.first() == nullptr && !queue.failure && !queue.inquiry && queue.early.empty();
}

}  // namespace

bool Collectives::begin_meeting(Group& group, const Plan& plan) {
  CollectiveQueue* queue = group.collectives.get();
  if (queue == nullptr || !is_undisturbed(*queue) || queue->signalled_tag != kAny ||
      group.state != Group::State::kOpen || p2p_.operations.trace_clock != nullptr) {
    return false;
  }
  SmallVector<int, 8> readers;
  for (const PlanStep& step : signals_of(plan)) {
    const int peer = group.members[static_cast<size_t>(step.peer)];
    if (!posts().reaches(peer) || p2p_.peers.is_gone(group, peer)) return false;
    readers.push_back(peer);
  }
  p2p_.operations.headroom.admit_call();
  const int64_t tag = tag_for(plan, queue->next_number);
  if (!posts().signal({group, tag, posts().next_round(), readers})) return false;
  queue->signalled_tag = tag;
  return true;
}

bool Collectives::try_end_meeting(Group& group, const Plan& plan) {
  CollectiveQueue& queue = *group.collectives;
  const std::span<const PlanStep> signals = signals_of(plan);
  if (queue.posts.of_senders.size() != signals.size() || !is_undisturbed(queue)) return false;
  const auto peer_of = [&](const PlanStep& step) {
    return group.members[static_cast<size_t>(step.peer)];
  };
  for (const PlanStep& step : signals) {
    const Post* post = posts().first_from(queue.posts, peer_of(step));
    if (post == nullptr || post->head.tag != queue.signalled_tag || post->head.nbytes != 0 ||
        post->head.place > PostHead::Place::kArea) {
      return false;
    }
  }
  if (p2p_.inbox.matcher().unexpected_count() > 0 &&
      find_stray(group, queue.next_number, queue.signalled_tag)) {
    return false;
  }
  for (const PlanStep& step : signals) {
    const Post post = posts().take_first_from(queue.posts, peer_of(step));
    posts().count_received(post);
    posts().close(post);
  }
  queue.signalled_tag = kAny;
  queue.note_call(plan.call);
  return true;
}

}  // namespace tw
