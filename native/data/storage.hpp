// Memory for a payload that has no buffer of the user's to go to. Each large leaf has a block to
// itself, which its array will take over; small leaves are packed together and copied out.
#pragma once

#include "data/bytes.hpp"
#include "data/layout.hpp"
#include "data/memory.hpp"

namespace tw {

class Storage {
 public:
  static constexpr size_t kLargeLeafBytes = size_t{32} << 10;
  // A smaller array is copied out of any memory, so that it cannot keep much alive.
  static constexpr size_t kOwnedLeafBytes = size_t{4} << 10;

  bool allocated() const { return !layout_.regions().empty(); }
  // `description` must have passed `check_description`. Throws std::bad_alloc.
  void allocate(ByteView description, size_t nbytes);
  // All in one run, which a shortage can borrow from the reserve. Throws std::bad_alloc.
  void allocate_packed(size_t nbytes);
  // Instead of allocating: the next bytes of the payload lie in `owner`. Throws std::bad_alloc.
  void add(std::shared_ptr<Memory> owner, char* data, size_t nbytes);
  void release();

  const Layout& layout() const { return layout_; }
  // The memory that holds just this leaf, or null if the leaf is packed.
  std::shared_ptr<Memory> owner_of(size_t offset, size_t nbytes) const;
  // Puts memory that already holds a large leaf in the place of its block.
  void replace(size_t offset, std::shared_ptr<Memory> owner, char* data);

 private:
  void allocate_blocks(ByteView description);

  Layout layout_;
  std::vector<std::shared_ptr<Memory>> owners_;  // by region; empty if all is packed
  Bytes packed_;
  std::shared_ptr<Memory> packed_block_;
};

}  // namespace tw
