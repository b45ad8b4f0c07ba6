// The decoders below the frames: a TCP link's byte stream, and the memory of a shared-memory link.
#include <map>

#include "mutation.hpp"
#include "parcel.hpp"
#include "real_links.hpp"
#include "shortage.hpp"

namespace tw::test {
namespace {

// Frames, under stream 0, and the data of each stream.
using Transcript = std::map<uint32_t, std::string>;

class Recorder final : public LinkSink {
 public:
  void on_frame(int /*peer*/, ByteView frame) override { transcript[0].append(frame).append("|"); }
  Landing landing(int /*peer*/, uint32_t /*stream*/, size_t nbytes) override {
    require(nbytes <= size_t{1} << 20, "a stream has more data than was asked for");
    room_ = std::make_unique_for_overwrite<char[]>(nbytes);
    layout_.clear();
    layout_.add(room_.get(), nbytes);
    return {.layout = &layout_, .offset = 0};
  }
  void on_landed(int /*peer*/, uint32_t stream, size_t nbytes) override {
    transcript[stream].append(room_.get(), nbytes);
  }

  Transcript transcript;

 private:
  std::unique_ptr<char[]> room_;
  Layout layout_;
};

Transcript write_some(Link& link, Dice& dice) {
  Transcript written;
  for (uint32_t stream = 1; stream <= 6; ++stream) {
    const Frame frame{.head = pattern(stream, 5 + dice.below(dice.one_of({30U, 30U, 20000U})))};
    written[0].append(frame.head).append("|");
    if (dice.one_in(2)) {
      link.write(frame);
      continue;
    }
    std::string& data = written[stream] =
        pattern(stream, 5 + dice.below(dice.one_of({30U, 20000U})));
    Layout layout;
    layout.add(data.data(), data.size());
    link.write_with_data(frame, stream, layout);
  }
  return written;
}

// False if the link was found to be malformed.
bool read_all(Link& link, Recorder& recorder) {
  try {
    for (int turns = 0; link.poll(recorder); ++turns) REQUIRE(turns < 100'000);
    return true;
  } catch (const Malformed&) {
    return false;
  }
}

// Refuses some of what it is given, as a rank does that has no memory for it.
class Choosy final : public LinkSink {
 public:
  explicit Choosy(Dice& dice) : dice_(dice) {}

  void on_frame(int peer, ByteView frame) override {
    if (dice_.one_in(3)) throw std::bad_alloc();
    const Shortage none(0);
    recorder.on_frame(peer, frame);
  }
  Landing landing(int peer, uint32_t stream, size_t nbytes) override {
    if (dice_.one_in(3)) throw std::bad_alloc();
    const Shortage none(0);
    return recorder.landing(peer, stream, nbytes);
  }
  void on_landed(int peer, uint32_t stream, size_t nbytes) override {
    const Shortage none(0);
    recorder.on_landed(peer, stream, nbytes);
  }

  Recorder recorder;

 private:
  Dice& dice_;
};

TEST_CASE("a link keeps its place when there is no memory, however long its backlog") {
  for_each_seed(30, [](Dice& dice) {
    const Reservation reserved(size_t{16} << 20);
    auto [one, other] = unix_pair();
    const Descriptor memory = link_memory(dice);
    const Doorbell doorbell;
    const bool local = dice.one_in(2);
    const auto end_of = [&](int rank, Descriptor socket) {
      return local ? shm_end(rank, 1 - rank, std::move(socket), memory, doorbell.fd(), false)
                   : tcp_end(1 - rank, std::move(socket));
    };
    const auto writer = end_of(0, std::move(one));
    const auto reader = end_of(1, std::move(other));
    Choosy sink(dice);
    const auto poll_both = [&] {
      const Shortage shortage(2, dice.next());
      try {
        return writer->poll(sink) | reader->poll(sink);
      } catch (const std::bad_alloc&) {
        return 1;
      }
    };
    Transcript written;
    for (uint32_t stream = 1; stream <= 40; ++stream) {
      const size_t most = dice.one_of({30U, 30U, 20'000U, 400'000U});
      const Frame frame{.head = pattern(stream, 5 + dice.below(dice.one_in(20) ? 2U << 20 : most))};
      written[0].append(frame.head).append("|");
      Layout data;
      if (frame.size() < 100 && dice.one_in(2)) {
        written[stream] = pattern(stream, 5 + dice.below(dice.one_of({30U, 400'000U})));
        data.add(written[stream].data(), written[stream].size());
      }
      const Shortage shortage(frame.bytes_to_reserve() > 0 ? 0 : 2, dice.next());
      data.nbytes() > 0 ? writer->write_with_data(frame, stream, data) : writer->write(frame);
      if (dice.one_in(3)) poll_both();
    }
    while (poll_both() != 0) {
    }
    REQUIRE((sink.recorder.transcript == written));
  });
}

TEST_CASE("a TCP link reads its stream in any pieces, and survives damage to it") {
  size_t refused = 0;
  for_each_seed(300, [&](Dice& dice) {
    auto [writing, tapping] = unix_pair();
    auto [feeding, reading] = unix_pair();
    const auto writer = tcp_end(1, std::move(writing));
    const auto reader = tcp_end(0, std::move(reading));
    Recorder recorder;
    const Transcript written = write_some(*writer, dice);
    std::string bytes;
    std::array<char, 1 << 16> piece;
    for (ssize_t got = 1; writer->poll(recorder) || got > 0;) {
      got = recv(tapping.get(), piece.data(), piece.size(), MSG_DONTWAIT);
      if (got > 0) bytes.append(piece.data(), static_cast<size_t>(got));
    }
    const bool damaged = dice.one_in(2);
    if (damaged) mutate(bytes, dice, 100);
    for (ByteView rest = bytes; !rest.empty();) {
      const ByteView part = rest.substr(0, 1 + dice.below(dice.one_of({10U, 20000U})));
      REQUIRE(send(feeding.get(), part.data(), part.size(), 0) == std::ssize(part));
      rest.remove_prefix(part.size());
      if (read_all(*reader, recorder)) continue;
      ++refused;
      break;
    }
    if (!damaged) REQUIRE((recorder.transcript == written));
  });
  if (runs_every_seed()) CHECK(refused > 0);
}

// Any line may start a record, and so may damage a header. Lines in use are more likely to.
void scribble_on(const Mapping& memory, Dice& dice) {
  constexpr size_t kHeadBytes = 16;  // a header, and the cell that it names
  for (size_t line = 0; line < memory.size(); line += kCacheLine) {
    std::string word(memory.data() + line, kHeadBytes);
    if (word.starts_with(bytes_of(uint64_t{0})) || !dice.one_in(6)) continue;
    mutate(word, dice);
    word.copy(memory.data() + line, kHeadBytes);
  }
}

TEST_CASE("a shared-memory link stays inside its memory, whatever is written there") {
  size_t refused = 0;
  for_each_seed(200, [&](Dice& dice) {
    auto [one, other] = unix_pair();
    const Descriptor memory = link_memory(dice);
    const Doorbell doorbell;
    const auto writer = shm_end(0, 1, std::move(one), memory, doorbell.fd(), false);
    const auto reader = shm_end(1, 0, std::move(other), memory, doorbell.fd(), false);
    Recorder recorder;
    const Transcript written = write_some(*writer, dice);
    if (dice.one_in(2)) {
      scribble_on(Mapping::shared(memory), dice);
      if (!read_all(*reader, recorder)) ++refused;
      return;
    }
    do {
      REQUIRE(read_all(*reader, recorder));
    } while (writer->poll(recorder));
    REQUIRE((recorder.transcript == written));
  });
  if (runs_every_seed()) CHECK(refused > 0);
}

}  // namespace
}  // namespace tw::test
