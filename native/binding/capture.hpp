// Turning a Python value into a description and a layout, without copying its leaves.
#pragma once

#include "binding/gifts.hpp"
#include "binding/python.hpp"
#include "binding/torch_storage.hpp"
#include "data/value.hpp"
#include "protocol/staging.hpp"

namespace tw {

// kCombine is as kWrite, but None is not a plain leaf, and a plain leaf may be the whole value.
enum class Access : uint8_t { kRead, kWrite, kCombine, kGiveAway };

// The usual value, which needs no `Hold` while the GIL is held: one contiguous array of a common
// kind. False, with `value` untouched, for any other.
bool capture_plain_array(PyObject* object, Value& value);

// Keeps the memory of a captured value's leaves in place while an operation uses it, even if they
// are given other memory meanwhile. Resizing them raises.
class Hold {
 public:
  // The leaves that are on a device, each as (its `Mirror`, its offset in the payload).
  struct OnDevice {
    nb::list sources = new_list();
    nb::list targets = new_list();
    std::shared_ptr<Staging> staging;
  };

  ~Hold() { release(); }

  // Raises TypeError or ValueError, naming the path to what cannot travel. May be called again,
  // for another value of the same operation.
  void capture(PyObject* object, Access access, Value& value);

  // Returns the `Opened` of `trees/refilling.py`, or null if it would be empty.
  nb::object capture_to_combine(PyObject* object, Value& value);

  // For an operation that goes on while its caller does. Small blocking calls would feel the cost.
  void anchor_numpy_arrays();

  // Of a tree that is to be filled: the list of its arrays. Null for a single array.
  nb::handle arrays() const { return arrays_; }
  // Whether that tree also has plain leaves, which cannot be filled.
  bool has_plain() const { return has_plain_; }

  // Null if all leaves are in host memory.
  OnDevice* on_device() const { return on_device_.get(); }

  // What is captured so far is written without autograd's knowledge.
  void keep_versions() { written_.clear(); }
  // The operation had its effect: written tensors get a new version, and gifts are gone.
  void confirm() {
    if (!written_.empty() || !gifts_.empty()) confirm_slowly();
  }
  // Drops the leaves, and takes back gifts that were not confirmed.
  void release() {
    // First, since dropping a tensor lets in other threads, which may have seen the call end.
    while (!locked_.empty()) allow_resizing(locked_.pop_back());
    if (!gifts_.empty()) take_gifts_back();
    if (on_device_) leave_device();
    written_.clear();
    arrays_.reset();
    while (!leaves_.empty()) Py_DECREF(leaves_.pop_back());
  }
  // For memory that a peer may still write to.
  void keep_for_ever() {
    leaves_.clear();
    locked_.clear();
  }

  // For the garbage collector: visits each strong reference that this owns.
  int traverse(visitproc visit, void* arg) const;

 private:
  friend class Capture;

  void confirm_slowly();
  void take_gifts_back();
  void leave_device();

  SmallVector<PyObject*, 2> leaves_;   // strong references
  SmallVector<PyObject*, 1> written_;  // kept alive by the leaves
  SmallVector<bool*, 1> locked_;       // flags of storages that are among the leaves
  std::vector<std::shared_ptr<Gift>> gifts_;
  std::unique_ptr<OnDevice> on_device_;
  nb::object arrays_;
  bool has_plain_ = false;
};

}  // namespace tw
