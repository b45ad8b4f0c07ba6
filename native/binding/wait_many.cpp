// `tw.wait_all` and `tw.wait_any`.
#include "binding/abandon.hpp"
#include "binding/request.hpp"
#include "binding/waiting.hpp"

namespace tw {
namespace {

// A `Claim` on each of many requests.
struct Claimed : SmallVector<Request*, 64> {
  Claimed() = default;
  Claimed(const Claimed&) = delete;
  Claimed& operator=(const Claimed&) = delete;
  ~Claimed() {
    for (Request* request : *this) --request->state.claims;
  }

  void add(Request& request) {
    reclaim(request);
    push_back(&request);
    ++request.state.claims;
  }
};

// Counts the ends of a blocked call's own operations, so that others' do not make it search them.
class OwnTally {
 public:
  OwnTally(Engine& engine, std::span<Operation* const> operations)
      : engine_(engine), operations_(operations) {
    engine_.with_protocol([&](Protocol&) {
      for (Operation* operation : operations_) {
        if (operation->tally == nullptr) operation->tally = &tally_;
        is_complete_ = is_complete_ && operation->tally == &tally_;
      }
    });
  }
  OwnTally(const OwnTally&) = delete;
  OwnTally& operator=(const OwnTally&) = delete;
  ~OwnTally() {
    if (engine_.is_forked()) return;
    engine_.with_protocol([&](Protocol&) {
      for (Operation* operation : operations_) {
        if (operation->tally == &tally_) operation->tally = nullptr;
      }
    });
  }

  // An operation is in one tally at most. If another call has it, only the engine's counts all.
  const Tally& covering() const {
    return is_complete_ ? tally_ : engine_.locked_protocol().operations.tally();
  }

 private:
  Engine& engine_;
  std::span<Operation* const> operations_;
  Tally tally_;
  bool is_complete_ = true;
};

// The requests of one call.
class Batch {
 public:
  Batch(const Call& call, const char* function) {
    const auto [requests, timeout] = bind(call, {function, 1, 2}, {"requests", "timeout"});
    items_ = checked(PySequence_Tuple(requests));
    for (const nb::handle item : nb::borrow<nb::tuple>(items_)) {
      Request* request = Request::from(item.ptr());
      if (request == nullptr) {
        raise(PyExc_TypeError, std::string(function) + "() takes requests, not " + repr_of(item));
      }
      const Engine* engine = &Endpoint::usable(request->state.endpoint.ptr()).engine();
      requests_.add(*request);
      one_engine_ = one_engine_ && engine == &requests_[0]->endpoint().engine();
    }
    timeout_ns_ =
        timeout_ns_of(timeout, requests_.empty() ? 0 : requests_[0]->endpoint().state.timeout_ns);
  }

  std::span<Request* const> requests() const { return requests_; }

  // The first to have finished, or to have failed.
  Request* earliest(bool failed_only) const {
    Request* first = nullptr;
    for (Request* request : requests_) {
      const Operation& operation = request->operation();
      if (!operation.finished() || (failed_only && operation.outcome == Outcome::kDone)) continue;
      if (first == nullptr || operation.finish_order < first->operation().finish_order) {
        first = request;
      }
    }
    return first;
  }

  // Until all are done or one has failed, or with `any` until one has finished.
  void wait(bool any) {
    size_t done = 0;
    const auto all_done = [&] {
      while (done < requests_.size() && requests_[done]->operation().outcome == Outcome::kDone)
        ++done;
      return done == requests_.size();
    };
    const auto is_over = [&] { return (!any && all_done()) || earliest(!any) != nullptr; };
    if (!is_over() && !(one_engine_ ? wait_in_engine(any, all_done) : wait_in_python(any))) {
      const auto pending = [](Request* request) { return !request->operation().finished(); };
      const auto* first = std::ranges::find_if(requests_, pending);
      if (first != requests_.end() && !is_over()) {
        const auto others = std::count_if(first + 1, std::as_const(requests_).end(), pending);
        raise_still_pending((*first)->endpoint(), (*first)->operation(), timeout_ns_,
                            static_cast<size_t>(others));
      }
    }
    for (Request* request : requests_) reap(request->endpoint().engine());
  }

 private:
  bool wait_in_engine(bool any, Condition all_done) {
    Engine& engine = requests_[0]->endpoint().engine();
    const Tally* tally = &engine.locked_protocol().operations.tally();
    // Search the requests only when something has happened that could end the wait.
    uint64_t seen = UINT64_MAX;
    bool found = false;
    const auto is_over = [&] {
      const uint64_t count = any ? tally->finishes : tally->failures;
      if (std::exchange(seen, count) != count) found = earliest(!any) != nullptr;
      return found || (!any && all_done());
    };
    if (engine.spin(is_over)) return true;
    Blocked blocked(engine, timeout_ns_);
    Waiter waiter(any);
    for (Request* request : requests_) waiter.mark(request->operation());
    const OwnTally own(engine, waiter.marked());
    tally = &own.covering();
    seen = UINT64_MAX;  // one may have ended before it was counted
    const bool in_time = blocked.until(is_over, waiter.marked());
    blocked.pass_on_interrupt();
    return in_time;
  }

  // No one engine can be driven from here, so their progress threads do it.
  bool wait_in_python(bool any) const {
    Waiter waiter(any);
    for (Request* request : requests_) waiter.mark(request->operation());
    return hooks.wait_across(items_, any, seconds_of(timeout_ns_)).is(Py_True);
  }

  nb::object items_;
  Claimed requests_;
  int64_t timeout_ns_ = 0;
  bool one_engine_ = true;
};

PyObject* wait_all(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t positional,
                   PyObject* keywords) {
  return guarded([&] {
    Batch batch({arguments, positional, keywords}, "wait_all");
    batch.wait(false);
    if (Request* failed = batch.earliest(true)) return failed->result();
    nb::object results = checked(PyList_New(std::ssize(batch.requests())));
    // `result` may run Python, where `gc.get_objects` must not find a list with empty slots.
    PyObject_GC_UnTrack(results.ptr());
    for (Py_ssize_t index = 0; Request* request : batch.requests()) {
      PyList_SET_ITEM(results.ptr(), index++, request->result().release().ptr());
    }
    PyObject_GC_Track(results.ptr());
    return results;
  });
}

PyObject* wait_any(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t positional,
                   PyObject* keywords) {
  return guarded([&] {
    Batch batch({arguments, positional, keywords}, "wait_any");
    if (batch.requests().empty()) raise(PyExc_ValueError, "wait_any() needs at least one request");
    batch.wait(true);
    return nb::borrow(as_object(batch.earliest(false)));
  });
}

PyMethodDef functions[] = {
    method_def(
        "wait_all(requests, timeout=...)", wait_all,
        "Return the list of results. The first failure is raised, and the rest keep running."),
    method_def("wait_any(requests, timeout=...)", wait_any,
               "Return the first request to finish or fail."),
    {},
};

}  // namespace

void add_wait_functions(nb::module_& module) {
  if (PyModule_AddFunctions(module.ptr(), functions) != 0) throw nb::python_error();
}

}  // namespace tw
