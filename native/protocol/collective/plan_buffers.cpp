#include "protocol/collective/plan_buffers.hpp"

#include "data/description.hpp"
#include "os/arithmetic_mode.hpp"

namespace tw {
namespace {

constexpr size_t kLargestPayloadInHead = size_t{32} << 10;
constexpr size_t kLargestSpareScratch = size_t{1} << 20;
constexpr size_t kRelayBytes = 8192;

// Walks a range of a layout whose regions are each contiguous.
class Runs {
 public:
  explicit Runs(const Range& range)
      : region_(&range.layout.regions()[range.layout.index_at(range.offset)]),
        within_(range.offset - region_->offset) {}

  // Of the next run. The range must not have ended.
  size_t nbytes() {
    for (; within_ == region_->nbytes; ++region_) within_ = 0;
    return region_->nbytes - within_;
  }
  char* take(size_t nbytes) { return region_->data + std::exchange(within_, within_ + nbytes); }

 private:
  const Region* region_;
  size_t within_;
};

}  // namespace

void describe_bytes(Bytes& description, size_t nbytes) {
  const auto extent = static_cast<int64_t>(nbytes);
  put_array(description, Library::kNumpy, kUint8, {&extent, 1});
}

PlanBuffers::PlanBuffers(Collective& collective, std::unique_ptr<Storage>& spare)
    : collective_(collective), spare_(spare) {
  const size_t nbytes = collective.plan->scratch_bytes;
  if (nbytes == 0) return;
  if (spare && spare->layout().nbytes() >= nbytes) {
    scratch_ = std::move(spare);
    return;
  }
  Bytes description;
  describe_bytes(description, nbytes);
  scratch_ = std::make_unique<Storage>();
  scratch_->allocate(view(description), nbytes);
}

PlanBuffers::~PlanBuffers() {
  if (scratch_ && scratch_->layout().nbytes() <= kLargestSpareScratch) spare_ = std::move(scratch_);
}

const Layout& PlanBuffers::layout_of(int buffer) const {
  if (buffer == Slice::kScratch) return scratch_ ? scratch_->layout() : collective_.value.layout;
  if (collective_.arrangement) return collective_.buffer();
  const auto index = static_cast<size_t>(buffer);
  if (const Value* given = collective_.buffers[index]) return given->layout;
  const Message* message = collective_.arrived[index].get();
  if (message == nullptr) throw Malformed("a value is used before it has arrived");
  return message->storage.layout();
}

ByteView PlanBuffers::description_of(int buffer) const {
  if (!sent_description_.empty()) return view(sent_description_);
  const auto index = static_cast<size_t>(buffer);
  const Value* given = collective_.buffers[index];
  return view(given != nullptr ? given->description : collective_.arrived[index]->description);
}

const std::shared_ptr<Pages>* PlanBuffers::pages_of(int buffer, const Range& range) const {
  if (buffer == Slice::kScratch || collective_.arrangement || range.nbytes == 0) return nullptr;
  const Value* value = collective_.buffers[static_cast<size_t>(buffer)];
  if (value == nullptr || value->shared.empty()) return nullptr;
  const size_t region = range.layout.index_at(range.offset);
  const auto leaf = std::ranges::lower_bound(value->shared, region, {}, &SharedLeaf::region);
  const bool is_shared = leaf != value->shared.end() && leaf->region == region &&
                         range.layout.run_at(range.offset, range.nbytes) != nullptr;
  return is_shared ? &leaf->pages : nullptr;
}

void PlanBuffers::describe_whole(int buffer, Value& value) const {
  const Layout& layout = layout_of(buffer);
  value.description.assign(description_of(buffer));
  const Value* given = collective_.buffers[static_cast<size_t>(buffer)];
  if (given == nullptr) return value.layout.add_slice(layout, 0, layout.nbytes());
  for (const Region& region : layout.regions()) value.layout.add(region);
}

size_t PlanBuffers::packed_bytes(int buffer) const {
  const size_t nbytes = layout_of(buffer).nbytes();
  return 2 * sizeof(uint64_t) + description_of(buffer).size() + nbytes;
}

bool PlanBuffers::payload_follows() const { return layout_of(0).nbytes() > kLargestPayloadInHead; }

PackedValue PlanBuffers::pack(int buffer, bool as_head) const {
  const Layout& layout = layout_of(buffer);
  const ByteView description = description_of(buffer);
  const std::array<uint64_t, 2> sizes{description.size(), layout.nbytes()};
  PackedValue packed{{}, {layout, 0, as_head && payload_follows() ? 0 : layout.nbytes()}};
  packed.prefix.append(bytes_of(sizes).data(), sizeof sizes);
  packed.prefix.append(description.data(), description.size());
  return packed;
}

std::string PlanBuffers::unpack(int buffer, ByteView packed, bool as_head) {
  Reader reader(packed);
  const auto [description_bytes, nbytes] = reader.get<std::array<uint64_t, 2>>();
  const auto index = static_cast<size_t>(buffer);
  const Value* given = collective_.buffers[index];
  auto message = given == nullptr ? std::make_unique<Message>() : nullptr;
  // Checked only once it is copied, since its sender can write to the original.
  Bytes& description = message ? message->description : sent_description_;
  description.assign(reader.take(description_bytes));
  check_description(view(description), nbytes);
  const ByteView payload = reader.rest();
  require(payload.size() == (as_head && nbytes > kLargestPayloadInHead ? 0 : nbytes),
          "a value has the wrong size");
  if (message) {
    message->nbytes = nbytes;
    message->storage.allocate(view(description), nbytes);
    collective_.arrived[index] = std::move(message);
  } else {
    Fitting fitting = fit(Fit::kExact, view(description), *given);
    if (!fitting.misfit.empty()) return fitting.misfit;
    collective_.arrangement = std::move(fitting.arrangement);
  }
  layout_of(buffer).scatter(0, payload.data(), payload.size());
  return {};
}

void reduce_ranges(const Reducer& reducer, const Range& out, const Range& left, const Range& right,
                   int divisor) {
  const StandardArithmetic on_any_thread;
  const size_t nbytes = out.nbytes;
  const auto apply = [&](char* result, const char* first, const char* second, size_t part) {
    if (divisor > 0) return reducer.divide(result, part / reducer.itemsize, divisor);
    reducer.combine(result, first, second, part / reducer.itemsize);
  };
  const auto run_of = [&](const Range& one) { return one.layout.run_at(one.offset, nbytes); };
  const std::array runs{run_of(out), run_of(left), run_of(right)};
  if (std::ranges::count(runs, nullptr) == 0) return apply(runs[0], runs[1], runs[2], nbytes);

  // The leaves of a tree are combined where they lie.
  if (out.layout.contiguous() && left.layout.contiguous() && right.layout.contiguous()) {
    Runs result(out);
    Runs first(left);
    Runs second(right);
    for (size_t rest = nbytes; rest > 0;) {
      const size_t part = std::min({rest, result.nbytes(), first.nbytes(), second.nbytes()});
      apply(result.take(part), first.take(part), second.take(part), part);
      rest -= part;
    }
    return;
  }

  // Strided data passes through these.
  alignas(kCacheLine) std::array<std::array<char, kRelayBytes>, 2> relays;
  const size_t most = kRelayBytes / reducer.itemsize * reducer.itemsize;
  for (size_t done = 0; done < nbytes; done += most) {
    const size_t part = std::min(most, nbytes - done);
    const auto read = [&](const Range& from, char* relay) {
      if (char* run = from.layout.run_at(from.offset + done, part)) return run;
      from.layout.gather(from.offset + done, relay, part);
      return relay;
    };
    char* run = out.layout.run_at(out.offset + done, part);
    char* result = run != nullptr ? run : relays[0].data();
    const char* first = read(left, relays[0].data());
    apply(result, first, divisor > 0 ? nullptr : read(right, relays[1].data()), part);
    if (run == nullptr) out.layout.scatter(out.offset + done, result, part);
  }
}

}  // namespace tw
