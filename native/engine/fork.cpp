// A forked child, such as a DataLoader worker, inherits the sockets and would hide its parent's
// death. So it closes them, and leaves its copies of the engines alone for good.
#include <pthread.h>

#include "data/recycler.hpp"
#include "engine/engine.hpp"

namespace tw {
namespace {

struct Engines {
  std::mutex mutex;
  std::vector<Engine*> live;
  std::vector<std::shared_ptr<Engine>> inherited;  // their threads and mappings are not here
};

Engines& engines = *new Engines;  // never destroyed: an engine may outlive static destructors

}  // namespace

void Engine::refuse_child() { throw ForkedError(); }

void Engine::guard_against_fork() {
  static std::once_flag registered;
  std::call_once(registered,
                 [] { pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child); });
  const std::scoped_lock lock(engines.mutex);
  // A forked child must not need memory to inherit it.
  engines.inherited.reserve(engines.inherited.size() + engines.live.size() + 1);
  engines.live.push_back(this);
}

void Engine::end_fork_guard() {
  const std::scoped_lock lock(engines.mutex);
  std::erase(engines.live, this);
}

void Engine::before_fork() {
  engines.mutex.lock();
  for (Engine* engine : engines.live) engine->lock_.lock();
  Recycler::instance().mutex().lock();
  Reserve::mutex().lock();
}

void Engine::after_fork_in_parent() {
  Reserve::mutex().unlock();
  Recycler::instance().mutex().unlock();
  for (Engine* engine : engines.live) engine->lock_.unlock();
  engines.mutex.unlock();
}

void Engine::after_fork_in_child() {
  Reserve::mutex().unlock();
  Recycler::instance().mutex().unlock();
  for (Engine* engine : std::exchange(engines.live, {})) {
    engine->forked_ = true;
    engine->links_.close_descriptors();
    engine->nap_.close();
    engine->protocol_.publishers.free_memory();
    if (!engine->stopped_) Recycler::instance().detach();
    engine->lock_.unlock_after_fork();
    engines.inherited.push_back(engine->weak_from_this().lock());
  }
  engines.mutex.unlock();
}

}  // namespace tw
