#include "binding/delivery.hpp"

#include "binding/decode.hpp"
#include "binding/hooks.hpp"
#include "binding/status.hpp"

namespace tw {
namespace {

bool is_about_the_value(const nb::python_error& error) {
  return error.matches(PyExc_TypeError) || error.matches(PyExc_ValueError);
}

// The last small message to be handed over, which the next frees. The GIL guards it.
Message* spent = nullptr;

}  // namespace

bool is_unbuildable(const nb::python_error& error, const Message& message, nb::handle placement) {
  if (!is_about_the_value(error)) return false;
  // A signal handler may have raised it, inside Python code that builds an array. And if a
  // class is to blame, as for a key that it cannot hash, `tw.as_unregistered` gets past it.
  try {
    decode(message, placement, Building::kNot);
    return false;
  } catch (const nb::python_error& again) {
    if (!is_about_the_value(again)) throw;
    return again.type().is(error.type());
  }
}

void Delivery::put_back() {
  if (endpoint_.engine().is_forked()) std::ignore = message_.release();  // the parent's
  if (!message_) return;
  endpoint_.engine().with_protocol(
      [&](Protocol& protocol) { protocol.inbox.put_back(std::move(message_)); });
}

nb::object Delivery::build(const Operation& receive, nb::handle placement) {
  try {
    return decode(*message_, placement);
  } catch (const nb::python_error& error) {
    if (is_refusal(error)) hooks.explain_unbuilt(error.value(), status_of(receive), nb::none());
    if (is_unbuildable(error, *message_, placement)) message_.reset();
    throw;
  }
}

nb::object Delivery::hand_over(nb::object result) {
  // What can be freed before the check is. A large message cannot be kept for later, because it
  // shares memory with the result.
  const bool small = message_->nbytes + message_->description.size() < Storage::kLargeLeafBytes;
  message_->fetch.reset();
  delete std::exchange(spent, nullptr);
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
  if (small && spent == nullptr) spent = message_.release();
  message_.reset();
  return result;
}

}  // namespace tw
