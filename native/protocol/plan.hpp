// A collective as data: Python builds the steps, and the engine runs them without the GIL. A plan
// never changes once it is made, so it needs no lock.
#pragma once

#include "data/reduce.hpp"
#include "protocol/operation.hpp"

namespace tw {

enum class Action : uint8_t {
  kSend,
  kLend,  // a send whose data does not change until its receiver has finished with it
  kSendValue,
  kSendHead,  // a value's description, with its payload only if that is small
  kReceive,
  kBorrow,  // a receive into scratch memory that one kCopy or kReduce reads whole, and nothing else
  kReceiveValue,
  kReceiveHead,
  kWait,      // for all transfers so far, except empty sends, which only the end of a plan awaits
  kWaitNear,  // only for the transfers with ranks on this host
  kCopy,
  kReduce,
  kDivide,
};

struct Role {
  static constexpr char kRead = 'r';
  static constexpr char kWritten = 'w';
  static constexpr char kNew = 'n';  // a value that arrives
};

struct Slice {
  static constexpr int kScratch = -1;

  int buffer = kScratch;
  size_t offset = 0;
  size_t nbytes = 0;
  size_t stride = 0;  // added to the offset at each repeat

  bool operator==(const Slice&) const = default;
};

struct PlanStep {
  Action action;
  int peer;  // in the group; the divisor of kDivide
  std::array<Slice, 3> slices;
  bool is_near = false;  // the peer is on this host
  uint32_t fan_out = 1;  // how many steps from here on send the same data; the plan counts them

  bool sends() const { return action <= Action::kSendHead; }
  bool receives() const { return !sends() && action <= Action::kReceiveHead; }
  bool waits() const { return action == Action::kWait || action == Action::kWaitNear; }
  bool moves_head() const { return action == Action::kSendHead || action == Action::kReceiveHead; }
  bool moves_value() const {
    return moves_head() || action == Action::kSendValue || action == Action::kReceiveValue;
  }
};

struct Phase {
  static constexpr size_t kWholePayload = SIZE_MAX;  // as often as buffer 0 is long

  size_t repeats;
  std::vector<PlanStep> steps;
  size_t stride = 0;  // the largest of its slices'; the plan finds it
  Reducer reducer{};  // the plan's, unless it is given another
};

// A plan may move the head of buffer 0 in its first phase. The other phases then run only if the
// payload did not come with it, and their slices of that buffer end where it does.
struct Plan {
  // Throws std::invalid_argument.
  Plan(std::string call, std::string roles, std::vector<Phase> phases, size_t scratch_bytes,
       Reducer reducer, std::string contents = {});

  std::shared_ptr<const std::string> call;  // equal on all members that agree
  uint64_t call_hash;
  std::string contents;  // sorted lines that say what `call` only sums up, to explain a mismatch
  std::string roles;     // a `Role` for each buffer
  std::vector<Phase> phases;
  size_t scratch_bytes;
  Reducer reducer;
  std::vector<size_t> needed_bytes;  // of each buffer
  int highest_peer = 0;
  size_t new_values = 0;
  bool has_head = false;
  bool is_meeting = false;           // it only signals some ranks, and then awaits their signals
  std::array<bool, 2> is_two_way{};  // whether data goes both to and from rank 0, and rank 1
};

struct Collective : Operation {
  Collective() : Operation(Kind::kCollective) {}

  std::shared_ptr<const Plan> plan;
  SmallVector<const Value*, 2> buffers;           // null for a new one
  std::vector<std::unique_ptr<Message>> arrived;  // by buffer; empty if none is new
  uint64_t number = 0;                            // among its group's collectives
};

}  // namespace tw
