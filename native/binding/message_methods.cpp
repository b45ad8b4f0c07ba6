// Sending and receiving.
#include "binding/delivery.hpp"
#include "binding/request.hpp"
#include "binding/staging.hpp"
#include "binding/status.hpp"
#include "binding/waiting.hpp"

namespace tw {
namespace {

// Inlined, because a copy of a returned address waits for its narrow store.
[[gnu::always_inline]] inline Address destination(const Endpoint& self, PyObject* dst,
                                                  PyObject* tag) {
  const int peer = destination_of(dst, self.group());
  return {.context = self.group().context, .tag = tag_of(tag, false), .peer = peer};
}

[[gnu::always_inline]] inline Address source(const Endpoint& self, PyObject* src, PyObject* tag) {
  const int peer = source_of(src, self.group());
  return {.context = self.group().context, .tag = tag_of(tag, true), .peer = peer};
}

bool is_within_servers_limits(const Endpoint& self, const Value& value, const Address& to) {
  const Star& star = self.engine().star();
  return star.end != Star::End::kClient || to.peer != kServerRank ||
         (value.layout.nbytes() <= star.max_message_bytes &&
          value.description.size() <= kMaxClientDescriptionBytes);
}

[[noreturn, gnu::noinline]] void refuse_as_too_large(const Star& star, const Value& value) {
  const size_t nbytes = value.layout.nbytes();
  const Text text =
      nbytes > star.max_message_bytes
          ? text_of("this message has ", nbytes, " bytes, and the server's max_message_bytes is ",
                    star.max_message_bytes)
          : text_of("this message's keys, numbers and shapes take ", value.description.size(),
                    " bytes, and a server accepts at most ", kMaxClientDescriptionBytes);
  raise(PyExc_ValueError, std::string(text));
}

void prepare_send(Endpoint& self, Operation& send, Hold& hold, PyObject* value, Address to,
                  PyObject* copy) {
  const int copies = copy == nullptr ? 1 : PyObject_IsTrue(copy);
  if (copies < 0) throw nb::python_error();
  send.group = &self.group();
  send.address = to;
  send.gives_away = copies == 0;
  hold.capture(value, send.gives_away ? Access::kGiveAway : Access::kRead, send.value);
  if (!is_within_servers_limits(self, send.value, to)) {
    refuse_as_too_large(self.engine().star(), send.value);
  }
}

void prepare_receive(Endpoint& self, Operation& receive, Address from) {
  receive.group = &self.group();
  receive.address = from;
  receive.fit = self.state.fit;
  receive.discards_misfit = self.state.discards_misfits;
}

// Runs a blocking receive that allocates. `operations` is it alone, or it and then a send.
nb::object run_receive(Endpoint& self, std::span<Operation* const> operations, Hold& sent,
                       int64_t timeout_ns, nb::handle placement, Delivery& delivery) {
  Operation& receive = *operations.front();
  const auto all_finished = [&] { return std::ranges::all_of(operations, &Operation::finished); };
  OnStack on_stack(self.engine(), operations, sent);
  if (operations.size() > 1) self.engine().start(*operations.back());
  std::optional<Blocked> blocked;
  if (!self.engine().start_and_spin(receive) || !all_finished()) {
    blocked.emplace(self.engine(), timeout_ns).until_finished(operations);
  }
  delivery.take_from(receive);
  on_stack.finish();
  // kCancelled only says that the other one failed.
  const auto failed = std::ranges::find_if(operations, [](const Operation* one) {
    return one->outcome != Outcome::kDone && one->outcome != Outcome::kCancelled;
  });
  if (failed != operations.end() || (blocked && blocked->was_interrupted())) {
    delivery.put_back();
    if (blocked) blocked->pass_on_interrupt();
    raise_failure(self, **failed, timeout_ns);
  }
  reap(self.engine());
  return delivery.build(receive, placement);
}

// A call that returns a new value. All of `kCall` is over before the last look for an interrupt.
template <nb::object (*kCall)(Endpoint&, const Call&, Delivery&)>
nb::object delivering(Endpoint& self, const Call& call) {
  Delivery delivery(self);
  return delivery.hand_over(kCall(self, call, delivery));
}

// Most sends are of one array that is buffered at once, and need no operation.
[[gnu::hot]] bool send_at_once(Endpoint& self, PyObject* object, const Address& to) {
  Value value;
  return capture_plain_array(object, value) && is_within_servers_limits(self, value, to) &&
         self.engine().try_eager(self.group(), to, value);
}

nb::object send(Endpoint& self, const Call& call) {
  const auto [value, dst, tag, timeout, copy, stream] =
      bind(call, {"send", 2, 3}, {"value", "dst", "tag", "timeout", "copy", "stream"});
  const int64_t timeout_ns = timeout_ns_of(timeout, self.state.timeout_ns);
  const Address to = destination(self, dst, tag);
  if (copy == nullptr && stream == nullptr && send_at_once(self, value, to)) {
    reap(self.engine());
    return nb::none();
  }
  Hold hold;
  Operation send(Kind::kSend);
  prepare_send(self, send, hold, value, to, copy);
  if (hold.on_device() != nullptr) [[unlikely]] {
    stage_or_download(self, send, hold, stream, timeout_ns);
  }
  if (send.staging == nullptr && self.engine().try_eager(self.group(), send.address, send.value)) {
    hold.confirm();
    reap(self.engine());
  } else {
    run_blocking(self, send, hold, timeout_ns);
  }
  return nb::none();
}

void capture_out(const Endpoint& self, Hold& hold, PyObject* out, Operation& receive) {
  hold.capture(out, Access::kWrite, receive.value);
  if (!self.state.receives_bump) hold.keep_versions();
}

nb::object recv_into(Endpoint& self, const Call& call) {
  const auto [out, src, tag, timeout, stream] =
      bind(call, {"recv_into", 1, 3}, {"out", "src", "tag", "timeout", "stream"});
  const int64_t timeout_ns = timeout_ns_of(timeout, self.state.timeout_ns);
  Hold hold;
  Operation receive(Kind::kReceive);
  prepare_receive(self, receive, source(self, src, tag));
  capture_out(self, hold, out, receive);
  nb::object status = blank_status(receive.value, hold.arrays());
  stage(self, receive, hold, stream);
  run_blocking(self, receive, hold, timeout_ns);
  return filled(std::move(status), receive);
}

template <bool kWithStatus>
nb::object recv(Endpoint& self, const Call& call, Delivery& delivery) {
  const auto [src, tag, timeout, device, stream] =
      bind(call, {kWithStatus ? "recv_from" : "recv", 0, 2},
           {"src", "tag", "timeout", "device", "stream"});
  const int64_t timeout_ns = timeout_ns_of(timeout, self.state.timeout_ns);
  Hold nothing;
  Operation receive(Kind::kReceive);
  prepare_receive(self, receive, source(self, src, tag));
  Operation* only = &receive;
  nb::object value =
      run_receive(self, {&only, 1}, nothing, timeout_ns, placement_of(device, stream), delivery);
  if constexpr (kWithStatus) return checked(PyTuple_Pack(2, value.ptr(), status_of(receive).ptr()));
  return value;
}

nb::object sendrecv(Endpoint& self, const Call& call, Delivery& delivery) {
  const auto [value, dst, src, tag, timeout, copy, device, stream] =
      bind(call, {"sendrecv", 3, 4},
           {"value", "dst", "src", "tag", "timeout", "copy", "device", "stream"});
  const int64_t timeout_ns = timeout_ns_of(timeout, self.state.timeout_ns);
  Hold hold;
  Operation send(Kind::kSend);
  Operation receive(Kind::kReceive);
  prepare_receive(self, receive, source(self, src, tag));
  prepare_send(self, send, hold, value, destination(self, dst, tag), copy);
  const nb::object placement = placement_of(device, stream);
  stage(self, send, hold, stream);
  const std::array<Operation*, 2> both{&receive, &send};
  return run_receive(self, both, hold, timeout_ns, placement, delivery);
}

nb::object probe(Endpoint& self, const Call& call) {
  const auto [src, tag, timeout] = bind(call, {"probe", 0, 2}, {"src", "tag", "timeout"});
  const int64_t timeout_ns = timeout == nullptr ? 0 : timeout_ns_of(timeout, self.state.timeout_ns);
  // Never started: it only carries what was found, or why nothing can be.
  Operation look(Kind::kReceive);
  prepare_receive(self, look, source(self, src, tag));
  const auto is_over = [&] {
    look.outcome = self.engine().locked_protocol().inbox.probe(look);
    return look.finished();
  };
  const std::array awaited{&look};
  Blocked blocked(self.engine(), timeout_ns);
  blocked.until(is_over, awaited);
  blocked.pass_on_interrupt();
  reap(self.engine());
  if (look.outcome == Outcome::kDone) return status_of(look);
  // Only a probe that would wait needs the rank.
  const auto receives = [&](Protocol&) { return self.group().receives(); };
  if (!look.finished() || (timeout_ns == 0 && (look.outcome == Outcome::kPeerLost ||
                                               self.engine().with_protocol(receives)))) {
    return nb::none();
  }
  raise_failure(self, look, timeout_ns);
}

nb::object isend(Endpoint& self, const Call& call) {
  const auto [value, dst, tag, copy, stream] =
      bind(call, {"isend", 2, 3}, {"value", "dst", "tag", "copy", "stream"});
  nb::object request = Request::create(self, Kind::kSend);
  Request::State& state = Request::from(request.ptr())->state;
  Operation& send = state.transfer;
  prepare_send(self, send, state.hold, value, destination(self, dst, tag), copy);
  stage(self, send, state.hold, stream);
  if (send.staging != nullptr || !self.engine().try_eager(self.group(), send.address, send.value)) {
    return started(std::move(request));
  }
  send.outcome.store(Outcome::kDone, std::memory_order_relaxed);
  send.value.shared.clear();
  state.hold.confirm();
  state.hold.release();
  reap(self.engine());
  return request;
}

nb::object irecv(Endpoint& self, const Call& call) {
  const auto [src, tag, device, stream] =
      bind(call, {"irecv", 0, 2}, {"src", "tag", "device", "stream"});
  nb::object request = Request::create(self, Kind::kReceive);
  Request::State& state = Request::from(request.ptr())->state;
  prepare_receive(self, state.transfer, source(self, src, tag));
  state.placement = placement_of(device, stream);
  return started(std::move(request));
}

nb::object irecv_into(Endpoint& self, const Call& call) {
  const auto [out, src, tag, stream] =
      bind(call, {"irecv_into", 1, 3}, {"out", "src", "tag", "stream"});
  nb::object request = Request::create(self, Kind::kReceive);
  Request::State& state = Request::from(request.ptr())->state;
  prepare_receive(self, state.transfer, source(self, src, tag));
  capture_out(self, state.hold, out, state.transfer);
  if (state.hold.arrays()) state.status = blank_status(state.transfer.value, state.hold.arrays());
  stage(self, state.transfer, state.hold, stream);
  return started(std::move(request));
}

}  // namespace

void check_servers_limits(const Endpoint& self, const Value& value) {
  if (!is_within_servers_limits(self, value, {.peer = kServerRank})) {
    refuse_as_too_large(self.engine().star(), value);
  }
}

std::vector<PyMethodDef> message_methods() {
  return {
      define<send>("send($self, value, dst, tag=0, *, timeout=..., copy=True, stream=None)",
                   "Send a value, and return once it may be changed again.\n\n"
                   "With copy=False it is given away, and arrays from `empty` are not copied."),
      define<delivering<recv<false>>>(
          "recv($self, src=..., tag=0, *, timeout=..., device=None, stream=None)",
          "Receive a value, newly allocated. The source is ANY by default."),
      define<delivering<recv<true>>>(
          "recv_from($self, src=..., tag=0, *, timeout=..., device=None, stream=None)",
          "Like `recv`, but return (value, Status)."),
      define<recv_into>("recv_into($self, out, src=..., tag=0, *, timeout=..., stream=None)",
                        "Fill an array or the arrays of a tree, and return the Status.\n\n"
                        "Its `value` is the message's tree, with `out`'s arrays in it. "
                        "A message that does not fit raises MismatchError, and stays."),
      define<delivering<sendrecv>>(
          "sendrecv($self, value, dst, src, tag=0, *, timeout=..., copy=True, "
          "device=None, stream=None)",
          "Send and receive at once. If it raises, it may already have sent."),
      define<probe>("probe($self, src=..., tag=0, *, timeout=0)",
                    "Return the Status of a waiting message, which stays; else None."),
      define<isend>("isend($self, value, dst, tag=0, *, copy=True, stream=None)",
                    "Start a `send`, and return its Request."),
      define<irecv>("irecv($self, src=..., tag=0, *, device=None, stream=None)",
                    "Start a `recv`, and return its Request."),
      define<irecv_into>("irecv_into($self, out, src=..., tag=0, *, stream=None)",
                         "Start a `recv_into`, and return its Request."),
  };
}

}  // namespace tw
