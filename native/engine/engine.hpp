// Runs the protocol over real links, for any number of threads. One lock guards everything here
// unless it is atomic, and is never held while waiting for the GIL.
//
// The caller drives: a thread that waits polls the links itself, and sleeps only when nothing has
// moved for a while. One thread at a time sleeps on the links; others that wait sleep behind it.
// The progress thread takes over when no call has waited lately. Whoever leaves the engine sees to
// it that those who remain will wake for what they need (`leave`).
#pragma once

#include <condition_variable>
#include <thread>

#include "engine/backoff.hpp"
#include "engine/fair_lock.hpp"
#include "engine/link_set.hpp"
#include "engine/notifier.hpp"
#include "engine/spreader.hpp"
#include "engine/wait_ledger.hpp"

namespace tw {

// What a forked child's copy of an engine throws rather than run the protocol.
struct ForkedError : std::exception {
  const char* what() const noexcept override { return "this engine belongs to the parent process"; }
};

// One blocked call, over however many slices it is waited in.
struct Wait {
  int64_t since = now_ns();
  int64_t idle_since = since;
  bool polls = false;  // nothing announces its condition, so it looks again and again
  int64_t uncounted_since = since;
  WaitLedger::Entry entry;
};

// A reference to a callable that says, under the lock, whether a wait is over.
class Condition {
 public:
  template <class Callable>
  Condition(const Callable& callable)  // NOLINT(google-explicit-constructor)
      : callable_(&callable),
        call_([](const void* target) { return (*static_cast<const Callable*>(target))(); }) {}
  bool operator()() const { return call_(callable_); }

 private:
  const void* callable_;
  bool (*call_)(const void*);
};

class Engine : public std::enable_shared_from_this<Engine> {
 public:
  struct Undelivered {
    SureVector<Address> sends;
    SureVector<int> unflushed_peers;
  };

  Engine(int rank, int size, size_t budget_bytes, size_t recycle_limit_bytes);
  ~Engine();

  // Setting up: attach a link for every other rank, then start. A server attaches each client as it
  // comes, under the next rank.
  int doorbell_fd() const { return links_.doorbell().fd(); }
  void attach(int peer, std::unique_ptr<SocketLink> link);
  // `crowded` says that the host has more ranks than cores.
  void start_progress_thread(bool crowded);

  int rank() const { return protocol_.peers.rank; }
  int size() const { return protocol_.peers.size; }
  // It is set before anything else is called, and needs no lock.
  const Star& star() const { return protocol_.peers.star; }
  // If so, whatever would run the protocol throws ForkedError. A signal's handler may fork in the
  // middle of a call from Python, so destructors must ask.
  bool is_forked() const { return forked_; }

  // Runs `action(protocol)` under the lock.
  template <class Action>
  decltype(auto) with_protocol(Action action) {
    const Guard guard(*this);
    return action(protocol_);
  }

  // These three and `watch` throw std::bad_alloc only before they have had any effect. Waiting and
  // closing need no memory.
  bool try_eager(Group& group, const Address& to, const Value& value);
  void start(Operation& operation);
  // Starts it and polls for a moment, without a system call where all is local.
  bool start_and_spin(Operation& operation);
  bool spin(Condition is_over);
  // The same for a barrier, with no operation. If it is false, `start` must follow at once.
  bool try_meeting(Group& group, const Plan& plan);
  // False if `until` came first. Call without the GIL.
  bool wait(Condition is_over, Wait& wait, int64_t until);
  // Polls once, or until everything that has arrived is read.
  void poll_once();
  void catch_up();

  // For a Condition, which runs under the lock.
  Protocol& locked_protocol() { return protocol_; }
  // For the action of `with_protocol`.
  WaitLedger& locked_ledger() { return ledger_; }
  int64_t started_ns() const { return started_ns_; }

  bool has_finished() const { return protocol_.operations.has_finished(); }
  void take_finished(SmallVector<Operation*, 64>& out) {
    const std::scoped_lock lock(lock_);
    protocol_.operations.take_finished(out);
    reminded_ = false;
  }
  // The progress thread calls `remind`, under the lock, when no call has come to take what has
  // finished. It must not throw or block, and is not called again until `take_finished` has been.
  void call_when_unreaped(std::function<void()> remind) {
    const std::scoped_lock lock(lock_);
    remind_ = std::move(remind);
  }
  // Posts `token` when the operation finishes. The progress thread drives it meanwhile.
  void watch(Operation& operation, std::shared_ptr<Notifier> notifier, uint64_t token);
  void unwatch(Operation& operation, uint64_t token);

  void disconnect(int client, std::string_view because);
  // A job's newcomer gets its place, and then a link unless it is dropped. It throws std::bad_alloc
  // only before it has had any effect.
  void expect(int peer);
  // A member that is expelled is told, so that it does not go on alone.
  void drop(int peer, std::string_view because, bool expels);
  void set_crowded(bool crowded);

  // Ends a staged operation whose device has failed.
  void fail(Staging& staging, std::string_view reason);

  // Closing a group, or with null the engine: `Protocol::begin_close`, wait for `is_drained`, and
  // `end_close` whether or not that came about.
  bool is_drained(Group* group);
  Undelivered end_close(Group* group);

 private:
  enum class Sleeper : uint8_t { kNobody, kWaiter, kProgressThread };
  struct Watch {
    std::shared_ptr<Notifier> notifier;
    uint64_t token;
  };

  // Holds the lock for one call from outside.
  using Guard = std::lock_guard<Engine>;
  friend Guard;
  void lock() {
    refuse_if_forked();
    lock_.lock();
  }
  void unlock() {
    leave();
    lock_.unlock();
  }

  // engine.cpp
  bool progress();
  bool is_busy();
  void begin(Operation& operation);
  void begin_serving(const Operation& operation);
  void count_wait();
  template <class IsOver>
  bool spin_locked(IsOver is_over);
  int64_t do_chores(int64_t now, int64_t blocked_since);
  void check_sockets(int64_t now);
  void account(Wait& wait, int64_t now);
  void idle(Wait& wait, int64_t now, int64_t wake_at);
  void sleep(Sleeper who, int64_t duration_ns);
  void kick();
  void announce_changes();
  void cover_for_sleeper();
  void leave();
  void notify_watchers(Operation& operation);

  // progress_thread.cpp
  void run_progress_thread();
  void keep_house(int64_t now);
  void remind_of_finished();
  void nap_while_callers_drive();
  void stop_progress_thread();

  // fork.cpp
  void refuse_if_forked() const {
    if (forked_) [[unlikely]] {
      refuse_child();
    }
  }
  [[noreturn]] static void refuse_child();
  void guard_against_fork();
  void end_fork_guard();
  static void before_fork();
  static void after_fork_in_parent();
  static void after_fork_in_child();

  FairLock lock_;
  Protocol protocol_;
  LinkSet links_;
  bool stopped_ = false;
  bool forked_ = false;

  std::atomic<uint64_t> waits_ = 0;  // ever begun; read by the progress thread while it naps
  std::atomic<int> waiters_ = 0;
  int followers_ = 0;
  Sleeper sleeper_ = Sleeper::kNobody;
  bool kicked_ = false;
  uint64_t announced_changes_ = 0;
  std::condition_variable_any followers_wake_;
  Backoff backoff_;
  Spreader spreader_;
  int64_t sockets_checked_ns_ = 0;

  std::thread progress_thread_;
  Doorbell nap_;
  std::atomic<bool> left_work_ = false;  // a call returned with work pending
  std::atomic<bool> thread_wanted_now_ = false;
  bool thread_attentive_ = false;  // it is taking short naps
  uint64_t waits_seen_by_thread_ = 0;
  int64_t house_kept_ns_ = 0;
  std::function<void()> remind_;
  bool reminded_ = false;
  std::unordered_multimap<Operation*, Watch> watches_;

  WaitLedger ledger_;
  int64_t started_ns_ = 0;
};

}  // namespace tw
