// Brings the payload of a committed message to its target, by the best route that works. Whenever
// a faster route fails, the whole payload is streamed instead. Guarded by the engine's lock.
#pragma once

#include <functional>

#include "data/pages.hpp"
#include "link/copy_tuner.hpp"
#include "os/huge_pages.hpp"
#include "protocol/message.hpp"
#include "protocol/peer_table.hpp"

namespace tw {

class Fetcher {
 public:
  // `on_landed` is called when a payload is whole, never from inside `start` or `copy_stored`.
  Fetcher(PeerTable& peers, std::function<void(Message&)> on_landed);

  // A message is tracked from its envelope until its payload has landed or it is dropped.
  void track(Message& message);
  void untrack(Message& message);
  Message* find(int peer, uint32_t id);
  OfferSlot& slot_of(const Message& message);

  void start(Message& message, const Layout& target);
  // Undoes `start`, if the payload is a stream of which nothing has come yet.
  bool take_target_away(Message& message);
  // False if there is no memory to do it in pieces.
  bool copy_stored(Message& message, const Layout& target);

  static Landing landing(Message* message, size_t nbytes);
  void on_data(int peer, uint32_t id, size_t nbytes);
  void on_pushed(int peer, uint32_t id, bool worked);
  void on_pages(int peer, uint32_t id, size_t count);
  void on_forget(int peer, uint64_t pages_id) { source(peer).views.erase(pages_id); }

  // Copies one piece.
  bool advance();
  bool has_work() const { return !copying_.empty(); }
  bool is_fetching() const { return under_way_ > 0; }

  // Stops all fetching from a peer, and returns the messages that will never be whole.
  Messages lose(int peer);
  // After `lose`: whether the peer, if it still lives, may be writing to the message's target.
  static bool peer_may_write(const Message& message) {
    return message.fetch->pieces_unaccounted > 0;
  }

 private:
  using PagesById = SureMap<uint64_t, std::shared_ptr<Pages>>;
  struct Source {
    SureHashMap<uint32_t, Message*> tracked;
    PagesById views;
  };

  Source& source(int peer) { return sources_[peer]; }
  static Message& moving(Message* message);
  void ask(Message& message, Route route, ByteView body = {});
  void fall_back(Message& message);
  Fetch& aim_at(Message& message, const Layout& target);
  void start_copying(Message& message);
  template <class Step>
  void or_fall_back(Message& message, Step step);
  void choose_route(Message& message);
  void start_direct(Message& message);
  void deal_pieces(Message& message);
  void take_pages(Message& message, SureVector<Descriptor> fds);
  bool start_from_views(Message& message);
  bool start_from_idle_pages(Message& message);
  void keep_pages(Message& message, const PagesById& pages);
  bool pull_piece(Message& message);
  bool copy_piece(Message& message);
  void land(Message& message);

  PeerTable& peers_;
  std::function<void(Message&)> on_landed_;
  PerPeer<Source> sources_;
  SureDeque<Message*> copying_;
  CopyTuner copy_tuner_;
  HugePages huge_pages_;
  size_t under_way_ = 0;
};

}  // namespace tw
