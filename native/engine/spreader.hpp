// Spreads ranks that share a core evenly over the cores. The scheduler does so only slowly for
// threads that yield, and meanwhile the fullest core sets the pace of all. So ranks that wait tell
// each other where they are, and one moves itself off a core that has two more than another. It is
// not pinned there. Guarded by the engine's lock.
#pragma once

#include "engine/link_set.hpp"

namespace tw {

class Spreader {
 public:
  // Call before yielding to a peer.
  void consider(LinkSet& links, int rank, int64_t now) {
    if (now >= next_look_ns_) look(links, rank, now);
  }
  // How many other ranks were on this core at the last look, and which.
  int core_mates() const { return core_mates_; }
  RankHints mates() const { return mates_; }

 private:
  void look(LinkSet& links, int rank, int64_t now);

  int core_mates_ = 0;
  RankHints mates_;
  int64_t next_look_ns_ = 0;
  int64_t next_move_ns_ = 0;
};

}  // namespace tw
