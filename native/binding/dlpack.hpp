// The part of the DLPack 1.x ABI that we use, so that torch need not be linked.
#pragma once

#include <nanobind/ndarray.h>

namespace tw::dlpack {

using Tensor = nanobind::dlpack::dltensor;  // its strides are in elements; null means C order

struct Version {
  uint32_t major;
  uint32_t minor;
};

struct Managed {
  Version version;
  void* context;
  void (*deleter)(Managed*);
  uint64_t flags = 0;
  Tensor tensor{};
};

inline constexpr uint64_t kReadOnly = 1;
inline constexpr uint64_t kIsCopied = 2;

struct LegacyManaged {
  Tensor tensor;
  void* context;
  void (*deleter)(LegacyManaged*);
};

// Each function returns 0, or sets a Python exception.
struct ExchangeApi {
  Version version;
  void* previous;
  void* allocate;
  void* export_managed;
  int (*import_managed)(Managed* managed, void** object);
  int (*borrow)(void* object, Tensor* tensor);
};

// Null unless the object is a capsule with a version that we can use.
inline const ExchangeApi* exchange_in(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, "dlpack_exchange_api") == 0) return nullptr;
  auto* api = static_cast<ExchangeApi*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  return api->version.major == 1 && api->borrow != nullptr ? api : nullptr;
}

}  // namespace tw::dlpack
