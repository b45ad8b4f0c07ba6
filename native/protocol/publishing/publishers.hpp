// The publishing side: keeps each topic's newest version, and answers subscribers with no help from
// the program. Guarded by the engine's lock.
#pragma once

#include "data/snapshot.hpp"
#include "protocol/publishing/terms.hpp"

namespace tw {

struct Publication {
  std::shared_ptr<Group> group;
  Topic topic;
  std::atomic<uint64_t> version = 0;  // may be read without the lock
  std::shared_ptr<Snapshot> newest;   // while it is open
  Ending ending = Ending::kNone;
  Text reason;
};

class Publishers {
 public:
  // Freeing takes long, so the caller drops these once it has let go of the lock.
  using Surplus = SureVector<std::shared_ptr<Snapshot>>;

  explicit Publishers(PointToPoint& base) : base_(base) {}

  // Null if one of that name is open. Of all these calls, only this and the frames' may throw.
  std::shared_ptr<Publication> open(const std::shared_ptr<Group>& group, uint64_t name);
  // The segment of an old version that nobody holds. Failing that, those of other sizes are
  // surplus.
  std::unique_ptr<Segment> take_spare(const Publication& publication, size_t nbytes,
                                      Surplus& surplus);
  // False if the publication has ended.
  bool publish(Publication& publication, const std::shared_ptr<Snapshot>& snapshot, int64_t now);
  // Each subscriber that lacks the last version is sent it, since this process may be about to go.
  void end(Publication& publication, Ending ending, std::string_view reason);

  void on_subscribe(int peer, uint32_t id, const Topic& topic);
  void on_ask(int peer, uint32_t id, uint64_t deliveries, bool wants_message);
  void on_unsubscribe(int peer, uint32_t id);
  // What was "passed" for a kVersion to this rank itself.
  Descriptor take_own_descriptor();

  // Whether a subscriber may ask at any moment.
  bool is_serving() const { return open_ > 0; }
  bool has_work() const { return !ended_.empty(); }
  void advance();
  // Call now and then.
  void tend(int64_t now);
  Surplus take_surplus(int64_t now);

  // The group, or with null every one, is closing, or has been replaced.
  void leave(const Group* group);
  void lose(int peer);
  // Once every link has ended, and in a forked child, which would keep the versions alive.
  void free_memory();

 private:
  using Key = std::pair<int, uint32_t>;  // a peer, and its number for a subscription
  using SendKey = std::pair<Key, uint64_t>;

  struct Subscriber {
    Topic topic;
    std::shared_ptr<Publication> publication;  // null until one opens
    std::shared_ptr<Snapshot> last;            // once that has ended
    uint64_t sent = 0;                         // the version
    uint64_t deliveries = 0;
    bool is_told = false;  // that there is a newer one
    bool wants_message = false;
  };
  struct Send : OwnTransfer {
    Send() : OwnTransfer(Kind::kSend) {}

    SendKey key;
    std::shared_ptr<Snapshot> snapshot;
    int64_t closing_since = 0;
  };
  struct Retired {
    Topic topic;
    std::shared_ptr<Snapshot> snapshot;
    int64_t expires;

    bool is_unheld() const {
      return snapshot.use_count() == 1 && snapshot->shared() != nullptr &&
             !snapshot->shared()->is_held();
    }
  };
  struct Account {
    size_t subscriptions = 0;
    size_t unread_answers = 0;
    uint64_t steps = 0;
  };

  template <class Visit>
  void for_subscribers_of(const Topic& topic, Visit visit);
  void count_answer(int peer);
  void attach(const Key& key, Subscriber& subscriber);
  void notify(const Key& key, Subscriber& subscriber, const Publication* about);
  void answer(const Key& key, Subscriber& subscriber);
  bool deliver(const Key& key, Subscriber& subscriber);
  bool pass_pages(int peer, Segment* segment);
  void withdraw_sends(const Key& key);
  void retire(Publication& publication, int64_t expires);
  void remove(Key key);

  PointToPoint& base_;
  SureMap<Topic, std::shared_ptr<Publication>> publications_;  // ended ones too, for latecomers
  size_t open_ = 0;
  SureMap<Key, Subscriber> subscribers_;
  SureSet<std::pair<Topic, Key>> by_topic_;
  SureSet<Key> unanswered_;  // for lack of memory, or past a client's backlog
  SureMap<int, Account> accounts_;
  SureMap<SendKey, Send> sends_;
  uint64_t sends_begun_ = 0;
  Operations ended_;
  SureList<Retired> retired_;  // the latest first
  SureDeque<Descriptor> own_descriptors_;
};

}  // namespace tw
