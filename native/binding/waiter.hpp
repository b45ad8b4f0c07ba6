// Marks the operations that a thread is blocked on, for `tensorwire status`. The GIL guards it.
#pragma once

#include <Python.h>

#include "data/small_vector.hpp"
#include "os/clock.hpp"
#include "protocol/operation.hpp"

namespace tw {

class Waiter {
 public:
  explicit Waiter(bool for_any = false) : for_any(for_any) {}
  Waiter(const Waiter&) = delete;
  Waiter& operator=(const Waiter&) = delete;
  ~Waiter() {
    for (Operation* operation : marked_) {
      if (operation->waiter == this) operation->waiter = nullptr;
    }
  }

  void mark(Operation& operation) {
    marked_.push_back(&operation);
    operation.waiter = this;
  }

  const uint64_t thread = PyThread_get_thread_ident();
  const int64_t since_ns = now_ns();
  const bool for_any;  // one of its operations is enough

 private:
  SmallVector<Operation*, 2> marked_;
};

}  // namespace tw
