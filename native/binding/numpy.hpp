// NumPy's C API, whose table `load_numpy` fills.
#pragma once

#include "binding/python.hpp"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL tensorwire_numpy_api
#ifndef TENSORWIRE_LOADS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "binding/dlpack.hpp"
#include "binding/torch_storage.hpp"

namespace tw {

// NumPy's dtype for a known code, kept for ever.
PyArray_Descr* numpy_dtype(uint8_t code);

// The `TorchApi` of `libraries/torch.py`.
struct TorchApi : HookTable {
  nb::handle tensor_type = take("tensor_type");
  nb::handle parameter_type = take("parameter_type");
  nb::handle storage_type = take("storage_type");
  nb::handle increment_version = take("increment_version");
  nb::handle untyped_storage = take("untyped_storage");
  nb::handle int8 = take("int8");
  nb::handle uint8 = take("uint8");
  nb::handle dtype_attribute = checked(PyUnicode_InternFromString("dtype")).release();
  // Older versions lack the first. Without both, every tensor goes through Python.
  const dlpack::ExchangeApi* exchange = dlpack::exchange_in(take("exchange").ptr());
  std::optional<TorchLayout> layout = TorchLayout::from(take("layout"));
};

// Null if torch is not imported yet, or with `import_it` if it is not installed.
const TorchApi* torch_api(bool import_it);

}  // namespace tw
