#pragma once

#include <string>

#include "data/bytes.hpp"
#include "dice.hpp"

namespace tw::test {

// Damages well-formed input a little, which gets further into a decoder than noise does.
inline void mutate(std::string& bytes, Dice& dice, size_t within = SIZE_MAX) {
  for (int edits = 1 + dice.below(2); edits > 0 && !bytes.empty(); --edits) {
    const size_t at = dice.below(std::min(bytes.size(), within));
    const auto extreme = dice.one_of<uint64_t>(
        {0, 1, 0x7f, 0x80, UINT32_MAX, uint64_t{1} << 40, INT64_MAX, UINT64_MAX, dice.next()});
    const ByteView word = bytes_of(extreme).substr(0, dice.one_of<size_t>({4, 8}));
    switch (dice.below(7)) {
      case 0: bytes[at] = static_cast<char>(bytes[at] ^ 1 << dice.below(8)); break;
      case 1: bytes[at] = static_cast<char>(dice.below(16)); break;
      case 2: bytes[at] = static_cast<char>(bytes[at] + dice.one_of({-1, 1})); break;
      case 3: bytes.replace(at / 4 * 4, word.size(), word); break;
      case 4: bytes.insert(at, word); break;
      case 5: bytes.erase(at, 1 + dice.below(8U)); break;
      default: bytes.resize(at);
    }
  }
}

}  // namespace tw::test
