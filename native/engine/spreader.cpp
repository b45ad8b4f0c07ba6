#include "engine/spreader.hpp"

#include <sched.h>

namespace tw {
namespace {

constexpr int64_t kLookingPerPeer = 15 * kMicrosecond;  // between looks
constexpr int64_t kLooksUntilStale = 20;
constexpr int64_t kBetweenMoves = kMillisecond;
constexpr int64_t kSlowMove = 500 * kMicrosecond;
constexpr int64_t kAfterSlowMove = 100 * kMillisecond;

void move_to(int cpu, const cpu_set_t& allowed) {
  cpu_set_t only;
  CPU_ZERO(&only);
  CPU_SET(cpu, &only);
  if (sched_setaffinity(0, sizeof only, &only) != 0) return;
  // A move can take a time slice, in which `taskset` or another thread may have set its own mask.
  cpu_set_t current;
  if (sched_getaffinity(0, sizeof current, &current) == 0 && !CPU_EQUAL(&current, &only)) return;
  sched_setaffinity(0, sizeof allowed, &allowed);
}

}  // namespace

void Spreader::look(LinkSet& links, int rank, int64_t now) {
  const int64_t period = kLookingPerPeer * std::ssize(links.local_peers());
  next_look_ns_ = now + period;
  const int here = sched_getcpu();
  if (here < 0 || here >= CPU_SETSIZE) return;
  std::array<uint8_t, CPU_SETSIZE> others_on{};
  mates_ = {};
  bool is_last_here = true;  // only that one moves, or all would
  for (const int peer : links.local_peers()) {
    if (peer == rank) continue;
    SocketLink& link = links.link_to(peer);
    link.tell_whereabouts({.cpu = here, .seen_ns = now});
    const Whereabouts theirs = link.peer_whereabouts();
    if (theirs.cpu < 0 || theirs.cpu >= CPU_SETSIZE ||
        std::abs(now - theirs.seen_ns) > kLooksUntilStale * period) {
      continue;
    }
    uint8_t& count = others_on[static_cast<size_t>(theirs.cpu)];
    if (count < UINT8_MAX) ++count;
    if (theirs.cpu == here) mates_.add(peer);
    if (theirs.cpu == here && peer > rank) is_last_here = false;
  }
  const auto load = [&](int cpu) { return others_on[static_cast<size_t>(cpu)]; };
  core_mates_ = load(here);
  cpu_set_t allowed;
  if (!is_last_here || load(here) == 0 || now < next_move_ns_ ||
      sched_getaffinity(0, sizeof allowed, &allowed) != 0) {
    return;
  }
  int emptiest = here;
  // The next ones are likeliest to share a cache with this one.
  for (int cpu = here, left = CPU_COUNT(&allowed); left > 0; cpu = (cpu + 1) % CPU_SETSIZE) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    --left;
    if (load(cpu) < load(emptiest)) emptiest = cpu;
  }
  if (emptiest == here) return;
  for (const int peer : links.local_peers()) {
    links.link_to(peer).tell_whereabouts({.cpu = emptiest, .seen_ns = now});
  }
  move_to(emptiest, allowed);
  // A core that was slow to take us has other work, which the scheduler knows better.
  const int64_t took_ns = now_ns() - now;
  next_move_ns_ =
      now + (took_ns < (1 + load(emptiest)) * kSlowMove ? kBetweenMoves : kAfterSlowMove);
}

}  // namespace tw
