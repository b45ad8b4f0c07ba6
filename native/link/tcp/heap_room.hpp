// OpenSSL allocates for every record, straight from the heap, and a refusal ends the connection.
// So it is called only while a `HeapRoom` has found space there. In a shortage that space comes
// from a spare block, which is freed for just that long. Another thread may still take it first.
#pragma once

namespace tw {

class HeapRoom {
 public:
  HeapRoom();
  HeapRoom(const HeapRoom&) = delete;
  HeapRoom& operator=(const HeapRoom&) = delete;
  ~HeapRoom();

  explicit operator bool() const { return found_; }

 private:
  bool found_;
};

}  // namespace tw
