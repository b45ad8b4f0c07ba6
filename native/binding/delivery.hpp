// The way of a message from a finished receive to the caller, on which it must not be lost.
#pragma once

#include "binding/endpoint.hpp"

namespace tw {

// Whether `error`, from decoding this message, would recur for ever. Such a message is dropped,
// since it would block its tag for good.
bool is_unbuildable(const nb::python_error& error, const Message& message, nb::handle placement);

// Of a blocking call. Unless it is handed over, the message goes back to waiting.
class Delivery {
 public:
  explicit Delivery(Endpoint& endpoint) : endpoint_(endpoint) {}
  ~Delivery() {
    if (message_) put_back();
  }

  void take_from(Operation& receive) { message_ = std::move(receive.message); }
  void put_back();
  nb::object build(const Operation& receive, nb::handle placement);
  // The very last step of a call, after all its other destructors: Python raises a pending
  // interrupt just after the return, and would drop the result.
  nb::object hand_over(nb::object result);

 private:
  Endpoint& endpoint_;
  std::unique_ptr<Message> message_;
};

}  // namespace tw
