// One mapping of an array's shared memory. A page behind the array's bytes names the memory and
// counts its holders in all processes. It is given to a new array only when that count is 0.
// A holder that dies is never subtracted, so what it held is freed but not reused.
// There is no lock: a segment has one user at a time, and the count is atomic.
#pragma once

#include <atomic>
#include <cstdint>

#include "os/mapping.hpp"

namespace tw {

class Segment {
 public:
  enum class Origin : bool { kHere, kPeer };

  // Memory for a segment of `nbytes`, which is a whole number of pages.
  static Descriptor create_memory(size_t nbytes);
  static Mapping private_memory(size_t nbytes);

  // It holds nothing yet. Throws std::system_error, or Malformed if the mapping is no segment's.
  Segment(Mapping mapping, Origin origin);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  char* data() const { return mapping_.data(); }
  size_t size() const { return size_; }
  // Random, and the same in every process.
  uint64_t id() const { return id_; }
  bool is_made_here() const { return origin_ == Origin::kHere; }

  void hold() { ++trailer().holders; }
  bool hold_if_unheld() {
    uint64_t none = 0;
    return trailer().holders.load() == 0 && trailer().holders.compare_exchange_strong(none, 1);
  }
  void let_go() { --trailer().holders; }
  bool is_held() const { return trailer().holders.load() != 0; }

  int fd() const { return memory_.get(); }
  void keep_descriptor(Descriptor memory);
  // How many more descriptors segments may keep. Negative if the limit has been lowered.
  static int64_t spare_descriptors();

 private:
  struct Trailer {
    uint64_t id;
    std::atomic<uint64_t> holders;
  };

  Trailer& trailer() const { return *reinterpret_cast<Trailer*>(data() + size_); }

  static inline std::atomic<int64_t> descriptors_ = 0;

  Mapping mapping_;
  Descriptor memory_;
  size_t size_;
  uint64_t id_ = 0;
  Origin origin_;
};

}  // namespace tw
