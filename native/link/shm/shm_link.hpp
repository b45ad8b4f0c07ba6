// A link through two rings in memory that both ranks have mapped. Stream data goes in cells, which
// the ring announces, or in the ring itself when no cell is free. The Unix socket beside them
// passes descriptors, and its end of file reports the peer's death.
//
// No wake-up is lost: a sleeper sets its word, fences and looks at the rings again; the other side
// changes a ring, fences and looks at the word. Guarded by the engine's lock.
#pragma once

#include "link/copy_tuner.hpp"
#include "link/shm/cells.hpp"
#include "link/shm/ring.hpp"
#include "link/shm/swap_router.hpp"
#include "link/socket_link.hpp"
#include "os/mapping.hpp"
#include "os/poller.hpp"

namespace tw {

class ShmLink final : public SocketLink, public LocalPeer {
 public:
  struct Setup {
    int rank;
    int peer;  // may equal `rank`
    Descriptor socket;
    Descriptor memory;          // from `create_memory`
    Descriptor doorbell;        // the peer's
    pid_t pid;                  // the peer's, or 0 if its memory is out of reach
    Descriptor own_doorbell{};  // if the peer was given another than the engine's
  };

  static Descriptor create_memory(size_t ring_bytes, size_t cells = 0);
  // Whether this process may read `expected` at `address` in another.
  static bool can_reach(pid_t pid, uintptr_t address, ByteView expected);

  explicit ShmLink(Setup setup);

  size_t eager_limit() const override { return size_t{32} << 10; }
  bool has_room_for(size_t nbytes) override;
  LocalPeer* local_peer() override { return this; }
  void write(const Frame& frame) override;
  void write_with_data(const Frame& frame, uint32_t stream, const Layout& data) override;
  void begin_write(const Frame& frame) override { put_frame(frame); }
  void end_write() override;
  size_t write_piece(uint32_t stream, const Layout& data, size_t offset) override;
  void wake_peer() override { doorbell_.ring(); }
  bool poll(LinkSink& sink) override;
  bool has_backlog() const override { return !backlog_.empty(); }

  uint32_t wanted_events() const override { return EPOLLRDHUP; }
  void on_events(uint32_t /*events*/) override { hung_up_ = true; }
  int own_doorbell() const override { return own_doorbell_.fd(); }
  bool arm() override;
  void disarm() override;
  void tell_whereabouts(Whereabouts ours) override;
  Whereabouts peer_whereabouts() const override;
  void rest() override { cells_.blank_if_idle(); }
  void close_descriptors() override;

  std::span<OfferSlot> our_slots() override;
  std::span<OfferSlot> their_slots() override;
  Receipts& our_receipts() override;
  Receipts& their_receipts() override;
  bool takes_front() const override { return takes_front_; }
  RouteTrial choose_route(size_t nbytes, bool is_mapped) override {
    return route_tuner_.begin(nbytes, is_mapped);
  }
  void end_trial(const RouteTrial& trial, size_t nbytes) override {
    route_tuner_.end(trial, nbytes);
  }
  RouteTrial choose_swap(size_t nbytes, bool reduces) override {
    return swap_router_.begin(nbytes, reduces);
  }
  void note_peers_swap(RouteTrial& trial, bool streams) override {
    swap_router_.note_peers_route(trial, streams);
  }
  void end_swap(const RouteTrial& trial, size_t nbytes) override {
    swap_router_.end(trial, nbytes);
  }
  bool can_copy() const override { return pid_ != 0; }
  bool copy(Direction direction, const Layout& ours, const Layout& theirs, size_t offset,
            size_t nbytes) override;
  bool pass(std::span<const int> fds) override { return pass_descriptors(socket(), fds); }
  SureVector<Descriptor> take() override { return take_descriptors(socket()); }

 private:
  struct Side;
  struct BacklogRecord {
    RecordHeader header;
    SureVector<char> body;
  };

  Side& side(bool first) const;
  char* records(bool first) const;
  size_t checked_ring_bytes() const;
  size_t piece_bytes(const Layout& data, size_t offset) const;
  template <class Fill>
  void put(RecordHeader header, Fill fill);
  void put_frame(const Frame& frame);
  size_t put_in_cell(uint32_t stream, const Layout& data, size_t offset);
  size_t put_in_ring(uint32_t stream, const Layout& data, size_t offset);
  bool flush();
  void wake_if(uint32_t reason);
  void deliver(RecordHeader header, LinkSink& sink);
  void deliver_part(RecordHeader header, ByteView part, LinkSink& sink);
  void deliver_data(uint32_t stream, ByteView data, LinkSink& sink);
  bool peer_is_alive();

  int peer_;
  bool takes_front_;
  Mapping mapping_;
  size_t ring_bytes_;
  Side& ours_;
  Side& theirs_;
  RingWriter writer_;
  RingReader reader_;
  Cells cells_;
  CopyTuner fill_tuner_;    // for what the peer read last
  CopyTuner refill_tuner_;  // for cells that we read last
  CopyTuner read_tuner_{true};
  RouteTuner route_tuner_;  // cells copy twice, but on two cores at once
  SwapRouter swap_router_;
  Doorbell doorbell_;
  Doorbell own_doorbell_;
  pid_t pid_;
  SureDeque<BacklogRecord> backlog_;
  Chars<Need::kMayFail> partial_frame_;
  int64_t seen_alive_ns_ = 0;
  size_t to_reclaim_ = 0;  // the size of the last frame, if it took several lines
  bool stream_waits_ = false;
  bool hung_up_ = false;
};

}  // namespace tw
