// The part of the DLPack 1.x ABI that we use, so that torch need not be linked.
#pragma once

#include <cstdint>

namespace tw::dlpack {

inline constexpr int32_t kCpu = 1;
inline constexpr int32_t kCudaHost = 3;  // these two are pinned host memory
inline constexpr int32_t kRocmHost = 11;

struct Version {
  uint32_t major;
  uint32_t minor;
};

struct Tensor {
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t ndim;
  uint8_t dtype_code;
  uint8_t dtype_bits;
  uint16_t dtype_lanes;
  int64_t* shape;
  int64_t* strides;  // in elements; null means C order
  uint64_t byte_offset;
};

struct Managed {
  Version version;
  void* context;
  void (*deleter)(Managed*);
  uint64_t flags;
  Tensor tensor;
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

}  // namespace tw::dlpack
