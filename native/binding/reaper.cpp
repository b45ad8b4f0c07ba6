#include "binding/reaper.hpp"

#include "binding/request.hpp"
#include "os/thread.hpp"

namespace tw {

// A program that calls within this time does its own reaping, and is never asked for the GIL.
constexpr std::chrono::milliseconds kPatience{10};

// What the thread shares with its owner and with the progress thread. The mutex guards the flags,
// and is never held while waiting for another lock or for the GIL.
class Reaper::State {
 public:
  explicit State(const std::shared_ptr<Engine>& engine) : engine_(engine) {}

  void remind() { set(reminded_); }
  void end() { set(ended_); }
  // With the GIL. If so, the thread is inside some object's finalizer.
  bool is_reaping() const { return reaping_; }

  void run(std::promise<void> ready) {
    // At once, because CPython aborts if it has no memory for a thread's state.
    const PyGILState_STATE before = PyGILState_Ensure();
    prepare_thread_to_throw();
    ready.set_value();
    while (without_gil([&] { return wait_until_due(); }) && !ended_) {
      reaping_ = true;
      if (const std::shared_ptr<Engine> engine = engine_.lock(); engine && !reap_slowly(*engine)) {
        remind();
      }
      reaping_ = false;
    }
    PyGILState_Release(before);
  }

 private:
  template <class Flag>
  void set(Flag& flag) {
    const std::scoped_lock lock(mutex_);
    flag = true;
    changed_.notify_all();
  }

  bool has_finished() const {
    const std::shared_ptr<Engine> engine = engine_.lock();
    return engine && engine->has_finished();
  }

  // False when it is time to end.
  bool wait_until_due() {
    do {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return reminded_ || ended_; });
      // Another reminder means that a call has reaped since the last.
      while (std::exchange(reminded_, false)) {
        if (changed_.wait_for(lock, kPatience, [&] { return ended_.load(); })) break;
      }
    } while (!ended_ && !has_finished());
    return !ended_;
  }

  std::weak_ptr<Engine> engine_;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool reminded_ = false;
  std::atomic<bool> ended_ = false;
  bool reaping_ = false;  // the GIL guards this one
};

Reaper::Reaper(const std::shared_ptr<Engine>& engine) : state_(std::make_shared<State>(engine)) {
  engine->call_when_unreaped([state = state_] { state->remind(); });
  const auto run = std::bind_front(&State::run, state_);
  thread_ = without_gil([&] { return start_thread("tensorwire-reap", run); });
}

Reaper::~Reaper() {
  state_->end();
  if (thread_.joinable()) thread_.detach();
}

void Reaper::stop() {
  state_->end();
  // A finalizer may be waiting for the caller, or be the caller. At exit the GIL is not to be had.
  if (!state_->is_reaping() && Py_IsInitialized() != 0) without_gil([&] { thread_.join(); });
}

}  // namespace tw
