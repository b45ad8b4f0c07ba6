// Finding an array's memory, dtype and shape.
#define TENSORWIRE_LOADS_NUMPY
#include <nanobind/stl/string_view.h>

#include "binding/arrays.hpp"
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
  for (size_t code = 1; code < kDtypes.size() && tensor.dtype_lanes == 1; ++code) {
    const KnownDtype& known = kDtypes[code];
    if (known.dlpack_code == tensor.dtype_code && known.itemsize * 8 == tensor.dtype_bits) {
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
  if (code == 0 || tensor.device_type != dlpack::kCpu || !has_memory) return false;
  view.data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  view.dtype = Dtype::known(code);
  view.strides = is_plainly_contiguous(tensor) ? nullptr : tensor.strides;
  view.stride_bytes = kDtypes[code].itemsize;
  return true;
}

bool is_true_of(PyObject* method, PyObject* tensor) {
  return checked(PyObject_Vectorcall(method, &tensor, 1, nullptr)).is(Py_True);
}

// DLPack calls torch's integers of 1 to 7 bits int8 and uint8.
bool is_narrow_integer(PyObject* object, const dlpack::Tensor& tensor) {
  constexpr uint8_t kUnsigned = 1;
  if (tensor.dtype_bits != 8 || tensor.dtype_code > kUnsigned) return false;
  const nb::object dtype = checked(PyObject_GetAttr(object, loaded_torch->dtype_attribute));
  return !dtype.is(loaded_torch->uint8) && !dtype.is(loaded_torch->int8);
}

// Once its storage is resized to nothing, as FSDP does, a view's address is just its offset.
bool has_lost_storage(PyObject* object, const ArrayView& view) {
  constexpr uintptr_t kLargestOffset = uintptr_t{1} << 38;  // most memory is mapped above it
  const auto address = reinterpret_cast<uintptr_t>(view.data);
  if (address >= kLargestOffset) [[likely]] {
    return false;
  }
  const nb::object offset =
      checked(PyObject_Vectorcall(loaded_torch->storage_offset, &object, 1, nullptr));
  return address == nb::cast<uintptr_t>(offset) * view.dtype.itemsize;
}

bool view_torch(PyObject* object, ArrayView& view) {
  dlpack::Tensor tensor{};
  if (loaded_torch->exchange->borrow(object, &tensor) != 0) {
    PyErr_Clear();  // Python says why, in our words
    return false;
  }
  // DLPack ignores that a tensor is a lazily conjugated or negated view.
  constexpr uint8_t kComplex = 5;
  if (!view_dlpack(tensor, view) || is_true_of(loaded_torch->is_neg, object) ||
      (tensor.dtype_code == kComplex && is_true_of(loaded_torch->is_conj, object)) ||
      is_narrow_integer(object, tensor) || has_lost_storage(object, view)) {
    return false;
  }
  view.library = Library::kTorch;
  view.owner = view.versioned = nb::borrow(object);
  return true;
}

// The capsule stays unconsumed, so dropping it releases the array.
void view_capsule(PyObject* capsule, ArrayView& view) {
  const dlpack::Tensor* tensor = nullptr;
  if (PyCapsule_IsValid(capsule, "dltensor_versioned") != 0) {
    auto* managed =
        static_cast<dlpack::Managed*>(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
    if (managed->version.major == 1) tensor = &managed->tensor;
    view.writable = (managed->flags & dlpack::kReadOnly) == 0;
  } else if (PyCapsule_IsValid(capsule, "dltensor") != 0) {
    tensor =
        &static_cast<dlpack::LegacyManaged*>(PyCapsule_GetPointer(capsule, "dltensor"))->tensor;
  }
  if (tensor == nullptr || !view_dlpack(*tensor, view)) {
    raise(PyExc_TypeError, "this DLPack array is not in host memory, or has an unknown dtype");
  }
}

}  // namespace

void load_numpy() {
  if (_import_array() < 0) throw nb::python_error();
}

PyArray_Descr* numpy_dtype(uint8_t code) {
  if (numpy_dtypes[code] == nullptr) {
    nb::object dtype = from_python(kArraysModule, "numpy_dtype")(kDtypes[code].name);
    numpy_dtypes[code] = reinterpret_cast<PyArray_Descr*>(dtype.release().ptr());
  }
  return numpy_dtypes[code];
}

const TorchApi* torch_api(bool import_it) {
  if (loaded_torch != nullptr) return loaded_torch;
  nb::object parts = from_python(kArraysModule, "torch_api")(import_it);
  if (parts.is_none()) return nullptr;
  PyObject* kept = parts.release().ptr();
  const auto part = [&](Py_ssize_t index) { return PyTuple_GET_ITEM(kept, index); };
  const dlpack::ExchangeApi* exchange = nullptr;
  if (PyCapsule_IsValid(part(5), "dlpack_exchange_api") != 0) {
    exchange =
        static_cast<dlpack::ExchangeApi*>(PyCapsule_GetPointer(part(5), "dlpack_exchange_api"));
    if (exchange->version.major != 1 || exchange->borrow == nullptr) exchange = nullptr;
  }
  loaded_torch = new TorchApi{part(0),  part(1), part(2), part(3), part(4),
                              exchange, part(6), part(7), part(8), part(9)};
  return loaded_torch;
}

bool is_numpy_scalar(PyObject* object) { return PyArray_IsScalar(object, Generic); }

bool view_quickly(PyObject* object, ArrayView& view) {
  if (PyArray_CheckExact(object)) {
    const uint8_t code = code_of(PyArray_DESCR(reinterpret_cast<PyArrayObject*>(object)));
    if (code == 0) return false;
    view.dtype = Dtype::known(code);
    view_numpy(object, view);
    return true;
  }
  const PyObject* type = as_object(Py_TYPE(object));
  return loaded_torch != nullptr && loaded_torch->exchange != nullptr &&
         (type == loaded_torch->tensor_type || type == loaded_torch->parameter_type) &&
         view_torch(object, view);
}

bool view_array(PyObject* object, bool for_writing, ArrayView& view) {
  if (view_quickly(object, view)) return true;
  const nb::object exported = from_python(kArraysModule, "export")(nb::handle(object), for_writing);
  if (exported.is_none()) return false;
  const nb::object carrier = exported[0];
  if (PyArray_Check(carrier.ptr())) {
    view_numpy(carrier.ptr(), view);
    const auto itemsize = PyArray_ITEMSIZE(reinterpret_cast<PyArrayObject*>(carrier.ptr()));
    view.dtype =
        Dtype::named(nb::cast<std::string_view>(exported[2]), static_cast<size_t>(itemsize));
    if (view.dtype.code != 0) numpy_dtype(view.dtype.code);  // the next one takes the quick way
  } else {
    view_capsule(carrier.ptr(), view);
  }
  view.library = static_cast<Library>(nb::cast<int>(exported[1]));
  view.owner = exported;
  if (!exported[3].is_none() && torch_api(false) != nullptr) view.versioned = exported[3];
  return true;
}

void bump_version(PyObject* tensor) {
  const nb::object tensors = checked(PyTuple_Pack(1, tensor));
  checked(PyObject_CallOneArg(loaded_torch->increment_version, tensors.ptr()));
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
