// Where in memory the bytes of a payload lie. It owns none of them. Its regions follow each other
// in the payload without a gap.
#pragma once

#include <sys/uio.h>

#include <forward_list>

#include "data/small_vector.hpp"
#include "data/strides.hpp"
#include "os/copy.hpp"

namespace tw {

// One array's share of a payload.
struct Region {
  char* data;
  size_t offset;  // where it starts in the payload
  size_t nbytes;
  const Strides* strides;  // null if contiguous
  size_t skipped;          // bytes of the strided walk that come before this region

  // The addresses that it may touch: [lowest, highest).
  const char* lowest() const { return strides != nullptr ? data + strides->lowest() : data; }
  const char* highest() const {
    return strides != nullptr ? data + strides->highest() : data + nbytes;
  }
};

class Layout {
 public:
  Layout() = default;
  Layout(const Layout&) = delete;
  Layout& operator=(const Layout&) = delete;

  void add(char* data, size_t nbytes) {
    *regions_.extend(1) = {data, nbytes_, nbytes, nullptr, 0};
    nbytes_ += nbytes;
  }
  void add(char* first, size_t nbytes, const Strides& strides) {
    add({first, 0, nbytes, &strides_.emplace_front(strides), 0});
  }
  // These two borrow the strides of the other layout, which must outlive this one.
  void add(Region region) {
    region.offset = nbytes_;
    regions_.push_back(region);
    nbytes_ += region.nbytes;
    contiguous_ = contiguous_ && region.strides == nullptr;
  }
  void add_slice(const Layout& other, size_t offset, size_t nbytes);
  void reserve(size_t regions) { regions_.reserve(regions); }
  void clear();

  size_t nbytes() const { return nbytes_; }
  // Whether every region is contiguous in itself.
  bool contiguous() const { return contiguous_; }
  std::span<const Region> regions() const { return regions_; }
  // The region that holds this byte of the payload.
  size_t index_at(size_t offset) const;
  void move_region(size_t index, char* data) { regions_[index].data = data; }
  bool regions_overlap() const;
  // The address of this range if it is one contiguous run, else null.
  char* run_at(size_t offset, size_t nbytes) const {
    if (is_one_run() && offset + nbytes <= nbytes_) return regions_[0].data + offset;
    return run_among_regions(offset, nbytes);
  }

  void gather(size_t offset, char* to, size_t nbytes) const {
    if (nbytes == 0) return;
    if (is_one_run()) return copy_bytes(to, regions_[0].data + offset, nbytes);
    gather_regions(offset, to, nbytes);
  }
  void scatter(size_t offset, const char* from, size_t nbytes) const {
    if (nbytes == 0) return;
    if (is_one_run()) return copy_bytes(regions_[0].data + offset, from, nbytes, loop());
    scatter_regions(offset, from, nbytes);
  }

  struct Listed {
    size_t count = 0;
    size_t nbytes = 0;
  };
  // Lists as much of the range as fits into `out`. The layout must be contiguous.
  Listed list(size_t offset, size_t nbytes, std::span<iovec> out) const;

 private:
  // Payloads past this size do not stay in any cache, so they are written around it.
  static constexpr size_t kUncachedBytes = size_t{16} << 20;

  bool is_one_run() const { return contiguous_ && regions_.size() == 1; }
  CopyLoop loop() const {
    return nbytes_ >= kUncachedBytes ? CopyLoop::kAroundCache : CopyLoop::kPlain;
  }
  char* run_among_regions(size_t offset, size_t nbytes) const;
  void gather_regions(size_t offset, char* to, size_t nbytes) const;
  void scatter_regions(size_t offset, const char* from, size_t nbytes) const;

  SmallVector<Region, 1> regions_;
  std::forward_list<Strides> strides_;
  size_t nbytes_ = 0;
  bool contiguous_ = true;
};

void copy_between(const Layout& to, size_t to_offset, const Layout& from, size_t from_offset,
                  size_t nbytes);

}  // namespace tw
