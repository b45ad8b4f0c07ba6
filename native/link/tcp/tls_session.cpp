#include "link/tcp/tls_session.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "os/reserve.hpp"

namespace tw {
namespace {

constexpr const char* kCipherName = "TLS_AES_128_GCM_SHA256";
constexpr std::array<OpenSsl::Byte, 2> kCipherNumber{0x13, 0x01};

// The thread's queue of errors is shared with Python's modules, so it is left empty.
const char* take_reason(const OpenSsl& openssl, const char* otherwise) {
  const unsigned long error = openssl.ERR_peek_error();
  const char* reason = error != 0 ? openssl.ERR_reason_error_string(error) : nullptr;
  openssl.ERR_clear_error();
  return reason != nullptr ? reason : otherwise;
}

[[noreturn]] void fail_to_set_up(const OpenSsl& openssl) {
  throw std::runtime_error(std::string("OpenSSL cannot set up TLS 1.3: ") +
                           take_reason(openssl, "it gives no reason"));
}

// All that matters is set here, since the system's openssl.cnf can change the defaults.
OpenSsl::Context* new_context(const OpenSsl& openssl) {
  std::unique_ptr<OpenSsl::Context, void (*)(OpenSsl::Context*)> owned(
      openssl.SSL_CTX_new(openssl.TLS_method()), openssl.SSL_CTX_free);
  OpenSsl::Context* context = owned.get();
  if (context == nullptr ||
      openssl.SSL_CTX_ctrl(context, OpenSsl::kSetMinVersion, OpenSsl::kTls13, nullptr) != 1 ||
      openssl.SSL_CTX_ctrl(context, OpenSsl::kSetMaxVersion, OpenSsl::kTls13, nullptr) != 1 ||
      openssl.SSL_CTX_set_ciphersuites(context, kCipherName) != 1 ||
      openssl.SSL_CTX_set_num_tickets(context, 0) != 1) {
    fail_to_set_up(openssl);
  }
  openssl.SSL_CTX_ctrl(context, OpenSsl::kSetSessionCacheMode, 0, nullptr);
  openssl.SSL_CTX_clear_options(context, OpenSsl::kAllowNoDhe);
  return owned.release();
}

const OpenSsl::Byte* unsigned_bytes(const std::string& text) {
  return reinterpret_cast<const OpenSsl::Byte*>(text.data());
}

}  // namespace

TlsSession::TlsSession(const Setup& setup)
    : identity_(setup.identity),
      key_(setup.key),
      records_per_key_(setup.records_per_key),
      ssl_(nullptr, openssl_.SSL_free) {
  openssl_.ERR_clear_error();
  static OpenSsl::Context* const kContext = new_context(openssl_);
  ssl_.reset(openssl_.SSL_new(kContext));
  Bio* bio = ssl_ ? openssl_.BIO_new(bio_method()) : nullptr;
  if (bio == nullptr) {
    openssl_.ERR_clear_error();
    throw std::bad_alloc();
  }
  openssl_.BIO_set_data(bio, this);
  openssl_.BIO_set_init(bio, 1);
  openssl_.SSL_set_bio(ssl_.get(), bio, bio);
  if (setup.calls) {
    openssl_.SSL_set_connect_state(ssl_.get());
    openssl_.SSL_set_psk_use_session_callback(ssl_.get(), offer_key);
    // A server may ignore the key and show a certificate. We trust no issuer, so that fails.
    openssl_.SSL_set_verify(ssl_.get(), OpenSsl::kVerifyPeer, nullptr);
  } else {
    openssl_.SSL_set_accept_state(ssl_.get());
    openssl_.SSL_set_psk_find_session_callback(ssl_.get(), find_key);
  }
}

const OpenSsl::BioMethod* TlsSession::bio_method() {
  static const OpenSsl::BioMethod* const kMethod = [] {
    const OpenSsl& openssl = OpenSsl::loaded();
    OpenSsl::BioMethod* method = openssl.BIO_meth_new(OpenSsl::kSourceAndSink, "tensorwire");
    if (method == nullptr) throw std::bad_alloc();
    openssl.BIO_meth_set_read(method, read_input);
    openssl.BIO_meth_set_write(method, write_output);
    openssl.BIO_meth_set_ctrl(method, [](Bio*, int command, long, void*) -> long {
      return command == OpenSsl::kFlush ? 1 : 0;
    });
    return method;
  }();
  return kMethod;
}

TlsSession& TlsSession::owner(Bio* bio) {
  return *static_cast<TlsSession*>(OpenSsl::loaded().BIO_get_data(bio));
}

int TlsSession::read_input(Bio* bio, char* to, int most) {
  TlsSession& self = owner(bio);
  if (self.input_.empty()) {
    self.wanted_ = static_cast<size_t>(most);
    self.openssl_.BIO_set_flags(bio, OpenSsl::kRetryRead);
    return -1;
  }
  self.openssl_.BIO_clear_flags(bio, OpenSsl::kRetryRead);
  const size_t nbytes = self.input_.copy(to, static_cast<size_t>(most));
  self.input_.remove_prefix(nbytes);
  return static_cast<int>(nbytes);
}

int TlsSession::write_output(Bio* bio, const char* from, int nbytes) {
  TlsSession& self = owner(bio);
  self.openssl_.BIO_clear_flags(bio, OpenSsl::kRetryRead);
  const auto append = [&] { self.output_.append(from, static_cast<size_t>(nbytes)); };
  return try_allocating(append) ? nbytes : -1;
}

// OpenSSL takes an external key in the form of a session, which it then owns.
OpenSsl::Session* TlsSession::new_key() const {
  OpenSsl::Session* key = openssl_.SSL_SESSION_new();
  const OpenSsl::Cipher* cipher = openssl_.SSL_CIPHER_find(ssl_.get(), kCipherNumber.data());
  if (key != nullptr && cipher != nullptr &&
      openssl_.SSL_SESSION_set1_master_key(key, unsigned_bytes(key_), key_.size()) == 1 &&
      openssl_.SSL_SESSION_set_cipher(key, cipher) == 1 &&
      openssl_.SSL_SESSION_set_protocol_version(key, OpenSsl::kTls13) == 1) {
    return key;
  }
  openssl_.SSL_SESSION_free(key);
  return nullptr;
}

int TlsSession::offer_key(Ssl* ssl, const OpenSsl::Digest* /*digest*/,
                          const OpenSsl::Byte** identity, size_t* nbytes, OpenSsl::Session** key) {
  const TlsSession& self = owner(OpenSsl::loaded().SSL_get_rbio(ssl));
  *identity = unsigned_bytes(self.identity_);
  *nbytes = self.identity_.size();
  *key = self.new_key();
  return *key != nullptr ? 1 : 0;
}

int TlsSession::find_key(Ssl* ssl, const OpenSsl::Byte* identity, size_t nbytes,
                         OpenSsl::Session** key) {
  const TlsSession& self = owner(OpenSsl::loaded().SSL_get_rbio(ssl));
  const bool is_ours = ByteView(reinterpret_cast<const char*>(identity), nbytes) == self.identity_;
  *key = is_ours ? self.new_key() : nullptr;
  return *key != nullptr ? 1 : 0;
}

void TlsSession::note_result(int result) {
  if (result == 1 || openssl_.SSL_get_error(ssl_.get(), result) == OpenSsl::kWantRead) return;
  failure_ = take_reason(openssl_, "the session has ended");
}

bool TlsSession::shake_hands(ByteView& input) {
  if (failure_ != nullptr) return false;
  openssl_.ERR_clear_error();
  input_ = input;
  const int result = openssl_.SSL_do_handshake(ssl_.get());
  input = std::exchange(input_, {});
  note_result(result);
  if (result == 1 && openssl_.SSL_session_reused(ssl_.get()) != 1) {
    failure_ = "the other side did not prove the key";
  }
  return result == 1 && failure_ == nullptr;
}

size_t TlsSession::open(ByteView& input, std::span<char> plain) {
  if (failure_ != nullptr) return 0;
  openssl_.ERR_clear_error();
  input_ = input;
  size_t opened = 0;
  while (opened < plain.size()) {
    size_t got = 0;
    const int result =
        openssl_.SSL_read_ex(ssl_.get(), &plain[opened], plain.size() - opened, &got);
    note_result(result);
    if (result != 1) break;
    opened += got;
    if (input_.empty() && !holds_plain_text()) break;
  }
  input = std::exchange(input_, {});
  return opened;
}

void TlsSession::seal(ByteView plain) {
  openssl_.ERR_clear_error();
  while (!plain.empty() && failure_ == nullptr) {
    // AES-GCM is safe for only so many records under one key, and OpenSSL does not count them.
    if (records_sealed_++ == records_per_key_) {
      records_sealed_ = 1;
      if (openssl_.SSL_key_update(ssl_.get(), OpenSsl::kUpdateOwnKey) != 1) break;
    }
    size_t sealed = 0;
    const size_t nbytes = std::min(plain.size(), kRecordBytes);
    if (openssl_.SSL_write_ex(ssl_.get(), plain.data(), nbytes, &sealed) != 1) break;
    plain.remove_prefix(sealed);
  }
  if (!plain.empty() && failure_ == nullptr) {
    failure_ = take_reason(openssl_, "a record could not be written");
  }
}

}  // namespace tw
