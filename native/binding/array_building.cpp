// Making the array that a receive returns.
#include "binding/arrays.hpp"
#include "binding/hooks.hpp"
#include "binding/numpy.hpp"
#include "data/recycler.hpp"
#include "data/storage.hpp"

namespace tw {
namespace {

using Fill = std::function<void(char*)>;

constexpr const char* kMemoryCapsule = "tensorwire.memory";

nb::object capsule_of(std::shared_ptr<Memory> memory) {
  auto held = std::make_unique<std::shared_ptr<Memory>>(std::move(memory));
  nb::object capsule = checked(PyCapsule_New(held.get(), kMemoryCapsule, [](PyObject* self) {
    delete static_cast<std::shared_ptr<Memory>*>(PyCapsule_GetPointer(self, kMemoryCapsule));
  }));
  (void)held.release();  // NOLINT(bugprone-unused-return-value): the capsule has it now
  return capsule;
}

nb::object build_numpy(uint8_t code, std::span<const int64_t> shape, std::shared_ptr<Memory> memory,
                       char* data, const Fill& fill) {
  PyArray_Descr* dtype = numpy_dtype(code);
  Py_INCREF(dtype);
  nb::object object = checked(PyArray_NewFromDescr(
      &PyArray_Type, dtype, static_cast<int>(shape.size()), shape.data(), nullptr,
      memory ? data : nullptr, memory ? NPY_ARRAY_CARRAY : 0, nullptr));
  auto* array = reinterpret_cast<PyArrayObject*>(object.ptr());
  if (!memory) {
    fill(PyArray_BYTES(array));
  } else if (PyArray_SetBaseObject(array, capsule_of(std::move(memory)).release().ptr()) != 0) {
    throw nb::python_error();
  }
  return object;
}

nb::object build_bytes(size_t nbytes, std::shared_ptr<Memory> memory, char* data,
                       const Fill& fill) {
  const auto extent = static_cast<int64_t>(nbytes);
  return build_numpy(kUint8.code, {&extent, 1}, std::move(memory), data, fill);
}

// What a tensor holds on to. Torch may delete it on any thread, without the GIL.
struct TensorMemory {
  static constexpr std::align_val_t kAlignment{64};

  dlpack::Managed managed{.version = {1, 0}, .context = this, .deleter = destroy};
  SmallVector<int64_t, 6> shape;
  SmallVector<int64_t, 6> strides;
  std::shared_ptr<Memory> large;
  void* small = nullptr;
  std::unique_ptr<TensorMemory>* keeper = nullptr;  // until torch is known to have taken it

  ~TensorMemory() { operator delete(small, kAlignment); }

  static void destroy(dlpack::Managed* managed) {
    auto* self = static_cast<TensorMemory*>(managed->context);
    if (self->keeper != nullptr) return self->keeper->reset();
    delete self;
  }
};

nb::object build_torch(const dlpack::ExchangeApi& torch, const Node& node,
                       std::shared_ptr<Memory> memory, char* data, const Fill& fill) {
  auto held = std::make_unique<TensorMemory>();
  if (!memory) {
    held->small = operator new(node.nbytes, TensorMemory::kAlignment);
    data = static_cast<char*>(held->small);
    fill(data);
  }
  held->large = std::move(memory);
  held->shape = node.shape;
  held->strides = node.shape;
  uint64_t stride = 1;
  for (size_t axis = node.shape.size(); axis-- > 0;) {
    held->strides[axis] = static_cast<int64_t>(stride);
    stride *= std::max<uint64_t>(node.shape[axis], 1);
  }
  held->managed.tensor = {.data = data,
                          .device = {nb::device::cpu::value, 0},
                          .ndim = static_cast<int32_t>(node.shape.size()),
                          .dtype = {kDtypes[node.dtype.code].dlpack_code,
                                    static_cast<uint8_t>(node.dtype.itemsize * 8), 1},
                          .shape = held->shape.data(),
                          .strides = held->strides.data()};
  void* tensor = nullptr;
  // When it fails, torch calls the deleter or not, depending on how far it got.
  held->keeper = &held;
  if (torch.import_managed(&held->managed, &tensor) != 0) throw nb::python_error();
  held.release()->keeper = nullptr;
  return nb::steal(as_object(tensor));
}

}  // namespace

nb::object build_array(const Node& node, std::shared_ptr<Memory> memory, char* data,
                       const Fill& fill, nb::handle placement) {
  const bool is_plain = node.dtype.code != 0 && !placement;
  if (is_plain && node.library == Library::kNumpy) {
    return build_numpy(node.dtype.code, node.shape, std::move(memory), data, fill);
  }
  if (is_plain && node.library == Library::kTorch) {
    const TorchApi* torch = torch_api(true);
    if (torch != nullptr && torch->exchange != nullptr) {
      return build_torch(*torch->exchange, node, std::move(memory), data, fill);
    }
  }
  const nb::object raw = build_bytes(node.nbytes, std::move(memory), data, fill);
  return hooks.build(raw, static_cast<int>(node.library), name_of(node.dtype), shape_of(node.shape),
                     placement ? placement : nb::none());
}

nb::object recycled_array(size_t nbytes) {
  if (nbytes > kMaxPayloadBytes) raise(PyExc_ValueError, "a message is limited to 1 TiB");
  if (nbytes < Storage::kLargeLeafBytes) return build_bytes(nbytes, nullptr, nullptr, [](char*) {});
  const std::shared_ptr<Memory> memory = Recycler::instance().allocate(nbytes);
  return build_bytes(nbytes, memory, memory->data(), {});
}

}  // namespace tw
