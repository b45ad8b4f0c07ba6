// A message at its receiver, from the arrival of its envelope until it is delivered. The inbox
// owns it, under the engine's lock, until a receive that allocates takes it over.
#pragma once

#include "data/storage.hpp"
#include "link/local_peer.hpp"
#include "protocol/address.hpp"
#include "protocol/frames.hpp"
#include "protocol/intrusive_list.hpp"

namespace tw {

struct Operation;

// The progress of a payload that did not come with its envelope.
struct Fetch : BorrowsFromReserve {
  uint32_t id = 0;
  uint32_t slot = kNoSlot;
  bool given_away = false;
  bool attended = false;
  RouteTrial trial;
  Layout remote;  // the payload in the sender, if it allows a direct copy
  SmallVector<SharedSpan, 1> shared;

  Route route = Route::kStream;
  const Layout* target = nullptr;
  size_t expected = 0;
  size_t landed = 0;
  size_t progress = 0;  // bytes by any route, which a fall back does not undo
  bool touched_target = false;

  Layout local;  // the source of a copy from views, or the target of kRest
  SureVector<std::shared_ptr<Memory>> views;

  size_t piece_bytes = 0;
  uint32_t pieces_unaccounted = 0;  // of a direct copy: not known to be over
  bool copying = false;             // this side has copying left to do
  bool moves_pages = false;         // to huge ones, before a direct copy begins
  bool asked_for_stream = false;

  bool is_stream_coming() const { return slot == kNoSlot || asked_for_stream; }
};

struct Message : BorrowsFromReserve {
  enum class Stage : uint8_t {
    kOffered,    // the sender may still withdraw it
    kAsked,      // likewise, until it reads our kGo
    kCommitted,  // it is coming, and has no target yet
    kMoving,
    kStored,
  };

  Address address;
  uint64_t sequence = 0;  // of arrival
  Stage stage = Stage::kStored;
  size_t nbytes = 0;
  Bytes description;
  Storage storage;
  std::unique_ptr<Fetch> fetch;

  Operation* receive = nullptr;
  bool provisional = false;  // its pairing with `receive` is in `ProvisionalPairings`
  bool into_buffer = false;  // it is moving to the receive's buffer, not to storage
  bool unwanted = false;     // its group was closed while it was moving
  bool came_back = false;    // from a receive, so it may be older than others that wait
  bool is_void = false;      // withdrawn, or its sender was lost
  bool is_traffic = true;    // or else it was made here
  bool peer_may_write = false;
  bool lags = false;               // a server's receive has parted with it, and it has yet to land
  bool keeps_its_receive = false;  // there, since a later one has had its sender's next

  size_t credit_cost = 0;
  size_t budget_cost = 0;
  int64_t noticed_ns = 0;
  std::array<Hook<Message>, 4> hooks;
};

using Messages = SureVector<Message*>;

}  // namespace tw
