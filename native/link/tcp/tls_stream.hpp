// A link's TLS session, and the ciphertext on its way to and from the socket. Records go in
// batches, which saves system calls. Without the memory for a batch they go one at a time.
// Guarded by the engine's lock.
#pragma once

#include <sys/uio.h>

#include <array>
#include <optional>

#include "link/tcp/tls_session.hpp"

namespace tw {

class TlsStream {
 public:
  // The session has shaken hands. `unsent` is ciphertext that it made earlier.
  TlsStream(std::unique_ptr<TlsSession> session, ByteView unsent);

  // Call when nothing is unsent. It takes a batch, or stops once it has `enough`, and returns how
  // much it took. That is 0 in a shortage.
  size_t seal(std::span<const iovec> parts, size_t enough);
  ByteView unsent() const { return ByteView(session_->output()).substr(sent_); }
  void count_sent(size_t nbytes);

  // Whether `open` has something to give or to throw without more input.
  bool has_unread() const {
    return !unread_.empty() || session_->holds_plain_text() || session_->failure() != nullptr;
  }
  // Call when nothing is unread.
  iovec room_to_receive();
  void count_received(size_t nbytes);
  // Throws LinkEnded, or std::bad_alloc having done nothing.
  size_t open(std::span<const iovec> places);

  // Call now and then. True once for each record whose end is so late that it may never come.
  bool finds_record_overdue(int64_t now);
  // Call now and then. It frees the batches' memory if there was none since the last time.
  void trim();

 private:
  static constexpr size_t kSealedBytes = TlsSession::kRecordBytes + TlsSession::kRecordOverhead;
  static constexpr size_t kBatchBytes = 8 * kSealedBytes;

  // A record that has begun to arrive.
  struct Incomplete {
    uint64_t opened_before;
    int64_t began_ns;
    size_t missing;
    int64_t grew_ns;
    bool was_overdue = false;
  };

  std::span<char> input();

  std::unique_ptr<TlsSession> session_;
  size_t sent_ = 0;
  ByteView unread_;
  uint64_t opened_ = 0;
  std::optional<Incomplete> incomplete_;
  bool input_was_full_ = false;
  bool had_batch_ = false;
  std::unique_ptr<std::array<char, kBatchBytes>> batch_input_;
  std::array<char, kSealedBytes> record_input_;
};

}  // namespace tw
