#include "binding/footprint.hpp"

#include <numeric>

#include "binding/hooks.hpp"

namespace tw {
namespace {

struct Axis {
  size_t step;
  size_t reach;
};

nb::object extent_of(const Footprint& footprint) {
  const nb::object arguments =
      footprint.strided.is_none()
          ? checked(Py_BuildValue("k(k)(i)i", footprint.lowest, footprint.width, 1, 1))
          : footprint.strided;
  return checked(PyObject_CallObject(hooks.extent_of.ptr(), arguments.ptr()));
}

bool teeth_interleave(const Footprint& one, const Footprint& other) {
  const size_t period = std::gcd(one.period, other.period);
  if (period == 0) return false;
  const size_t shift = (other.lowest % period + period - one.lowest % period) % period;
  return one.width <= shift && shift + other.width <= period;
}

}  // namespace

Footprint::Footprint(const ArrayView& view)
    : Footprint(view, view.data, view.taken ? view.taken->whole_shape : view.shape) {}

std::vector<Footprint> Footprint::exactly(const ArrayView& view) {
  if (!view.taken) return {Footprint(view)};
  const Picks& picks = view.taken->picks;
  SmallVector<int64_t, 6> shape;
  shape.assign(view.taken->whole_shape);
  shape[picks.axis] = 1;
  std::vector<Footprint> slices;
  for (const int64_t index : picks.indices) {
    slices.push_back(
        {view, view.data + index * view.strides[picks.axis] * view.stride_bytes, shape});
  }
  return slices;
}

Footprint::Footprint(const ArrayView& view, const char* data, std::span<const int64_t> shape)
    : lowest(reinterpret_cast<uintptr_t>(data)), width(view.dtype.itemsize) {
  if (view.strides == nullptr) {
    for (const int64_t extent : shape) width *= static_cast<size_t>(extent);
    highest = lowest + width;
    return;
  }
  SmallVector<int64_t, 8> steps;
  SmallVector<Axis, 8> axes;
  for (size_t index = 0; index < shape.size(); ++index) {
    const int64_t step = view.strides[index] * view.stride_bytes;
    const auto distance = static_cast<size_t>(std::abs(step));
    const Axis axis{distance, distance * static_cast<size_t>(shape[index] - 1)};
    steps.push_back(step);
    if (axis.reach > 0) axes.push_back(axis);
    if (step < 0) lowest -= axis.reach;
    width += axis.reach;
  }
  highest = lowest + width;
  strided = checked(Py_BuildValue("kOOk", reinterpret_cast<uintptr_t>(data), shape_of(shape).ptr(),
                                  shape_of(steps).ptr(), view.dtype.itemsize));
  // The outer axes make the period, and the inner ones a tooth. The sparsest such cut is kept.
  std::ranges::sort(axes, std::greater(), &Axis::step);
  size_t outer_period = 0;
  size_t inner_width = width;
  double least_density = 1;
  for (const Axis& axis : axes) {
    outer_period = std::gcd(outer_period, axis.step);
    inner_width -= axis.reach;
    const double density = static_cast<double>(inner_width) / static_cast<double>(outer_period);
    if (density >= least_density) continue;
    least_density = density;
    period = outer_period;
    width = inner_width;
  }
}

bool Footprint::overlaps(const Footprint& other) const {
  if (highest <= other.lowest || other.highest <= lowest) return false;
  if (strided.is_none() && other.strided.is_none()) return true;
  if (teeth_interleave(*this, other)) return false;
  return extent_of(*this).attr("overlaps")(extent_of(other)).is(Py_True);
}

}  // namespace tw
