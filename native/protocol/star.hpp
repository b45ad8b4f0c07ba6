// A server and its clients, and what a client may make the server hold. docs/guides/servers.md
// states these limits.
#pragma once

#include <algorithm>
#include <cstddef>

#include "protocol/address.hpp"

namespace tw {

struct Star {
  enum class End : uint8_t { kNone, kServer, kClient };

  End end = End::kNone;
  size_t max_message_bytes = SIZE_MAX;  // from a client
  size_t max_backlog_bytes = SIZE_MAX;  // of the server's unfinished sends to one
  int cores = 1;                        // that the server may use
};

inline constexpr int kServerRank = 0;
// The ranks of new clients arrive here, as messages from the server, with a tag for each star.
inline constexpr uint64_t kAdmissionContext = UINT64_MAX - 1;

// Of a server or a client, and of their duplicates. It shows before the group has been joined.
inline bool is_star_context(uint64_t context) { return context % 4 == 0; }
inline uint64_t context_from(uint64_t hash, bool for_star) {
  return for_star ? std::max<uint64_t>(hash / 4, 1) * 4 : (hash / 8) * 4 + 2;
}
inline Address admissions_of(uint64_t context) {
  return {kAdmissionContext, static_cast<int64_t>(context / 4), kServerRank};
}

inline constexpr size_t kMaxClientDescriptionBytes = size_t{15} << 20;
// A client holds further offers back until some of these have been received.
inline constexpr size_t kMaxOfferedBytes = size_t{16} << 20;
inline constexpr size_t kClientsPerBudget = 4;
inline constexpr size_t kMaxUnjoinedGroups = 16384;

// What an offer costs either side to keep, without its payload.
inline size_t offer_cost(size_t description_bytes) { return 1024 + description_bytes; }

}  // namespace tw
