// How a collective's data travels on one host. The sender writes it once, into its area, and tells
// each reader with a short frame. A reader copies or reduces straight out of the area, and signs a
// receipt. What is too large, or finds no room, is announced likewise and sent as a message, so the
// posts from one rank to another in a group are always in the order sent.
// Guarded by the engine's lock.
#pragma once

#include "link/copy_tuner.hpp"
#include "protocol/collective/area.hpp"
#include "protocol/collective/shown_pages.hpp"
#include "protocol/operation_table.hpp"

namespace tw {

struct Post {
  PostHead head;
  int peer;
  uint32_t next;  // in its queue
};

// The posts that have come for one group.
struct PostQueues {
  struct Queue {
    int peer;
    uint32_t first;
    uint32_t last;
  };

  SmallVector<Queue, 1, Need::kSure> of_senders;  // none is empty
};

class Posts {
 public:
  // Who sends, to whom, and when. Ranks are the world's.
  struct Sending {
    const Group& group;
    int64_t tag;
    uint64_t round;
    std::span<const int> readers;
  };

  Posts(PeerTable& peers, OperationTable& operations)
      : area(peers), shown(peers), peers_(peers), operations_(operations), others_(peers.slots) {}

  // This rank's own comes first. A peer that is given one must be given ours.
  void attach_area(int peer, Mapping memory);
  // Once every link has ended, and no post is open.
  void detach_areas();
  // Once no collective that has the peer can run.
  void detach_area(int peer) { other(peer) = {.area = {}, .is_trusted = false}; }
  uint64_t passed_by(int peer) const {
    return reaches(peer) ? passed_in(other(peer).area).load(std::memory_order_relaxed) : 0;
  }
  bool reaches(int peer) const { return other(peer).data != nullptr; }
  // Rounds are numbered across collectives.
  uint64_t next_round() { return ++rounds_; }

  // These three are false if the area has no room. A post is `prefix` and then a range of `data`.
  bool write(const Sending& sending, ByteView prefix, const Layout& data, size_t offset,
             size_t nbytes);
  // The data stays where it is, in pages that every reader has been shown.
  bool lend(const Sending& sending, const Pages& pages, const char* data, size_t nbytes);
  bool signal(const Sending& sending);
  void announce_messages(const Sending& sending);

  // May throw std::bad_alloc or Malformed, having done nothing.
  void on_post(int peer, PostQueues& queues, const PostHead& head);
  const Post* first_from(const PostQueues& queues, int peer) const {
    for (const PostQueues::Queue& queue : queues.of_senders) {
      if (queue.peer == peer) return &posts_[queue.first];
    }
    return nullptr;
  }
  Post take_first_from(PostQueues& queues, int peer);
  void count_received(const Post& post);
  // The data of a post that was taken, or null if that is out of reach. `close` must follow.
  const char* open(const Post& post);
  // False if the data may have changed while it was read.
  bool close(const Post& post);
  void drop_all(PostQueues& queues);

  // Call while the link is still there.
  void lose(int peer, bool has_stopped);

  Area area;
  ShownPages shown;

 private:
  static constexpr uint32_t kNone = UINT32_MAX;

  struct Other {
    Mapping area;
    const char* data = nullptr;
    size_t unit_bytes = 0;
    unsigned signals = 0;    // sent to it since the last that took a unit
    bool is_trusted = true;  // to leave its posts alone
  };

  const Other& other(int peer) const { return others_[peer]; }
  Other& other(int peer) { return others_[peer]; }
  void announce(const Sending& sending, PostHead head);
  void trace(Kind kind, int peer, const PostHead& head);

  PeerTable& peers_;
  OperationTable& operations_;
  PerPeer<Other> others_;
  CopyTuner copy_tuner_;
  SureVector<Post> posts_;
  uint32_t first_unused_ = kNone;
  uint64_t rounds_ = 0;
};

}  // namespace tw
