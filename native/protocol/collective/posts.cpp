#include "protocol/collective/posts.hpp"

namespace tw {
namespace {

// An empty post needs no unit, but without any its sender could run ahead for ever.
constexpr unsigned kSignalsPerUnit = 64;
constexpr size_t kPrefetchedBytes = 2048;

using Place = PostHead::Place;

}  // namespace

void Posts::attach_area(int peer, Mapping memory) {
  require(memory.size() > kCacheLine && memory.size() % (kAreaUnits * kCacheLine) == kCacheLine,
          "an area has the wrong size");
  madvise(memory.data(), memory.size(), MADV_DONTFORK);
  other(peer).data = memory.data();
  other(peer).unit_bytes = unit_bytes_of(memory);
  if (peer == peers_.rank) return area.attach(std::move(memory));
  other(peer).area = std::move(memory);
}

void Posts::detach_areas() {
  for (Other& one : others_) one = {.area = {}, .is_trusted = false};
  area.attach({});
}

void Posts::trace(Kind kind, int peer, const PostHead& head) {
  if (operations_.trace_clock == nullptr) return;
  operations_.record(kind, Outcome::kDone, {head.context + 1, head.tag, peer}, head.nbytes, 0);
}

void Posts::count_received(const Post& post) {
  peers_[post.peer].traffic.count_received(post.head.nbytes);
  trace(Kind::kReceive, post.peer, post.head);
}

void Posts::announce(const Sending& sending, PostHead head) {
  head.context = sending.group.context;
  head.tag = sending.tag;
  for (const int reader : sending.readers)
    peers_[reader].link->begin_write({.head = bytes_of(head)});
  for (const int reader : sending.readers) {
    Peer& peer = peers_[reader];
    peer.link->end_write();
    if (head.place == Place::kMessage) continue;
    peer.traffic.count_sent(head.nbytes);
    trace(Kind::kSend, reader, head);
    if (head.place == Place::kNowhere) continue;
    area.hold({head.context, sending.round, reader, head.unit, head.place == Place::kPages});
  }
}

bool Posts::write(const Sending& sending, ByteView prefix, const Layout& data, size_t offset,
                  size_t nbytes) {
  const size_t total = prefix.size() + nbytes;
  const std::optional<uint16_t> unit = area.take(total);
  if (!unit) return false;
  if (!prefix.empty()) copy_few(area.data(*unit), prefix.data(), prefix.size());
  copy_tuner_.gather(data, offset, area.data(*unit) + prefix.size(), nbytes);
  announce(sending, {.place = Place::kArea, .unit = *unit, .nbytes = total});
  area.prepare_for(total);
  return true;
}

bool Posts::lend(const Sending& sending, const Pages& pages, const char* data, size_t nbytes) {
  const std::optional<uint16_t> unit = area.take(0);
  if (!unit) return false;
  announce(sending, {.place = Place::kPages,
                     .unit = *unit,
                     .nbytes = nbytes,
                     .pages_id = pages.id(),
                     .pages_offset = static_cast<uint64_t>(data - pages.data())});
  return true;
}

bool Posts::signal(const Sending& sending) {
  bool is_due = false;
  for (const int reader : sending.readers) is_due |= ++other(reader).signals >= kSignalsPerUnit;
  if (!is_due) {
    announce(sending, {.place = Place::kNowhere});
    return true;
  }
  const std::optional<uint16_t> unit = area.take(0);
  if (!unit) return false;
  for (const int reader : sending.readers) other(reader).signals = 0;
  announce(sending, {.place = Place::kArea, .unit = *unit});
  return true;
}

void Posts::announce_messages(const Sending& sending) {
  announce(sending, {.place = Place::kMessage});
}

void Posts::on_post(int peer, PostQueues& queues, const PostHead& head) {
  const Other& sender = other(peer);
  require(reaches(peer) && head.place <= Place::kMessage && head.unit < kAreaUnits && head.tag >= 0,
          "a post makes no sense");
  require(head.place != Place::kNowhere || head.nbytes == 0, "a post has no data");
  if (head.place == Place::kArea) {
    require(head.nbytes <= (kAreaUnits - head.unit) * sender.unit_bytes,
            "a post lies outside its area");
    const char* data = sender.data + head.unit * sender.unit_bytes;
    for (size_t at = 0; at < std::min<size_t>(head.nbytes, kPrefetchedBytes); at += kCacheLine) {
      __builtin_prefetch(data + at);
    }
  }
  operations_.headroom.admit_arrival();
  operations_.headroom.add();
  if (first_unused_ == kNone) {
    first_unused_ = static_cast<uint32_t>(posts_.size());
    posts_.push_back({.head = {}, .peer = 0, .next = kNone});
  }
  const uint32_t index = std::exchange(first_unused_, posts_[first_unused_].next);
  posts_[index] = {.head = head, .peer = peer, .next = kNone};
  for (PostQueues::Queue& queue : queues.of_senders) {
    if (queue.peer != peer) continue;
    posts_[std::exchange(queue.last, index)].next = index;
    return;
  }
  queues.of_senders.push_back({.peer = peer, .first = index, .last = index});
}

Post Posts::take_first_from(PostQueues& queues, int peer) {
  PostQueues::Queue& queue = *std::ranges::find(queues.of_senders, peer, &PostQueues::Queue::peer);
  const uint32_t index = queue.first;
  const Post post = posts_[index];
  queue.first = post.next;
  if (post.next == kNone) queue = queues.of_senders.pop_back();
  posts_[index].next = std::exchange(first_unused_, index);
  operations_.headroom.remove();
  return post;
}

const char* Posts::open(const Post& post) {
  const PostHead& head = post.head;
  if (head.place == Place::kPages) {
    return shown.open(post.peer, head.pages_id, head.pages_offset, head.nbytes);
  }
  if (head.place == Place::kArea && !other(post.peer).is_trusted) return nullptr;
  return other(post.peer).data + head.unit * other(post.peer).unit_bytes;
}

bool Posts::close(const Post& post) {
  const Place place = post.head.place;
  if (place == Place::kNowhere || place == Place::kMessage) return true;
  if (place == Place::kPages) shown.close();
  const Peer& sender = peers_[post.peer];
  // An area outlives its rank, but only a receipt can vouch for an array.
  if (sender.link == nullptr) return place == Place::kArea && other(post.peer).is_trusted;
  Receipts& receipts = sender.link->local_peer()->their_receipts();
  const bool stood = receipts.sign(post.head.unit);
  if (receipts.take_wish_for_notice()) sender.send_control(FrameType::kRoom, 0, 0);
  return stood;
}

void Posts::drop_all(PostQueues& queues) {
  while (!queues.of_senders.empty()) {
    const Post post = take_first_from(queues, queues.of_senders[0].peer);
    open(post);
    close(post);
  }
}

// A sender that sees us hang up uses its units again.
void Posts::lose(int peer, bool has_stopped) {
  other(peer).is_trusted = has_stopped;
  area.lose(peer, has_stopped);
  shown.lose(peer);
}

}  // namespace tw
