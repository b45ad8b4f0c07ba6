#include "protocol/collective/area.hpp"

namespace tw {
namespace {

// A look at a receipt misses the cache, so small posts share one.
constexpr size_t kUnitsPerReclaim = 16;
constexpr size_t kPreparedBytes = 2048;

}  // namespace

Receipts* Area::receipts_of(int reader) const {
  Link* link = peers_[reader].link;
  return link != nullptr ? &link->local_peer()->our_receipts() : nullptr;
}

// The lowest, so that few pages are ever touched.
std::optional<uint16_t> Area::find_free(size_t units) const {
  size_t run = 0;
  for (size_t unit = 0; unit < kAreaUnits;) {
    const uint64_t ahead = free_[unit / 64] >> unit % 64;
    const bool is_free = (ahead & 1) != 0;
    const auto alike = std::min<size_t>(is_free ? std::countr_one(ahead) : std::countr_zero(ahead),
                                        64 - unit % 64);
    unit += alike;
    run = is_free ? run + alike : 0;
    if (run >= units) return static_cast<uint16_t>(unit - run);
  }
  return std::nullopt;
}

void Area::mark(uint16_t unit, size_t units, bool is_free) {
  for (size_t at = unit, count = 0; at < unit + units; at += count) {
    count = std::min(64 - at % 64, unit + units - at);
    const uint64_t bits = UINT64_MAX >> (64 - count) << at % 64;
    free_[at / 64] = is_free ? free_[at / 64] | bits : free_[at / 64] & ~bits;
  }
}

std::optional<uint16_t> Area::take(size_t nbytes) {
  const size_t unit_bytes = unit_bytes_of(memory_);
  const size_t units = nbytes <= unit_bytes ? 1 : (nbytes + unit_bytes - 1) / unit_bytes;
  if (taken_since_reclaim_ >= kUnitsPerReclaim) reclaim();
  std::optional<uint16_t> unit = find_free(units);
  if (!unit && reclaim()) unit = find_free(units);
  if (!unit) return std::nullopt;
  taken_since_reclaim_ += units;
  mark(*unit, units, false);
  blocks_[*unit] = {.units = static_cast<uint16_t>(units), .readers = 0};
  return unit;
}

void Area::hold(const Hold& hold) {
  holds_.push_back(hold);
  ++blocks_[hold.unit].readers;
}

void Area::prepare_for(size_t nbytes) const {
  const std::optional<uint16_t> unit = nbytes <= kPreparedBytes ? find_free(1) : std::nullopt;
  for (size_t at = 0; unit && at < nbytes; at += kCacheLine) prefetch_for_writing(data(*unit) + at);
}

void Area::end(const Hold& hold) {
  Block& block = blocks_[hold.unit];
  if (--block.readers == 0) mark(hold.unit, block.units, true);
}

bool Area::reclaim() {
  taken_since_reclaim_ = 0;
  return std::erase_if(holds_, [&](const Hold& hold) {
           Receipts* receipts = receipts_of(hold.reader);
           if (receipts == nullptr || !receipts->collect(hold.unit)) return false;
           end(hold);
           return true;
         }) > 0;
}

void Area::revoke_lent(uint64_t context) {
  for (Hold& hold : holds_) {
    if (hold.context == context && std::exchange(hold.is_lent, false)) {
      receipts_of(hold.reader)->revoke(hold.unit);
    }
  }
}

// A reader that may still be running keeps its units for good.
void Area::lose(int reader, bool has_stopped) {
  std::erase_if(holds_, [&](const Hold& hold) {
    if (hold.reader != reader) return false;
    Receipts& receipts = *receipts_of(reader);
    if (hold.is_lent) receipts.revoke(hold.unit);
    if (has_stopped || hold.is_lent || receipts.collect(hold.unit)) end(hold);
    return true;
  });
}

}  // namespace tw
