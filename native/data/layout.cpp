#include "data/layout.hpp"

#include <array>
#include <vector>

namespace tw {
namespace {

// Calls visit(region, offset within it, bytes) along the range, until it returns false.
template <class Visit>
void for_range(const Layout& layout, size_t offset, size_t nbytes, Visit visit) {
  if (nbytes == 0) return;
  for (size_t index = layout.index_at(offset); nbytes > 0; ++index) {
    const Region& region = layout.regions()[index];
    const size_t within = offset - region.offset;
    const size_t part = std::min(nbytes, region.nbytes - within);
    if (part > 0 && !visit(region, within, part)) return;
    offset += part;
    nbytes -= part;
  }
}

}  // namespace

void Layout::add_slice(const Layout& other, size_t offset, size_t nbytes) {
  for_range(other, offset, nbytes, [&](Region region, size_t within, size_t part) {
    if (region.strides != nullptr) {
      region.skipped += within;
    } else {
      region.data += within;
    }
    region.nbytes = part;
    add(region);
    return true;
  });
}

void Layout::clear() {
  regions_.clear();
  strides_.clear();
  nbytes_ = 0;
  contiguous_ = true;
}

size_t Layout::index_at(size_t offset) const {
  const auto* after = std::ranges::upper_bound(regions_, offset, {}, &Region::offset);
  return static_cast<size_t>(after - regions_.begin()) - 1;
}

bool Layout::regions_overlap() const {
  if (regions_.size() < 2) return false;
  std::vector<std::pair<const char*, const char*>> ranges;
  for (const Region& region : regions_) {
    if (region.nbytes > 0) ranges.emplace_back(region.lowest(), region.highest());
  }
  std::ranges::sort(ranges);
  const auto overlap = [](const auto& low, const auto& high) { return high.first < low.second; };
  return std::ranges::adjacent_find(ranges, overlap) != ranges.end();
}

char* Layout::run_among_regions(size_t offset, size_t nbytes) const {
  const Region& region = regions_[index_at(offset)];
  const size_t within = offset - region.offset;
  const bool whole = region.strides == nullptr && within + nbytes <= region.nbytes;
  return whole ? region.data + within : nullptr;
}

void Layout::gather_regions(size_t offset, char* to, size_t nbytes) const {
  for_range(*this, offset, nbytes, [&](const Region& region, size_t within, size_t part) {
    if (region.strides != nullptr) {
      region.strides->gather(region.data, region.skipped + within, to, part);
    } else {
      copy_bytes(to, region.data + within, part);
    }
    to += part;
    return true;
  });
}

void Layout::scatter_regions(size_t offset, const char* from, size_t nbytes) const {
  for_range(*this, offset, nbytes, [&](const Region& region, size_t within, size_t part) {
    if (region.strides != nullptr) {
      region.strides->scatter(region.data, region.skipped + within, from, part);
    } else {
      copy_bytes(region.data + within, from, part, loop());
    }
    from += part;
    return true;
  });
}

Layout::Listed Layout::list(size_t offset, size_t nbytes, std::span<iovec> out) const {
  Listed listed;
  for_range(*this, offset, nbytes, [&](const Region& region, size_t within, size_t part) {
    out[listed.count++] = {.iov_base = region.data + within, .iov_len = part};
    listed.nbytes += part;
    return listed.count < out.size();
  });
  return listed;
}

void copy_between(const Layout& to, size_t to_offset, const Layout& from, size_t from_offset,
                  size_t nbytes) {
  for_range(from, from_offset, nbytes, [&](const Region& region, size_t within, size_t part) {
    if (region.strides == nullptr) {
      to.scatter(to_offset, region.data + within, part);
    } else if (char* run = to.run_at(to_offset, part)) {
      from.gather(region.offset + within, run, part);
    } else {
      std::array<char, 8192> relay;
      for (size_t done = 0; done < part; done += relay.size()) {
        const size_t piece = std::min(relay.size(), part - done);
        from.gather(region.offset + within + done, relay.data(), piece);
        to.scatter(to_offset + done, relay.data(), piece);
      }
    }
    to_offset += part;
    return true;
  });
}

}  // namespace tw
