#include "binding/sigint_relay.hpp"

#include <Python.h>
#include <dlfcn.h>
#include <semaphore.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <utility>

namespace tw {
namespace {

using Handler = void (*)(int);

// Not a descriptor, which a forked child would share and a program might close.
struct Semaphore {
  Semaphore() noexcept { sem_init(&native, 0, 0); }
  sem_t native{};
} arrivals;

std::atomic<Handler> pythons_handler = nullptr;
std::atomic<uint32_t> count = 0;
int relays = 0;

void relay(int number) {
  const int saved = errno;
  // First, so that KeyboardInterrupt is due before anything fails.
  pythons_handler.load()(number);
  ++count;
  sem_post(&arrivals.native);
  errno = saved;
}

// Python does not export its handler, so it is known by lying in the interpreter's file. So does
// that of `faulthandler.register`, but that one has SA_RESTART.
bool is_pythons(const struct sigaction& action) {
  const Handler handler = action.sa_handler;
  if (pythons_handler != nullptr) return handler == pythons_handler;
  Dl_info theirs;
  Dl_info python;
  return (action.sa_flags & (SA_SIGINFO | SA_RESTART)) == 0 && handler != SIG_DFL &&
         handler != SIG_IGN && dladdr(reinterpret_cast<void*>(handler), &theirs) != 0 &&
         dladdr(reinterpret_cast<void*>(PyErr_CheckSignals), &python) != 0 &&
         theirs.dli_fbase == python.dli_fbase;
}

}  // namespace

SigintRelay::SigintRelay() : count_before_(count) {
  ++relays;
  struct sigaction action{};
  if (sigaction(SIGINT, nullptr, &action) != 0 || !is_pythons(action)) return;
  pythons_handler = std::exchange(action.sa_handler, relay);
  sigaction(SIGINT, &action, nullptr);
}

SigintRelay::~SigintRelay() {
  struct sigaction action{};
  // A handler that was installed meanwhile stays.
  if (--relays > 0 || sigaction(SIGINT, nullptr, &action) != 0 || action.sa_handler != relay)
    return;
  action.sa_handler = pythons_handler;
  sigaction(SIGINT, &action, nullptr);
}

bool SigintRelay::has_fired() const { return count != count_before_; }

void await_sigint() { sem_wait(&arrivals.native); }

}  // namespace tw
