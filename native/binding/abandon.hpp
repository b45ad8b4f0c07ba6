// A request whose await was cancelled. Its handle is usually gone, so a message that it had taken
// goes back to waiting. If the handle is used again, the request takes that message anew.
#pragma once

#include "binding/request.hpp"

namespace tw {

// Withdraws it, or gives back its message, unless a call waits for it or has had its value.
void abandon(Request& request);

// Whether the message that it gave back is there to be taken.
bool can_reclaim(Request& request);
// If so, the request runs again, or is done.
void reclaim_slowly(Request& request);
inline void reclaim(Request& request) {
  if (request.state.given_back != 0) [[unlikely]] {
    reclaim_slowly(request);
  }
}
// Before a close, which drops what is waiting.
void reclaim_all(Endpoint& endpoint);

// For a request that is being destroyed.
void forget(Request& request);

// While a call waits for a request, a cancelled await leaves it alone.
class Claim {
 public:
  explicit Claim(Request& request) : request_(request) {
    reclaim(request);
    ++request.state.claims;
  }
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim() { --request_.state.claims; }

 private:
  Request& request_;
};

}  // namespace tw
