// The ledger is told the time, so these need no clock.
#include <doctest/doctest.h>

#include <deque>

#include "engine/wait_ledger.hpp"

namespace tw::test {
namespace {

struct BlockedSends {
  BlockedSends(size_t count, int peer) {
    while (sends.size() < count) pointers.push_back(&sends.emplace_back(Kind::kSend));
    aim_at(peer);
    entry.operations = pointers;
  }

  void aim_at(int peer) {
    for (Operation& send : sends) send.address.peer = peer;
  }

  std::deque<Operation> sends;
  std::vector<Operation*> pointers;
  WaitLedger::Entry entry;
};

constexpr int64_t kLedgerTick = 100 * kMicrosecond;
constexpr size_t kSendsOfTenTicks = 1000;

// A change that goes unnoticed shows that the operations were not looked through.
TEST_CASE("a large wait is not looked through again for each of its slices") {
  Protocol protocol(0, 3, 0);
  WaitLedger ledger(protocol);
  BlockedSends large(kSendsOfTenTicks, 1);
  for (int tick = 0; tick < 15; ++tick) {
    ledger.open(large.entry, tick * kLedgerTick);
    large.aim_at(2);
    ledger.close(large.entry, (tick + 1) * kLedgerTick);
  }
  CHECK(ledger.waited_ns_for(1) == 10 * kLedgerTick);
  CHECK(ledger.waited_ns_for(2) == 5 * kLedgerTick);
  CHECK(ledger.total_ns() == 15 * kLedgerTick);
}

TEST_CASE("nor for each wait of another thread, whose needs stay its own") {
  Protocol protocol(0, 4, 0);
  WaitLedger ledger(protocol);
  BlockedSends small(1, 3);
  BlockedSends large(kSendsOfTenTicks, 1);
  ledger.open(small.entry, 0);
  ledger.open(large.entry, 0);
  large.aim_at(2);
  ledger.close(small.entry, kLedgerTick);
  ledger.open(small.entry, 4 * kLedgerTick);
  ledger.close(small.entry, 5 * kLedgerTick);
  ledger.close(large.entry, 8 * kLedgerTick);
  CHECK(ledger.waited_ns_for(1) == 8 * kLedgerTick);
  CHECK(ledger.waited_ns_for(2) == 0);
  CHECK(ledger.waited_ns_for(3) == 2 * kLedgerTick);
  CHECK(ledger.total_ns() == 8 * kLedgerTick);
}

}  // namespace
}  // namespace tw::test
