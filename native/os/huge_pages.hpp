// Cross-memory attach pins each page in turn, and is much faster on huge ones. NumPy asks for those
// when it allocates, but torch does not, so a buffer that is filled again and again is moved to
// them.
#pragma once

#include <array>
#include <cstddef>

namespace tw {

class HugePages {
 public:
  // The buffer is about to be overwritten. A moved one keeps its address and its contents.
  void note_filling(char* data, size_t nbytes);

 private:
  struct Buffer {
    const char* data = nullptr;
    size_t nbytes = 0;
    unsigned fillings = 0;
    size_t moved_bytes = 0;
  };

  std::array<Buffer, 64> recent_{};
  size_t oldest_ = 0;
};

}  // namespace tw
