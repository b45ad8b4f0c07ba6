// What ranks say to each other. A change here needs a new PROTOCOL_VERSION in `_bootstrap`.
#pragma once

#include <cstdint>

namespace tw {

enum class FrameType : uint32_t {
  // From the sender. The first three start with an Envelope, and share one ordered link.
  kMessage = 1,  // description, payload
  kStart,        // Transfer, description; the payload follows as a stream
  kOffer,        // Transfer, Spans, SharedSpans, description; the payload waits for kGo or a claim
  kWithdraw,     // an offer is void
  kAccept,       // an offer without a slot stands, and its payload follows
  kPushed,       // the sender's part of a direct copy is over; `number` is 1 if it worked
  kPages,        // `number` descriptors were passed
  kForget,       // the pages with id `number` are gone from the sender
  // From the receiver.
  kGo,      // `number` is a Route; for kDirect, a piece size and Spans follow
  kDone,    // the receiver has no more use for the sender's memory
  kCredit,  // `number` more bytes may be sent unasked
  // About the group whose context is `number`.
  kLeave,  // the rank has closed it, or with kAllGroups its whole communicator; a reason may follow
  kCheck,  // CollectiveHead, call: "I am waiting for you in this collective"
  kRollCall,  // CollectiveHead, call: "have you entered this collective?"
  kPresence,  // CollectiveHead, whose outcome is 1 for yes
  kAbort,     // CollectiveHead, reason: that collective and all later ones fail
  // Between ranks that have each other's areas.
  kPost,  // a PostHead
  kRoom,  // a receipt is signed, and notice of that was asked for
  kShow,  // the descriptor of the pages with id `number` was passed
  kSeen,  // `id` is 1 if those pages are mapped now
  kHide,  // those pages are gone from their owner
  // From a server.
  kAdmit,    // it knows of its new client now
  kCrowded,  // `number` is 1 while it and the busy clients on its host outnumber its cores
  // About the regroup whose call is `number`.
  kRegroup,  // it waits there; `id` is its Stance, and the rank whose loss is the cause follows
  kPassed,   // it has passed that call's barrier, so nothing changes
  kExpel,    // it has agreed to go on without this rank, and hangs up
  // About the subscription `id`, from its subscriber.
  kSubscribe,    // `number` is a group's context, and the hash of a name follows
  kAsk,          // for the newest, after `number` deliveries; a byte says whether as a message
  kUnsubscribe,  // it wants no more
  // From its publisher. `number` is a version.
  kNotice,   // that one exists; a Notice follows
  kVersion,  // a byte says whether its descriptor was passed, or else it follows as a message
};

// How the payload of an offer travels.
enum class Route : uint8_t {
  kStream,   // through the link
  kDirect,   // by cross-memory attach, each side copying a part
  kView,     // the receiver maps the sender's shared pages and copies from them
  kHandOff,  // the receiver maps them and keeps them
  kRest,     // after a hand-off: the other leaves, through the link
  kLocal,    // never sent: from memory that is already here
};

inline constexpr uint64_t kAllGroups = 1;  // odd, so no group's context
inline constexpr uint32_t kNoSlot = UINT32_MAX;

struct Envelope {
  FrameType type;
  uint32_t description_bytes;
  uint64_t context;
  int64_t tag;
};

struct Transfer {
  uint64_t nbytes;
  uint32_t id;
  uint32_t slot;
  uint32_t spans;
  uint16_t shared_spans;
  uint8_t given_away;
  uint8_t attended = 0;  // a call is likely to be waiting for it, so a stream would not be held up
};

struct Span {
  uint64_t address;
  uint64_t nbytes;
};

struct SharedSpan {
  uint64_t offset;  // in the payload
  uint64_t nbytes;
  uint64_t pages_id;
  uint64_t pages_offset;
};

// The head of every other frame.
struct Control {
  FrameType type;
  uint32_t id;  // of the transfer
  uint64_t number;
};

struct PostHead {
  // Where the data is: kNowhere if there is none, and kMessage if it follows as one.
  enum class Place : uint16_t { kNowhere, kArea, kPages, kMessage };

  FrameType type = FrameType::kPost;
  Place place = Place::kNowhere;
  uint16_t unit = 0;  // of the sender's area; with kPages, it only names the receipt
  uint64_t context = 0;
  int64_t tag = 0;
  uint64_t nbytes = 0;
  uint64_t pages_id = 0;
  uint64_t pages_offset = 0;
};

struct CollectiveHead {
  uint64_t collective;
  int32_t rank;  // in the world
  uint32_t outcome;
};

}  // namespace tw
