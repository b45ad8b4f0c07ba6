// The communicator's collectives as a table: what each takes, and what it returns.
#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace tw {

// What a plan depends on, of one argument.
enum class Use : uint8_t {
  kValue,   // nothing
  kValues,  // that it is a list with a value for each rank
  kArrays,  // the dtype and size of an array, or of each in a list
  kTree,    // the same for an array, and nothing for a tree
  kRows,    // the same for an array, and the length of axis 0
  kRoot,
  kOp,
  kFlag,
};

enum class Returns : uint8_t {
  kNothing,
  kFirstArgument,
  kOnlyValue,  // or the first argument where none arrives
  kValues,     // or None where none arrives
  kOwnRows,    // a new array, which is the plan's first buffer
};

struct Parameter {
  const char* name;
  Use use;
  const char* by_default = nullptr;  // as the signature shows it
};

struct Form {
  static constexpr size_t kMostParameters = 3;

  const char* name;  // also of the function in `prepare` that plans it
  std::array<Parameter, kMostParameters> parameters;
  Returns returns;
  const char* doc;
  bool input_is_first_buffer = false;  // though it is the second argument
  bool combines_trees = false;         // which `prepare_tree` plans, instead of `prepare`

  constexpr size_t count() const {
    size_t count = 0;
    while (count < kMostParameters && parameters[count].name != nullptr) ++count;
    return count;
  }
  constexpr size_t required() const {
    size_t required = 0;
    while (required < count() && parameters[required].by_default == nullptr) ++required;
    return required;
  }
};

inline constexpr Parameter kRoot{"root", Use::kRoot, "0"};
inline constexpr Parameter kOp{"op", Use::kOp, "'sum'"};
inline constexpr Parameter kIn{"x", Use::kArrays};
inline constexpr Parameter kOut{"out", Use::kArrays};

inline constexpr auto kCollectiveForms = std::to_array<Form>({
    {"barrier", {}, Returns::kNothing, "Return once every member has called this."},
    {"broadcast",
     {{{"value", Use::kValue, "None"}, kRoot}},
     Returns::kOnlyValue,
     "Return the root's `value` on every rank. The others' is ignored."},
    {"broadcast_into",
     {{{"x", Use::kTree}, kRoot}},
     Returns::kOnlyValue,
     "Fill `x`, an array or a tree, with the root's arrays. Return it.\n\n"
     "If it has plain leaves, return the root's tree with the arrays of `x` in it."},
    {"gather",
     {{{"value", Use::kValue}, kRoot}},
     Returns::kValues,
     "Return the list of every rank's `value` on the root, and `None` on the others."},
    {"all_gather",
     {{{"value", Use::kValue}}},
     Returns::kValues,
     "Return the list of every rank's `value`."},
    {"scatter",
     {{{"values", Use::kValues, "None"}, kRoot}},
     Returns::kOnlyValue,
     "Return the root's `values[r]` on rank r. The others' `values` is ignored."},
    {"all_to_all",
     {{{"values", Use::kValues}}},
     Returns::kValues,
     "Send `values[r]` to rank r. Return the list of what each rank sent here."},
    {"all_reduce",
     {{kIn, kOp}},
     Returns::kFirstArgument,
     "Combine every rank's `x` in place, to the same bits on all. Return it.\n\n"
     "`x` may also be a number, or a tree of arrays and numbers. The result is then that tree\n"
     "with the same arrays and the combined numbers.\n\n"
     "`op` is sum, prod, min, max, mean (not for arrays of integers), and, or or xor.",
     false,
     true},
    {"reduce",
     {{kIn, kRoot, kOp}},
     Returns::kFirstArgument,
     "Combine every rank's `x` in the root's. The others' is unchanged. Return it."},
    {"scan",
     {{kIn, kOp, {"exclusive", Use::kFlag, "False"}}},
     Returns::kFirstArgument,
     "Combine the `x` of ranks 0 to r in rank r's, and return it.\n\n"
     "With `exclusive`, rank r's own is left out and rank 0 gets the op's identity."},
    {"reduce_scatter",
     {{{"x", Use::kRows}, kOp}},
     Returns::kOwnRows,
     "Combine every rank's `x`; return this rank's part of axis 0, as by `np.array_split`."},
    {"gather_into",
     {{kOut, kIn, kRoot}},
     Returns::kFirstArgument,
     "Put rank r's `x` in part r of the root's `out`. The others' `out` is ignored.",
     true},
    {"all_gather_into",
     {{kOut, kIn}},
     Returns::kFirstArgument,
     "Put rank r's `x` in part r of every rank's `out`.",
     true},
    {"scatter_into",
     {{kOut, kIn, kRoot}},
     Returns::kFirstArgument,
     "Put part r of the root's `x` in rank r's `out`. The others' `x` is ignored."},
    {"all_to_all_into",
     {{kOut, kIn}},
     Returns::kFirstArgument,
     "Put part r of rank s's `x` in part s of rank r's `out`.",
     true},
    {"reduce_scatter_into",
     {{kOut, kIn, kOp}},
     Returns::kFirstArgument,
     "Combine part r of every rank's `x` in rank r's `out`."},
});

}  // namespace tw
