// Finding an array's memory, dtype and shape.
#define TENSORWIRE_LOADS_NUMPY
#include <nanobind/stl/string_view.h>

#include "binding/arrays.hpp"
#include "binding/hooks.hpp"
#include "binding/numpy.hpp"

namespace tw {
namespace {

static_assert(std::is_same_v<npy_intp, int64_t>);

std::array<PyArray_Descr*, kDtypes.size()> numpy_dtypes{};  // by code, filled on demand
const TorchApi* loaded_torch = nullptr;

uint8_t code_of(const PyArray_Descr* dtype) {
  for (size_t code = 1; code < kDtypes.size(); ++code) {
    if (numpy_dtypes[code] == dtype) return static_cast<uint8_t>(code);
  }
  // An array that was unpickled has a copy of its dtype.
  for (size_t code = 1; code < kDtypes.size() && PyArray_ISNBO(dtype->byteorder); ++code) {
    const PyArray_Descr* known = numpy_dtypes[code];
    if (known != nullptr && known->type_num == dtype->type_num) return static_cast<uint8_t>(code);
  }
  return 0;
}

uint8_t code_of(const dlpack::Tensor& tensor) {
  for (size_t code = 1; code < kDtypes.size() && tensor.dtype.lanes == 1; ++code) {
    const KnownDtype& known = kDtypes[code];
    if (known.dlpack_code == tensor.dtype.code && known.itemsize * 8 == tensor.dtype.bits) {
      return static_cast<uint8_t>(code);
    }
  }
  return 0;
}

void view_numpy(PyObject* object, ArrayView& view) {
  auto* array = reinterpret_cast<PyArrayObject*>(object);
  view.data = PyArray_BYTES(array);
  view.shape = {PyArray_DIMS(array), static_cast<size_t>(PyArray_NDIM(array))};
  view.strides = PyArray_IS_C_CONTIGUOUS(array) ? nullptr : PyArray_STRIDES(array);
  view.stride_bytes = 1;
  view.writable = PyArray_ISWRITEABLE(array);
  view.owner = nb::borrow(object);
}

bool is_plainly_contiguous(const dlpack::Tensor& tensor) {
  uint64_t step = 1;
  for (int axis = tensor.ndim; axis-- > 0 && tensor.strides != nullptr;) {
    if (static_cast<uint64_t>(tensor.strides[axis]) != step) return false;
    step *= static_cast<uint64_t>(tensor.shape[axis]);
  }
  return true;
}

// False unless it is plain memory of this host, of a known dtype.
bool view_dlpack(const dlpack::Tensor& tensor, ArrayView& view) {
  const uint8_t code = code_of(tensor);
  view.shape = {tensor.shape, static_cast<size_t>(tensor.ndim)};
  const bool has_memory = tensor.data != nullptr || std::ranges::count(view.shape, 0) > 0;
  const int device = tensor.device.device_type;
  const bool on_host = device == nb::device::cpu::value || device == nb::device::cuda_host::value ||
                       device == nb::device::rocm_host::value;
  if (code == 0 || !on_host || !has_memory) return false;
  view.data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  view.dtype = Dtype::known(code);
  view.strides = is_plainly_contiguous(tensor) ? nullptr : tensor.strides;
  view.stride_bytes = kDtypes[code].itemsize;
  return true;
}

// DLPack calls torch's integers of 1 to 7 bits int8 and uint8.
bool is_narrow_integer(PyObject* object, const dlpack::Tensor& tensor) {
  constexpr uint8_t kUnsigned = 1;
  if (tensor.dtype.bits != 8 || tensor.dtype.code > kUnsigned) return false;
  const nb::object dtype = checked(PyObject_GetAttr(object, loaded_torch->dtype_attribute.ptr()));
  return !dtype.is(loaded_torch->uint8) && !dtype.is(loaded_torch->int8);
}

bool fits_its_storage(const TorchLayout& layout, PyObject* object, const dlpack::Tensor& tensor,
                      const ArrayView& view) {
  size_t elements = 1;  // from its first to its last; torch has no negative strides
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    const auto extent = static_cast<size_t>(tensor.shape[axis]);
    if (extent == 0) return true;
    elements = view.strides == nullptr
                   ? elements * extent
                   : elements + (extent - 1) * static_cast<size_t>(view.strides[axis]);
  }
  return layout.storage_covers(object, view.data, elements * view.dtype.itemsize);
}

bool view_torch(PyObject* object, ArrayView& view) {
  const std::optional<TorchLayout>& layout = loaded_torch->layout;
  if (!layout || layout->is_lazy(object)) return false;
  dlpack::Tensor tensor;
  if (loaded_torch->exchange->borrow(object, &tensor) != 0) {
    PyErr_Clear();  // Python says why, in our words
    return false;
  }
  if (!view_dlpack(tensor, view) || is_narrow_integer(object, tensor) ||
      !fits_its_storage(*layout, object, tensor, view)) {
    return false;
  }
  view.library = Library::kTorch;
  view.owner = view.versioned = nb::borrow(object);
  return true;
}

// The capsule stays unconsumed, so dropping it releases the array.
// Returns the producer's flags.
uint64_t view_capsule(PyObject* capsule, ArrayView& view) {
  const dlpack::Tensor* tensor = nullptr;
  uint64_t flags = 0;
  if (PyCapsule_IsValid(capsule, "dltensor_versioned") != 0) {
    auto* managed =
        static_cast<dlpack::Managed*>(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
    if (managed->version.major == 1) tensor = &managed->tensor;
    flags = managed->flags;
  } else if (PyCapsule_IsValid(capsule, "dltensor") != 0) {
    tensor =
        &static_cast<dlpack::LegacyManaged*>(PyCapsule_GetPointer(capsule, "dltensor"))->tensor;
  }
  if (tensor == nullptr || !view_dlpack(*tensor, view)) {
    raise(PyExc_TypeError, "this DLPack array is not in host memory, or has an unknown dtype");
  }
  view.writable = (flags & dlpack::kReadOnly) == 0;
  return flags;
}

// Not every producer says so when it copies, but two copies cannot have one address.
bool exports_copies(PyObject* producer, const ArrayView& view) {
  const nb::object again = hooks.export_array(nb::handle(producer), true);
  ArrayView second;
  view_capsule(nb::getattr(again, "carrier").ptr(), second);
  return second.data != view.data;
}

std::span<const int64_t> integers_in(nb::handle object) {
  auto* array = reinterpret_cast<PyArrayObject*>(object.ptr());
  return {static_cast<const int64_t*>(PyArray_DATA(array)),
          static_cast<size_t>(PyArray_SIZE(array))};
}

// `picks` is a `Picks` of `library.py`, which the view's owner keeps alive.
void narrow_to(nb::handle picks, ArrayView& view) {
  auto taken = std::make_unique<Taken>();
  taken->whole_shape = view.shape;
  taken->picks = {nb::cast<size_t>(picks.attr("axis")), integers_in(picks.attr("indices"))};
  const auto is_in_range = [&](int64_t index) {
    return index >= 0 && index < view.shape[taken->picks.axis];
  };
  if (taken->picks.axis >= view.shape.size() ||
      !std::ranges::all_of(taken->picks.indices, is_in_range)) {
    raise(PyExc_ValueError, "the array or the indices have changed since tw.take");
  }
  if (view.strides == nullptr) {
    view.strides = taken->strides.extend(view.shape.size());
    view.stride_bytes = static_cast<int64_t>(view.dtype.itemsize);
    int64_t step = 1;
    for (size_t axis = view.shape.size(); axis-- > 0; step *= view.shape[axis])
      taken->strides[axis] = step;
  }
  view.shape = integers_in(picks.attr("shape"));
  view.taken = std::move(taken);
}

}  // namespace

void load_numpy() {
  if (_import_array() < 0) throw nb::python_error();
}

PyArray_Descr* numpy_dtype(uint8_t code) {
  if (numpy_dtypes[code] == nullptr) {
    nb::object dtype = hooks.numpy_dtype(kDtypes[code].name);
    numpy_dtypes[code] = reinterpret_cast<PyArray_Descr*>(dtype.release().ptr());
  }
  return numpy_dtypes[code];
}

const TorchApi* torch_api(bool import_it) {
  if (loaded_torch != nullptr) return loaded_torch;
  nb::object parts = hooks.torch_api(import_it);
  if (!parts.is_none()) loaded_torch = new TorchApi{{parts.release()}};
  return loaded_torch;
}

bool is_numpy_scalar(PyObject* object) { return PyArray_IsScalar(object, Generic); }

bool has_usual_array_type(PyObject* object) {
  const nb::handle type = as_object(Py_TYPE(object));
  return PyArray_CheckExact(object) ||
         (loaded_torch != nullptr &&
          (type.is(loaded_torch->tensor_type) || type.is(loaded_torch->parameter_type)));
}

bool view_quickly(PyObject* object, ArrayView& view) {
  if (PyArray_CheckExact(object)) {
    const uint8_t code = code_of(PyArray_DESCR(reinterpret_cast<PyArrayObject*>(object)));
    if (code == 0) return false;
    view.dtype = Dtype::known(code);
    view_numpy(object, view);
    return true;
  }
  const nb::handle type = as_object(Py_TYPE(object));
  return loaded_torch != nullptr && loaded_torch->exchange != nullptr &&
         (type.is(loaded_torch->tensor_type) || type.is(loaded_torch->parameter_type)) &&
         view_torch(object, view);
}

bool view_array(PyObject* object, bool for_writing, ArrayView& view) {
  if (view_quickly(object, view)) return true;
  const nb::object exported = hooks.export_array(nb::handle(object), for_writing);
  if (exported.is_none()) return false;
  const auto library = static_cast<Library>(nb::cast<int>(exported.attr("library")));
  const nb::object carrier = exported.attr("carrier");
  if (PyArray_Check(carrier.ptr())) {
    view_numpy(carrier.ptr(), view);
    const auto itemsize = PyArray_ITEMSIZE(reinterpret_cast<PyArrayObject*>(carrier.ptr()));
    const auto name = nb::cast<std::string_view>(exported.attr("dtype"));
    view.dtype = Dtype::named(name, static_cast<size_t>(itemsize));
    // So that the next one takes the quick way. For a tensor this would only import ml_dtypes.
    if (view.dtype.code != 0 && library == Library::kNumpy) numpy_dtype(view.dtype.code);
  } else {
    const bool copied = (view_capsule(carrier.ptr(), view) & dlpack::kIsCopied) != 0;
    if (for_writing && library == Library::kNumpy && std::ranges::count(view.shape, 0) == 0 &&
        (copied || exports_copies(object, view))) {
      raise(PyExc_TypeError, std::string("this ") + Py_TYPE(object)->tp_name +
                                 " exports only a copy of its memory through DLPack, so filling "
                                 "it would have no effect");
    }
  }
  view.library = library;
  view.owner = exported;
  view.on_device = !exported.attr("mirror").is_none();
  const nb::object versioned = exported.attr("versioned");
  if (!versioned.is_none() && torch_api(false) != nullptr) view.versioned = versioned;
  if (const nb::object picks = exported.attr("picks"); !picks.is_none()) narrow_to(picks, view);
  return true;
}

nb::object numpy_anchor(PyObject* owner) {
  // The only tuple among owners is an `Exported`, which keeps its carrier alive.
  PyObject* object = PyTuple_Check(owner) ? nb::getattr(owner, "carrier").ptr() : owner;
  while (object != nullptr && PyArray_Check(object)) {
    auto* array = reinterpret_cast<PyArrayObject*>(object);
    if (PyArray_CHKFLAGS(array, NPY_ARRAY_OWNDATA)) {
      return checked(PyWeakref_NewRef(object, nullptr));
    }
    object = PyArray_BASE(array);
  }
  return {};
}

Anchor anchor_of(const ArrayView& view) {
  if (view.library != Library::kTorch || !view.versioned) return {};
  PyObject* tensor = view.versioned.ptr();
  const std::optional<TorchLayout>& layout = loaded_torch->layout;
  PyObject* storage =
      layout && has_usual_array_type(tensor) ? Py_XNewRef(layout->storage_of(tensor)) : nullptr;
  if (storage == nullptr)
    storage = PyObject_Vectorcall(loaded_torch->untyped_storage.ptr(), &tensor, 1, nullptr);
  Anchor anchor{checked(storage)};
  if (layout && anchor.object.type().is(loaded_torch->storage_type)) {
    anchor.resizable = layout->resizable_flag(storage);
  }
  return anchor;
}

void bump_versions(std::span<PyObject* const> tensors) {
  const std::optional<TorchLayout>& layout = loaded_torch->layout;
  nb::object others;
  for (PyObject* tensor : tensors) {
    if (layout && has_usual_array_type(tensor) && layout->bump_version(tensor)) continue;
    if (!others) others = new_list();
    if (PyList_Append(others.ptr(), tensor) != 0) throw nb::python_error();
  }
  if (others) checked(PyObject_CallOneArg(loaded_torch->increment_version.ptr(), others.ptr()));
}

nb::object shape_of(std::span<const int64_t> shape) {
  nb::object tuple = checked(PyTuple_New(static_cast<Py_ssize_t>(shape.size())));
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    PyTuple_SET_ITEM(tuple.ptr(), axis, checked(PyLong_FromLongLong(shape[axis])).release().ptr());
  }
  return tuple;
}

nb::object name_of(const Dtype& dtype) {
  static std::array<PyObject*, kDtypes.size()> names{};
  if (dtype.code == 0) return to_str(dtype.name);
  if (names[dtype.code] == nullptr) names[dtype.code] = to_str(dtype.name).release().ptr();
  return nb::borrow(names[dtype.code]);
}

}  // namespace tw
