// A link over one TCP connection. Each record is a header and a body: a frame, or stream data.
// Stream data is written from the sender's memory and read into the receiver's.
// With TLS, the same bytes pass through a `TlsStream` on their way.
//
// A TLS record whose length was raised on the way fails its check only once that many bytes have
// come. A stopped sender looks the same until then, so the receiver asks for padding, and waits.
// Guarded by the engine's lock.
#pragma once

#include "link/socket_link.hpp"
#include "link/tcp/tls_stream.hpp"

namespace tw {

class TcpLink final : public SocketLink {
 public:
  // `unsent` is what the socket's last owner had still to write, as it goes on the wire.
  TcpLink(int peer, Descriptor socket, int64_t host_timeout_ns, ByteView unsent = {},
          std::unique_ptr<TlsSession> tls = nullptr);

  size_t eager_limit() const override { return size_t{128} << 10; }
  bool has_room_for(size_t nbytes) override;
  void write(const Frame& frame) override;
  void write_with_data(const Frame& frame, uint32_t stream, const Layout& data) override;
  size_t write_piece(uint32_t stream, const Layout& data, size_t offset) override;
  bool borrows(const Layout& data) const override { return loan_.data == &data; }
  bool poll(LinkSink& sink) override;
  bool has_backlog() const override { return has_output() || (tls_ && !tls_->unsent().empty()); }

  uint32_t wanted_events() const override;
  bool is_on_this_host() const override { return is_on_this_host_; }
  void check_host(int64_t now) override;
  bool finish_writing() override;

 private:
  struct Header {
    uint32_t nbytes;
    uint32_t stream;  // 0 for a frame
  };
  // Bytes of the caller's that belong in the output at `position`.
  struct Loan {
    const Layout* data = nullptr;
    size_t offset = 0;
    size_t nbytes = 0;
    size_t position = 0;
  };

  char* queue(Header header, size_t room);
  void queue_data(uint32_t stream, const Layout& data, size_t offset, size_t nbytes);
  void pad_if_due(int64_t now);
  bool has_output() const { return sent_ < output_.size() || loan_.data != nullptr; }
  std::span<iovec> list_output(std::span<iovec> parts);
  bool flush();
  bool flush_encrypted();
  bool send_ciphertext();
  size_t transmit(std::span<iovec> parts);
  void count_sent(size_t nbytes);

  bool read(LinkSink& sink);
  bool read_into_place(LinkSink& sink, const Landing& landing);
  size_t receive(std::span<iovec> places);
  size_t receive_from_socket(std::span<iovec> places);
  void parse(LinkSink& sink);
  size_t deliver(ByteView& rest, LinkSink& sink);

  int peer_;
  int64_t host_timeout_ns_;
  bool is_on_this_host_;
  int64_t heard_ns_ = 0;
  uint32_t segments_heard_ = 0;
  std::unique_ptr<TlsStream> tls_;  // null for plain text

  SureVector<char> output_;
  // What follows a long `output_`, in chunks, so that no write has to move a whole backlog.
  SureList<SureVector<char>> overflow_;
  size_t sent_ = 0;
  Loan loan_;
  size_t piece_bytes_ = size_t{1} << 20;
  int64_t piece_began_ns_ = 0;
  bool wants_padding_ = false;  // and has still to ask
  bool owes_padding_ = false;
  bool writable_ = true;  // false after an error or a shutdown; the input tells the rest

  Chars<Need::kMayFail> input_;
  size_t input_bytes_ = 0;
  bool unparsed_ = false;  // the input has records that found no memory
  Header arriving_{};      // what is left of a record of stream data
};

}  // namespace tw
