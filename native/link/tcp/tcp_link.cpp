#include "link/tcp/tcp_link.hpp"

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "os/clock.hpp"

namespace tw {
namespace {

constexpr size_t kEagerLimitWhenIdle = size_t{512} << 10;
// A frame waits for at most one piece and what the kernel holds unsent, however large a message is.
constexpr size_t kMinPieceBytes = size_t{128} << 10;
constexpr size_t kMaxPieceBytes = size_t{4} << 20;
constexpr int kUnsentBytes = 512 << 10;
constexpr size_t kInputBytes = size_t{16} << 10;
constexpr size_t kIdleOutputBytes = size_t{64} << 10;
constexpr size_t kChunkBytes = size_t{512} << 10;
constexpr size_t kFirstBatchBytes = size_t{32} << 10;
constexpr size_t kSealedPerFlush = size_t{1} << 20;  // then the input gets a turn
constexpr int kRtoMaxMs = 44;                        // TCP_RTO_MAX_MS, since Linux 6.15

// In place of a frame's size.
constexpr uint32_t kAsksForPadding = UINT32_MAX;
static_assert(kAsksForPadding > kMaxFrameBytes);
constexpr size_t kPaddingBytes = TlsSession::kLongestAnnounced;

void set_option(int socket, int level, int option, int value) {
  setsockopt(socket, level, option, &value, sizeof value);
}

// BBR paces a burst at a rate that it learnt from the last one, while other connections shared the
// card. Every round of a collective waits for its slowest, and takes up to three times as long.
bool is_paced_within_cluster(int socket) {
  constexpr uint32_t kClusterRoundTripUs = 1000;
  std::array<char, 16> algorithm{};
  tcp_info info{};
  socklen_t name_size = algorithm.size() - 1;
  socklen_t info_size = sizeof info;
  return getsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, algorithm.data(), &name_size) == 0 &&
         std::string_view(algorithm.data()).starts_with("bbr") &&
         getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &info_size) == 0 &&
         info.tcpi_min_rtt < kClusterRoundTripUs;
}

bool stays_on_this_host(int socket) {
  std::array<sockaddr_in6, 2> ends{};
  std::array<socklen_t, 2> sizes{sizeof ends[0], sizeof ends[1]};
  if (getsockname(socket, reinterpret_cast<sockaddr*>(ends.data()), sizes.data()) != 0 ||
      getpeername(socket, reinterpret_cast<sockaddr*>(&ends[1]), &sizes[1]) != 0) {
    return false;
  }
  ends[0].sin6_port = ends[1].sin6_port = 0;  // IPv4 keeps its port in the same place
  return bytes_of(ends[0]) == bytes_of(ends[1]);
}

// The kernel is slow over many short runs.
bool is_worth_lending(const Layout& data) {
  return data.contiguous() && data.nbytes() / data.regions().size() >= 2048;
}

// Unlike `std::error_code::message`, it needs no memory.
Text error_text(int error) {
  std::array<char, 128> room{};
  return strerror_r(error, room.data(), room.size());
}

bool would_block() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

TcpLink::TcpLink(int peer, Descriptor socket, int64_t host_timeout_ns, ByteView unsent,
                 std::unique_ptr<TlsSession> tls)
    : SocketLink(std::move(socket)),
      peer_(peer),
      host_timeout_ns_(host_timeout_ns),
      is_on_this_host_(stays_on_this_host(socket_.get())) {
  if (tls) {
    tls_ = std::make_unique<TlsStream>(std::move(tls), unsent);
  } else {
    const Reservation for_backlog(unsent.size());
    output_.assign(unsent.begin(), unsent.end());
  }
  const int fd = socket_.get();
  set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, kUnsentBytes);
  // On one host there is no network to congest, so any pacing only delays.
  if (is_on_this_host_ || is_paced_within_cluster(fd))
    setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
  // The peer's kernel answers these probes even while its process is stopped. The count is the
  // largest allowed, because `check_host` is the judge.
  const auto probe_s =
      static_cast<int>(std::clamp<int64_t>(host_timeout_ns / kSecond / 30, 1, 30000));
  set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, probe_s);
  set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, probe_s);
  set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, 127);
  // Short pauses end a partition soon, but the kernel's 15 retransmissions must outlast our limit.
  const int64_t pause_ms = (host_timeout_ns / kSecond - 9) * 1000 / 7;
  set_option(fd, IPPROTO_TCP, kRtoMaxMs,
             static_cast<int>(std::clamp<int64_t>(pause_ms, 3000, 120000)));
}

// A smaller payload is better off inside its frame.
bool TcpLink::has_room_for(size_t nbytes) {
  return nbytes > eager_limit() && nbytes <= kEagerLimitWhenIdle && !has_backlog();
}

uint32_t TcpLink::wanted_events() const {
  // A session may come with input that it has read already. Room to write then brings the poll.
  const bool is_due = has_backlog() || (tls_ && tls_->has_unread());
  return is_due && writable_ ? EPOLLIN | EPOLLOUT : EPOLLIN;
}

char* TcpLink::queue(Header header, size_t room) {
  note_output_waits();
  SureVector<char>* chunk = overflow_.empty() ? &output_ : &overflow_.back();
  if (chunk->size() >= kChunkBytes) chunk = &overflow_.emplace_back();
  const size_t start = chunk->size();
  chunk->resize(start + sizeof header + room);
  std::memcpy(chunk->data() + start, &header, sizeof header);
  return chunk->data() + start + sizeof header;
}

void TcpLink::queue_data(uint32_t stream, const Layout& data, size_t offset, size_t nbytes) {
  const Header header{.nbytes = static_cast<uint32_t>(nbytes), .stream = stream};
  const bool overflows = !overflow_.empty() || output_.size() >= kChunkBytes;
  if (loan_.data == nullptr && !overflows && is_worth_lending(data)) {
    queue(header, 0);
    loan_ = {.data = &data, .offset = offset, .nbytes = nbytes, .position = output_.size()};
  } else {
    data.gather(offset, queue(header, nbytes), nbytes);
  }
}

void TcpLink::write(const Frame& frame) {
  const Reservation for_backlog(frame.bytes_to_reserve());
  const bool was_full = has_backlog();
  frame.write_to(queue({.nbytes = static_cast<uint32_t>(frame.size()), .stream = 0}, frame.size()));
  if (!was_full) flush();
}

void TcpLink::write_with_data(const Frame& frame, uint32_t stream, const Layout& data) {
  frame.write_to(queue({.nbytes = static_cast<uint32_t>(frame.size()), .stream = 0}, frame.size()));
  queue_data(stream, data, 0, data.nbytes());
  flush();
  if (!borrows(data)) return;
  const Loan rest = std::exchange(loan_, {});
  output_.resize(rest.position + rest.nbytes);
  data.gather(rest.offset, &output_[rest.position], rest.nbytes);
}

size_t TcpLink::write_piece(uint32_t stream, const Layout& data, size_t offset) {
  if (has_backlog() || (!is_worth_lending(data) && !Reserve::is_whole())) return 0;
  // Large pieces cost less per byte, so each is as large as the link moves in a few milliseconds.
  const int64_t now = now_ns();
  const int64_t last_took = now - std::exchange(piece_began_ns_, now);
  if (offset > 0 && last_took < 2 * kMillisecond) {
    piece_bytes_ = std::min(2 * piece_bytes_, kMaxPieceBytes);
  } else if (offset > 0 && last_took > 8 * kMillisecond) {
    piece_bytes_ = std::max(piece_bytes_ / 4, kMinPieceBytes);
  }
  // Strided data is gathered first, which should stay in the cache.
  const size_t most = is_worth_lending(data) ? piece_bytes_ : 2 * kMinPieceBytes;
  const size_t piece = std::min(most, data.nbytes() - offset);
  queue_data(stream, data, offset, piece);
  flush();
  return piece;
}

std::span<iovec> TcpLink::list_output(std::span<iovec> parts) {
  const size_t own_end = loan_.data != nullptr ? loan_.position : output_.size();
  parts[0] = {.iov_base = output_.data() + sent_, .iov_len = own_end - sent_};
  if (loan_.data == nullptr) return parts.first(1);
  return parts.first(1 + loan_.data->list(loan_.offset, loan_.nbytes, parts.subspan(1)).count);
}

bool TcpLink::flush() {
  if (!writable_) return false;
  if (tls_) return flush_encrypted();
  std::array<iovec, 128> parts;
  const size_t sent = transmit(list_output(parts));
  if (sent > 0) count_sent(sent);
  return sent > 0;
}

bool TcpLink::flush_encrypted() {
  const bool sent = send_ciphertext();
  std::array<iovec, 128> parts;
  size_t sealed = 0;
  while (sealed < kSealedPerFlush && has_output() && tls_->unsent().empty()) {
    // Batches start small and double, so that the peer can open one while we seal the next.
    const size_t taken = tls_->seal(list_output(parts), std::max(sealed, kFirstBatchBytes));
    if (taken == 0) break;
    sealed += taken;
    count_sent(taken);
    send_ciphertext();
  }
  return sent || sealed > 0;
}

bool TcpLink::send_ciphertext() {
  const ByteView unsent = tls_->unsent();
  if (unsent.empty()) return false;
  iovec part{.iov_base = const_cast<char*>(unsent.data()), .iov_len = unsent.size()};
  const size_t sent = transmit({&part, 1});
  tls_->count_sent(sent);
  return sent > 0;
}

size_t TcpLink::transmit(std::span<iovec> parts) {
  constexpr int kFlags = MSG_DONTWAIT | MSG_NOSIGNAL;
  msghdr message{};
  message.msg_iov = parts.data();
  message.msg_iovlen = parts.size();
  const ssize_t sent = parts.size() == 1
                           ? send(socket(), parts[0].iov_base, parts[0].iov_len, kFlags)
                           : sendmsg(socket(), &message, kFlags);
  if (sent >= 0) return static_cast<size_t>(sent);
  if (!would_block()) {
    writable_ = false;
    shutdown(socket(), SHUT_RD);  // the input now ends after what has already arrived
  }
  return 0;
}

void TcpLink::count_sent(size_t nbytes) {
  if (loan_.data != nullptr) {
    const size_t lent = nbytes - std::min(nbytes, loan_.position - sent_);
    loan_.offset += lent;
    loan_.nbytes -= lent;
    if (loan_.nbytes == 0) loan_ = {};
    nbytes -= lent;
  }
  sent_ += nbytes;
  if (sent_ < output_.size() - sent_) return;
  output_.erase(output_.begin(), output_.begin() + static_cast<ptrdiff_t>(sent_));
  if (loan_.data != nullptr) loan_.position -= sent_;
  sent_ = 0;
  if (has_output() || overflow_.empty()) return;
  output_ = std::move(overflow_.front());
  overflow_.pop_front();
}

bool TcpLink::poll(LinkSink& sink) {
  const bool wrote = has_backlog() && flush();
  bool got = read(sink);
  // What has left the socket no longer shows in epoll, so none of it may stay behind.
  while (tls_ && tls_->has_unread()) got |= read(sink);
  return got || wrote;
}

size_t TcpLink::receive(std::span<iovec> places) {
  if (!tls_) return receive_from_socket(places);
  if (!tls_->has_unread()) {
    iovec room = tls_->room_to_receive();
    const size_t got = receive_from_socket({&room, 1});
    if (got == 0) return 0;
    tls_->count_received(got);
  }
  return tls_->open(places);
}

size_t TcpLink::receive_from_socket(std::span<iovec> places) {
  msghdr message{};
  message.msg_iov = places.data();
  message.msg_iovlen = places.size();
  const ssize_t got = places.size() == 1
                          ? recv(socket(), places[0].iov_base, places[0].iov_len, MSG_DONTWAIT)
                          : recvmsg(socket(), &message, MSG_DONTWAIT);
  if (got > 0) return static_cast<size_t>(got);
  if (got == 0 || errno == ECONNRESET) throw LinkEnded("its connection was closed");
  if (would_block()) return 0;
  throw LinkEnded(text_of("its connection failed: ", error_text(errno)));
}

bool TcpLink::read(LinkSink& sink) {
  if (unparsed_ || input_.empty()) [[unlikely]] {
    const bool had_input = input_bytes_ > 0;
    parse(sink);
    if (had_input) return true;
  }
  if (arriving_.nbytes > 0) {
    const Landing landing = sink.landing(peer_, arriving_.stream, arriving_.nbytes);
    if (landing.layout->contiguous()) return read_into_place(sink, landing);
  }
  iovec room{.iov_base = &input_[input_bytes_], .iov_len = input_.size() - input_bytes_};
  const size_t got = receive({&room, 1});
  if (got == 0) return false;
  input_bytes_ += got;
  parse(sink);
  return true;
}

bool TcpLink::read_into_place(LinkSink& sink, const Landing& landing) {
  std::array<iovec, 128> places;
  Layout::Listed listed = landing.layout->list(landing.offset, arriving_.nbytes,
                                               std::span(places).first(places.size() - 1));
  // Taking the next header along lets the next piece go straight to its place too.
  if (listed.nbytes == arriving_.nbytes) {
    places[listed.count++] = {.iov_base = input_.data(), .iov_len = sizeof(Header)};
  }
  const size_t got = receive(std::span(places).first(listed.count));
  if (got == 0) return false;
  const size_t landed = std::min(got, listed.nbytes);
  input_bytes_ = got - landed;
  arriving_.nbytes -= static_cast<uint32_t>(landed);
  sink.on_landed(peer_, arriving_.stream, landed);
  parse(sink);
  return true;
}

// Takes whole records off `rest`, and returns how much room the input needs for the next.
size_t TcpLink::deliver(ByteView& rest, LinkSink& sink) {
  while (!rest.empty()) {
    if (arriving_.nbytes > 0) {
      const size_t part = std::min<size_t>(arriving_.nbytes, rest.size());
      const Landing landing = sink.landing(peer_, arriving_.stream, part);
      landing.layout->scatter(landing.offset, rest.data(), part);
      rest.remove_prefix(part);
      arriving_.nbytes -= static_cast<uint32_t>(part);
      sink.on_landed(peer_, arriving_.stream, part);
      continue;
    }
    if (rest.size() < sizeof(Header)) break;
    Reader record(rest);
    const auto header = record.get<Header>();
    if (header.nbytes > kMaxFrameBytes) [[unlikely]] {
      require(tls_ && header.nbytes == kAsksForPadding, "a frame is too large");
      owes_padding_ = true;
    } else if (header.stream != 0) {
      arriving_ = header;
    } else if (header.nbytes <= record.rest().size()) {
      sink.on_frame(peer_, record.take(header.nbytes));
    } else {
      return std::max(kInputBytes, sizeof header + header.nbytes);
    }
    rest = record.rest();
  }
  return kInputBytes;
}

void TcpLink::parse(LinkSink& sink) {
  ByteView rest(input_.data(), input_bytes_);
  const auto keep_the_rest = [&] {
    if (rest.data() != input_.data()) std::memmove(input_.data(), rest.data(), rest.size());
    input_bytes_ = rest.size();
  };
  unparsed_ = true;
  size_t needed = 0;
  try {
    needed = deliver(rest, sink);
  } catch (const std::bad_alloc&) {
    keep_the_rest();
    throw;
  }
  keep_the_rest();
  if (input_.size() != needed) {
    input_.resize(needed);
    input_.shrink_to_fit();
  }
  unparsed_ = false;
}

// A request is padded too, since the peer may itself be inside a damaged record, and not see it.
void TcpLink::pad_if_due(int64_t now) {
  wants_padding_ |= tls_->finds_record_overdue(now);
  // Output that waits does as well, so nothing piles up for a peer that asks and does not read.
  if (!overflow_.empty() || output_.size() - sent_ >= kPaddingBytes) owes_padding_ = false;
  if (!writable_ || !(wants_padding_ || owes_padding_)) return;
  try_allocating([&] {  // or else at the next check
    const Reservation for_backlog(4 * kPaddingBytes);
    if (wants_padding_) queue({.nbytes = kAsksForPadding, .stream = 0}, 0);
    // A reader passes over stream data of no length.
    for (size_t nbytes = 0; nbytes < kPaddingBytes; nbytes += sizeof(Header)) {
      queue({.nbytes = 0, .stream = 1}, 0);
    }
    wants_padding_ = owes_padding_ = false;
  });
  flush();
}

// Any segment shows that the host is there: data, an acknowledgement or its own keepalive probe.
void TcpLink::check_host(int64_t now) {
  if (!has_backlog() && output_.capacity() > kIdleOutputBytes) output_.shrink_to_fit();
  if (tls_) {
    tls_->trim();
    pad_if_due(now);
  }
  tcp_info info{};
  socklen_t size = sizeof info;
  if (getsockopt(socket(), IPPROTO_TCP, TCP_INFO, &info, &size) != 0) return;
  // A kernel that does not count segments leaves the verdict to its keepalive.
  if (info.tcpi_segs_in == 0 || info.tcpi_segs_in != segments_heard_) {
    segments_heard_ = info.tcpi_segs_in;
    heard_ns_ = now;
  }
  // Probes are a second or more apart, so a shorter silence means nothing.
  if (now - heard_ns_ > std::max(host_timeout_ns_, 2 * kSecond)) {
    throw LinkEnded(text_of("its host has not answered for ", (now - heard_ns_) / kSecond, " s"));
  }
}

bool TcpLink::finish_writing() {
  if (writable_ && has_backlog()) return false;
  if (std::exchange(writable_, false)) shutdown(socket(), SHUT_WR);
  // Closing with unread input resets the connection, which drops what is not yet acknowledged.
  int unacknowledged = 0;
  return ioctl(socket(), SIOCOUTQ, &unacknowledged) != 0 || unacknowledged <= 1;  // the FIN counts
}

}  // namespace tw
