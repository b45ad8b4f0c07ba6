// The final pairings whose payload is still on its way. One breaks only if its sender is lost. Its
// receive may then wait again, unless it is overtaken: a later receive has taken a message that it
// accepts. Guarded by the engine's lock.
#pragma once

#include "protocol/matching/receive_index.hpp"

namespace tw {

class FinalPairings {
 public:
  bool empty() const { return count_ == 0; }

  void add(Operation& receive) {
    receives_.add(receive);
    ++count_;
  }
  // False if it was overtaken, or never here.
  bool remove(Operation& receive) {
    if (!receives_.remove(receive)) return false;
    --count_;
    return true;
  }
  // `later` keeps its message.
  void overtake_with(const Operation& later) {
    while (!empty()) {
      Operation* earlier = receives_.first(later.matched);
      if (earlier == nullptr || earlier->sequence >= later.sequence) return;
      remove(*earlier);
    }
  }

 private:
  ReceiveIndex<Operation::kPairedHook> receives_;
  size_t count_ = 0;
};

}  // namespace tw
