#include "data/strides.hpp"

#include <array>
#include <bit>
#include <tuple>

#include "os/copy.hpp"

namespace tw {
namespace {

// `rows` rows of `columns` runs. The flat side holds them one after another.
struct Grid {
  char* strided;
  char* flat;
  int64_t rows, row_step;
  int64_t columns, column_step;
  size_t run_bytes;
};

template <size_t kBytes>
struct __attribute__((packed, may_alias)) Element {
  std::tuple_element_t<std::countr_zero(kBytes), std::tuple<uint8_t, uint16_t, uint32_t, uint64_t>>
      bits;
};

// With the step known, the compiler gathers with vector shuffles.
template <size_t kRun, int64_t kStep>
void gather_evenly(const char* __restrict strided, char* __restrict flat, int64_t count) {
  const auto* from = reinterpret_cast<const Element<kRun>*>(strided);
  auto* to = reinterpret_cast<Element<kRun>*>(flat);
  for (int64_t index = 0; index < count; ++index) to[index].bits = from[index * kStep].bits;
}

// A fixed `kRun` lets the compiler turn each copy into one move; 0 stands for any other size.
template <bool kGather, size_t kRun>
void move_runs(char* strided, int64_t step, char* flat, int64_t count, size_t run_bytes) {
  if constexpr (kGather && kRun != 0 && kRun <= 8) {
    constexpr auto kBytes = static_cast<int64_t>(kRun);
    if (step == 2 * kBytes) return gather_evenly<kRun, 2>(strided, flat, count);
    if (step == -kBytes) return gather_evenly<kRun, -1>(strided, flat, count);
  }
  if constexpr (kGather && (kRun == 2 || kRun == 4)) {
    // Fewer stores, which are what limits the plain loop.
    constexpr int64_t kPerStore = 16 / kRun;
    for (; count >= kPerStore; count -= kPerStore, flat += 16) {
      std::array<Element<kRun>, kPerStore> group;
      for (Element<kRun>& element : group) {
        element.bits = reinterpret_cast<const Element<kRun>*>(strided)->bits;
        strided += step;
      }
      std::memcpy(flat, group.data(), 16);
    }
  }
#pragma GCC unroll 4
  for (int64_t index = 0; index < count; ++index) {
    char* to = kGather ? flat : strided;
    const char* from = kGather ? strided : flat;
    if constexpr (kRun == 0) {
      copy_bytes(to, from, run_bytes);
    } else {
      std::memcpy(to, from, kRun);
    }
    strided += step;
    flat += kRun == 0 ? run_bytes : kRun;
  }
}

template <bool kGather, size_t kRun>
void move_grid(const Grid& grid) {
  // In a transposed array the next row lies in the same cache lines, so take few columns at a time.
  const bool transposed = grid.rows > 1 && std::abs(grid.row_step) < std::abs(grid.column_step);
  const int64_t width = transposed ? 8 : grid.columns;
  const auto run = static_cast<int64_t>(grid.run_bytes);
  const int64_t height = transposed ? std::max<int64_t>(256 / run, 1) : grid.rows;
  for (int64_t top = 0; top < grid.rows; top += height) {
    for (int64_t column = 0; column < grid.columns; column += width) {
      const int64_t count = std::min(width, grid.columns - column);
      for (int64_t row = top; row < std::min(top + height, grid.rows); ++row) {
        move_runs<kGather, kRun>(grid.strided + row * grid.row_step + column * grid.column_step,
                                 grid.column_step, grid.flat + (row * grid.columns + column) * run,
                                 count, grid.run_bytes);
      }
    }
  }
}

template <bool kGather>
void move_grid(const Grid& grid) {
  switch (grid.run_bytes) {
    case 1: return move_grid<kGather, 1>(grid);
    case 2: return move_grid<kGather, 2>(grid);
    case 4: return move_grid<kGather, 4>(grid);
    case 8: return move_grid<kGather, 8>(grid);
    case 16: return move_grid<kGather, 16>(grid);
    default: return move_grid<kGather, 0>(grid);
  }
}

// One row, whose columns are picked from a longer one that starts at `grid.strided`.
template <bool kGather>
void move_picked(const Grid& grid, const int64_t* picks) {
  // The processor cannot guess where a run starts.
  constexpr int64_t kRunsAhead = 8;
  char* flat = grid.flat;
  for (int64_t column = 0; column < grid.columns; ++column, flat += grid.run_bytes) {
    if (column + kRunsAhead < grid.columns) {
      __builtin_prefetch(grid.strided + picks[column + kRunsAhead] * grid.column_step);
    }
    char* run = grid.strided + picks[column] * grid.column_step;
    copy_bytes(kGather ? flat : run, kGather ? run : flat, grid.run_bytes);
  }
}

}  // namespace

Strides::Strides(std::span<const int64_t> shape, std::span<const int64_t> steps, size_t itemsize,
                 const Picks& picks)
    : run_bytes_(itemsize) {
  for (size_t axis = shape.size(); axis-- > 0;) {
    const int64_t reach = (shape[axis] - 1) * steps[axis];
    if (axis == picks.axis) {
      axes_.push_back({std::ssize(picks.indices), steps[axis], reach, picks.indices.data()});
      continue;
    }
    if (shape[axis] == 1) continue;
    Axis* inner = axes_.empty() ? nullptr : axes_.end() - 1;
    if (inner == nullptr && steps[axis] == static_cast<int64_t>(run_bytes_)) {
      run_bytes_ *= static_cast<size_t>(shape[axis]);
    } else if (inner != nullptr && inner->picks == nullptr &&
               steps[axis] == inner->extent * inner->step) {
      inner->extent *= shape[axis];
      inner->reach += reach;
    } else {
      axes_.push_back({.extent = shape[axis], .step = steps[axis], .reach = reach});
    }
  }
}

bool Strides::may_overlap_itself() const {
  auto sorted = axes_;
  std::ranges::sort(sorted, {}, [](const Axis& axis) { return std::abs(axis.step); });
  auto covered = static_cast<int64_t>(run_bytes_);
  for (const Axis& axis : sorted) {
    if (axis.extent > 1 && std::abs(axis.step) < covered) return true;
    covered += std::abs(axis.reach);
  }
  return false;
}

int64_t Strides::lowest() const {
  int64_t reach = 0;
  for (const Axis& axis : axes_) reach += std::min<int64_t>(axis.reach, 0);
  return reach;
}

int64_t Strides::highest() const {
  auto reach = static_cast<int64_t>(run_bytes_);
  for (const Axis& axis : axes_) reach += std::max<int64_t>(axis.reach, 0);
  return reach;
}

template <bool kGather>
void Strides::walk(char* first, size_t offset, char* flat, size_t nbytes) const {
  const Axis columns = axes_[0];
  const Axis rows = axes_.size() > 1 ? axes_[1] : Axis{.extent = 1, .step = 0, .reach = 0};
  while (nbytes > 0) {
    const size_t within = offset % run_bytes_;
    const auto run = static_cast<int64_t>(offset / run_bytes_);
    char* strided = first + within;
    int64_t rest = run;
    for (const Axis& axis : axes_) {
      strided += axis.offset_of(rest % axis.extent);
      rest /= axis.extent;
    }
    Grid grid{strided, flat, 1, rows.step, 1, columns.step, run_bytes_};
    const auto whole_runs = static_cast<int64_t>(nbytes / run_bytes_);
    if (within > 0 || whole_runs == 0) {
      grid.run_bytes = std::min(run_bytes_ - within, nbytes);
    } else {
      grid.columns = std::min(columns.extent - run % columns.extent, whole_runs);
      if (grid.columns == columns.extent && columns.picks == nullptr && rows.picks == nullptr) {
        const int64_t row = run / columns.extent % rows.extent;
        grid.rows = std::min(rows.extent - row, whole_runs / columns.extent);
      }
    }
    if (columns.picks == nullptr) {
      move_grid<kGather>(grid);
    } else {
      grid.strided -= columns.offset_of(run % columns.extent);
      move_picked<kGather>(grid, columns.picks + run % columns.extent);
    }
    const size_t moved = static_cast<size_t>(grid.rows * grid.columns) * grid.run_bytes;
    offset += moved;
    flat += moved;
    nbytes -= moved;
  }
}

void Strides::gather(const char* first, size_t offset, char* to, size_t nbytes) const {
  walk<true>(const_cast<char*>(first), offset, to, nbytes);
}

void Strides::scatter(char* first, size_t offset, const char* from, size_t nbytes) const {
  walk<false>(first, offset, const_cast<char*>(from), nbytes);
}

}  // namespace tw
