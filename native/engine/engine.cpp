#include "engine/engine.hpp"

#include <fcntl.h>

#include "data/recycler.hpp"
#include "link/shm/shm_link.hpp"

namespace tw {

// A waiter polls holding the GIL, then without it, then yields its core between polls, then sleeps.
constexpr int64_t kSpinWithGil = 2 * kMicrosecond;

constexpr int64_t kBlockedBeforeTakeIn = kMillisecond;
constexpr size_t kSelfRingBytes = size_t{128} << 10;
constexpr int kTurnsToEmptyARing = 1 << 15;

Engine::Engine(int rank, int size, size_t budget_bytes, size_t recycle_limit_bytes)
    : protocol_(rank, size, budget_bytes), links_(protocol_), ledger_(protocol_) {
  protocol_.operations.on_watched = [this](Operation& operation) { notify_watchers(operation); };
  links_.attach(rank, std::make_unique<ShmLink>(ShmLink::Setup{
                          .rank = rank,
                          .peer = rank,
                          .socket = {},
                          .memory = ShmLink::create_memory(kSelfRingBytes),
                          .doorbell = {fcntl(doorbell_fd(), F_DUPFD_CLOEXEC, 0), "dup"},
                          .pid = 0}));
  Recycler::instance().attach(recycle_limit_bytes);
  guard_against_fork();
}

Engine::~Engine() {
  end_close(nullptr);
  end_fork_guard();
}

void Engine::attach(int peer, std::unique_ptr<SocketLink> link) {
  const Guard guard(*this);
  if (protocol_.is_closing()) return;
  if (!protocol_.peers.is_server()) return links_.attach(peer, std::move(link));
  protocol_.forget_old_departures();
  links_.attach(peer, std::move(link));
  protocol_.admit(peer);
}

void Engine::disconnect(int client, std::string_view because) {
  const Guard guard(*this);
  links_.dismiss(client, because);
}

void Engine::expect(int peer) {
  const Guard guard(*this);
  if (!protocol_.peers.slots.has(peer)) protocol_.peers.add(peer);
}

void Engine::drop(int peer, std::string_view because, bool expels) {
  const Guard guard(*this);
  Peer& other = protocol_.peers[peer];
  if (other.gone() || stopped_) return;
  other.was_never_linked = other.link == nullptr;
  if (other.link == nullptr) return protocol_.lose(peer, because, true);
  if (expels) other.send_control(FrameType::kExpel, 0, 0);
  links_.end(peer, because, false);
}

void Engine::set_crowded(bool crowded) {
  const Guard guard(*this);
  backoff_.set_crowded(crowded);
}

bool Engine::progress() {
  const bool polled = links_.poll();
  return protocol_.advance() || polled;
}

bool Engine::is_busy() {
  return protocol_.operations.any_pending() || protocol_.inbox.fetcher().is_fetching() ||
         links_.has_backlog() || links_.is_starved() || protocol_.publishers.is_serving();
}

bool Engine::try_eager(Group& group, const Address& to, const Value& value) {
  refuse_if_forked();
  const std::scoped_lock lock(lock_);
  const bool sent = protocol_.try_eager(group, to, value);
  if (sent && to.peer != rank() && !protocol_.peers[to.peer].link->has_backlog()) [[likely]] {
    return true;
  }
  if (to.peer == rank()) links_.poll_peer(rank(), kTurnsToEmptyARing);
  if (sent) leave();
  return sent;
}

[[gnu::noinline]] void Engine::begin_serving(const Operation& operation) {
  const int peer = operation.address.peer;
  if (operation.kind == Kind::kReceive && peer == kAny) {
    links_.poll_if_due();
    if (protocol_.inbox.has_arrivals()) protocol_.inbox.judge_intake(now_ns());
  }
  if (operation.kind != Kind::kSend || peer == rank()) return;
  // It may have said that it has caught up.
  if (protocol_.outbox.backlog_bytes(peer) > star().max_backlog_bytes) {
    links_.poll_peer(peer, kTurnsToEmptyARing);
  }
  if (protocol_.is_too_far_behind(peer, now_ns())) {
    links_.dismiss(peer, "it left more sends unreceived than the server's max_backlog_bytes");
  }
}

void Engine::begin(Operation& operation) {
  if (protocol_.peers.is_server()) begin_serving(operation);
  const int peer = operation.address.peer;
  const bool sends = operation.kind == Kind::kSend;
  // The credit may be back already, unread.
  if (sends && protocol_.peers[peer].link != nullptr &&
      protocol_.outbox.lacks_credit(peer, operation.value)) {
    links_.poll_peer(peer, 64);
  }
  protocol_.start(operation);
  // What a rank sends to itself has arrived when the call returns.
  if (sends && peer == rank()) links_.poll_peer(peer, kTurnsToEmptyARing);
}

void Engine::start(Operation& operation) {
  const Guard guard(*this);
  begin(operation);
}

void Engine::count_wait() {
  waits_.store(waits_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  if (star().end != Star::End::kNone) backoff_.set_crowded(protocol_.peers.is_crowded);
  links_.disarm();
}

template <class IsOver>
bool Engine::spin_locked(IsOver is_over) {
  if (is_over()) return true;
  count_wait();
  const unsigned polls_per_look = links_.has_remote() ? 1 : 8;
  int64_t give_up_at = 0;
  for (unsigned polls = 1;; ++polls) {
    const bool moved = progress();
    if (moved && is_over()) return true;
    if (!moved && backoff_.gives_way()) return false;
    if (polls % polls_per_look != 0 && !protocol_.has_work()) continue;
    const int64_t now = now_ns();
    if (give_up_at == 0) give_up_at = now + kSpinWithGil;
    if (now >= give_up_at) return false;
  }
}

bool Engine::start_and_spin(Operation& operation) {
  const Guard guard(*this);
  begin(operation);
  return spin_locked([&] { return operation.finished(); });
}

bool Engine::try_meeting(Group& group, const Plan& plan) {
  const Guard guard(*this);
  Collectives& collectives = protocol_.collectives;
  return collectives.begin_meeting(group, plan) &&
         spin_locked([&] { return collectives.try_end_meeting(group, plan); });
}

bool Engine::spin(Condition is_over) {
  const Guard guard(*this);
  return spin_locked(is_over);
}

bool Engine::wait(Condition is_over, Wait& wait, int64_t until) {
  const Guard guard(*this);
  count_wait();
  waiters_.store(waiters_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  protocol_.outbox.set_awaited(true);
  bool over = is_over();
  while (!over && !stopped_) {
    const bool moved = progress();
    over = is_over();
    if (over) break;
    const int64_t now = now_ns();
    account(wait, now);
    if (now >= until) break;
    const int64_t chores_due = do_chores(now, wait.since);
    announce_changes();
    if (moved) {
      wait.idle_since = now;
      lock_.let_others_in();
    } else {
      idle(wait, now, std::min(until, chores_due));
    }
  }
  if (wait.entry.is_open()) {
    wait.uncounted_since = now_ns();
    ledger_.close(wait.entry, wait.uncounted_since);
  }
  waiters_.store(waiters_.load(std::memory_order_relaxed) - 1, std::memory_order_relaxed);
  protocol_.outbox.set_awaited(waiters_.load(std::memory_order_relaxed) > 0);
  return over || is_over();
}

// Returns when to call again at the latest.
int64_t Engine::do_chores(int64_t now, int64_t blocked_since) {
  if (links_.is_starved()) links_.check_starved(now);
  int64_t due = protocol_.collectives.is_running() ? protocol_.collectives.watch(now) : kNever;
  if (protocol_.inbox.has_arrivals()) due = std::min(due, protocol_.inbox.relieve_receives(now));
  if (blocked_since == kNever || !protocol_.inbox.can_take_in()) return due;
  if (now < blocked_since + kBlockedBeforeTakeIn) {
    return std::min(due, blocked_since + kBlockedBeforeTakeIn);
  }
  due = std::min(due, protocol_.inbox.take_in(now));
  return protocol_.inbox.has_work() ? now : due;
}

void Engine::check_sockets(int64_t now) {
  if (now - sockets_checked_ns_ < kMillisecond) return;
  sockets_checked_ns_ = now;
  links_.check_sockets();
}

void Engine::account(Wait& wait, int64_t now) {
  if (wait.entry.is_open()) {
    ledger_.sample_if_due(now);
  } else if (now - wait.since >= WaitLedger::kShortestWait) {
    ledger_.open(wait.entry, wait.uncounted_since);
  }
}

void Engine::idle(Wait& wait, int64_t now, int64_t wake_at) {
  const int64_t idle_ns = now - wait.idle_since;
  const bool mates_wait_too = spreader_.mates().is_part_of(protocol_.collectives.heard());
  const Backoff::Step step = backoff_.next(now, idle_ns, mates_wait_too);
  if (step == Backoff::Step::kPoll) {
    lock_.let_others_in();
  } else if (step == Backoff::Step::kYield || wake_at - now < kMillisecond / 2) {
    if (protocol_.peers.is_crowded) {
      // A client sees only its server, and all would flee that one's core for the next.
      backoff_.set_core_mates(Backoff::kMostMates);
    } else if (backoff_.gives_way()) {
      spreader_.consider(links_, rank(), now);
      backoff_.set_core_mates(spreader_.core_mates());
    }
    lock_.unlock();
    sched_yield();
    const int64_t back = now_ns();
    lock_.lock();
    backoff_.yielded(now, back);
    account(wait, back);  // before a poll ends the wait, which may have lasted a time slice
  } else {
    if (wait.polls) wake_at = std::min(wake_at, now + std::max(kMillisecond, idle_ns / 8));
    if (wait.entry.is_open()) {
      ledger_.sample_before_sleep(now);
    } else {
      ledger_.open(wait.entry, wait.uncounted_since);
    }
    sleep(Sleeper::kWaiter, wake_at - now);
    backoff_.slept(now_ns() - wait.idle_since);
  }
}

void Engine::sleep(Sleeper who, int64_t duration_ns) {
  if (links_.is_starved()) [[unlikely]] {
    lock_.unlock();
    // Not on the links, since that one would wake us at once.
    std::this_thread::sleep_for(std::chrono::nanoseconds(std::min(duration_ns, kMillisecond)));
    lock_.lock();
    return links_.check_sockets();
  }
  if (sleeper_ != Sleeper::kNobody) {
    if (sleeper_ == Sleeper::kProgressThread) kick();
    ++followers_;
    cover_for_sleeper();
    followers_wake_.wait_for(lock_, std::chrono::nanoseconds(std::min(duration_ns, kSecond)));
    --followers_;
    return;
  }
  if ((who == Sleeper::kProgressThread && !is_busy()) || links_.arm()) {
    links_.prepare_to_block();
    sleeper_ = who;
    Poller::Events room;
    lock_.unlock();
    const std::span<epoll_event> events = links_.block(room, duration_ns);
    lock_.lock();
    sleeper_ = Sleeper::kNobody;
    kicked_ = false;
    links_.handle(events, true);
    // A waiter goes on driving, and wakes the others when it has something for them or leaves.
    if (who == Sleeper::kProgressThread && followers_ > 0) followers_wake_.notify_all();
  }
  links_.disarm();
}

void Engine::kick() {
  if (!std::exchange(kicked_, true)) links_.doorbell().ring();
}

void Engine::announce_changes() {
  const uint64_t changes = protocol_.operations.changes();
  if (std::exchange(announced_changes_, changes) == changes) return;
  if (sleeper_ == Sleeper::kWaiter) kick();
  if (followers_ > 0) followers_wake_.notify_all();
}

// This thread stops polling, and may have disarmed the links or made work since the other slept.
void Engine::cover_for_sleeper() {
  if (kicked_ || (sleeper_ == Sleeper::kProgressThread && !is_busy())) return;
  if (protocol_.has_work() || protocol_.inbox.has_new_arrivals() || links_.has_backlog() ||
      links_.is_starved() || (!links_.is_armed() && !links_.arm()))
    kick();
}

void Engine::leave() {
  if (waiters_.load(std::memory_order_relaxed) > 0) {
    announce_changes();
    if (sleeper_ == Sleeper::kNobody && followers_ > 0) followers_wake_.notify_one();
  } else if (stopped_) {
    if (sleeper_ == Sleeper::kNobody && !progress_thread_.joinable()) links_.close_descriptors();
    return;
  } else if (sleeper_ == Sleeper::kNobody && is_busy()) {
    left_work_.store(true, std::memory_order_relaxed);
    if (!std::exchange(thread_attentive_, true)) nap_.ring();
  }
  if (sleeper_ != Sleeper::kNobody) cover_for_sleeper();
}

void Engine::poll_once() {
  const Guard guard(*this);
  check_sockets(now_ns());
  for (int turns = 0; turns < 16 && links_.poll(); ++turns) {
  }
  protocol_.advance();
}

void Engine::catch_up() {
  constexpr int64_t kLongest = 5 * kMillisecond;  // a stream may never let up
  const Guard guard(*this);
  const int64_t began = now_ns();
  links_.check_sockets();
  for (int turns = 1; links_.poll(); ++turns) {
    if (turns % 256 == 0 && now_ns() - began > kLongest) break;
  }
  protocol_.advance();
}

void Engine::watch(Operation& operation, std::shared_ptr<Notifier> notifier, uint64_t token) {
  const Guard guard(*this);
  if (operation.finished()) return notifier->post(token);
  watches_.emplace(&operation, Watch{.notifier = std::move(notifier), .token = token});
  operation.watched = true;
  thread_wanted_now_ = true;
  if (sleeper_ == Sleeper::kNobody) {
    nap_.ring();
  } else if (protocol_.inbox.can_take_in()) {
    kick();
  }
}

void Engine::unwatch(Operation& operation, uint64_t token) {
  const Guard guard(*this);
  const auto [first, last] = watches_.equal_range(&operation);
  const auto found =
      std::find_if(first, last, [&](const auto& watch) { return watch.second.token == token; });
  if (found != last) watches_.erase(found);
}

void Engine::notify_watchers(Operation& operation) {
  const auto [first, last] = watches_.equal_range(&operation);
  for (auto watch = first; watch != last; ++watch)
    watch->second.notifier->post(watch->second.token);
  watches_.erase(first, last);
}

void Engine::fail(Staging& staging, std::string_view reason) {
  const Guard guard(*this);
  if (staging.operation == nullptr) return;
  staging.failure = reason;
  protocol_.release(staging);
  if (staging.operation != nullptr) protocol_.withdraw(*staging.operation, Outcome::kInterrupted);
  // The receiver counts on a payload that will never be whole. Only a loss can tell it so.
  if (staging.operation != nullptr && staging.operation->kind == Kind::kSend) {
    links_.end(staging.operation->address.peer, text_of("a send to it broke off: ", reason), false);
  }
}

bool Engine::is_drained(Group* group) {
  return protocol_.try_leave(group) && protocol_.is_settled(group) &&
         (group != nullptr || links_.unflushed().empty());
}

Engine::Undelivered Engine::end_close(Group* group) {
  Undelivered undelivered;
  {
    const Guard guard(*this);
    if (stopped_) return undelivered;
    protocol_.begin_close(group);
    if (group == nullptr) undelivered.unflushed_peers = links_.unflushed();
    undelivered.sends = protocol_.end_close(group);
    if (group != nullptr) return undelivered;
    stopped_ = true;
    links_.destroy_links();
    links_.doorbell().ring();
    followers_wake_.notify_all();
  }
  stop_progress_thread();
  Recycler::instance().detach();
  return undelivered;
}

}  // namespace tw
