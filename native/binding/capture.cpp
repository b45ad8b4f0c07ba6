#include "binding/capture.hpp"

#include "binding/arrays.hpp"
#include "binding/objects.hpp"
#include "binding/scalars.hpp"
#include "binding/tree_walk.hpp"
#include "data/storage.hpp"

namespace tw {

class Capture : TreeWalk {
 public:
  Capture(Hold& hold, Access access, Value& value) : TreeWalk(access, value), hold_(hold) {}

  void tree(PyObject* root) {
    node({root});
    if (out_.size() > kMaxDescriptionBytes) {
      refuse(PyExc_ValueError, {root}, "its keys and numbers exceed 256 MiB");
    }
    // Only now, since the tree's leaves may alias each other.
    for (const std::shared_ptr<Gift>& gift : gifts_) {
      hold_.gifts_.push_back(gift);  // first, so that whatever was given can be taken back
      Gift::give(gift);
    }
  }

  nb::object opened;  // with kCombine

 private:
  void node(const Place& place) {
    count_node(place);
    ArrayView view;
    if (view_quickly(place.object, view)) return array(place, view);
    other_node(place);
  }

  [[gnu::noinline]] void other_node(const Place& place) {
    PyObject* object = place.object;
    if (const nb::object parts = flatten(object)) return registered(place, parts);
    if (PyDict_Check(object)) return dict(place);
    if (PyList_Check(object)) return sequence(place, object, NodeType::kList);
    if (PyTuple_Check(object)) return sequence(place, object, NodeType::kTuple);
    if (writes() ? empty_place(place) : plain(place)) return;
    ArrayView view;
    if (view_slowly(place, view)) return array(place, view);
    if (is_mapping(object)) return dict(place);
    refuse(PyExc_TypeError, place,
           std::string("its type is ") + Py_TYPE(object)->tp_name + why_not(place));
  }

  const char* why_not(const Place& place) const {
    if (access_ == Access::kCombine) {
      return ", but only arrays and numbers can be combined, alone or in dicts, lists, tuples and "
             "classes that were given to tw.register";
    }
    if (access_ != Access::kWrite) {
      return ", but a value is an array, bytes, str, a number or None, or a dict, list, tuple or "
             "set of these. Nothing is ever pickled: tw.register lets a class travel";
    }
    if (PyMemoryView_Check(place.object) || PyByteArray_Check(place.object)) {
      return ", but only arrays can be filled; np.frombuffer makes one of the same memory";
    }
    return ", but only arrays can be filled, alone or in dicts, lists, tuples and classes that "
           "were given to tw.register";
  }

  void enter(const Place& place) const {
    for (const Place* above = place.parent; above != nullptr; above = above->parent) {
      if (above->object == place.object)
        refuse(PyExc_ValueError, place, "the tree contains itself");
    }
    if (writes() && !hold_.arrays_) hold_.arrays_ = new_list();
  }

  void registered(const Place& place, nb::handle parts) {
    enter(place);
    put_name(out_, parts);
    note_opened(place, parts);
    node({PyTuple_GET_ITEM(parts.ptr(), 1), &place, nullptr, 0, place.depth + 1, false});
  }

  [[gnu::noinline]] void note_opened(const Place& place, nb::handle contents) {
    if (access_ != Access::kCombine) return;
    if (!opened) opened = new_dict();
    opened[checked(PyLong_FromVoidPtr(place.object))] = contents;
  }

  bool plain(const Place& place) {
    PyObject* object = place.object;
    if (is_numpy_scalar(object)) return false;  // some are subclasses of Python's
    if (put_number(out_, object) || text(place)) return true;
    if (!PyAnySet_Check(object)) return false;
    const NodeType type = PyFrozenSet_Check(object) ? NodeType::kFrozenSet : NodeType::kSet;
    sequence(place, checked(PySequence_Tuple(object)).ptr(), type);
    return true;
  }

  bool empty_place(const Place& place) {
    const bool combines = access_ == Access::kCombine;
    if (place.parent == nullptr && !combines) return false;
    if (!is_plain(place.object) && !is_numpy_scalar(place.object)) return false;
    put(out_, combines && place.object == Py_None ? NodeType::kNone : NodeType::kPlain);
    hold_.has_plain_ = true;
    return true;
  }

  bool view_slowly(const Place& place, ArrayView& view) const {
    try {
      return view_array(place.object, writes(), view);
    } catch (const nb::python_error& error) {
      PyObject* type = error.type().ptr();
      if (type != PyExc_TypeError && type != PyExc_ValueError) throw;
      refuse(type, place, nb::str(error.value()).c_str());
    }
  }

  // `object` is a list or tuple of the items at `place`. This loop and a dict's have the way of a
  // usual array inlined, since a tree may have hundreds that cost less to move than to describe.
  [[gnu::flatten]] void sequence(const Place& place, PyObject* object, NodeType type) {
    enter(place);
    const Py_ssize_t count = PySequence_Fast_GET_SIZE(object);
    put(out_, type);
    put_count(out_, static_cast<uint64_t>(count));
    for (Py_ssize_t index = 0; index < count; ++index) {
      if (PySequence_Fast_GET_SIZE(object) != count) changed(place);
      const nb::object item = nb::borrow(PySequence_Fast_GET_ITEM(object, index));
      node({item.ptr(), &place, nullptr, index, place.depth + 1});
    }
  }

  [[gnu::flatten]] void dict(const Place& place) {
    enter(place);
    // A subclass such as OrderedDict may keep an order of its own.
    const nb::object plain =
        PyDict_CheckExact(place.object)
            ? nb::borrow(place.object)
            : checked(PyObject_CallOneArg(as_object(&PyDict_Type), place.object));
    if (plain.ptr() != place.object) note_opened(place, plain);
    if (writes() && !PyDict_Check(place.object)) check_holds_its_arrays(place, plain);
    Py_ssize_t left = PyDict_GET_SIZE(plain.ptr());
    put(out_, NodeType::kDict);
    put_count(out_, static_cast<uint64_t>(left));
    PyObject* name = nullptr;
    PyObject* item = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(plain.ptr(), &at, &name, &item) != 0; --left) {
      const nb::object held_name = nb::borrow(name);
      const nb::object held_item = nb::borrow(item);
      Place entry{item, &place, name, 0, place.depth + 1};
      const Py_ssize_t key_offset = std::ssize(out_);
      key(name, entry);
      entry.index = key_offset;
      node(entry);
    }
    if (left != 0) changed(place);
  }

  // A lazy mapping makes an array at each lookup, and writing to that would change nothing.
  [[gnu::noinline]] void check_holds_its_arrays(const Place& place, nb::handle plain) const {
    const nb::object entries = checked(PyDict_Items(plain.ptr()));
    for (const nb::handle entry : nb::borrow<nb::list>(entries)) {
      const nb::object key = entry[0];
      const nb::object first = entry[1];
      const nb::object second = checked(PyObject_GetItem(place.object, key.ptr()));
      if (first.is(second) || address_of(first).equal(address_of(second))) continue;
      refuse(PyExc_ValueError, place,
             "this mapping makes a new array whenever " + repr_of(key.ptr()) +
                 " is looked up, so it cannot be changed in place; pass dict() of it");
    }
  }

  // None if it is no tensor or NumPy array.
  static nb::object address_of(nb::handle object) {
    if (nb::hasattr(object, "data_ptr")) return object.attr("data_ptr")();
    return nb::hasattr(object, "ctypes") ? object.attr("ctypes").attr("data") : nb::none();
  }

  [[noreturn, gnu::noinline]] void changed(const Place& place) const {
    refuse(PyExc_ValueError, place, "it changed size during the call");
  }

  bool text(const Place& place) {
    PyObject* object = place.object;
    NodeType type = PyUnicode_Check(object) ? NodeType::kStr : NodeType::kBytes;
    if (type == NodeType::kBytes && !PyBytes_Check(object) && !PyMemoryView_Check(object)) {
      if (!PyByteArray_Check(object)) return false;
      type = NodeType::kByteArray;
    }
    nb::object owner;
    const ByteView bytes = bytes_in(object, owner);
    put(out_, type);
    put_count(out_, bytes.size());
    check_size(place, bytes.size());
    value_.layout.add(const_cast<char*>(bytes.data()), bytes.size());
    keep(owner);
    return true;
  }

  void keep(nb::object& owner) {
    hold_.leaves_.push_back(owner.ptr());
    owner.release();
  }

  void anchor(const ArrayView& view) {
    Anchor anchor = anchor_of(view);
    if (anchor.object) keep(anchor.object);
    if (anchor.resizable == nullptr) return;
    // Room is made first, so that nothing can fail once the storage is locked.
    hold_.locked_.push_back(nullptr);
    hold_.locked_.pop_back();
    if (forbid_resizing(anchor.resizable)) hold_.locked_.push_back(anchor.resizable);
  }

  void check_size(const Place& place, size_t nbytes) const {
    if (nbytes > kMaxPayloadBytes - value_.layout.nbytes()) [[unlikely]] {
      refuse(PyExc_ValueError, place, "a message is limited to 1 TiB");
    }
  }

  void array(const Place& place, ArrayView& view) {
    anchor(view);  // first, since what follows may run Python
    if (view.shape.size() > kMaxDimensions ||
        (view.taken && view.taken->whole_shape.size() > kMaxDimensions)) {
      refuse(PyExc_ValueError, place, "an array is limited to 64 dimensions");
    }
    size_t nbytes = view.dtype.itemsize;
    for (const int64_t extent : view.shape) {
      if (__builtin_mul_overflow(nbytes, static_cast<size_t>(extent), &nbytes)) nbytes = SIZE_MAX;
    }
    check_size(place, nbytes);
    if (view.strides == nullptr || nbytes == 0) {
      value_.layout.add(view.data, nbytes);
    } else {
      add_strided(place, view, nbytes);
    }
    if (writes() && !view.writable) refuse(PyExc_ValueError, place, "the array is read-only");
    put_array(out_, view.library, view.dtype, view.shape);
    if (view.on_device && nbytes > 0) [[unlikely]] {
      note_on_device(view, value_.layout.nbytes() - nbytes);
    } else if ((Gift::any() || access_ == Access::kGiveAway) && nbytes > 0) {
      check_gifts(place, view);
    }
    if (Pages::any() && nbytes >= Storage::kLargeLeafBytes) note_shared();
    keep(view.owner);
    if (writes() && view.versioned) hold_.written_.push_back(view.versioned.ptr());
    if (writes() && place.parent != nullptr) {
      if (PyList_Append(hold_.arrays_.ptr(), place.object) != 0) throw nb::python_error();
    }
  }

  [[gnu::noinline]] void note_on_device(const ArrayView& view, size_t offset) {
    if (!hold_.on_device_) hold_.on_device_ = std::make_unique<Hold::OnDevice>();
    Hold::OnDevice& leaves = *hold_.on_device_;
    (writes() ? leaves.targets : leaves.sources)
        .append(new_tuple(nb::getattr(view.owner, "mirror"), offset));
  }

  [[gnu::noinline]] void add_strided(const Place& place, const ArrayView& view, size_t nbytes) {
    std::array<int64_t, kMaxDimensions> steps;
    const std::span<const int64_t> shape = view.taken ? view.taken->whole_shape : view.shape;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      steps[axis] = view.strides[axis] * view.stride_bytes;
    }
    const Strides strides(shape, steps, view.dtype.itemsize,
                          view.taken ? view.taken->picks : Picks{});
    if (strides.contiguous()) return value_.layout.add(view.data, nbytes);
    if (writes() && strides.may_overlap_itself()) {
      refuse(PyExc_ValueError, place,
             std::string("the array is broadcast or expanded, so its elements overlap in memory") +
                 (view.writable ? "" : ", and it is read-only"));
    }
    value_.layout.add(view.data, nbytes, strides);
  }

  [[gnu::noinline]] void check_gifts(const Place& place, const ArrayView& view) {
    Footprint footprint(view);
    if (Gift::overlaps_any(footprint) &&
        (!view.taken || std::ranges::any_of(Footprint::exactly(view), Gift::overlaps_any))) {
      refuse(PyExc_ValueError, place, "this memory was given away by a send with copy=False");
    }
    if (access_ != Access::kGiveAway || view.taken) return;
    gifts_.push_back(std::make_shared<Gift>(place.object, std::move(footprint)));
  }

  [[gnu::noinline]] void note_shared() {
    const size_t index = value_.layout.regions().size() - 1;
    const Region& region = value_.layout.regions()[index];
    if (region.strides != nullptr) return;
    const std::shared_ptr<Pages> pages = Pages::containing(region.data);
    if (pages && pages->fd() >= 0) value_.shared.push_back({.region = index, .pages = pages});
  }

  Hold& hold_;
  std::vector<std::shared_ptr<Gift>> gifts_;
};

[[gnu::hot]] bool capture_plain_array(PyObject* object, Value& value) {
  ArrayView view;
  if (Gift::any() || !view_quickly(object, view) || view.strides != nullptr ||
      view.shape.size() > kMaxDimensions) {
    return false;
  }
  size_t nbytes = view.dtype.itemsize;
  for (const int64_t extent : view.shape) nbytes *= static_cast<size_t>(extent);
  value.layout.add(view.data, nbytes);
  put_array(value.description, view.library, view.dtype, view.shape);
  return true;
}

void Hold::capture(PyObject* object, Access access, Value& value) {
  Capture(*this, access, value).tree(object);
}

nb::object Hold::capture_to_combine(PyObject* object, Value& value) {
  Capture capture(*this, Access::kCombine, value);
  capture.tree(object);
  return std::move(capture.opened);
}

void Hold::anchor_numpy_arrays() {
  for (size_t index = leaves_.size(); index-- > 0;) {
    if (nb::object anchor = numpy_anchor(leaves_[index])) {
      leaves_.push_back(anchor.ptr());
      anchor.release();
    }
  }
}

void Hold::confirm_slowly() {
  gifts_.clear();
  if (written_.empty()) return;
  const std::span<PyObject* const> tensors = written_;
  written_.clear();  // they stay in its memory
  bump_versions(tensors);
}

// Gifts are shared with their registry, and refer to their arrays only weakly.
int Hold::traverse(visitproc visit, void* arg) const {
  for (PyObject* leaf : leaves_) Py_VISIT(leaf);
  Py_VISIT(arrays_.ptr());
  if (on_device_) {
    Py_VISIT(on_device_->sources.ptr());
    Py_VISIT(on_device_->targets.ptr());
  }
  return 0;
}

void Hold::leave_device() {
  const std::unique_ptr<OnDevice> leaves = std::move(on_device_);
  if (leaves->staging && leaves->staging->stage == Staging::Stage::kNew) {
    leaves->staging->enter(Staging::Stage::kOver);  // the call failed before it started
  }
}

void Hold::take_gifts_back() {
  for (const std::shared_ptr<Gift>& gift : gifts_) gift->take_back();
  gifts_.clear();
}

}  // namespace tw
