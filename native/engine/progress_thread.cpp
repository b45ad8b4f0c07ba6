// The progress thread drives when no call does. It never takes the GIL.
//
// Waking it costs a system call, so a program that keeps calling must not have to. While calls keep
// waiting it naps, and it takes over once a whole nap has passed without one.
#include "data/recycler.hpp"
#include "engine/engine.hpp"
#include "os/thread.hpp"

namespace tw {

constexpr int64_t kShortNap = kMillisecond;  // while calls return with work pending
constexpr int64_t kLongNap = 40 * kMillisecond;
constexpr int64_t kHouseKeepingPeriod = 250 * kMillisecond;
constexpr int64_t kSpin = 20 * kMicrosecond;

void Engine::start_progress_thread(bool crowded) {
  const Guard guard(*this);
  backoff_.set_crowded(crowded);
  started_ns_ = now_ns();
  progress_thread_ = start_thread("tensorwire", [this](std::promise<void> ready) {
    prepare_thread_to_throw();
    ready.set_value();
    run_progress_thread();
  });
}

void Engine::stop_progress_thread() {
  std::thread thread;
  {
    const std::scoped_lock lock(lock_);
    thread_wanted_now_ = true;
    nap_.ring();
    thread.swap(progress_thread_);
  }
  if (thread.joinable()) thread.join();
  const Guard guard(*this);
  nap_.close();
}

void Engine::remind_of_finished() {
  if (has_finished() && remind_ && !std::exchange(reminded_, true)) remind_();
}

void Engine::keep_house(int64_t now) {
  check_sockets(now);
  if (now - house_kept_ns_ < kHouseKeepingPeriod) return;
  house_kept_ns_ = now;
  remind_of_finished();
  links_.check_hosts(now);
  if (star().end != Star::End::kNone) links_.rest();
  if (protocol_.peers.is_server()) protocol_.announce_clients();
  protocol_.outbox.recall_freed_pages();
  protocol_.operations.headroom.trim();
  protocol_.collectives.posts().shown.hide_freed();
  protocol_.publishers.tend(now);
  Publishers::Surplus surplus = protocol_.publishers.take_surplus(now);
  lock_.unlock();
  surplus.clear();
  Recycler::instance().trim(now);
  lock_.lock();
}

void Engine::nap_while_callers_drive() {
  thread_attentive_ = left_work_.exchange(false) || (waiters_ == 0 && is_busy());
  const bool attentive = thread_attentive_;
  waits_seen_by_thread_ = waits_;
  lock_.unlock();
  // Short naps follow each other without the lock, which would disturb the caller.
  for (int64_t napped = 0; napped < kLongNap; napped += kShortNap) {
    nap_.wait(attentive ? kShortNap : kLongNap);
    const uint64_t waits = waits_;
    if (!attentive || thread_wanted_now_ || waits == waits_seen_by_thread_) break;
    if (napped + kShortNap < kLongNap) waits_seen_by_thread_ = waits;
  }
  lock_.lock();
}

void Engine::run_progress_thread() {
  const std::scoped_lock lock(lock_);
  int64_t moved_at = 0;
  for (;;) {
    const int64_t now = now_ns();
    keep_house(now);
    if (stopped_) return;
    if (thread_wanted_now_.exchange(false)) waits_seen_by_thread_ = waits_;
    if (waiters_ > 0 || waits_ != waits_seen_by_thread_) {
      announce_changes();
      if (sleeper_ != Sleeper::kNobody) cover_for_sleeper();
      nap_while_callers_drive();
      continue;
    }
    const bool moved = progress();
    // A request that is awaited counts as a blocked call.
    const int64_t due = do_chores(now, watches_.empty() ? kNever : 0);
    if (moved) moved_at = now;
    ledger_.sample_if_due(now);
    if (moved || due <= now || (!backoff_.gives_way() && now - moved_at < kSpin && is_busy())) {
      lock_.let_others_in();
    } else {
      remind_of_finished();
      ledger_.sample_before_sleep(now);
      sleep(Sleeper::kProgressThread, std::min(due - now, kHouseKeepingPeriod));
    }
  }
}

}  // namespace tw
