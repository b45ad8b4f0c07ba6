#include "binding/abandon.hpp"

namespace tw {
namespace {

// The living requests that have given a message back. The GIL guards it.
using Givers = std::set<std::pair<Endpoint*, Request*>>;

Givers& givers = *new Givers;  // must outlive the interpreter

// Returns the message's sequence, or 0 if the receive has none.
uint64_t give_back(Protocol& protocol, Operation& receive) {
  if (!receive.finished()) {
    if (const uint64_t sequence = protocol.inbox.disown(receive)) return sequence;
    while (!receive.finished() && protocol.advance()) {
    }
  }
  if (!receive.message) return 0;
  const uint64_t sequence = receive.message->sequence;
  receive.outcome = Outcome::kCancelled;
  protocol.inbox.put_back(std::move(receive.message));
  return sequence;
}

Message* message_of(Protocol& protocol, Request& request) {
  const Operation& receive = request.operation();
  if (!receive.group->receives()) return nullptr;
  return protocol.inbox.matcher().find_returned(receive.matched, request.state.given_back);
}

// Such a message cannot wait again, since the program may have changed the buffer.
void warn_of_unseen_message(const Operation& receive) {
  const nb::error_scope keep_any_exception;
  if (PyErr_WarnFormat(
          PyExc_RuntimeWarning, 1,
          "a message from rank %d on tag %lld filled the buffer of an irecv_into whose "
          "await was cancelled too late. Keep the request, and wait() for its Status.",
          receive.group->rank_of(receive.matched.peer),
          static_cast<long long>(receive.matched.tag)) != 0) {
    PyErr_WriteUnraisable(nullptr);
  }
}

}  // namespace

void abandon(Request& request) {
  Request::State& state = request.state;
  Operation& operation = request.operation();
  // The other members count on a collective.
  if (operation.kind == Kind::kCollective) return;
  if (state.claims > 0 || state.result || state.given_back != 0) return;
  state.was_abandoned = true;
  const bool gives_back = operation.kind == Kind::kReceive && operation.allocates() &&
                          state.attempt != Request::Attempt::kUnbuildable;
  state.given_back = request.endpoint().engine().with_protocol([&](Protocol& protocol) {
    protocol.withdraw(operation, Outcome::kCancelled);
    operation.unwanted = !operation.allocates();
    return gives_back && operation.group->receives() ? give_back(protocol, operation) : 0;
  });
  if (state.given_back == 0) return;
  // Without memory it can still take the message back, though not after a close.
  try_allocating([&] { givers.emplace(&request.endpoint(), &request); });
}

bool can_reclaim(Request& request) {
  Engine& engine = request.endpoint().engine();
  return request.state.given_back != 0 && !engine.is_forked() &&
         engine.with_protocol(
             [&](Protocol& protocol) { return message_of(protocol, request) != nullptr; });
}

void reclaim_slowly(Request& request) {
  // The operation must have left the list of finished ones before it can finish again.
  while (request.endpoint().engine().has_finished() && request.state.unreaped > 0) {
    if (!reap_slowly(request.endpoint().engine())) throw std::bad_alloc();
  }
  request.endpoint().engine().with_protocol([&](Protocol& protocol) {
    Message* message = message_of(protocol, request);
    if (message == nullptr) return;
    protocol.inbox.reclaim(request.operation(), *message);
    request.keep_until_reaped();
    request.state.given_back = 0;
    givers.erase({&request.endpoint(), &request});
  });
}

void reclaim_all(Endpoint& endpoint) {
  const bool all_groups = endpoint.state.is_world;
  // Reclaiming may run Python code, which may change the set.
  auto giver = all_groups ? givers.begin() : givers.lower_bound({&endpoint, nullptr});
  while (giver != givers.end() && (all_groups || giver->first == &endpoint)) {
    const Givers::value_type current = *giver;
    Request& request = *current.second;
    if (&request.endpoint().engine() == &endpoint.engine()) {
      const nb::object alive = nb::borrow(&request.base);
      if (!try_allocating([&] { reclaim(request); })) return;  // the close must go on
    }
    giver = givers.upper_bound(current);
  }
}

void forget(Request& request) {
  Request::State& state = request.state;
  if (state.given_back != 0) givers.erase({&request.endpoint(), &request});
  const Operation& transfer = state.transfer;
  if (state.was_abandoned && !state.was_reported && transfer.kind == Kind::kReceive &&
      !transfer.allocates() && transfer.outcome == Outcome::kDone) {
    warn_of_unseen_message(transfer);
  }
  // The caller of a `wait` that failed to build the value was told that the message stays.
  if (state.attempt == Request::Attempt::kFailed && !state.result && state.transfer.message &&
      !request.endpoint().engine().is_forked()) {
    request.endpoint().engine().with_protocol(
        [&](Protocol& protocol) { give_back(protocol, state.transfer); });
  }
}

}  // namespace tw
