#include "link/shm/shm_link.hpp"

namespace tw {
namespace {

constexpr size_t kSlots = 4040;  // with the words before them, a whole number of pages
constexpr size_t kEagerLimitInCells = size_t{512} << 10;
constexpr size_t kBatchBytes = size_t{128} << 10;  // of a stream, between looks at anything else
constexpr size_t kBatchCells = 4;

constexpr size_t kPrefetchedBytes = 2304;  // of a frame

// Why a sleeping rank wants its doorbell rung.
constexpr uint32_t kForFrames = 1;
constexpr uint32_t kForRoom = 2;

// The body of a kCell record.
struct FilledCell {
  uint32_t index;
  uint32_t nbytes;
};

RecordHeader record(RecordHeader::Kind kind, size_t nbytes, uint32_t stream = 0) {
  return {.nbytes = static_cast<uint32_t>(nbytes), .kind = kind, .stream = stream};
}

// Equal pieces, because only the part of a cell that was read is cheap to write next time. Small
// ones let the reader start early, and long copies run faster.
size_t bytes_per_cell(size_t nbytes) {
  constexpr size_t kGrain = 256;
  const size_t most = std::clamp<size_t>((nbytes + 1) / 2, 8192, kCellBytes);
  const size_t cells = (nbytes + most - 1) / most;
  return ((nbytes + cells - 1) / cells + kGrain - 1) / kGrain * kGrain;
}

// The reader polls the first line, so each store to it may have to win it back.
void write_first_line_last(const Frame& frame, char* body) {
  const size_t front = frame.head.size() + frame.body.size();
  if (front >= kBytesInFirstLine || frame.size() <= kBytesInFirstLine) return frame.write_to(body);
  const size_t first = kBytesInFirstLine - front;
  frame.payload->gather(first, body + kBytesInFirstLine, frame.size() - kBytesInFirstLine);
  Frame{.head = frame.head, .body = frame.body}.write_to(body);
  frame.payload->gather(0, body + front, first);
}

}  // namespace

// The memory holds the lower rank's side, the higher rank's, the ring that each writes, and cells.
struct ShmLink::Side {
  alignas(2 * kCacheLine) std::atomic<uint32_t> asleep;
  uint32_t ring_bytes;
  alignas(2 * kCacheLine) std::atomic<int64_t> seen_ns;
  std::atomic<int> cpu;
  RingProgress progress;  // of the ring that this side writes
  ReturnedCells returned;
  Receipts receipts;  // for the posts that this side writes
  std::array<OfferSlot, kSlots> slots;
};

Descriptor ShmLink::create_memory(size_t ring_bytes, size_t cells) {
  Descriptor memory =
      create_shared_memory("tensorwire-link", 2 * (sizeof(Side) + ring_bytes) + cells * kCellBytes);
  reinterpret_cast<Side*>(Mapping::shared(memory).data())->ring_bytes =
      static_cast<uint32_t>(ring_bytes);
  return memory;
}

size_t ShmLink::checked_ring_bytes() const {
  require(mapping_.size() > 2 * sizeof(Side), "a link's memory is too small");
  const size_t ring_bytes = side(true).ring_bytes;
  const size_t cell_bytes = mapping_.size() - 2 * (sizeof(Side) + ring_bytes);
  require(
      std::has_single_bit(ring_bytes) && ring_bytes >= 4096 && cell_bytes <= kMaxCells * kCellBytes,
      "a link's memory has the wrong size");
  return ring_bytes;
}

bool ShmLink::can_reach(pid_t pid, uintptr_t address, ByteView expected) {
  std::string found(expected.size(), '\0');
  const iovec ours{.iov_base = found.data(), .iov_len = found.size()};
  const iovec theirs{.iov_base = reinterpret_cast<void*>(address), .iov_len = found.size()};
  return pid > 0 && process_vm_readv(pid, &ours, 1, &theirs, 1, 0) > 0 && found == expected;
}

ShmLink::ShmLink(Setup setup)
    : SocketLink(std::move(setup.socket)),
      peer_(setup.peer),
      takes_front_(setup.rank <= setup.peer),
      mapping_(Mapping::shared(setup.memory)),
      ring_bytes_(checked_ring_bytes()),
      ours_(side(takes_front_)),
      theirs_(side(setup.peer <= setup.rank)),
      writer_(records(takes_front_), ring_bytes_, &ours_.progress),
      reader_(records(setup.peer <= setup.rank), ring_bytes_, &theirs_.progress),
      cells_(records(false) + ring_bytes_,
             (mapping_.size() - 2 * (sizeof(Side) + ring_bytes_)) / kCellBytes, takes_front_,
             ours_.returned, theirs_.returned),
      route_tuner_(kCellBytes, cells_.most_held_bytes() / 2),
      swap_router_(takes_front_, cells_.most_held_bytes() > 0),
      doorbell_(std::move(setup.doorbell)),
      own_doorbell_(std::move(setup.own_doorbell)),
      pid_(setup.pid) {
  madvise(mapping_.data(), mapping_.size(), MADV_DONTFORK);
}

ShmLink::Side& ShmLink::side(bool first) const {
  return reinterpret_cast<Side*>(mapping_.data())[first ? 0 : 1];
}

char* ShmLink::records(bool first) const {
  return mapping_.data() + 2 * sizeof(Side) + (first ? 0 : ring_bytes_);
}

std::span<OfferSlot> ShmLink::our_slots() { return ours_.slots; }
std::span<OfferSlot> ShmLink::their_slots() { return theirs_.slots; }
Receipts& ShmLink::our_receipts() { return ours_.receipts; }
Receipts& ShmLink::their_receipts() { return theirs_.receipts; }

bool ShmLink::has_room_for(size_t nbytes) {
  return nbytes <= kEagerLimitInCells && backlog_.empty() &&
         cells_.has((nbytes - 1) / bytes_per_cell(nbytes) + 1);
}

// Small pieces let the reader start early; large ones cost less per byte.
size_t ShmLink::piece_bytes(const Layout& data, size_t offset) const {
  const size_t wanted = std::bit_floor(std::max<size_t>(data.nbytes() / 8, 8192));
  return std::min({wanted, writer_.max_record_bytes(), data.nbytes() - offset});
}

template <class Fill>
void ShmLink::put(RecordHeader header, Fill fill) {
  if (backlog_.empty()) {
    if (char* body = writer_.reserve(header)) {
      fill(body);
      writer_.publish(header);
      return;
    }
    wake_peer();  // the peer may be far from any call, and only its progress thread can make room
    note_output_waits();
  }
  backlog_.push_back({.header = header, .body = SureVector<char>(header.nbytes)});
  fill(backlog_.back().body.data());
}

void ShmLink::put_frame(const Frame& frame) {
  const size_t size = frame.size();
  const size_t most = writer_.max_record_bytes();
  if (size <= most) {
    put(record(RecordHeader::kFrame, size),
        [&](char* body) { write_first_line_last(frame, body); });
    return;
  }
  const Reservation for_backlog(frame.bytes_to_reserve());
  Text joined(size, '\0');
  frame.write_to(joined.data());
  for (size_t offset = 0; offset < size; offset += most) {
    const size_t part = std::min(most, size - offset);
    put(record(offset + part < size ? RecordHeader::kFramePart : RecordHeader::kFrame, part),
        [&](char* body) { joined.copy(body, part, offset); });
  }
}

void ShmLink::write(const Frame& frame) {
  put_frame(frame);
  wake_if(kForFrames);
  writer_.prepare();
  if (frame.size() <= kBytesInFirstLine) return;
  to_reclaim_ = std::min(frame.size(), kPrefetchedBytes);
  writer_.reclaim(to_reclaim_);
}

void ShmLink::end_write() {
  wake_if(kForFrames);
  writer_.prefetch_ahead();
}

void ShmLink::write_with_data(const Frame& frame, uint32_t stream, const Layout& data) {
  put_frame(frame);
  if (data.nbytes() > eager_limit()) wake_if(kForFrames);
  for (size_t offset = 0, piece = 0; offset < data.nbytes(); offset += piece) {
    piece = put_in_cell(stream, data, offset);
    if (piece > 0) continue;
    piece = piece_bytes(data, offset);
    put(record(RecordHeader::kData, piece, stream),
        [&](char* body) { data.gather(offset, body, piece); });
  }
  wake_if(kForFrames);
}

size_t ShmLink::write_piece(uint32_t stream, const Layout& data, size_t offset) {
  size_t taken = 0;
  while (taken < kBatchBytes && offset + taken < data.nbytes()) {
    const size_t piece = put_in_cell(stream, data, offset + taken);
    if (piece == 0) break;
    taken += piece;
  }
  if (taken == 0) taken = put_in_ring(stream, data, offset);
  stream_waits_ = taken == 0;
  stream_waits_ ? note_output_waits() : wake_if(kForFrames);
  return taken;
}

// These two put one piece and return its size, which is 0 if there is no room.
size_t ShmLink::put_in_cell(uint32_t stream, const Layout& data, size_t offset) {
  const RecordHeader header = record(RecordHeader::kCell, sizeof(FilledCell), stream);
  char* body = backlog_.empty() && cells_.has(1) ? writer_.reserve(header) : nullptr;
  if (body == nullptr) return 0;
  writer_.prepare();
  const Cells::Taken cell = cells_.take();
  const size_t piece = std::min(bytes_per_cell(data.nbytes()), data.nbytes() - offset);
  (cell.read_here ? refill_tuner_ : fill_tuner_)
      .gather(data, offset, cells_.data(cell.index), piece);
  const FilledCell filled{.index = cell.index, .nbytes = static_cast<uint32_t>(piece)};
  std::memcpy(body, &filled, sizeof filled);
  writer_.publish(header);
  return piece;
}

size_t ShmLink::put_in_ring(uint32_t stream, const Layout& data, size_t offset) {
  const size_t piece = piece_bytes(data, offset);
  const RecordHeader header = record(RecordHeader::kData, piece, stream);
  char* body = backlog_.empty() ? writer_.reserve(header) : nullptr;
  if (body == nullptr) return 0;
  fill_tuner_.gather(data, offset, body, piece);
  writer_.publish(header);
  return piece;
}

bool ShmLink::flush() {
  bool moved = false;
  for (; !backlog_.empty(); backlog_.pop_front()) {
    const BacklogRecord& next = backlog_.front();
    char* body = writer_.reserve(next.header);
    if (body == nullptr) break;
    copy_bytes(body, next.body.data(), next.body.size());
    writer_.publish(next.header);
    moved = true;
  }
  if (moved) wake_if(kForFrames);
  if (moved && !backlog_.empty()) wake_peer();
  return moved;
}

void ShmLink::wake_if(uint32_t reason) {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if ((theirs_.asleep.load(std::memory_order_relaxed) & reason) != 0) [[unlikely]] {
    if (theirs_.asleep.exchange(0) != 0) doorbell_.ring();
  }
}

bool ShmLink::arm() {
  const bool wants_room = stream_waits_ || !backlog_.empty();
  ours_.asleep.store(wants_room ? kForFrames | kForRoom : kForFrames, std::memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  return reader_.empty() && !hung_up_ && !(wants_room && writer_.room_grew());
}

void ShmLink::disarm() { ours_.asleep.store(0, std::memory_order_relaxed); }

void ShmLink::tell_whereabouts(Whereabouts ours) {
  ours_.cpu.store(ours.cpu, std::memory_order_relaxed);
  ours_.seen_ns.store(ours.seen_ns, std::memory_order_relaxed);
}

Whereabouts ShmLink::peer_whereabouts() const {
  if (theirs_.asleep.load(std::memory_order_relaxed) != 0) return {};
  return {.cpu = theirs_.cpu.load(std::memory_order_relaxed),
          .seen_ns = theirs_.seen_ns.load(std::memory_order_relaxed)};
}

bool ShmLink::poll(LinkSink& sink) {
  const bool flushed = !backlog_.empty() && flush();
  RecordHeader header = reader_.peek();
  if (header.kind == RecordHeader::kNone) {
    if (hung_up_) throw LinkEnded("its process ended");
    return flushed;
  }
  deliver(header, sink);
  // An answer may follow, and the peer's prefetcher has run past our last frame by now.
  if (to_reclaim_ > 0) writer_.reclaim(std::exchange(to_reclaim_, 0));
  if (reader_.consume(header)) wake_if(kForRoom);
  for (size_t cells = 1; header.kind == RecordHeader::kCell && cells < kBatchCells; ++cells) {
    header = reader_.peek();
    if (header.kind != RecordHeader::kCell) break;
    deliver(header, sink);
    if (reader_.consume(header)) wake_if(kForRoom);
  }
  return true;
}

void ShmLink::deliver(RecordHeader header, LinkSink& sink) {
  const ByteView body = reader_.body(header);
  if (header.kind == RecordHeader::kFrame && partial_frame_.empty()) {
    for (size_t at = kBytesInFirstLine; at < std::min(body.size(), kPrefetchedBytes);
         at += kCacheLine) {
      __builtin_prefetch(body.data() + at);
    }
    sink.on_frame(peer_, body);
  } else if (header.kind == RecordHeader::kData) {
    deliver_data(header.stream, body, sink);
  } else if (header.kind == RecordHeader::kCell) {
    const auto cell = Reader(body).get<FilledCell>();
    require(cell.nbytes <= kCellBytes, "a cell is overfull");
    __builtin_prefetch(body.data() + kCacheLine);  // the next record
    deliver_data(header.stream, {cells_.data(cell.index), cell.nbytes}, sink);
    cells_.keep(cell.index);
  } else {
    deliver_part(header, body, sink);
  }
}

void ShmLink::deliver_part(RecordHeader header, ByteView part, LinkSink& sink) {
  const size_t before = partial_frame_.size();
  require(before + part.size() <= kMaxFrameBytes, "a frame is too large");
  partial_frame_ += part;
  if (header.kind != RecordHeader::kFrame) return;
  try {
    sink.on_frame(peer_, partial_frame_);
  } catch (const std::bad_alloc&) {
    partial_frame_.resize(before);
    throw;
  }
  decltype(partial_frame_)().swap(partial_frame_);
}

void ShmLink::deliver_data(uint32_t stream, ByteView data, LinkSink& sink) {
  const Landing landing = sink.landing(peer_, stream, data.size());
  read_tuner_.scatter(*landing.layout, landing.offset, data.data(), data.size());
  sink.on_landed(peer_, stream, data.size());
}

// A process id is reused only long after its owner's death, so a recent look is good enough.
bool ShmLink::peer_is_alive() {
  const int64_t now = now_ns();
  if (!hung_up_ && now - seen_alive_ns_ > kMillisecond) {
    pollfd wanted{.fd = socket(), .events = POLLRDHUP, .revents = 0};
    hung_up_ = ::poll(&wanted, 1, 0) > 0;
    seen_alive_ns_ = now;
  }
  return !hung_up_;
}

bool ShmLink::copy(Direction direction, const Layout& ours, const Layout& theirs, size_t offset,
                   size_t nbytes) {
  const auto call = direction == Direction::kPull ? process_vm_readv : process_vm_writev;
  std::array<iovec, 128> local;
  std::array<iovec, 128> remote;
  while (nbytes > 0) {
    if (!can_copy() || !peer_is_alive()) return false;
    const Layout::Listed here = ours.list(offset, nbytes, local);
    const Layout::Listed there = theirs.list(offset, here.nbytes, remote);
    const ssize_t copied = call(pid_, local.data(), here.count, remote.data(), there.count, 0);
    if (copied <= 0) {
      if (errno == EPERM || errno == ENOSYS || errno == EACCES) pid_ = 0;
      return false;
    }
    offset += static_cast<size_t>(copied);
    nbytes -= static_cast<size_t>(copied);
  }
  return direction == Direction::kPush || peer_is_alive();
}

void ShmLink::close_descriptors() {
  SocketLink::close_descriptors();
  doorbell_.close();
  own_doorbell_.close();
}

}  // namespace tw
