// Collectives of several shapes that own their memory and know what their result must be.
#pragma once

#include "parcel.hpp"
#include "protocol/protocol.hpp"

namespace tw::test {

struct Job {
  enum class Shape : uint8_t {
    kFanOut,      // the root's pieces go to all at once
    kChain,       // they are passed on from rank to rank, at the pace of the receivers
    kHead,        // likewise, but only the root knows their size
    kValues,      // the root gets each rank's value, and its own through its own link
    kSignals,     // empty posts, two at a time to the same rank
    kSum,         // each rank borrows the pieces of all others
    kSumAndPass,  // and sends again before it has read them
  };

  static Job any(Dice& dice, uint32_t id, Shape last = Shape::kSumAndPass) {
    return {.shape = static_cast<Shape>(dice.below(static_cast<int>(last) + 1)),
            .id = id,
            .root = dice.below(2),
            .piece = dice.one_of<size_t>({8, 2000, 16 << 10, 16 << 10, 60 << 10}),
            .pieces = dice.one_of<size_t>({1, 1, 3, 10})};
  }
  size_t nbytes() const { return piece * pieces; }
  ByteView input_of(int rank) const {
    return pattern(id * 8 + static_cast<uint32_t>(rank), nbytes() + 4);
  }

  Shape shape;
  uint32_t id = 0;
  int root = 0;
  size_t piece = 8;
  size_t pieces = 1;
};

// Optimised, unlike the rest of the tests, since all their data passes through it.
[[gnu::optimize("O2"), gnu::no_sanitize("undefined")]] inline void add_words(char* out,
                                                                             const char* left,
                                                                             const char* right,
                                                                             size_t count) {
  using Word [[gnu::aligned(1), gnu::may_alias]] = uint64_t;
  for (size_t at = 0; at < count; ++at) {
    reinterpret_cast<Word*>(out)[at] =
        reinterpret_cast<const Word*>(left)[at] + reinterpret_cast<const Word*>(right)[at];
  }
}

// One rank's part in a job among the first `size` ranks of a group.
class Part : public Collective {
 public:
  Part(const Job& job, Group& in, int rank, int size, Dice& dice)
      : job_(job), rank_(rank), size_(size), send_(dice.one_of({Action::kSend, Action::kLend})) {
    group = &in;
    const bool is_root = rank == job.root;
    const bool sums = job.shape >= Shape::kSum;
    const bool has_input = is_root || sums || job.shape == Shape::kValues;
    if (has_input) add_buffer(Role::kRead, input_, job.input_of(rank), !dice.one_in(3));
    if (job.shape == Shape::kValues) {
      for (int peer = 0; is_root && peer < size; ++peer) add_new_buffer();
    } else if (job.shape == Shape::kHead && !is_root && dice.one_in(2)) {
      add_new_buffer();
    } else if (sums || !is_root) {
      add_buffer(Role::kWritten, output_, {}, dice.one_in(2));
    }
    plan = std::make_shared<const Plan>("job(" + std::to_string(static_cast<int>(job.shape)) +
                                            ", " + std::to_string(job.root) + ")",
                                        roles_, phases(), static_cast<size_t>(size) * job.piece,
                                        Reducer{8, add_words, nullptr});
  }

  bool is_right() const {
    if (job_.shape == Shape::kSignals) return true;
    if (job_.shape == Shape::kValues) {
      for (int peer = 0; rank_ == job_.root && peer < size_; ++peer) {
        if (contents(1 + peer) != job_.input_of(peer)) return false;
      }
      return true;
    }
    if (job_.shape < Shape::kSum) return contents(0) == job_.input_of(job_.root);
    std::string sum(job_.input_of(0));
    for (int peer = 1; peer < size_; ++peer) {
      add_words(sum.data(), sum.data(), job_.input_of(peer).data(), sum.size() / 8);
    }
    return contents(1) == sum;
  }
  // As its caller may, once it has finished in any way.
  void overwrite() {
    for (const Value* buffer : buffers) {
      if (buffer != nullptr) std::memset(buffer->layout.run_at(0, job_.nbytes()), 0, job_.nbytes());
    }
  }

 private:
  using Shape = Job::Shape;
  using Steps = std::vector<PlanStep>;
  struct Array {
    Value value;
    std::unique_ptr<char[]> memory;
  };

  static constexpr size_t kLead = 4;
  static constexpr PlanStep kWait{Action::kWait, 0, {}};

  void add_buffer(char role, Array& array, ByteView data, bool in_pages) {
    const size_t nbytes = job_.nbytes();
    if (in_pages && nbytes >= 16 << 10) {
      array.value.shared.push_back({.region = 0, .pages = Pages::create(nbytes)});
    } else {
      array.memory = std::make_unique_for_overwrite<char[]>(nbytes);
    }
    char* start = array.memory ? array.memory.get() : array.value.shared[0].pages->data();
    if (data.copy(start, nbytes) == 0) std::memset(start, Parcel::kBlank, nbytes);
    describe_bytes(array.value.description, nbytes);
    array.value.layout.add(start, nbytes);
    roles_ += role;
    buffers.push_back(&array.value);
  }
  void add_new_buffer() {
    roles_ += Role::kNew;
    buffers.push_back(nullptr);
    arrived.resize(buffers.size());
  }
  ByteView contents(int buffer) const {
    const auto index = static_cast<size_t>(buffer);
    const Layout& layout =
        buffers[index] != nullptr ? buffers[index]->layout : arrived[index]->storage.layout();
    return {layout.run_at(0, layout.nbytes()), layout.nbytes()};
  }

  int next() const { return (rank_ + 1) % size_; }
  int previous() const { return (rank_ + size_ - 1) % size_; }
  Slice piece_of(int buffer) const { return {buffer, 0, job_.piece, job_.piece}; }
  Slice scratch_for(int peer) const {
    return {.offset = static_cast<size_t>(peer) * job_.piece, .nbytes = job_.piece};
  }
  template <class Make>
  void for_others(Steps& steps, Make make) const {
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_) steps.push_back(make(peer));
    }
  }
  Steps passing_on(Action receive, Action send, Slice slice) const {
    Steps steps;
    if (rank_ != job_.root) steps.push_back({receive, previous(), {slice}});
    steps.push_back(kWait);
    if (next() != job_.root) steps.push_back({send, next(), {slice}});
    return steps;
  }
  std::vector<Phase> chain() const {
    Steps allow;
    Steps ask;
    if (rank_ != job_.root) allow.push_back({Action::kSend, previous(), {}});
    if (next() != job_.root) ask.push_back({Action::kReceive, next(), {}});
    Steps steps = passing_on(Action::kReceive, send_, piece_of(0));
    for (const Steps& more : {ask, allow}) steps.insert(steps.begin(), more.begin(), more.end());
    return {{kLead, allow}, {job_.pieces, steps}, {kLead, ask}};
  }
  Steps sum() const {
    Steps steps;
    for_others(steps, [&](int to) { return PlanStep{send_, to, {piece_of(0)}}; });
    for_others(steps, [&](int of) { return PlanStep{Action::kBorrow, of, {scratch_for(of)}}; });
    steps.push_back(kWait);
    if (job_.shape == Shape::kSumAndPass) {
      steps.push_back({Action::kReceive, previous(), {scratch_for(rank_)}});
      steps.push_back({Action::kSend, next(), {piece_of(0)}});
    }
    steps.push_back({Action::kCopy, 0, {piece_of(1), piece_of(0)}});
    for_others(steps, [&](int of) {
      return PlanStep{Action::kReduce, 0, {piece_of(1), piece_of(1), scratch_for(of)}};
    });
    return steps;
  }
  std::vector<Phase> phases() const {
    const bool is_root = rank_ == job_.root;
    const Slice whole{.buffer = 0};
    Steps steps;
    switch (job_.shape) {
      case Shape::kFanOut:
        if (!is_root) return {{job_.pieces, {{Action::kReceive, job_.root, {piece_of(0)}}, kWait}}};
        for_others(steps, [&](int to) { return PlanStep{send_, to, {piece_of(0)}}; });
        steps.push_back(kWait);
        return {{job_.pieces, steps}};
      case Shape::kChain: return chain();
      case Shape::kHead:
        return {
            {1, passing_on(Action::kReceiveHead, Action::kSendHead, whole)},
            {Phase::kWholePayload, passing_on(Action::kReceive, send_, {0, 0, 50'000, 50'000})}};
      case Shape::kValues:
        for (int peer = 0; is_root && peer < size_; ++peer) {
          steps.push_back({Action::kReceiveValue, peer, {Slice{.buffer = 1 + peer}}});
        }
        steps.push_back({Action::kSendValue, job_.root, {whole}});
        return {{1, steps}};
      case Shape::kSignals:
        steps.assign(2, {Action::kSend, next(), {}});
        steps.insert(steps.end(), 2, {Action::kReceive, previous(), {}});
        steps.push_back(kWait);
        return {{4 * job_.pieces, steps}};
      default: return {{job_.pieces, sum()}};
    }
  }

  Job job_;
  int rank_;
  int size_;
  Action send_;
  std::string roles_;
  Array input_;
  Array output_;
};

// One area for each rank. The smallest takes only posts of 2 KiB, and eight of them fill any.
class Areas {
 public:
  static size_t any_size(Dice& dice) {
    return dice.one_of<size_t>({16 << 10, 128 << 10, 512 << 10, 512 << 10});
  }

  Areas(int size, size_t nbytes) {
    while (std::ssize(memories_) < size) {
      memories_.push_back(create_shared_memory("tensorwire-area", area_size_for(nbytes)));
    }
  }
  void attach_to(Protocol& protocol) const {
    const auto attach = [&](int peer) {
      protocol.collectives.posts().attach_area(
          peer, Mapping::shared(memories_[static_cast<size_t>(peer)]));
    };
    attach(protocol.peers.rank);
    for (int peer = 0; peer < std::ssize(memories_); ++peer) {
      const bool is_near = protocol.peers[peer].link->local_peer() != nullptr;
      if (peer != protocol.peers.rank && is_near) attach(peer);
    }
  }

 private:
  std::vector<Descriptor> memories_;
};

}  // namespace tw::test
