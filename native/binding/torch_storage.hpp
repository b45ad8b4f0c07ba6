// The storage behind a torch tensor. Torch is not linked, and asking it through Python would add a
// third to a small send, so its fields are read where `torch_layout.py` has found them.
// The GIL guards all of this.
#pragma once

#include <atomic>
#include <optional>

#include "binding/hooks.hpp"

namespace tw {

// A `torch_layout.Offsets`. All but `lazy_keys` are byte offsets.
struct TorchLayout : HookTable {
  size_t tensor_impl = number("tensor_impl");        // in a tensor's Python object
  size_t tensor_storage = number("tensor_storage");  // in a TensorImpl
  size_t tensor_keys = number("tensor_keys");        // likewise: its dispatch keys
  size_t storage_impl = number("storage_impl");      // in a storage's Python object
  size_t data = number("data");                      // these three are in a StorageImpl
  size_t nbytes = number("nbytes");
  size_t resizable = number("resizable");
  uint64_t lazy_keys = number("lazy_keys");
  // These are 0 where they were not found.
  size_t storage_object = number("storage_object");    // in a StorageImpl
  size_t version_counter = number("version_counter");  // in a TensorImpl
  size_t version = number("version");                  // in that counter

  static std::optional<TorchLayout> from(nb::handle offsets) {
    return offsets.is_none() ? std::nullopt : std::optional(TorchLayout{{offsets}});
  }

  // Whether it is a lazily conjugated or negated view, which DLPack ignores.
  bool is_lazy(PyObject* tensor) const {
    return (field<uint64_t>(field<char*>(tensor, tensor_impl), tensor_keys) & lazy_keys) != 0;
  }

  // False if the storage was shrunk or freed, as FSDP does, since the tensor was made.
  bool storage_covers(PyObject* tensor, const char* first, size_t extent) const {
    const char* storage = field<char*>(field<char*>(tensor, tensor_impl), tensor_storage);
    if (storage == nullptr) return false;
    const auto start = field<uintptr_t>(storage, data);
    const auto room = field<int64_t>(storage, nbytes);
    const uintptr_t offset = reinterpret_cast<uintptr_t>(first) - start;
    return start != 0 && room > 0 && offset <= static_cast<size_t>(room) &&
           extent <= static_cast<size_t>(room) - offset;
  }

  // What `untyped_storage()` would return, borrowed. Null if that has to be made, or is not known.
  PyObject* storage_of(PyObject* tensor) const {
    const char* storage = field<char*>(field<char*>(tensor, tensor_impl), tensor_storage);
    if (storage_object == 0 || storage == nullptr) return nullptr;
    return field<PyObject*>(storage, storage_object);
  }

  // False if torch has to do it.
  bool bump_version(PyObject* tensor) const {
    if (version_counter == 0) return false;
    // An inference tensor has no counter.
    if (char* counter = field<char*>(field<char*>(tensor, tensor_impl), version_counter)) {
      reinterpret_cast<std::atomic<uint32_t>*>(counter + version)->fetch_add(1);
    }
    return true;
  }

  bool* resizable_flag(PyObject* storage) const {
    return reinterpret_cast<bool*>(field<char*>(storage, storage_impl) + resizable);
  }

 private:
  size_t number(const char* name) const { return nb::cast<size_t>(take(name)); }
  template <class T>
  static T field(const void* object, size_t offset) {
    return *reinterpret_cast<const T*>(static_cast<const char*>(object) + offset);
  }
};

// Makes torch refuse to resize a storage, which would free its memory, until every `forbid` has had
// its `allow`. False if the storage cannot be resized anyway, and needs no `allow`.
bool forbid_resizing(bool* resizable);
void allow_resizing(bool* resizable);

}  // namespace tw
