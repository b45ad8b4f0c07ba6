// One end of a TLS 1.3 connection whose ends share a key. It does no I/O: ciphertext comes in as an
// argument and collects in `output`. So it raises no SIGPIPE, and a forked child's copy is silent.
// One thread uses it at a time, with OpenSSL loaded and while it holds a `HeapRoom`.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "data/bytes.hpp"
#include "link/tcp/openssl.hpp"

namespace tw {

class TlsSession {
 public:
  static constexpr size_t kRecordBytes = size_t{16} << 10;
  // The most that a header may announce. OpenSSL refuses more without waiting for it.
  static constexpr size_t kLongestAnnounced = kRecordBytes + 256;
  // The most that sealing adds to a record, with a change of keys before it.
  static constexpr size_t kRecordOverhead = 64;

  struct Setup {
    bool calls;
    ByteView identity;  // the key's public name
    ByteView key;
    size_t records_per_key;
  };

  // Throws std::bad_alloc or std::runtime_error.
  explicit TlsSession(const Setup& setup);
  TlsSession(const TlsSession&) = delete;
  TlsSession& operator=(const TlsSession&) = delete;

  // These two take what they use off `input`. The first is true once both ends have proved the key.
  bool shake_hands(ByteView& input);
  size_t open(ByteView& input, std::span<char> plain);
  void seal(ByteView plain);

  // After a call that ran out of input: how much to give it without passing the record's end.
  size_t wanted() const { return wanted_; }
  // Whether a record has been opened and only partly taken.
  bool holds_plain_text() const { return openssl_.SSL_pending(ssl_.get()) > 0; }
  // Whether it holds that, or a part of a record's body.
  bool holds_input() const { return openssl_.SSL_has_pending(ssl_.get()) == 1; }
  std::string& output() { return output_; }
  const std::string& output() const { return output_; }
  // Null, or why every call now does nothing.
  const char* failure() const { return failure_; }

 private:
  using Bio = OpenSsl::Bio;
  using Ssl = OpenSsl::Ssl;

  static const OpenSsl::BioMethod* bio_method();
  static TlsSession& owner(Bio* bio);
  static int read_input(Bio* bio, char* to, int most);
  static int write_output(Bio* bio, const char* from, int nbytes);
  static int offer_key(Ssl* ssl, const OpenSsl::Digest* digest, const OpenSsl::Byte** identity,
                       size_t* nbytes, OpenSsl::Session** key);
  static int find_key(Ssl* ssl, const OpenSsl::Byte* identity, size_t nbytes,
                      OpenSsl::Session** key);
  OpenSsl::Session* new_key() const;
  void note_result(int result);

  const OpenSsl& openssl_ = OpenSsl::loaded();
  std::string identity_;
  std::string key_;
  size_t records_per_key_;
  size_t records_sealed_ = 0;
  ByteView input_;
  size_t wanted_ = 0;
  std::string output_;
  const char* failure_ = nullptr;
  std::unique_ptr<Ssl, void (*)(Ssl*)> ssl_;
};

}  // namespace tw
