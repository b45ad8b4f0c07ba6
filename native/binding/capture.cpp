#include "binding/capture.hpp"

#include "binding/arrays.hpp"
#include "binding/decode.hpp"
#include "data/storage.hpp"

namespace tw {

class Capture {
 public:
  // A place in the tree, linked to its parent through the C++ stack.
  struct Place {
    PyObject* object;
    const Place* parent = nullptr;
    PyObject* key = nullptr;
    Py_ssize_t index = 0;  // with a key, where that is in the description, once it is whole
    size_t depth = 0;
  };

  Capture(Hold& hold, Access access, Value& value)
      : hold_(hold), access_(access), value_(value), out_(value.description) {}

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

 private:
  void node(const Place& place) {
    count_node(place);
    ArrayView view;
    if (view_quickly(place.object, view)) return array(place, view);
    other_node(place);
  }

  void other_node(const Place& place) {
    PyObject* object = place.object;
    if (PyDict_Check(object) || PyList_Check(object) || PyTuple_Check(object)) {
      for (const Place* above = place.parent; above != nullptr; above = above->parent) {
        if (above->object == object) refuse(PyExc_ValueError, place, "the tree contains itself");
      }
      return PyDict_Check(object) ? dict(place) : sequence(place);
    }
    // Some NumPy scalars are subclasses of Python's.
    if (access_ != Access::kWrite && !is_numpy_scalar(object) && (number(object) || text(place))) {
      return;
    }
    ArrayView view;
    if (view_slowly(place, view)) return array(place, view);
    refuse(PyExc_TypeError, place,
           std::string("its type is ") + Py_TYPE(object)->tp_name +
               (access_ == Access::kWrite
                    ? ", but only arrays, and dicts, lists and tuples of them, can be filled"
                    : ", but a value is an array, bytes, str, int, float, bool or None, or a dict, "
                      "list or tuple of these (nothing is ever pickled)"));
  }

  bool view_slowly(const Place& place, ArrayView& view) const {
    try {
      return view_array(place.object, access_ == Access::kWrite, view);
    } catch (const nb::python_error& error) {
      PyObject* type = error.type().ptr();
      if (type != PyExc_TypeError && type != PyExc_ValueError) throw;
      refuse(type, place, nb::str(error.value()).c_str());
    }
  }

  [[noreturn]] void refuse(PyObject* type, const Place& place, const std::string& reason) const {
    constexpr size_t kStepsShown = 16;
    std::string path;
    nb::list keys = new_list();
    for (const Place* step = &place; step->parent != nullptr; step = step->parent) {
      if (step->depth > kStepsShown) {
        path = "...";
      } else {
        path.insert(0, "[" + (step->key ? repr_of(step->key) : std::to_string(step->index)) + "]");
      }
      // From the description, since a key of the user's own class might not survive pickling.
      if (step->key == nullptr) {
        keys.append(to_python(step->index));
      } else if (step->index > 0) {
        keys.append(decode_key(view(out_).substr(static_cast<size_t>(step->index))));
      }
    }
    keys.reverse();
    const char* action =
        access_ == Access::kWrite ? "cannot receive into out" : "cannot send value";
    const nb::object error = nb::handle(type)(to_str(action + path + ": " + reason));
    error.attr("path") = checked(PyList_AsTuple(keys.ptr()));
    error.attr("reason") = to_str(reason);
    raise(error);
  }

  void count_node(const Place& place) {
    if (++nodes_ <= kMaxNodes && place.depth <= kMaxDepth && out_.size() <= kMaxDescriptionBytes &&
        value_.layout.regions().size() < kMaxLeaves) [[likely]] {
      return;
    }
    refuse(PyExc_ValueError, place,
           place.depth > kMaxDepth
               ? "the tree is nested more than " + std::to_string(kMaxDepth) + " deep"
               : "the tree is too large: the limits are " + std::to_string(kMaxLeaves) +
                     " arrays and strings, " + std::to_string(kMaxNodes) + " items in all, and " +
                     std::to_string(kMaxDescriptionBytes >> 20) + " MiB of keys and numbers");
  }

  void sequence(const Place& place) {
    PyObject* object = place.object;
    const Py_ssize_t count = PySequence_Fast_GET_SIZE(object);
    put(out_, PyList_Check(object) ? NodeType::kList : NodeType::kTuple);
    put_count(out_, static_cast<uint64_t>(count));
    for (Py_ssize_t index = 0; index < count; ++index) {
      if (PySequence_Fast_GET_SIZE(object) != count) changed(place);
      const nb::object item = nb::borrow(PySequence_Fast_GET_ITEM(object, index));
      node({item.ptr(), &place, nullptr, index, place.depth + 1});
    }
  }

  void dict(const Place& place) {
    // A subclass such as OrderedDict may keep an order of its own.
    const nb::object plain =
        PyDict_CheckExact(place.object)
            ? nb::borrow(place.object)
            : checked(PyObject_CallOneArg(as_object(&PyDict_Type), place.object));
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

  [[noreturn]] void changed(const Place& place) const {
    refuse(PyExc_ValueError, place, "it changed size during the call");
  }

  void key(PyObject* name, Place entry) {
    count_node(entry);
    if (PyUnicode_Check(name) || PyBytes_Check(name)) {
      nb::object owner;
      put(out_, PyUnicode_Check(name) ? NodeType::kKeyStr : NodeType::kKeyBytes);
      put_text(out_, bytes_in(name, owner));
    } else if (PyTuple_Check(name)) {
      put(out_, NodeType::kTuple);
      put_count(out_, static_cast<uint64_t>(PyTuple_GET_SIZE(name)));
      ++entry.depth;
      for (const nb::handle part : nb::borrow<nb::tuple>(name)) key(part.ptr(), entry);
    } else if (!number(name)) {
      refuse(PyExc_TypeError, entry,
             std::string("its key is of type ") + Py_TYPE(name)->tp_name +
                 ", but a key is bytes, str, int, float, bool or None, or a tuple of these");
    }
  }

  bool number(PyObject* object) {
    if (object == Py_None) {
      put(out_, NodeType::kNone);
    } else if (PyBool_Check(object)) {
      put(out_, object == Py_True ? NodeType::kTrue : NodeType::kFalse);
    } else if (PyLong_Check(object)) {
      int overflow = 0;
      const int64_t small = PyLong_AsLongLongAndOverflow(object, &overflow);
      put(out_, overflow == 0 ? NodeType::kInt : NodeType::kBigInt);
      if (overflow == 0) {
        put(out_, small);
      } else {
        put_text(out_, PyUnicode_AsUTF8(checked(PyNumber_ToBase(object, 16)).ptr()));
      }
    } else if (PyFloat_Check(object)) {
      put(out_, NodeType::kFloat);
      put(out_, PyFloat_AS_DOUBLE(object));
    } else {
      return false;
    }
    return true;
  }

  static ByteView bytes_in(PyObject* object, nb::object& owner) {
    if (PyUnicode_Check(object) && PyUnicode_IS_ASCII(object)) {
      owner = nb::borrow(object);
      return {static_cast<char*>(PyUnicode_DATA(object)),
              static_cast<size_t>(PyUnicode_GET_LENGTH(object))};
    }
    owner = PyBytes_Check(object)
                ? nb::borrow(object)
                : checked(PyUnicode_AsEncodedString(object, "utf-8", "surrogatepass"));
    return {PyBytes_AS_STRING(owner.ptr()), static_cast<size_t>(PyBytes_GET_SIZE(owner.ptr()))};
  }

  bool text(const Place& place) {
    if (!PyUnicode_Check(place.object) && !PyBytes_Check(place.object)) return false;
    nb::object owner;
    const ByteView bytes = bytes_in(place.object, owner);
    put(out_, PyUnicode_Check(place.object) ? NodeType::kStr : NodeType::kBytes);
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
    const bool writes = access_ == Access::kWrite;
    anchor(view);  // first, since what follows may run Python
    if (view.shape.size() > kMaxDimensions) {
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
    if (writes && !view.writable) refuse(PyExc_ValueError, place, "the array is read-only");
    put_array(out_, view.library, view.dtype, view.shape);
    if (view.on_device && nbytes > 0) [[unlikely]] {
      note_on_device(view, value_.layout.nbytes() - nbytes);
    } else if ((Gift::any() || access_ == Access::kGiveAway) && nbytes > 0) {
      check_gifts(place, view);
    }
    if (Pages::any() && nbytes >= Storage::kLargeLeafBytes) note_shared();
    keep(view.owner);
    if (writes && view.versioned) hold_.written_.push_back(view.versioned.ptr());
  }

  void note_on_device(const ArrayView& view, size_t offset) {
    if (!hold_.on_device_) hold_.on_device_ = std::make_unique<Hold::OnDevice>();
    Hold::OnDevice& leaves = *hold_.on_device_;
    (access_ == Access::kWrite ? leaves.targets : leaves.sources)
        .append(new_tuple(nb::getattr(view.owner, "mirror"), offset));
  }

  void add_strided(const Place& place, const ArrayView& view, size_t nbytes) {
    std::array<int64_t, kMaxDimensions> steps;
    for (size_t axis = 0; axis < view.shape.size(); ++axis) {
      steps[axis] = view.strides[axis] * view.stride_bytes;
    }
    const Strides strides(view.shape, steps, view.dtype.itemsize);
    if (strides.contiguous()) return value_.layout.add(view.data, nbytes);
    if (access_ == Access::kWrite && strides.may_overlap_itself()) {
      refuse(PyExc_ValueError, place,
             std::string("the array is broadcast or expanded, so its elements overlap in memory") +
                 (view.writable ? "" : ", and it is read-only"));
    }
    value_.layout.add(view.data, nbytes, strides);
  }

  void check_gifts(const Place& place, const ArrayView& view) {
    Footprint footprint(view);
    if (Gift::overlaps_any(footprint)) {
      refuse(PyExc_ValueError, place, "this memory was given away by a send with copy=False");
    }
    if (access_ != Access::kGiveAway) return;
    gifts_.push_back(std::make_shared<Gift>(place.object, std::move(footprint)));
  }

  void note_shared() {
    const size_t index = value_.layout.regions().size() - 1;
    const Region& region = value_.layout.regions()[index];
    if (region.strides != nullptr) return;
    const std::shared_ptr<Pages> pages = Pages::containing(region.data);
    if (pages && pages->fd() >= 0) value_.shared.push_back({.region = index, .pages = pages});
  }

  Hold& hold_;
  Access access_;
  Value& value_;
  Bytes& out_;
  size_t nodes_ = 0;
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
  while (!written_.empty()) bump_version(written_.pop_back());
}

// Gifts are shared with their registry, and refer to their arrays only weakly.
int Hold::traverse(visitproc visit, void* arg) const {
  for (PyObject* leaf : leaves_) Py_VISIT(leaf);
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
