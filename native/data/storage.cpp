#include "data/storage.hpp"

#include "data/description.hpp"
#include "data/recycler.hpp"

namespace tw {

void Storage::allocate_packed(size_t nbytes) {
  release();
  layout_.add(packed_.extend(nbytes), nbytes);
}

void Storage::allocate(ByteView description, size_t nbytes) {
  if (nbytes < kLargeLeafBytes) return allocate_packed(nbytes);
  try {
    allocate_blocks(description);
  } catch (const std::bad_alloc&) {
    release();  // a part is of no use, and the program may need the memory
    throw;
  }
}

void Storage::allocate_blocks(ByteView description) {
  release();
  struct Part {
    size_t nbytes;
    bool packed;
  };
  SmallVector<Part, 8> parts;
  size_t packed_bytes = 0;
  Reader reader(description);
  read_subtree(reader, [&](size_t leaf_bytes) {
    if (leaf_bytes == 0) return;
    const bool packed = leaf_bytes < kLargeLeafBytes;
    if (packed) packed_bytes += leaf_bytes;
    if (packed && !parts.empty() && parts[parts.size() - 1].packed) {
      parts[parts.size() - 1].nbytes += leaf_bytes;
    } else {
      parts.push_back({.nbytes = leaf_bytes, .packed = packed});
    }
  });
  if (packed_bytes > 0) packed_block_ = Recycler::instance().allocate(packed_bytes);
  size_t packed_at = 0;
  for (const Part& part : parts) {
    if (part.packed) {
      owners_.emplace_back();
      layout_.add(packed_block_->data() + packed_at, part.nbytes);
      packed_at += part.nbytes;
    } else {
      owners_.push_back(Recycler::instance().allocate(part.nbytes));
      layout_.add(owners_.back()->data(), part.nbytes);
    }
  }
}

void Storage::add(std::shared_ptr<Memory> owner, char* data, size_t nbytes) {
  owners_.push_back(std::move(owner));
  layout_.add(data, nbytes);
}

void Storage::release() {
  layout_.clear();
  owners_.clear();
  packed_.clear();
  packed_block_.reset();
}

std::shared_ptr<Memory> Storage::owner_of(size_t offset, size_t nbytes) const {
  if (nbytes < kOwnedLeafBytes || owners_.empty() || offset >= layout_.nbytes()) return nullptr;
  const size_t index = layout_.index_at(offset);
  const Region& region = layout_.regions()[index];
  const bool whole = region.offset == offset && region.nbytes == nbytes;
  return whole ? owners_[index] : nullptr;
}

void Storage::replace(size_t offset, std::shared_ptr<Memory> owner, char* data) {
  const size_t index = layout_.index_at(offset);
  owners_[index] = std::move(owner);
  layout_.move_region(index, data);
}

}  // namespace tw
