// What a rank is doing, for error messages, statistics and traces. Ranks are ranks in the world.
// Each method copies what it needs under the lock, and makes Python objects afterwards.
#include <nanobind/stl/vector.h>

#include "binding/request.hpp"
#include "binding/waiting.hpp"
#include "data/description.hpp"

namespace tw {
namespace {

constexpr size_t kMostListed = 1000;

Record route_record;
Record pending_record;
Record unmatched_record;
Record event_record;

// A collective has the context of its messages, and neither peer nor tag.
nb::object route_of(Kind kind, const Address& address) {
  const bool transfers = kind != Kind::kCollective;
  const bool of_collective = transfers && address.context % 2 == 1;
  const auto named = [&](int64_t number) {
    return transfers && number != kAny ? to_python(number) : nb::none();
  };
  return route_record(address.context & ~uint64_t{1}, of_collective, named(address.peer),
                      named(address.tag));
}

struct PendingRow {
  Kind kind;
  Address address;
  size_t nbytes;
  std::string what;
  bool under_way;
  uint64_t sequence;
  uint64_t thread = 0;
  int64_t blocked_since_ns = 0;
  bool for_any = false;
  bool watched = false;
  std::vector<uint64_t> foreign_waits = {};
};

// The tokens of the waits outside the engine, by the operations that they are for.
auto foreign_waits(const WaitLedger& ledger) {
  std::unordered_map<const Operation*, std::vector<uint64_t>> tokens;
  ledger.for_each_entry([&](const WaitLedger::Entry& entry) {
    if (entry.token == 0) return;
    for (const Operation* one : entry.operations) tokens[one].push_back(entry.token);
  });
  return tokens;
}

// Whether it has met its counterpart, so that only the copying is left.
bool is_under_way(Protocol& protocol, const Operation& operation) {
  if (operation.kind == Kind::kSend) return protocol.outbox.has_committed(operation);
  return operation.kind == Kind::kReceive && !Matcher::is_posted(operation);
}

// A collective's waits for posts are listed as the receives that they stand for.
size_t add_waits_for_posts(const Operation& operation, std::vector<PendingRow>& rows) {
  const CollectiveQueue* queue = operation.group->collectives.get();
  if (queue == nullptr || queue->first() != &operation || !queue->run) return 0;
  const SureVector<int> peers = queue->run->awaited(false);
  for (const int peer : peers) {
    const Address from{operation.address.context, queue->run->tag(), peer};
    rows.push_back({Kind::kReceive, from, 0, {}, false, operation.sequence});
  }
  return peers.size();
}

nb::object pending(Endpoint& self, const Call& /*call*/) {
  std::vector<PendingRow> rows;
  const size_t total = self.engine().with_protocol([&](Protocol& protocol) {
    Operations all = protocol.operations.pending();
    size_t waits = 0;
    const auto foreign = foreign_waits(self.engine().locked_ledger());
    std::ranges::stable_partition(all, [&](const Operation* one) {
      return one->waiter != nullptr || !one->detached || foreign.contains(one);
    });
    for (const Operation* one : std::span(all).first(std::min(all.size(), kMostListed))) {
      std::string text;
      if (one->kind == Kind::kCollective) {
        text = *static_cast<const Collective*>(one)->plan->call;
      } else if (!one->allocates()) {
        text = summarize(view(one->value.description));
      }
      rows.push_back({one->kind, one->address, one->value.layout.nbytes(), text,
                      is_under_way(protocol, *one), one->sequence});
      if (one->waiter != nullptr) {
        rows.back().thread = one->waiter->thread;
        rows.back().blocked_since_ns = one->waiter->since_ns;
        rows.back().for_any = one->waiter->for_any;
      }
      rows.back().watched = one->watched;
      if (foreign.contains(one)) rows.back().foreign_waits = foreign.at(one);
      waits += add_waits_for_posts(*one, rows);
    }
    return all.size() + waits;
  });
  nb::list list = new_list();
  for (const PendingRow& row : rows) {
    list.append(pending_record(row.kind, route_of(row.kind, row.address), row.nbytes, row.what,
                               row.under_way, row.sequence, row.thread, row.blocked_since_ns,
                               row.for_any, row.watched, row.foreign_waits));
  }
  return new_tuple(list, total);
}

nb::object unmatched(Endpoint& self, const Call& call) {
  const auto [limit] = bind(call, {"_unmatched", 0, 1}, {"most"});
  const size_t most = limit == nullptr ? kMostListed : nb::cast<size_t>(nb::handle(limit));
  std::vector<std::tuple<Address, size_t, std::string, bool>> rows;
  const size_t total = self.engine().with_protocol([&](Protocol& protocol) {
    // Another group's flood must not push this one's messages off the list.
    const uint64_t context = self.group().context;
    Messages listed = protocol.inbox.matcher().unexpected(context, most);
    std::ranges::sort(listed, {}, [&](const Message* one) {
      return std::pair(one->address.context != context, one->sequence);
    });
    for (const Message* one : listed) {
      rows.emplace_back(one->address, one->nbytes, summarize(view(one->description)),
                        one->stage == Message::Stage::kStored);
    }
    return protocol.inbox.matcher().unexpected_count();
  });
  nb::list list = new_list();
  for (const auto& [address, nbytes, what, is_stored] : rows) {
    list.append(unmatched_record(route_of(Kind::kSend, address), nbytes, what, is_stored));
  }
  return new_tuple(list, total);
}

nb::object traffic(Endpoint& self, const Call& /*call*/) {
  std::vector<std::pair<int, Traffic>> rows;
  const size_t budget_used = self.engine().with_protocol([&](Protocol& protocol) {
    rows.emplace_back(kAny, protocol.peers.entries.forgotten().traffic);
    for (const Peer& peer : protocol.peers.entries) {
      if (peer.rank >= 0) rows.emplace_back(peer.rank, peer.traffic);
    }
    return protocol.inbox.budget_used();
  });
  nb::dict by_rank = new_dict();
  for (const auto& [rank, traffic] : rows) {
    nb::dict counters = new_dict();
    for (const auto& [name, counter] : Traffic::kCounters) {
      counters[name] = to_python(traffic.*counter);
    }
    by_rank[to_python(rank)] = counters;
  }
  return new_tuple(by_rank, budget_used);
}

nb::object waited(Endpoint& self, const Call& /*call*/) {
  Engine& engine = self.engine();
  std::vector<std::pair<int, int64_t>> rows;
  const auto [total_ns, age_ns] = engine.with_protocol([&](Protocol& protocol) {
    WaitLedger& ledger = engine.locked_ledger();
    const int64_t now = now_ns();
    ledger.sample(now);
    for (const Peer& peer : protocol.peers.entries) {
      if (peer.rank >= 0) rows.emplace_back(peer.rank, ledger.waited_ns_for(peer.rank));
    }
    return std::pair(ledger.total_ns(), now - engine.started_ns());
  });
  nb::dict by_rank = new_dict();
  for (const auto& [rank, waited_ns] : rows) by_rank[to_python(rank)] = to_python(waited_ns);
  return new_tuple(by_rank, total_ns, age_ns);
}

// In this one, ranks are the group's. A server lists only the clients that it remembers.
nb::object lost(Endpoint& self, const Call& /*call*/) {
  self.engine().catch_up();
  const Group& group = self.group();
  std::vector<std::pair<int, std::string>> gone;
  self.engine().with_protocol([&](Protocol& protocol) {
    const auto note_if_gone = [&](int member) {
      if (member < 0 || !protocol.peers.is_gone(group, member)) return;
      if (group.state == Group::State::kReplaced && !protocol.peers[member].gone()) return;
      gone.emplace_back(group.rank_of(member), protocol.peers.why_gone(member));
    };
    if (!group.is_star()) return void(std::ranges::for_each(group.members, note_if_gone));
    for (const Peer& peer : protocol.peers.entries) note_if_gone(peer.rank);
  });
  reap(self.engine());
  nb::dict reasons = new_dict();
  for (const auto& [rank, reason] : gone) reasons[to_python(rank)] = to_str(reason);
  return reasons;
}

// In any group that this rank has left.
nb::object untold_disagreement(Endpoint& self, const Call& /*call*/) {
  return to_str(self.engine().with_protocol(
      [](Protocol& protocol) { return protocol.collectives.take_untold_disagreement(); }));
}

nb::object groups(Endpoint& self, const Call& /*call*/) {
  std::vector<std::pair<uint64_t, std::vector<int>>> known;
  self.engine().with_protocol([&](Protocol& protocol) {
    for (const auto& [context, group] : protocol.peers.groups) {
      known.emplace_back(context, group->members);
    }
  });
  nb::dict by_context = new_dict();
  for (const auto& [context, members] : known) by_context[to_python(context)] = to_python(members);
  return by_context;
}

// Python objects for every event would hold up the program that is being traced.
struct PackedEvent {
  int64_t kind;
  int64_t outcome;
  uint64_t context;
  int64_t peer;
  int64_t tag;
  uint64_t nbytes;
  int64_t started_ns;
  int64_t finished_ns;
  int64_t call;
};

nb::object trace(Endpoint& self, const Call& call) {
  const auto [on] = bind(call, {"_trace", 1, 1}, {"on"});
  const auto [events, dropped] =
      self.engine().with_protocol([keep = on == Py_True](Protocol& protocol) {
        OperationTable& operations = protocol.operations;
        operations.trace_clock = keep ? now_ns : nullptr;
        return std::pair(std::exchange(operations.events, {}),
                         std::exchange(operations.dropped_events, 0));
      });
  std::vector<PackedEvent> packed;
  packed.reserve(events.size());
  std::unordered_map<std::string_view, int64_t> numbers;
  nb::list calls = new_list();
  for (const Event& event : events) {
    const std::string_view text = event.call ? std::string_view(*event.call) : "";
    const auto [number, is_new] = numbers.try_emplace(text, std::ssize(numbers));
    if (is_new) calls.append(to_str(text));
    packed.push_back({static_cast<int64_t>(event.kind), static_cast<int64_t>(event.outcome),
                      event.address.context, event.address.peer, event.address.tag, event.nbytes,
                      event.started_ns, event.finished_ns, number->second});
  }
  return new_tuple(
      to_bytes({reinterpret_cast<const char*>(packed.data()), std::span(packed).size_bytes()}),
      calls, dropped);
}

nb::list unpack_events(const nb::bytes& packed, const nb::list& calls) {
  nb::list events = new_list();
  for (Reader reader({packed.c_str(), packed.size()}); !reader.rest().empty();) {
    const auto one = reader.get<PackedEvent>();
    const auto kind = static_cast<Kind>(one.kind);
    events.append(event_record(
        kind, static_cast<Outcome>(one.outcome),
        route_of(kind,
                 {.context = one.context, .tag = one.tag, .peer = static_cast<int>(one.peer)}),
        one.nbytes, one.started_ns, one.finished_ns,
        checked(PySequence_GetItem(calls.ptr(), one.call))));
  }
  return events;
}

}  // namespace

std::vector<PyMethodDef> inspection_methods() {
  return {define<pending>("_pending($self)"),
          define<unmatched>("_unmatched($self, most=1000)"),
          define<traffic>("_traffic($self)"),
          define<waited>("_waited($self)"),
          define<lost>("_lost($self)"),
          define<groups>("_groups($self)"),
          define<trace>("_trace($self, on)"),
          define<untold_disagreement>("_untold_disagreement($self)")};
}

void add_inspection_types(nb::module_& module) {
  route_record = {module, "Route", "context of_collective peer tag"};
  pending_record = {
      module, "Pending",
      "kind route nbytes what under_way number thread since_ns for_any watched foreign_waits"};
  unmatched_record = {module, "Unmatched", "route nbytes what is_stored"};
  event_record = {module, "Event", "kind outcome route nbytes start_ns end_ns call"};
  module.attr("EVENT_BYTES") = sizeof(PackedEvent);
  module.def("unpack_events", unpack_events);
}

}  // namespace tw
