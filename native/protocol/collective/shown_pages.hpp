// The arrays from `tw.empty` that ranks have mapped of each other's, so that a collective can read
// them in place. Pages are lent only to a rank that has said it has mapped them, and it keeps them
// until their owner says that they are gone. Guarded by the engine's lock.
#pragma once

#include "data/pages.hpp"
#include "protocol/peer_table.hpp"

namespace tw {

class ShownPages {
 public:
  explicit ShownPages(PeerTable& peers) : peers_(peers) {}

  // Whether the peer has them mapped. If not, it may have by the next time.
  bool show(int peer, const Pages& pages);
  // Call now and then.
  void hide_freed();

  void on_frame(int peer, const Control& head);
  // Null if there is no such range. Either way, `close` must follow.
  const char* open(int peer, uint64_t id, size_t offset, size_t nbytes);
  void close();
  void lose(int peer);

 private:
  enum class Answer : uint8_t { kNone, kMapped, kRefused };
  struct Shown {
    void add(std::weak_ptr<const Segment> segment);

    SureVector<std::weak_ptr<const Segment>> segments;  // the memory may be mapped here twice
    Answer answer = Answer::kNone;
  };
  using Key = std::pair<int, uint64_t>;  // a peer, and the id of the pages
  using Views = SureMap<Key, std::shared_ptr<Pages>>;

  bool try_to_map(int peer, uint64_t id);
  Views::iterator unmap(Views::iterator view);

  PeerTable& peers_;
  SureMap<Key, Shown> shown_;
  Views views_;
  size_t open_ = 0;
  SureVector<std::shared_ptr<Pages>> unmapped_later_;  // when nothing is open
};

}  // namespace tw
