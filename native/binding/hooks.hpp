// All that the binding takes from the package's Python. `_core.pyi` declares the same tables, with
// their types. The GIL guards them, and what they hold is kept for ever.
#pragma once

#include "binding/python.hpp"

namespace tw {

// A table takes all its entries from `source` when it is made, so a missing one fails at once.
struct HookTable {
  nb::handle source;

  nb::handle take(const char* name) const {
    return source ? checked(PyObject_GetAttrString(source.ptr(), name)).release() : nb::handle();
  }
};

struct Hooks : HookTable {
  nb::handle any = take("ANY");
  nb::handle default_timeout = take("DEFAULT");

  nb::handle export_array = take("export");
  nb::handle build = take("build");
  nb::handle dtype_of = take("dtype_of");
  nb::handle numpy_dtype = take("numpy_dtype");
  nb::handle torch_api = take("torch_api");
  nb::handle extent_of = take("extent_of");

  nb::handle by_class = take("by_class");
  nb::handle by_name = take("by_name");
  nb::handle leaves_unbuilt = take("leaves_unbuilt");
  nb::handle flatten = take("flatten");
  nb::handle unflatten = take("unflatten");
  nb::handle mapping_type = take("Mapping");
  nb::handle unregistered_type = take("Unregistered");
  nb::handle unbuilt_error = take("UnbuiltError");
  nb::handle explain_unbuilt = take("explain_unbuilt");

  nb::handle prepare = take("prepare");
  nb::handle error_of = take("error_of");
  nb::handle forked = take("forked");
  nb::handle no_collectives = take("no_collectives");
  nb::handle taken = take("taken");
  nb::handle wait_across = take("wait_across");

  nb::handle load_awaiting = take("load_awaiting");
  nb::handle load_gifts = take("load_gifts");
  nb::handle load_staging = take("load_staging");
  nb::handle load_trees = take("load_trees");
};

struct AwaitingHooks : HookTable {
  nb::handle awaiting = take("awaiting");
  nb::handle step = take("step");
  nb::handle throw_in = take("throw");
  nb::handle close = take("close");
};

struct GiftHooks : HookTable {
  nb::handle weak_owner = take("weak_owner");
  nb::handle has_moved = take("has_moved");
};

struct StagingHooks : HookTable {
  nb::handle placement = take("placement");
  nb::handle begin = take("begin");
  nb::handle download = take("download");
};

struct TreeHooks : HookTable {
  nb::handle is_one_array = take("is_one_array");
  nb::handle check_op = take("check_op");
  nb::handle find_ties = take("find_ties");
  nb::handle recipe_for = take("recipe_for");
};

// Filled when the package is imported.
inline Hooks hooks;

// A table that most programs never need, so its module is imported on first use.
template <class Table>
const Table& loaded(nb::handle load) {
  static Table table;
  if (!table.source) table = Table{{load().release()}};
  return table;
}

inline const AwaitingHooks& awaiting_hooks() { return loaded<AwaitingHooks>(hooks.load_awaiting); }
inline const GiftHooks& gift_hooks() { return loaded<GiftHooks>(hooks.load_gifts); }
inline const StagingHooks& staging_hooks() { return loaded<StagingHooks>(hooks.load_staging); }
inline const TreeHooks& tree_hooks() { return loaded<TreeHooks>(hooks.load_trees); }

}  // namespace tw
