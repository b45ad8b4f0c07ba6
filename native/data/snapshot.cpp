// A segment holds an `Index`, the description, each leaf's place, and then the leaves.
#include "data/snapshot.hpp"

#include "data/description.hpp"
#include "data/recycler.hpp"
#include "os/huge_pages.hpp"

namespace tw {
namespace {

constexpr size_t kSmallestShared = size_t{64} << 10;
constexpr size_t kAlignment = 64;
// A reader maps each repeat apart, so that writing to one leaf never changes another.
constexpr size_t kSmallestRepeat = size_t{64} << 10;
constexpr size_t kMostRepeats = 256;
constexpr size_t kSmallestWrite = size_t{16} << 10;
constexpr int kPopulateRead = 22;  // MADV_POPULATE_READ, since Linux 5.14

struct Index {
  uint64_t description_bytes;
  uint64_t nbytes;
};

std::vector<size_t> leaf_sizes(ByteView description) {
  std::vector<size_t> sizes;
  Reader reader(description);
  read_subtree(reader, [&](size_t nbytes) {
    if (nbytes > 0) sizes.push_back(nbytes);
  });
  return sizes;
}

// The kernel then neither clears the pages first nor takes a fault for each.
bool write_to_new_pages(int fd, size_t place, const char* from, size_t nbytes) {
  for (size_t done = 0; done < nbytes;) {
    const ssize_t written =
        pwrite(fd, from + done, nbytes - done, static_cast<off_t>(place + done));
    if (written < 0 && (errno == ENOMEM || errno == ENOSPC)) throw std::bad_alloc();
    if (written <= 0) return false;
    done += static_cast<size_t>(written);
  }
  return true;
}

class PrivateView final : public Memory {
 public:
  PrivateView(std::shared_ptr<Pages> hold, Mapping mapping)
      : Memory(mapping.data(), mapping.size()),
        hold_(std::move(hold)),
        mapping_(std::move(mapping)) {}

 private:
  std::shared_ptr<Pages> hold_;  // until a page is written, it shows what the segment has
  Mapping mapping_;
};

}  // namespace

Snapshot::Snapshot(const Value& source) {
  value_.description.assign(view(source.description));
  const std::vector<size_t> sizes = leaf_sizes(view(source.description));
  nbytes_ = sizeof(Index) + source.description.size() + sizes.size() * sizeof(uint64_t);
  leaves_.reserve(sizes.size());
  std::map<std::pair<const char*, size_t>, uint64_t> places;
  size_t offset = 0;
  size_t repeats = 0;
  for (const size_t nbytes : sizes) {
    const char* run = source.layout.run_at(std::exchange(offset, offset + nbytes), nbytes);
    if (nbytes >= Storage::kOwnedLeafBytes) nbytes_ += -nbytes_ % kAlignment;
    Leaf leaf{.nbytes = nbytes, .place = nbytes_, .is_repeat = false};
    if (run != nullptr && nbytes >= kSmallestRepeat && repeats < kMostRepeats) {
      const auto [first, is_new] = places.try_emplace({run, nbytes}, nbytes_);
      leaf = {.nbytes = nbytes, .place = first->second, .is_repeat = !is_new};
    }
    leaves_.push_back(leaf);
    repeats += leaf.is_repeat ? 1 : 0;
    nbytes_ += leaf.is_repeat ? 0 : nbytes;
  }
}

size_t Snapshot::segment_bytes() const {
  return nbytes_ < kSmallestShared ? 0 : Recycler::size_class(nbytes_);
}

void Snapshot::write_index(char* data) const {
  const auto write = [&](ByteView part) { data += part.copy(data, part.size()); };
  write(bytes_of(Index{value_.description.size(), value_.layout.nbytes()}));
  write(view(value_.description));
  for (const Leaf& leaf : leaves_) write(bytes_of(leaf.place));
}

void Snapshot::fill(const Value& source, std::unique_ptr<Segment> spare) {
  const bool is_new = !spare && segment_bytes() > 0;
  segment_ = is_new ? Pages::create_unleased(segment_bytes()) : std::move(spare);
  char* data = segment_ ? segment_->data() : small_.extend(nbytes_);
  for (const Leaf& leaf : leaves_) value_.layout.add(data + leaf.place, leaf.nbytes);
  const int fd = is_new ? segment_->fd() : -1;
  const size_t huge_bytes =
      fd >= 0 ? give_huge_pages(data, std::min(segment_->size(), nbytes_ + kHugePage - 1)) : 0;
  write_index(data);
  size_t offset = 0;
  for (const Leaf& leaf : leaves_) {
    const size_t from = std::exchange(offset, offset + leaf.nbytes);
    if (leaf.is_repeat) continue;
    const bool suits_write =
        fd >= 0 && leaf.nbytes >= kSmallestWrite && leaf.place + leaf.nbytes > huge_bytes;
    const char* run = suits_write ? source.layout.run_at(from, leaf.nbytes) : nullptr;
    if (run == nullptr || !write_to_new_pages(fd, leaf.place, run, leaf.nbytes)) {
      copy_between(value_.layout, from, source.layout, from, leaf.nbytes);
    }
  }
  // Reading maps many pages at a time. The next value to be written here would fault for each.
  if (fd >= 0) madvise(data, nbytes_, kPopulateRead);
  leaves_ = {};
}

void map_snapshot(const Descriptor& memory, Bytes& description, Storage& storage) {
  const std::shared_ptr<Pages> pages = Pages::take_over(memory);
  const auto map = [&](size_t place, size_t nbytes) {
    return std::make_shared<PrivateView>(pages, Mapping::copy_on_write(memory, place, nbytes));
  };
  Reader index({pages->data(), pages->size()});
  const auto head = index.get<Index>();
  require(head.description_bytes <= kMaxDescriptionBytes, "a description is too large");
  description.assign(index.take(head.description_bytes));
  check_description(view(description), head.nbytes);
  const std::shared_ptr<Memory> whole = map(0, pages->size());
  size_t end = 0;
  size_t repeats = 0;
  for (const size_t nbytes : leaf_sizes(view(description))) {
    const auto place = index.get<uint64_t>();
    require(nbytes <= pages->size() && place <= pages->size() - nbytes &&
                (nbytes < Storage::kOwnedLeafBytes || place % kAlignment == 0),
            "a leaf lies outside its pages");
    if (place >= end) {
      storage.add(whole, whole->data() + place, nbytes);
      end = place + nbytes;
      continue;
    }
    require(++repeats <= kMostRepeats, "a snapshot repeats too many leaves");
    const size_t lead = place % static_cast<size_t>(getpagesize());
    const std::shared_ptr<Memory> apart = map(place - lead, lead + nbytes);
    storage.add(apart, apart->data() + lead, nbytes);
  }
}

}  // namespace tw
