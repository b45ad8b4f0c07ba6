// One copy of a value, which never changes while anyone holds it. A large one lies in a segment
// that describes itself, so another process needs only the descriptor to map it.
#pragma once

#include "data/storage.hpp"
#include "data/value.hpp"

namespace tw {

class Snapshot {
 public:
  // Decides where each leaf will lie. This and `fill` throw std::bad_alloc.
  explicit Snapshot(const Value& source);
  // 0 if it is small, and so is sooner sent than mapped.
  size_t segment_bytes() const;
  // `spare` is null, or a segment of that size which nobody holds.
  void fill(const Value& source, std::unique_ptr<Segment> spare);

  const Value& value() const { return value_; }
  // Null unless other processes can map it.
  Segment* shared() const { return segment_ && segment_->fd() >= 0 ? segment_.get() : nullptr; }
  // The snapshot is of no more use afterwards.
  std::unique_ptr<Segment> take_segment() { return std::move(segment_); }

 private:
  struct Leaf {
    size_t nbytes;
    uint64_t place;
    bool is_repeat;  // of an earlier one, as tied weights are
  };

  void write_index(char* data) const;

  std::vector<Leaf> leaves_;
  size_t nbytes_ = 0;
  Value value_;
  Bytes small_;
  std::unique_ptr<Segment> segment_;
};

// Maps a peer's snapshot, copy on write, and takes over a hold that the peer has added for this
// process. Throws std::bad_alloc, std::system_error or Malformed.
void map_snapshot(const Descriptor& memory, Bytes& description, Storage& storage);

}  // namespace tw
