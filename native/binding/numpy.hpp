// NumPy's C API, whose table `load_numpy` fills.
#pragma once

#include <optional>

#include "binding/python.hpp"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL tensorwire_numpy_api
#ifndef TENSORWIRE_LOADS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "binding/dlpack.hpp"
#include "binding/torch_storage.hpp"
#include "data/dtypes.hpp"

namespace tw {

// NumPy's dtype for a known code, kept for ever.
PyArray_Descr* numpy_dtype(uint8_t code);

// Read from the `TorchApi` of `libraries/torch.py`.
struct TorchApi {
  PyObject* tensor_type;
  PyObject* parameter_type;
  PyObject* storage_type;
  PyObject* increment_version;
  PyObject* untyped_storage;
  const dlpack::ExchangeApi* exchange;  // null in older versions
  PyObject* int8;
  PyObject* uint8;
  PyObject* dtype_attribute;
  std::optional<TorchLayout> layout;  // without it, every tensor goes through Python
};

// Null if torch is not imported yet, or with `import_it` if it is not installed.
const TorchApi* torch_api(bool import_it);

}  // namespace tw
