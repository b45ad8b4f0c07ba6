#include "link/tcp/tls_stream.hpp"

#include "link/link.hpp"
#include "link/tcp/heap_room.hpp"
#include "os/clock.hpp"

namespace tw {
namespace {

constexpr int64_t kPatienceWithSilence = kSecond;
// Small messages feed a damaged record without ending it. But a slow link must not seem damaged.
constexpr int64_t kPatienceWithTrickle = 5 * kSecond;

}  // namespace

TlsStream::TlsStream(std::unique_ptr<TlsSession> session, ByteView unsent)
    : session_(std::move(session)) {
  session_->output().insert(0, unsent);
  session_->output().reserve(kSealedBytes);
}

size_t TlsStream::seal(std::span<const iovec> parts, size_t enough) {
  std::string& output = session_->output();
  size_t nbytes = 0;
  for (const iovec& part : parts) nbytes += part.iov_len;
  if (nbytes > TlsSession::kRecordBytes) {
    had_batch_ = true;
    try_allocating([&] { output.reserve(kBatchBytes); });
  }
  const HeapRoom heap_room;
  if (!heap_room) return 0;
  const size_t limit = std::min(output.capacity(), kBatchBytes);
  size_t taken = 0;
  for (const iovec& part : parts) {
    ByteView rest(static_cast<const char*>(part.iov_base), part.iov_len);
    while (!rest.empty()) {
      const ByteView record = rest.substr(0, TlsSession::kRecordBytes);
      if (taken >= enough) return taken;
      if (output.size() + record.size() + TlsSession::kRecordOverhead > limit) return taken;
      session_->seal(record);
      if (session_->failure() != nullptr) return taken;
      taken += record.size();
      rest.remove_prefix(record.size());
    }
  }
  return taken;
}

void TlsStream::count_sent(size_t nbytes) {
  sent_ += nbytes;
  if (sent_ < session_->output().size()) return;
  session_->output().clear();
  sent_ = 0;
}

std::span<char> TlsStream::input() {
  if (batch_input_) return *batch_input_;
  return record_input_;
}

iovec TlsStream::room_to_receive() {
  if (std::exchange(input_was_full_, false) && !batch_input_) {
    batch_input_.reset(new (std::nothrow) std::array<char, kBatchBytes>);
  }
  return {.iov_base = input().data(), .iov_len = input().size()};
}

void TlsStream::count_received(size_t nbytes) {
  unread_ = {input().data(), nbytes};
  input_was_full_ = nbytes >= record_input_.size();
  had_batch_ |= input_was_full_;
}

size_t TlsStream::open(std::span<const iovec> places) {
  const HeapRoom heap_room;
  if (!heap_room) throw std::bad_alloc();
  size_t opened = 0;
  for (const iovec& place : places) {
    const size_t got = session_->open(unread_, {static_cast<char*>(place.iov_base), place.iov_len});
    opened += got;
    if (got < place.iov_len) break;
  }
  // What came before a bad record is sound, and is delivered first.
  if (opened == 0 && session_->failure() != nullptr) {
    throw LinkEnded(text_of("its encrypted connection failed: ", session_->failure()));
  }
  opened_ += opened;
  return opened;
}

bool TlsStream::finds_record_overdue(int64_t now) {
  if (has_unread() || !session_->holds_input()) return false;
  const size_t missing = session_->wanted();
  if (!incomplete_ || incomplete_->opened_before != opened_) {
    incomplete_ = {.opened_before = opened_, .began_ns = now, .missing = missing, .grew_ns = now};
  }
  Incomplete& record = *incomplete_;
  if (std::exchange(record.missing, missing) != missing) record.grew_ns = now;
  const bool is_overdue =
      now - record.grew_ns >= kPatienceWithSilence || now - record.began_ns >= kPatienceWithTrickle;
  return is_overdue && !std::exchange(record.was_overdue, true);
}

void TlsStream::trim() {
  if (std::exchange(had_batch_, false)) return;
  if (unread_.empty()) batch_input_.reset();
  std::string& output = session_->output();
  if (!output.empty() || output.capacity() < kBatchBytes) return;
  std::string smaller;
  if (try_allocating([&] { smaller.reserve(kSealedBytes); })) output.swap(smaller);
}

}  // namespace tw
