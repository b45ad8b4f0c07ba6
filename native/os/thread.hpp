// Our threads have every signal blocked, so that signals go to the program's own threads.
#pragma once

#include <pthread.h>

#include <csignal>
#include <future>
#include <memory>
#include <thread>

namespace tw {

// Returns once `body` has fulfilled its promise, which it does when it has all that it must
// allocate at first: the program may use up its memory at once.
template <class Body>
std::thread start_thread(const char* name, Body body) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);  // the new thread inherits the mask
  const std::unique_ptr<sigset_t, void (*)(sigset_t*)> restore(
      &before, [](sigset_t* mask) { pthread_sigmask(SIG_SETMASK, mask, nullptr); });
  std::promise<void> ready;
  const std::future<void> is_ready = ready.get_future();
  std::thread thread(std::move(body), std::move(ready));
  pthread_setname_np(thread.native_handle(), name);
  is_ready.wait();
  return thread;
}

}  // namespace tw
