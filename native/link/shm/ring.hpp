// A ring of records in shared memory, with one writer and one reader.
//
// A record starts on a cache line with a header word, which the writer stores last. The reader
// polls the header itself, so a small message costs one cache miss. For that to be safe, the word
// where the next header will go is always zero by the time the record before it is published.
#pragma once

#include "data/bytes.hpp"
#include "os/copy.hpp"

namespace tw {

struct RecordHeader {
  enum Kind : uint32_t { kNone, kFrame, kFramePart, kData, kCell, kPadding };

  uint32_t nbytes : 28;
  Kind kind : 4;
  uint32_t stream;

  // Stream data starts on a line of its own, for the sake of the vector loops.
  size_t body_offset() const { return kind == kData ? kCacheLine : sizeof(RecordHeader); }
  size_t footprint() const { return (body_offset() + nbytes + kCacheLine - 1) & ~(kCacheLine - 1); }
};

// How much of a frame shares the line of its header.
inline constexpr size_t kBytesInFirstLine = kCacheLine - sizeof(RecordHeader);

// How far the reader has got, published only now and then.
struct alignas(2 * kCacheLine) RingProgress {
  std::atomic<uint64_t> consumed;
};

class RingEnd {
 public:
  // `capacity` is a power of two.
  RingEnd(char* records, size_t capacity, RingProgress* progress)
      : records_(records), capacity_(capacity), progress_(progress) {}

  size_t max_record_bytes() const { return capacity_ / 4; }

 protected:
  size_t index(uint64_t position) const { return position & (capacity_ - 1); }
  std::atomic_ref<uint64_t> header_at(uint64_t position) const {
    return std::atomic_ref(*reinterpret_cast<uint64_t*>(records_ + index(position)));
  }

  char* records_;
  size_t capacity_;
  RingProgress* progress_;
  uint64_t position_ = 0;
};

class RingWriter : public RingEnd {
 public:
  using RingEnd::RingEnd;

  // Where to write the record's body, or null if the ring is full. `publish` must follow.
  char* reserve(RecordHeader header) {
    const size_t to_end = capacity_ - index(position_);
    const size_t padding = header.footprint() > to_end ? to_end : 0;
    const uint64_t needed = position_ + padding + header.footprint() + kCacheLine;
    if (needed > consumed_ + capacity_ && (!room_grew() || needed > consumed_ + capacity_)) {
      return nullptr;
    }
    if (padding > 0) publish({.nbytes = 0, .kind = RecordHeader::kPadding, .stream = 0}, padding);
    return records_ + index(position_) + header.body_offset();
  }
  void publish(RecordHeader header) { publish(header, header.footprint()); }

  // Zeroes the next few header words now, so that the next small record need not wait for that.
  void prepare() {
    const uint64_t wanted = std::min(position_ + 4 * kCacheLine, consumed_ + capacity_);
    for (; zeroed_ < wanted; zeroed_ += kCacheLine) {
      header_at(zeroed_).store(0, std::memory_order_relaxed);
    }
  }
  // The same lines are only fetched, so that no later fence waits for them.
  void prefetch_ahead() const { reclaim(kCacheLine); }
  // Wins back from the reader's cache the lines for a next record of `nbytes`, but for the first,
  // which the reader is polling.
  void reclaim(size_t nbytes) const {
    const uint64_t end = std::min(position_ + nbytes + 2 * kCacheLine, consumed_ + capacity_);
    for (uint64_t line = position_ + kCacheLine; line < end; line += kCacheLine) {
      prefetch_for_writing(records_ + index(line));
    }
  }
  bool room_grew() {
    const uint64_t before = consumed_;
    consumed_ = progress_->consumed.load(std::memory_order_acquire);
    return consumed_ != before;
  }

 private:
  void publish(RecordHeader header, size_t footprint) {
    const uint64_t next = position_ + footprint;
    if (next >= zeroed_) {
      header_at(next).store(0, std::memory_order_relaxed);
      zeroed_ = next + kCacheLine;
    }
    header_at(position_).store(std::bit_cast<uint64_t>(header), std::memory_order_release);
    position_ = next;
  }

  uint64_t consumed_ = 0;
  uint64_t zeroed_ = 0;  // every line from `position_` up to here starts with a zero word
};

class RingReader : public RingEnd {
 public:
  using RingEnd::RingEnd;

  bool empty() const { return header_at(position_).load(std::memory_order_acquire) == 0; }

  // The next record, which stays in place until `consume`. Its kind is kNone if there is none.
  RecordHeader peek() {
    for (;;) {
      const uint64_t word = header_at(position_).load(std::memory_order_acquire);
      if (word == 0) return {};
      const auto header = std::bit_cast<RecordHeader>(word);
      const size_t to_end = capacity_ - index(position_);
      if (header.kind != RecordHeader::kPadding) {
        require(header.kind != RecordHeader::kNone && header.footprint() <= to_end,
                "a record is of no kind, or runs past its ring");
        return header;
      }
      require(to_end < capacity_, "a ring is all padding");
      position_ += to_end;
    }
  }
  ByteView body(RecordHeader header) const {
    return {records_ + index(position_) + header.body_offset(), header.nbytes};
  }
  // True if the writer can now see more room.
  bool consume(RecordHeader header) {
    position_ += header.footprint();
    if (position_ - published_ < capacity_ / 8) return false;
    published_ = position_;
    progress_->consumed.store(position_, std::memory_order_release);
    return true;
  }

 private:
  uint64_t published_ = 0;
};

}  // namespace tw
