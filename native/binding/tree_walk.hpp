// The way through a tree that is being described: places, their keys, limits and refusals.
#pragma once

#include "binding/capture.hpp"
#include "binding/scalars.hpp"

namespace tw {

class TreeWalk {
 protected:
  // A place in the tree, linked to its parent through the C++ stack.
  struct Place {
    PyObject* object;
    const Place* parent = nullptr;
    PyObject* key = nullptr;
    Py_ssize_t index = 0;  // with a key, where that is in the description, once it is whole
    size_t depth = 0;
    bool is_step = true;  // of a path, which what an object is flattened to is not
  };

  TreeWalk(Access access, Value& value) : access_(access), value_(value), out_(value.description) {}

  bool writes() const { return access_ == Access::kWrite || access_ == Access::kCombine; }

  void count_node(const Place& place) {
    if (++nodes_ <= kMaxNodes && place.depth <= kMaxDepth && out_.size() <= kMaxDescriptionBytes &&
        value_.layout.regions().size() < kMaxLeaves) [[likely]] {
      return;
    }
    too_large(place);
  }

  // All of a key is in the description, so that two can be compared there.
  void key(PyObject* name, const Place& entry) {
    if (!PyUnicode_CheckExact(name) || !PyUnicode_IS_COMPACT_ASCII(name)) {
      return other_key(name, entry, false);
    }
    count_node(entry);
    put(out_, NodeType::kKeyStr);
    put_text(out_, {static_cast<char*>(PyUnicode_DATA(name)),
                    static_cast<size_t>(PyUnicode_GET_LENGTH(name))});
  }

  // Raises `type`, with the path to `place`.
  [[noreturn, gnu::noinline]] void refuse(PyObject* type, const Place& place,
                                          const std::string& reason) const;

  Access access_;
  Value& value_;
  Bytes& out_;

 private:
  [[noreturn, gnu::noinline]] void too_large(const Place& place) const;
  [[gnu::noinline]] void other_key(PyObject* name, Place entry, bool is_in_object);
  void set_as_key(PyObject* set, const Place& entry, bool is_in_object);

  size_t nodes_ = 0;
};

}  // namespace tw
