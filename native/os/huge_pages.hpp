// Cross-memory attach pins each page in turn, and is much faster on huge ones. NumPy asks for those
// when it allocates, but torch does not, so a buffer that is filled again and again is moved to
// them. Guarded by the engine's lock.
#pragma once

#include <array>
#include <cstddef>

namespace tw {

// Gives new shared memory huge pages, which cost a third as much to fill and next to nothing to map
// or free. It needs no lock. `data` is from `Mapping::shared_aligned`. Returns how many bytes got
// them.
size_t give_huge_pages(char* data, size_t nbytes);

class HugePages {
 public:
  // The buffer is about to be overwritten. True if some of it should be moved first.
  bool note_filling(char* data, size_t nbytes);
  // False once no more is due. A move is a copy, so the caller does other work between pages.
  // The buffer keeps its address and its contents.
  bool move_a_page(char* data, size_t nbytes);

 private:
  struct Buffer {
    const char* data = nullptr;
    size_t nbytes = 0;
    unsigned fillings = 0;
    size_t moved_bytes = 0;
    size_t due_bytes = 0;  // to have been moved before this filling
  };

  Buffer* find(const char* data, size_t nbytes);

  std::array<Buffer, 64> recent_{};
  size_t oldest_ = 0;
};

}  // namespace tw
