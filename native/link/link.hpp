// A link carries two things to one peer, in the order written: frames, which arrive whole, and the
// data of numbered streams, which goes straight to where the sink says. It knows nothing of tags.
// The engine's lock guards every link.
#pragma once

#include "data/bytes.hpp"
#include "data/layout.hpp"
#include "link/local_peer.hpp"

namespace tw {

inline constexpr size_t kMaxFrameBytes = size_t{257} << 20;
inline constexpr size_t kSureFrameBytes = size_t{1} << 20;

// The link has ended, and all that came before the end was delivered.
struct LinkEnded : std::exception {
  explicit LinkEnded(Text because) : because(std::move(because)) {}
  const char* what() const noexcept override { return because.c_str(); }

  Text because;
};

// The parts of one frame, which the link joins.
struct Frame {
  ByteView head;
  ByteView body{};
  const Layout* payload = nullptr;

  size_t size() const {
    return head.size() + body.size() + (payload != nullptr ? payload->nbytes() : 0);
  }
  // What a backlog may need for it, if that is more than a rank always has reserved.
  size_t bytes_to_reserve() const { return size() > kSureFrameBytes ? 4 * size() : 0; }
  void write_to(char* out) const {
    for (const ByteView part : {head, body}) {
      if (!part.empty()) copy_few(out, part.data(), part.size());
      out += part.size();
    }
    if (payload != nullptr) payload->gather(0, out, payload->nbytes());
  }
};

struct Landing {
  const Layout* layout;
  size_t offset;
};

// `on_frame` and `landing` may throw std::bad_alloc, having done nothing. The link then keeps its
// place, and offers the same again at the next poll.
class LinkSink {
 public:
  virtual ~LinkSink() = default;
  virtual void on_frame(int peer, ByteView frame) = 0;
  // Where the next `nbytes` of a stream go. The link reports each part that it has put there.
  virtual Landing landing(int peer, uint32_t stream, size_t nbytes) = 0;
  virtual void on_landed(int peer, uint32_t stream, size_t nbytes) = 0;
};

class Link {
 public:
  virtual ~Link() = default;

  // The largest payload that is worth sending without asking first.
  virtual size_t eager_limit() const = 0;
  // Whether `write_with_data` could take this much at once and at full speed, even past that limit.
  virtual bool has_room_for(size_t /*nbytes*/) { return false; }
  // What a peer on this host offers besides; null for any other.
  virtual LocalPeer* local_peer() { return nullptr; }

  // These two never refuse: what does not fit now is copied to a backlog. Only a frame past
  // `kSureFrameBytes` can find no memory, and then nothing is written.
  virtual void write(const Frame& frame) = 0;
  virtual void write_with_data(const Frame& frame, uint32_t stream, const Layout& data) = 0;
  // A `write` in two halves. Doing the first on several links overlaps their cache misses.
  virtual void begin_write(const Frame& frame) { write(frame); }
  virtual void end_write() {}
  // Takes a piece of `data` from `offset` on and returns its size, which is 0 if there is no room.
  virtual size_t write_piece(uint32_t stream, const Layout& data, size_t offset) = 0;
  // Whether the link has still to read a piece of `data` that it took.
  virtual bool borrows(const Layout& /*data*/) const { return false; }
  // Wakes the peer even if it is waiting for nothing.
  virtual void wake_peer() {}

  // Moves a little in each direction without blocking, and says whether anything moved.
  // Throws LinkEnded, Malformed, or std::bad_alloc.
  virtual bool poll(LinkSink& sink) = 0;
  virtual bool has_backlog() const = 0;
};

}  // namespace tw
