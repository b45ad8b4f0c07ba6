// The few functions of OpenSSL that we call, which are the same in 1.1.1, 3 and 4. They are
// declared here and found at run time, so that building needs no headers, and a program that does
// not encrypt needs no library.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tw {

class OpenSsl {
  struct Symbol {
    void* address;
    template <class Function>
    operator Function*() const {  // NOLINT(google-explicit-constructor)
      return reinterpret_cast<Function*>(address);
    }
  };

  explicit OpenSsl(const char* file);
  Symbol find(const char* name) const;

  void* library_;

 public:
  struct Bio;
  struct BioMethod;
  struct Cipher;
  struct Context;
  struct Digest;
  struct Method;
  struct Session;
  struct Ssl;
  using Byte = unsigned char;

  // Each has the name of OpenSSL's macro beside it.
  static constexpr int kTls13 = 0x0304;              // TLS1_3_VERSION
  static constexpr int kSetSessionCacheMode = 44;    // SSL_CTRL_SET_SESS_CACHE_MODE
  static constexpr int kSetMinVersion = 123;         // SSL_CTRL_SET_MIN_PROTO_VERSION
  static constexpr int kSetMaxVersion = 124;         // SSL_CTRL_SET_MAX_PROTO_VERSION
  static constexpr uint64_t kAllowNoDhe = 1U << 10;  // SSL_OP_ALLOW_NO_DHE_KEX
  static constexpr int kVerifyPeer = 1;              // SSL_VERIFY_PEER
  static constexpr int kWantRead = 2;                // SSL_ERROR_WANT_READ
  static constexpr int kUpdateOwnKey = 0;            // SSL_KEY_UPDATE_NOT_REQUESTED
  static constexpr int kSourceAndSink = 0x0400;      // BIO_TYPE_SOURCE_SINK
  static constexpr int kFlush = 11;                  // BIO_CTRL_FLUSH
  static constexpr int kRetryRead = 0x01 | 0x08;     // BIO_FLAGS_READ, BIO_FLAGS_SHOULD_RETRY

  // The first call that succeeds decides the file, for good. Throws std::runtime_error.
  static const OpenSsl& load(const char* file);
  // Only after `load`.
  static const OpenSsl& loaded();

  const char* (*OpenSSL_version)(int) = find("OpenSSL_version");
  void (*ERR_clear_error)() = find("ERR_clear_error");
  unsigned long (*ERR_peek_error)() = find("ERR_peek_error");
  const char* (*ERR_reason_error_string)(unsigned long) = find("ERR_reason_error_string");

  BioMethod* (*BIO_meth_new)(int, const char*) = find("BIO_meth_new");
  int (*BIO_meth_set_read)(BioMethod*, int (*)(Bio*, char*, int)) = find("BIO_meth_set_read");
  int (*BIO_meth_set_write)(BioMethod*,
                            int (*)(Bio*, const char*, int)) = find("BIO_meth_set_write");
  int (*BIO_meth_set_ctrl)(BioMethod*,
                           long (*)(Bio*, int, long, void*)) = find("BIO_meth_set_ctrl");
  Bio* (*BIO_new)(const BioMethod*) = find("BIO_new");
  void (*BIO_set_data)(Bio*, void*) = find("BIO_set_data");
  void* (*BIO_get_data)(Bio*) = find("BIO_get_data");
  void (*BIO_set_init)(Bio*, int) = find("BIO_set_init");
  void (*BIO_set_flags)(Bio*, int) = find("BIO_set_flags");
  void (*BIO_clear_flags)(Bio*, int) = find("BIO_clear_flags");

  const Method* (*TLS_method)() = find("TLS_method");
  Context* (*SSL_CTX_new)(const Method*) = find("SSL_CTX_new");
  void (*SSL_CTX_free)(Context*) = find("SSL_CTX_free");
  long (*SSL_CTX_ctrl)(Context*, int, long, void*) = find("SSL_CTX_ctrl");
  uint64_t (*SSL_CTX_clear_options)(Context*, uint64_t) = find("SSL_CTX_clear_options");
  int (*SSL_CTX_set_ciphersuites)(Context*, const char*) = find("SSL_CTX_set_ciphersuites");
  int (*SSL_CTX_set_num_tickets)(Context*, size_t) = find("SSL_CTX_set_num_tickets");

  Session* (*SSL_SESSION_new)() = find("SSL_SESSION_new");
  void (*SSL_SESSION_free)(Session*) = find("SSL_SESSION_free");
  int (*SSL_SESSION_set1_master_key)(Session*, const Byte*,
                                     size_t) = find("SSL_SESSION_set1_master_key");
  int (*SSL_SESSION_set_cipher)(Session*, const Cipher*) = find("SSL_SESSION_set_cipher");
  int (*SSL_SESSION_set_protocol_version)(Session*, int) = find("SSL_SESSION_set_protocol_version");
  const Cipher* (*SSL_CIPHER_find)(Ssl*, const Byte*) = find("SSL_CIPHER_find");

  Ssl* (*SSL_new)(Context*) = find("SSL_new");
  void (*SSL_free)(Ssl*) = find("SSL_free");
  void (*SSL_set_bio)(Ssl*, Bio*, Bio*) = find("SSL_set_bio");
  Bio* (*SSL_get_rbio)(const Ssl*) = find("SSL_get_rbio");
  void (*SSL_set_connect_state)(Ssl*) = find("SSL_set_connect_state");
  void (*SSL_set_accept_state)(Ssl*) = find("SSL_set_accept_state");
  void (*SSL_set_verify)(Ssl*, int, int (*)(int, void*)) = find("SSL_set_verify");
  void (*SSL_set_psk_use_session_callback)(Ssl*, int (*)(Ssl*, const Digest*, const Byte**, size_t*,
                                                         Session**)) =
      find("SSL_set_psk_use_session_callback");
  void (*SSL_set_psk_find_session_callback)(Ssl*, int (*)(Ssl*, const Byte*, size_t, Session**)) =
      find("SSL_set_psk_find_session_callback");
  int (*SSL_do_handshake)(Ssl*) = find("SSL_do_handshake");
  int (*SSL_session_reused)(const Ssl*) = find("SSL_session_reused");
  int (*SSL_read_ex)(Ssl*, void*, size_t, size_t*) = find("SSL_read_ex");
  int (*SSL_write_ex)(Ssl*, const void*, size_t, size_t*) = find("SSL_write_ex");
  int (*SSL_pending)(const Ssl*) = find("SSL_pending");
  int (*SSL_has_pending)(const Ssl*) = find("SSL_has_pending");
  int (*SSL_key_update)(Ssl*, int) = find("SSL_key_update");
  int (*SSL_get_error)(const Ssl*, int) = find("SSL_get_error");
};

}  // namespace tw
