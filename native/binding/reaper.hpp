// Lets go of the arrays of finished requests when the program makes no call that would. That takes
// the GIL, for which the engine's progress thread must never wait, so it has a thread of its own.
#pragma once

#include <thread>

#include "engine/engine.hpp"

namespace tw {

class Reaper {
 public:
  explicit Reaper(const std::shared_ptr<Engine>& engine);
  // Tells the thread to end. A forked child must not destroy its copy.
  ~Reaper();

  // Ends the thread, and waits for that where it safely can.
  void stop();

 private:
  class State;

  std::shared_ptr<State> state_;
  std::thread thread_;
};

}  // namespace tw
