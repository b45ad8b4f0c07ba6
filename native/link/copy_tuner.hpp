// Copies to or from memory that another core uses, with whichever loop has been fastest at that.
// Loops differ twofold, and the best differs between processors. Stores around the cache are best
// when the two cores share none. Keep a tuner for each kind of copy. It has no lock.
#pragma once

#include "data/layout.hpp"
#include "os/chooser.hpp"

namespace tw {

class CopyTuner {
 public:
  // Whether what `scatter` reads is written next by this core, as a cell is.
  explicit CopyTuner(bool keeps_source = false) : keeps_source_(keeps_source) {}

  // Into shared memory.
  void gather(const Layout& data, size_t offset, char* to, size_t nbytes) {
    if (nbytes < kWorthTuning) return data.gather(offset, to, nbytes);
    gather_tuned(data, offset, to, nbytes);
  }
  // Into the caller's memory.
  void scatter(const Layout& data, size_t offset, const char* from, size_t nbytes) {
    if (nbytes < kWorthTuning) return data.scatter(offset, from, nbytes);
    scatter_tuned(data, offset, from, nbytes);
  }
  void copy_between(const Layout& to, size_t to_offset, const Layout& from, size_t from_offset,
                    size_t nbytes);

 private:
  static constexpr size_t kWorthTuning = 4096;

  template <class Copy>
  void timed(size_t kind, size_t nbytes, int64_t quarters, Copy copy);
  void gather_tuned(const Layout& data, size_t offset, char* to, size_t nbytes);
  void scatter_tuned(const Layout& data, size_t offset, const char* from, size_t nbytes);

  bool keeps_source_;
  // For payloads of four sizes, since that decides which cache they are in, and for strided ones.
  std::array<Chooser<kCopyLoops, 7, 1, 1024>, 5> choosers_;
};

}  // namespace tw
