// Sends and receives that own their memory, and whose payloads say which message they are.
#pragma once

#include <doctest/doctest.h>

#include <memory>
#include <string>

#include "data/description.hpp"
#include "dice.hpp"
#include "protocol/operation.hpp"
#include "protocol/peer_table.hpp"

namespace tw::test {

inline constexpr size_t kLargestParcel = size_t{5} << 20;

// What follows the id in the payload of message `id`.
inline ByteView pattern(uint32_t id, size_t nbytes) {
  constexpr size_t kShifts = 4093;
  static const std::string kNoise = [] {
    Dice dice(0);
    std::string noise;
    while (noise.size() < kLargestParcel + kShifts) noise += bytes_of(dice.next());
    return noise;
  }();
  return ByteView(kNoise).substr(id % kShifts, nbytes - sizeof id);
}

struct Parcel : Operation {
  static constexpr char kBlank = '?';

  Parcel(Kind kind, Group& in, int peer, int64_t tag) : Operation(kind) {
    group = &in;
    address = {.context = in.context, .tag = tag, .peer = peer};
  }

  // `nbytes` is 0 or at least 4. An empty array carries its id in its shape.
  void fill(uint32_t new_id, size_t nbytes, bool in_pages = false) {
    id = new_id;
    if (nbytes == 0) return put_array(value.description, Library::kNumpy, kUint8, {{0, id}});
    if (in_pages) value.shared.push_back({.region = 0, .pages = Pages::create(nbytes)});
    char* data = lay_out(nbytes);
    bytes_of(id).copy(data, sizeof id);
    pattern(id, nbytes).copy(data + sizeof id, nbytes);
  }
  void give_buffer(size_t nbytes) { std::memset(lay_out(nbytes), kBlank, nbytes); }

  bool is_blank_from(size_t offset) const {
    const ByteView rest = ByteView(memory.get(), value.layout.nbytes()).substr(offset);
    return rest.empty() || (rest[0] == kBlank && rest.substr(1) == rest.substr(0, rest.size() - 1));
  }
  // Of a receive that is done: checks every byte, and sets `id`.
  void identify() {
    if (matched_bytes == 0) {
      Reader reader(view(matched_description));
      id = static_cast<uint32_t>(read_node(reader).shape[1]);
      return;
    }
    const char* data =
        allocates() ? message->storage.layout().run_at(0, matched_bytes) : memory.get();
    Reader reader({data, matched_bytes});
    id = reader.get<uint32_t>();
    REQUIRE_MESSAGE((reader.rest() == pattern(id, matched_bytes)), "message ", id, " is corrupt");
    if (!allocates()) REQUIRE(is_blank_from(matched_bytes));
  }
  // AddressSanitizer then reports any later use of the memory.
  void release() {
    memory.reset();
    value.shared.clear();
    message.reset();
  }

  uint32_t id = 0;
  std::unique_ptr<char[]> memory;

 private:
  char* lay_out(size_t nbytes) {
    put_array(value.description, Library::kNumpy, kUint8, {{static_cast<int64_t>(nbytes)}});
    if (value.shared.empty()) memory = std::make_unique_for_overwrite<char[]>(nbytes);
    char* data = memory ? memory.get() : value.shared[0].pages->data();
    value.layout.add(data, nbytes);
    return data;
  }
};

}  // namespace tw::test
