// What a server and its clients do besides sending and receiving.
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "binding/request.hpp"

namespace tw {
namespace {

nb::object admission(Endpoint& self, const Call& /*call*/) {
  nb::object request = Request::create(self, Kind::kReceive);
  Operation& receive = Request::from(request.ptr())->state.transfer;
  receive.group = &self.group();
  receive.address = admissions_of(self.group().context);
  return started(std::move(request));
}

nb::object clients(Endpoint& self, const Call& /*call*/) {
  self.engine().catch_up();
  std::vector<int> ranks;
  self.engine().with_protocol([&](const Protocol& protocol) {
    for (const Peer& peer : protocol.peers.entries) {
      if (peer.rank > kServerRank && peer.link != nullptr && !peer.gone()) {
        ranks.push_back(peer.rank);
      }
    }
  });
  return to_python(ranks);
}

nb::object occupancy(Endpoint& self, const Call& /*call*/) {
  const auto [connected, left_behind] = self.engine().with_protocol([](const Protocol& protocol) {
    const auto has_link = [](const Peer& peer) { return peer.link != nullptr; };
    return std::pair(std::ranges::count_if(protocol.peers.entries, has_link) - 1,
                     protocol.bytes_left_behind());
  });
  return new_tuple(connected, left_behind);
}

nb::object disconnect(Endpoint& self, const Call& call) {
  const auto [rank, reason] = bind(call, {"_disconnect", 2, 2}, {"rank", "reason"});
  const int client = nb::cast<int>(nb::handle(rank));
  if (client <= kServerRank) raise(PyExc_ValueError, "only a client can be disconnected");
  self.engine().disconnect(client, nb::cast<std::string_view>(nb::handle(reason)));
  reap(self.engine());
  return nb::none();
}

nb::object discard_leftovers(Endpoint& self, const Call& /*call*/) {
  self.engine().catch_up();
  return to_python(self.engine().with_protocol(
      [](Protocol& protocol) { return protocol.inbox.discard_leftovers(); }));
}

}  // namespace

std::vector<PyMethodDef> star_methods() {
  return {define<admission>("_admission($self)"), define<clients>("_clients($self)"),
          define<occupancy>("_occupancy($self)"),
          define<discard_leftovers>("_discard_leftovers($self)"),
          define<disconnect>("_disconnect($self, rank, reason)")};
}

}  // namespace tw
