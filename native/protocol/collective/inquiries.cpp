// Finds out why a collective cannot finish: who called something else, and who never entered.
#include "os/clock.hpp"
#include "protocol/collective/collectives.hpp"

namespace tw {
namespace {

// A stopped member never answers, and a timeout must not depend on it.
constexpr int64_t kLongestInquiry = 250 * kMillisecond;
constexpr size_t kHistoryLength = 4096;

CollectiveQueue::Inquiry& begin_inquiry(CollectiveQueue& queue, CollectiveQueue::Failure failure,
                                        uint64_t asked_about) {
  using Inquiry = CollectiveQueue::Inquiry;
  queue.inquiry = std::allocate_shared<Inquiry>(
      Sure<Inquiry>(), Inquiry{std::move(failure), std::nullopt, asked_about, 0});
  return *queue.inquiry;
}

// Null if it is too long ago.
const std::string* own_call(const CollectiveQueue& queue, uint64_t number) {
  const auto after =
      std::ranges::upper_bound(queue.history, number, {}, &CollectiveQueue::OwnCall::number);
  return after == queue.history.begin() ? nullptr : std::prev(after)->text.get();
}

ByteView take_line(ByteView& text) {
  const ByteView line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(text.size(), line.size() + 1));
  return line;
}

// The first of `lines` that `others` lack, or nothing. Both are sorted.
ByteView first_line_missing(ByteView lines, ByteView others) {
  ByteView other = take_line(others);
  while (!lines.empty()) {
    const ByteView line = take_line(lines);
    while (other < line && !others.empty()) other = take_line(others);
    if (other != line) return line;
  }
  return {};
}

Text where_in_job(const Group& group) {
  if (group.context == 0) return {};
  Text text = text_of("in group [", group.members.front());
  for (size_t place = 1; place < std::min(group.members.size(), kMostNamed); ++place) {
    text += text_of(", ", group.members[place]);
  }
  return text_of(text, group.members.size() > kMostNamed ? ", ...], " : "], ");
}

}  // namespace

void CollectiveQueue::note_call(const std::shared_ptr<const std::string>& call) {
  const uint64_t number = next_number++;
  if (!history.empty() && (history.back().text == call || *history.back().text == *call)) return;
  if (history.size() == 2 * kHistoryLength) {
    history.erase(history.begin(), history.begin() + kHistoryLength);
  }
  history.push_back({number, call});
}

// About the first in the queue, which is what holds up any other.
void Collectives::call_the_roll(Group& group, Failure failure) {
  CollectiveQueue& queue = *group.collectives;
  if (queue.inquiry) {
    Failure& other = queue.inquiry->failure;
    if (failure.from_number < other.from_number) other = std::move(failure);
    return;
  }
  const Collective& first = *queue.first();
  if (first.number != failure.from_number) failure.reason += text_of(" behind ", *first.plan->call);
  CollectiveQueue::Inquiry& inquiry = begin_inquiry(queue, std::move(failure), first.number);
  inquiring_.add(group);
  const RollCall& roll_call = inquiry.roll_call.emplace(p2p_.peers, group);
  for (const int peer : group.members) {
    // A timeout that is shorter than a stall may yet be due to a disagreement.
    check_with(group, peer, FrameType::kRollCall, first);
  }
  if (roll_call.is_complete()) end_inquiry(group);
}

// A message that is still waiting when its collective is over was meant for another call.
std::optional<Collectives::Stray> Collectives::find_stray(const Group& group, uint64_t last_over,
                                                          int64_t except_tag) {
  const auto stray_from = [&](int peer, int64_t tag) -> std::optional<Stray> {
    const auto number = sent_for(tag, last_over);
    if (!number || group.rank_of(peer) < 0) return std::nullopt;
    const std::string* ours = own_call(*group.collectives, *number);
    return Stray{
        *number, peer, ours,
        text_of(group.name_of(peer), " made another call when ", group.name_of(p2p_.peers.rank),
                " called ", ours != nullptr ? ByteView(*ours) : "an earlier one")};
  };
  const PostQueues& queues = group.collectives->posts;
  for (const PostQueues::Queue& queue : queues.of_senders) {
    const int64_t tag = posts().first_from(queues, queue.peer)->head.tag;
    if (tag == except_tag) continue;
    if (std::optional<Stray> stray = stray_from(queue.peer, tag)) return stray;
  }
  if (p2p_.inbox.matcher().unexpected_count() == 0) return std::nullopt;
  const Message* message = p2p_.inbox.first_for(anything_in(group.context + 1));
  if (message == nullptr || message->address.tag == except_tag) return std::nullopt;
  return stray_from(message->address.peer, message->address.tag);
}

bool Collectives::inquires_into_stray(Group& group, int64_t except_tag) {
  CollectiveQueue& queue = *group.collectives;
  const std::optional<Stray> stray = find_stray(group, queue.first()->number, except_tag);
  if (!stray) return false;
  begin_inquiry(queue, {stray->number, Outcome::kMismatch, p2p_.peers.rank, stray->reason},
                stray->number);
  inquiring_.add(group);
  if (stray->own_call == nullptr || p2p_.peers.is_gone(group, stray->peer)) {
    end_inquiry(group);
  } else if (stray->number == queue.first()->number) {
    check_with(group, stray->peer, FrameType::kCheck, *queue.first());
  } else {
    tell(group, stray->peer, FrameType::kCheck, {stray->number, 0, 0}, *stray->own_call);
  }
  return true;
}

void Collectives::leave(Group& group) {
  CollectiveQueue* queue = group.collectives.get();
  if (queue == nullptr) return;
  if (queue->next_number > 0 && !queue->failure && untold_disagreement_.empty()) {
    // A group that was dropped is told of by another's close.
    if (const std::optional<Stray> stray = find_stray(group, queue->next_number - 1)) {
      untold_disagreement_ = text_of(where_in_job(group), stray->reason);
    }
  }
  posts().drop_all(queue->posts);
}

void Collectives::end_inquiry(Group& group) {
  CollectiveQueue& queue = *group.collectives;
  if (!queue.inquiry) return;
  Failure failure = std::move(queue.inquiry->failure);
  if (const std::optional<RollCall>& roll_call = queue.inquiry->roll_call) {
    failure.reason += roll_call->finding(queue.run ? queue.run->awaited() : SureVector<int>());
  }
  queue.inquiry.reset();
  fail(group, std::move(failure));
}

void Collectives::on_presence(int peer, Group& group, const CollectiveHead& about) {
  CollectiveQueue::Inquiry* inquiry = queue_of(group).inquiry.get();
  if (!inquiry || !inquiry->roll_call || inquiry->asked_about != about.collective) return;
  inquiry->roll_call->note_answer(peer, about.outcome != 0);
  if (inquiry->roll_call->is_complete()) end_inquiry(group);
}

void Collectives::on_check(int peer, Group& group, const CollectiveHead& about, ByteView call) {
  CollectiveQueue& queue = queue_of(group);
  const Call theirs{about.collective, Text(call), peer};
  if (theirs.number >= queue.next_number) {
    std::erase_if(queue.early, [&](const Call& earlier) { return earlier.rank == peer; });
    queue.early.push_back(theirs);
  } else if (const std::string* ours = own_call(queue, theirs.number)) {
    const Collective* running = queue.first();
    const bool is_running = running != nullptr && running->number == theirs.number;
    compare(group, theirs, *ours, is_running ? ByteView(running->plan->contents) : ByteView());
  }
}

// The call is the text's first line, and its contents are the others.
void Collectives::check_with(const Group& group, int peer, FrameType type,
                             const Collective& collective) {
  const Plan& plan = *collective.plan;
  tell(group, peer, type, {collective.number, 0, 0},
       text_of(*plan.call, plan.contents.empty() ? "" : "\n", plan.contents));
}

void Collectives::compare(Group& group, const Call& theirs, ByteView ours, ByteView contents) {
  ByteView their_contents = theirs.text;
  const ByteView their_call = take_line(their_contents);
  ByteView our_text = ours.substr(0, kLongestText);
  if (their_call == take_line(our_text)) return;
  const int rank = p2p_.peers.rank;
  const Text them = group.name_of(theirs.rank);
  const Text us = group.name_of(rank);
  Text reason = text_of(them, " called ", their_call, ", but ", us, " called ", ours);
  const auto add_difference = [&](const Text& who, ByteView has, ByteView other) {
    const ByteView line = other.empty() ? ByteView() : first_line_missing(has, other);
    if (!line.empty()) reason += text_of(". Only ", who, " has ", line);
  };
  add_difference(them, their_contents, contents);
  add_difference(us, contents, their_contents);
  fail(group, {theirs.number, Outcome::kMismatch, rank, std::move(reason)});
}

int64_t Collectives::watch_inquiries(int64_t now) {
  int64_t due = kNever;
  for (size_t left = inquiring_.size(); left > 0; --left) {
    Group& group = *inquiring_.front();
    inquiring_.remove(group);
    CollectiveQueue::Inquiry* inquiry = group.collectives->inquiry.get();
    if (!inquiry) continue;
    if (inquiry->began_ns == 0) inquiry->began_ns = now;
    const int64_t end = inquiry->began_ns + kLongestInquiry;
    due = std::min(due, std::max(now, end));
    if (now < end) {
      inquiring_.add(group);
    } else {
      end_inquiry(group);
    }
  }
  return due;
}

}  // namespace tw
