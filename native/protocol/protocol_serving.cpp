// The part of the protocol by which a server's clients come and go.
#include "os/clock.hpp"
#include "protocol/protocol.hpp"

namespace tw {
namespace {

// Their counters, and why they went, are kept for a while.
constexpr size_t kRememberedDepartures = 256;
constexpr int64_t kLongestStandstill = 5 * kSecond;
constexpr int64_t kMostRequestsInArrears = 16;

}  // namespace

void Protocol::make_star(const Star& star) {
  peers.star = star;
  if (peers.is_server()) inbox.take_turns();
}

void Protocol::admit(int client) {
  for (const std::shared_ptr<Group>& star : stars_) {
    if (star->state != Group::State::kLeft) continue;
    peers[client].send_control(FrameType::kLeave, 0, star->context);
  }
  peers[client].send_control(FrameType::kAdmit, 0, 0);
  announce_clients();
}

// Only to an `accept` that waits, so that a server which never calls it keeps nothing.
void Protocol::announce_clients() {
  for (const std::shared_ptr<Group>& star : stars_) {
    const Address from = admissions_of(star->context);
    int& last = star->last_accepted;
    while (last + 1 < peers.size && inbox.matcher().first_receive(from) != nullptr) {
      if (!try_allocating([&] { inbox.announce(from, last + 1); })) return;
      ++last;
    }
  }
}

void Protocol::on_admit(int peer) {
  require(peers.is_client() && peer == kServerRank, "an admission came unasked");
  inbox.announce(admissions_of(0), peers.rank);
}

void Protocol::on_crowded(bool is_crowded) {
  require(peers.is_client(), "it is no server");
  peers.is_crowded = is_crowded;
}

void Protocol::note_departure(int client) {
  for (const auto& [context, group] : peers.groups) std::erase(group->leavers, client);
  std::erase_if(peers.groups, [&](const auto& entry) {
    const Group& group = *entry.second;
    return group.introduced_by >= 0 && peers[group.introduced_by].link == nullptr &&
           group.leavers.empty();
  });
  inbox.note_departure(client);
  departed_.push_back(client);
}

// A burst of the server's own is no fault of a client that is taking it.
bool Protocol::is_too_far_behind(int client, int64_t now) {
  std::optional<Arrears>& arrears = arrears_[client];
  if (outbox.backlog_bytes(client) <= peers.star.max_backlog_bytes) {
    arrears.reset();
    return false;
  }
  const Traffic& traffic = peers[client].traffic;
  const uint64_t surplus = traffic.messages_received - traffic.messages_sent;
  const uint64_t steps = outbox.steps_towards(client);
  if (!arrears) arrears = {.moved_ns = now, .steps = steps, .first_surplus = surplus};
  if (std::exchange(arrears->steps, steps) != steps) arrears->moved_ns = now;
  return now - arrears->moved_ns > kLongestStandstill ||
         static_cast<int64_t>(surplus - arrears->first_surplus) > kMostRequestsInArrears;
}

void Protocol::forget_old_departures() {
  for (; departed_.size() > kRememberedDepartures; departed_.pop_front()) {
    if (peers[departed_.front()].link != nullptr) return;  // a member that is still closing
    inbox.forget(departed_.front());
    peers.forget(departed_.front());
  }
}

size_t Protocol::bytes_left_behind() const {
  size_t nbytes = inbox.bytes_held_for(kAny);  // of the forgotten
  for (const int client : departed_) nbytes += inbox.bytes_held_for(client);
  return nbytes;
}

}  // namespace tw
