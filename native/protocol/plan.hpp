// A collective as data: Python builds the steps, and the engine runs them without the GIL. A plan
// never changes once it is made, so it needs no lock.
#pragma once

#include "data/reduce.hpp"
#include "protocol/operation.hpp"

namespace tw {

enum class Action : uint8_t {
  kSend,
  kReceive,
  kSendValue,
  kReceiveValue,
  kWait,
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
};

struct PlanStep {
  Action action;
  int peer;  // in the group; the divisor of kDivide
  std::array<Slice, 3> slices;
};

struct Phase {
  size_t repeats;
  std::vector<PlanStep> steps;
};

struct Plan {
  // Throws std::invalid_argument.
  Plan(std::string call, std::string roles, std::vector<Phase> phases, size_t scratch_bytes,
       Reducer reducer);

  std::shared_ptr<const std::string> call;  // equal on all members that agree
  uint64_t call_hash;
  std::string roles;  // a `Role` for each buffer
  std::vector<Phase> phases;
  size_t scratch_bytes;
  Reducer reducer;
  std::vector<size_t> needed_bytes;  // of each buffer
  int highest_peer = 0;
};

struct Collective : Operation {
  Collective() : Operation(Kind::kCollective) {}

  std::shared_ptr<const Plan> plan;
  SmallVector<const Value*, 2> buffers;           // null for a new one
  std::vector<std::unique_ptr<Message>> arrived;  // by buffer; empty if none is new
  uint64_t number = 0;                            // among its group's collectives
};

}  // namespace tw
