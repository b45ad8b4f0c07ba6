// Whichever copy loop timing chooses, the bytes are the same; and it does choose the fastest way.
#include "dice.hpp"
#include "link/shm/swap_router.hpp"
#include "os/chooser.hpp"
#include "os/copy.hpp"

namespace tw::test {
namespace {

TEST_CASE("every copy loop copies just its range, at any size and alignment") {
  for_each_seed(200, [](Dice& dice) {
    const size_t nbytes = 2048 + dice.below(size_t{40'000});
    const size_t from = dice.below(size_t{64});
    const size_t to = dice.below(size_t{64});
    std::string source(from + nbytes, '\0');
    for (size_t index = 0; index < source.size(); ++index) {
      source[index] = static_cast<char>(index % 251);
    }
    const std::string expected = std::string(to, '-') + source.substr(from) + std::string(64, '-');
    for (uint8_t loop = 0; loop < kCopyLoops; ++loop) {
      std::string target(expected.size(), '-');
      copy_large(target.data() + to, source.data() + from, nbytes, static_cast<CopyLoop>(loop));
      REQUIRE((target == expected));
    }
  });
}

TEST_CASE("a chooser settles on the cheapest way despite interruptions, and follows a change") {
  Chooser<4, 7, 1, 256> chooser;
  for (const int cheapest : {2, 0, 3}) {
    int right = 0;
    for (int use = 0; use < 4000; ++use) {
      const Choice choice = chooser.next();
      const int64_t cost = (choice.way == cheapest ? 100 : 150) * (use % 11 == 0 ? 50 : 1);
      if (choice.is_timed) chooser.note(choice.way, cost);
      right += use >= 2000 && choice.way == cheapest ? 1 : 0;
    }
    CHECK(right > 1900);
  }
}

TEST_CASE("the rank that follows swaps as its peer last did at that size, and times nothing") {
  constexpr size_t kSmall = 4 * kSmallestSwap;
  constexpr size_t kLarge = size_t{1} << 30;
  SwapRouter follower(false, true);
  for (const bool streams : {false, true, false}) {
    RouteTrial trial = follower.begin(kSmall, false);
    follower.note_peers_route(trial, streams);
    CHECK((trial.streams == streams && trial.began_ns == 0));
    CHECK(follower.begin(kSmall, false).streams == streams);
    CHECK((follower.begin(kSmall, true).streams && follower.begin(kLarge, false).streams));
  }
  CHECK_FALSE(SwapRouter(true, false).begin(kSmall, false).streams);
}

}  // namespace
}  // namespace tw::test
