// Arrays in and out. NumPy arrays and torch tensors of common dtypes are handled here; all others
// go through the hooks.
#pragma once

#include "binding/python.hpp"
#include "data/description.hpp"
#include "data/memory.hpp"
#include "data/strides.hpp"

namespace tw {

// Of a `tw.take`. The view then has the shape of the slices, but the data and strides of their
// array.
struct Taken {
  std::span<const int64_t> whole_shape;
  SmallVector<int64_t, 6> strides;
  Picks picks;
};

struct ArrayView {
  ArrayView() {}  // NOLINT(modernize-use-equals-default): GCC would clear it with a slow `rep stos`

  char* data = nullptr;
  Library library = Library::kNumpy;
  Dtype dtype;
  std::span<const int64_t> shape;
  const int64_t* strides = nullptr;  // null if it is contiguous
  int64_t stride_bytes = 1;          // the unit of `strides`
  bool writable = true;
  bool on_device = false;  // then `data` is only its mirror, and `owner` an `Exported`
  nb::object owner;        // keeps all of the above alive
  nb::object versioned;    // the tensor whose version a receive must bump, if any
  std::unique_ptr<Taken> taken;
};

void load_numpy();

bool is_numpy_scalar(PyObject* object);
// Whether it is exactly a NumPy array, a tensor or a parameter. False for a tensor until torch is
// known.
bool has_usual_array_type(PyObject* object);
// The common cases, without running any Python. False if this is not one of them.
bool view_quickly(PyObject* object, ArrayView& view);
// Any array. False if the object is none; raises for one that cannot travel.
bool view_array(PyObject* object, bool for_writing, ArrayView& view);

// An owner keeps its array alive, but the array may be given other memory. This keeps the memory.
struct Anchor {
  nb::object object;          // null if the owner suffices
  bool* resizable = nullptr;  // of a torch storage, for `forbid_resizing`
};
Anchor anchor_of(const ArrayView& view);
// For a view's `owner`. NumPy refuses to resize an array that has another reference, and one that
// has a weak reference, which this is, even with refcheck=False. Null if there is no such array.
nb::object numpy_anchor(PyObject* owner);

// Marks tensors as changed in place, so that autograd refuses a stale saved value.
void bump_versions(std::span<PyObject* const> tensors);

// An array on `memory`, or if that is null on new memory that `fill` then writes. It goes to the
// device that `placement` chooses, or if that is null to its usual one.
nb::object build_array(const Node& node, std::shared_ptr<Memory> memory, char* data,
                       const std::function<void(char*)>& fill, nb::handle placement = {});

// Bytes that were probably used before, and so cost no page faults.
nb::object recycled_array(size_t nbytes);

nb::object shape_of(std::span<const int64_t> shape);
nb::object name_of(const Dtype& dtype);

}  // namespace tw
