// A link in plain memory, which delivers one record at each poll, so that a test decides the
// timing.
#pragma once

#include <array>
#include <deque>
#include <string>

#include "dice.hpp"
#include "link/link.hpp"
#include "shortage.hpp"

namespace tw::test {

// One direction between two ranks.
struct Wire {
  struct Record {
    uint32_t stream;  // 0 for a frame
    std::string body;
  };

  std::deque<Record> records;
  std::deque<SureVector<Descriptor>> passed;
  std::array<OfferSlot, 8> slots{};
  Receipts receipts{};  // for the posts that go this way
  bool closed = false;
};

struct Wiring {
  bool local = false;
  bool can_copy = false;
  size_t slots = 0;
  size_t eager_limit = size_t{16} << 10;
  size_t roomy_up_to = 0;  // it sometimes has room for that much, and streams it faster
  int refusal_odds = 0;    // that a copy, or the passing of descriptors, fails; 0 for never
};

class FakeLink final : public Link, public LocalPeer {
 public:
  FakeLink(int rank, int peer, Wire& out, Wire& in, Wiring wiring, Dice& dice)
      : peer_(peer), takes_front_(rank <= peer), out_(out), in_(in), wiring_(wiring), dice_(dice) {}

  void make_local() { wiring_.local = true; }

  size_t eager_limit() const override { return wiring_.eager_limit; }
  bool has_room_for(size_t nbytes) override {
    return nbytes <= wiring_.roomy_up_to && dice_.one_in(2);
  }
  LocalPeer* local_peer() override { return wiring_.local ? this : nullptr; }
  bool has_backlog() const override { return false; }

  void write(const Frame& frame) override { frame.write_to(append(0, frame.size())); }
  void write_with_data(const Frame& frame, uint32_t stream, const Layout& data) override {
    write(frame);
    for (size_t offset = 0; offset < data.nbytes();) offset += append_piece(stream, data, offset);
  }
  size_t write_piece(uint32_t stream, const Layout& data, size_t offset) override {
    return out_.records.size() < kRoom ? append_piece(stream, data, offset) : 0;
  }

  bool poll(LinkSink& sink) override {
    if (in_.records.empty()) {
      if (in_.closed) throw LinkEnded("its wire was closed");
      return false;
    }
    const Wire::Record& record = in_.records.front();
    if (record.stream == 0) {
      sink.on_frame(peer_, record.body);
    } else {
      const Landing landing = sink.landing(peer_, record.stream, record.body.size());
      landing.layout->scatter(landing.offset, record.body.data(), record.body.size());
      sink.on_landed(peer_, record.stream, record.body.size());
    }
    in_.records.pop_front();
    return true;
  }

  std::span<OfferSlot> our_slots() override { return std::span(out_.slots).first(wiring_.slots); }
  std::span<OfferSlot> their_slots() override { return std::span(in_.slots).first(wiring_.slots); }
  Receipts& our_receipts() override { return out_.receipts; }
  Receipts& their_receipts() override { return in_.receipts; }
  bool takes_front() const override { return takes_front_; }
  RouteTrial choose_route(size_t nbytes, bool /*is_mapped*/) override {
    return {.streams = nbytes <= wiring_.roomy_up_to};
  }
  bool can_copy() const override { return wiring_.can_copy; }
  bool copy(Direction direction, const Layout& ours, const Layout& theirs, size_t offset,
            size_t nbytes) override {
    if (!wiring_.can_copy || in_.closed) return false;
    if (refuses()) {
      wiring_.can_copy = dice_.one_in(2);
      return false;
    }
    const bool pulls = direction == Direction::kPull;
    copy_between(pulls ? ours : theirs, offset, pulls ? theirs : ours, offset, nbytes);
    return true;
  }
  bool pass(std::span<const int> fds) override {
    if (refuses()) return false;
    const Shortage none(0);
    SureVector<Descriptor>& copies = out_.passed.emplace_back();
    for (const int fd : fds) copies.emplace_back(dup(fd), "dup");
    return true;
  }
  SureVector<Descriptor> take() override {
    if (in_.passed.empty()) return {};
    SureVector<Descriptor> taken = std::move(in_.passed.front());
    in_.passed.pop_front();
    return taken;
  }

 private:
  static constexpr size_t kRoom = 3;

  bool refuses() { return wiring_.refusal_odds > 0 && dice_.one_in(wiring_.refusal_odds); }
  char* append(uint32_t stream, size_t nbytes) {
    const Shortage none(0);
    out_.records.push_back({.stream = stream, .body = std::string(nbytes, '\0')});
    return out_.records.back().body.data();
  }
  size_t append_piece(uint32_t stream, const Layout& data, size_t offset) {
    const size_t piece = std::min(data.nbytes() - offset, 1 + dice_.below(data.nbytes()));
    data.gather(offset, append(stream, piece), piece);
    return piece;
  }

  int peer_;
  bool takes_front_;
  Wire& out_;
  Wire& in_;
  Wiring wiring_;
  Dice& dice_;
};

}  // namespace tw::test
