#include "protocol/collective/shown_pages.hpp"

namespace tw {
namespace {

constexpr size_t kMostShown = 1024;  // each costs its reader a mapping

}  // namespace

void ShownPages::Shown::add(std::weak_ptr<const Segment> segment) {
  const auto is_same = [&](const auto& one) {
    return !one.owner_before(segment) && !segment.owner_before(one);
  };
  if (std::ranges::none_of(segments, is_same)) segments.push_back(std::move(segment));
}

bool ShownPages::show(int peer, const Pages& pages) {
  const Key key(peer, pages.id());
  if (const auto found = shown_.find(key); found != shown_.end()) {
    found->second.add(pages.segment());
    return found->second.answer == Answer::kMapped;
  }
  const int fd = pages.fd();
  if (shown_.size() < kMostShown && peers_[peer].link->local_peer()->pass({&fd, 1})) {
    shown_[key].add(pages.segment());
    peers_[peer].send_control(FrameType::kShow, 0, key.second);
  }
  return false;
}

// Not before the answer, which would be taken for the answer to a later showing.
void ShownPages::hide_freed() {
  for (auto& [key, shown] : shown_) {
    std::erase_if(shown.segments, [](const auto& segment) { return segment.expired(); });
  }
  std::erase_if(shown_, [&](const auto& entry) {
    const auto& [key, shown] = entry;
    if (shown.answer == Answer::kNone || !shown.segments.empty()) return false;
    peers_[key.first].send_control(FrameType::kHide, 0, key.second);
    peers_[key.first].link->wake_peer();
    return true;
  });
}

bool ShownPages::try_to_map(int peer, uint64_t id) {
  LocalPeer* local_peer = peers_[peer].link->local_peer();
  require(local_peer != nullptr, "pages came from another host");
  try {
    const SureVector<Descriptor> fds = local_peer->take();
    return fds.size() == 1 && views_.emplace(Key(peer, id), Pages::view(fds[0])).second;
  } catch (const std::exception&) {
    return false;  // its data will be copied
  }
}

void ShownPages::on_frame(int peer, const Control& head) {
  const Key key(peer, head.number);
  if (head.type == FrameType::kShow) {
    peers_[peer].send_control(FrameType::kSeen, try_to_map(peer, head.number) ? 1 : 0, head.number);
  } else if (head.type == FrameType::kSeen) {
    const auto found = shown_.find(key);
    require(found != shown_.end(), "it saw pages that were never shown");
    found->second.answer = head.id != 0 ? Answer::kMapped : Answer::kRefused;
  } else if (const auto view = views_.find(key); view != views_.end()) {
    unmap(view);
  }
}

ShownPages::Views::iterator ShownPages::unmap(Views::iterator view) {
  if (open_ > 0) unmapped_later_.push_back(std::move(view->second));
  return views_.erase(view);
}

const char* ShownPages::open(int peer, uint64_t id, size_t offset, size_t nbytes) {
  ++open_;
  const auto view = views_.find(Key(peer, id));
  if (view == views_.end()) return nullptr;
  const Pages& pages = *view->second;
  return nbytes <= pages.size() && offset <= pages.size() - nbytes ? pages.data() + offset
                                                                   : nullptr;
}

void ShownPages::close() {
  if (--open_ == 0) unmapped_later_.clear();
}

void ShownPages::lose(int peer) {
  shown_.erase(shown_.lower_bound(Key(peer, 0)), shown_.lower_bound(Key(peer + 1, 0)));
  auto view = views_.lower_bound(Key(peer, 0));
  while (view != views_.end() && view->first.first == peer) view = unmap(view);
}

}  // namespace tw
