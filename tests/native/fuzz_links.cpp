// The decoders below the frames: a TCP link's byte stream, and the memory of a shared-memory link.
#include <map>
#include <vector>

#include "mutation.hpp"
#include "parcel.hpp"
#include "real_links.hpp"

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
