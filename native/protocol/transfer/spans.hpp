// Telling a local peer where a payload lies in this process, for cross-memory attach.
#pragma once

#include "data/bytes.hpp"
#include "data/layout.hpp"
#include "protocol/frames.hpp"

namespace tw {

// The kernel pins each run separately, so many short ones go faster through the ring.
inline bool suits_direct_copy(const Layout& layout) {
  const size_t regions = layout.regions().size();
  return layout.contiguous() && (regions == 1 || layout.nbytes() >= regions * (size_t{16} << 10));
}

inline void put_spans(Bytes& out, const Layout& layout) {
  for (const Region& region : layout.regions()) {
    put(out, Span{.address = reinterpret_cast<uintptr_t>(region.data), .nbytes = region.nbytes});
  }
}

// `out` gets addresses in the other process, which only `LocalPeer::copy` may use.
inline void read_spans(ByteView spans, size_t nbytes, Layout& out) {
  for (Reader reader(spans); !reader.rest().empty();) {
    const auto span = reader.get<Span>();
    require(span.nbytes <= nbytes - out.nbytes(), "spans exceed their payload");
    out.add(reinterpret_cast<char*>(span.address), span.nbytes);
  }
  require(out.nbytes() == nbytes, "spans fall short of their payload");
}

}  // namespace tw
