// Memory that a send with copy=False gave away, so that using it again raises.
// A gift lapses with the memory's owner, since its addresses may then serve another array.
#pragma once

#include "binding/footprint.hpp"
#include "data/pages.hpp"

namespace tw {

class Gift {
 public:
  Gift(PyObject* array, Footprint footprint);

  // False spares a send the search.
  static bool any() { return any_; }
  static bool overlaps_any(const Footprint& footprint);
  static void give(std::shared_ptr<Gift> gift);
  void take_back();

 private:
  static void forget_lapsed();
  bool stands() const;
  bool has_moved() const;

  static inline bool any_ = false;

  Footprint footprint_;
  // One of these is the owner.
  std::weak_ptr<Pages> pages_;
  nb::object weak_owner_ = nb::none();
};

}  // namespace tw
