#include "binding/tree_recipes.hpp"

#include <unordered_set>

#include "binding/arrays.hpp"
#include "binding/plan_type.hpp"
#include "binding/scalars.hpp"
#include "binding/ties.hpp"

namespace tw {
namespace {

constexpr size_t kMostRecipes = 512;
constexpr size_t kMostWeight = size_t{32} << 20;
constexpr size_t kWeightOfAnItem = 256;  // about what Python keeps for a number, in bytes

struct Recipe {
  nb::object placement;
  nb::object op;
  std::string description;
  std::vector<Tie> ties;

  std::shared_ptr<const Plan> plan;
  std::vector<size_t> order;  // the arrays that make buffer 0
  nb::object numbers;         // None if there are none
  size_t weight = 0;
  std::vector<size_t> by_address;  // of the latest tree

  bool is_for(const Endpoint& self, nb::handle other_op, ByteView other_description) const {
    return placement.is(self.state.placement) && description == other_description &&
           (op.is(other_op) || PyUnicode_Compare(op.ptr(), other_op.ptr()) == 0);
  }
};

// The most recently used comes last. Searching it costs less than hashing a long description would.
// Never destroyed: it holds Python objects.
auto& recipes = *new std::vector<std::shared_ptr<Recipe>>;

template <class Suits>
std::shared_ptr<Recipe> find(Suits suits) {
  const auto found =
      std::find_if(recipes.rbegin(), recipes.rend(), [&](const auto& one) { return suits(*one); });
  if (found == recipes.rend()) return nullptr;
  std::rotate(recipes.rbegin(), found, found + 1);
  return recipes.back();
}

void remember(std::shared_ptr<Recipe> recipe) {
  size_t weight = recipe->weight;
  auto kept = recipes.end();
  while (kept != recipes.begin() && std::cmp_less(recipes.end() - kept + 1, kMostRecipes)) {
    weight += kept[-1]->weight;
    if (weight > kMostWeight) break;
    --kept;
  }
  // Dropped last, since that may run Python.
  const std::vector<std::shared_ptr<Recipe>> evicted(recipes.begin(), kept);
  recipes.erase(recipes.begin(), kept);
  recipes.push_back(std::move(recipe));
}

std::shared_ptr<Recipe> ask_python(const Endpoint& self, nb::handle op, const Value& tree,
                                   std::vector<Tie> ties) {
  auto recipe = std::make_shared<Recipe>();
  recipe->placement = self.state.placement;
  recipe->op = nb::borrow(op);
  recipe->description = view(tree.description);
  recipe->ties = std::move(ties);
  nb::list pairs = new_list();
  for (const auto& [later, first] : recipe->ties) pairs.append(new_tuple(later, first));
  const nb::object made =
      tree_hooks().recipe_for(recipe->placement, to_bytes(recipe->description), op, pairs);
  recipe->plan = handle_of(nb::getattr(made, "plan").ptr()).plan;
  for (const nb::handle leaf : nb::getattr(made, "order")) {
    recipe->order.push_back(nb::cast<size_t>(leaf));
  }
  recipe->numbers = made.attr("numbers");
  recipe->weight =
      recipe->description.size() + kWeightOfAnItem * nb::cast<size_t>(made.attr("items"));
  recipe->by_address = with_elements(tree.layout);
  return recipe;
}

std::shared_ptr<const Recipe> recipe_for(const Endpoint& self, nb::handle op, const Value& tree,
                                         const Hold& hold) {
  const auto has_form = [&](const Recipe& one) {
    return one.is_for(self, op, view(tree.description));
  };
  std::shared_ptr<Recipe> recipe = find(has_form);
  std::vector<size_t> unsorted = recipe ? std::vector<size_t>() : with_elements(tree.layout);
  std::vector<Tie> ties = find_ties(tree, hold, recipe ? recipe->by_address : unsorted);
  if (recipe && recipe->ties != ties) {
    recipe = find([&](const Recipe& one) { return one.ties == ties && has_form(one); });
  }
  if (!recipe) {
    recipe = ask_python(self, op, tree, std::move(ties));
    remember(recipe);
  }
  return recipe;
}

nb::object op_from(PyObject* given) {
  static PyObject* const sum = checked(PyUnicode_InternFromString("sum")).release().ptr();
  if (given == nullptr) return nb::borrow(sum);
  if (!PyUnicode_Check(given)) tree_hooks().check_op(nb::handle(given));
  return checked(PyUnicode_FromObject(given));  // a subclass might print as something else
}

// `buffer` borrows the tree's strides.
void arrange(const Value& tree, std::span<const size_t> order, Value& buffer) {
  const std::span<const Region> regions = tree.layout.regions();
  buffer.layout.reserve(order.size());
  for (const size_t leaf : order) buffer.layout.add(regions[leaf]);
  for (size_t place = 0; place < order.size() && !tree.shared.empty(); ++place) {
    const auto leaf = std::ranges::lower_bound(tree.shared, order[place], {}, &SharedLeaf::region);
    if (leaf == tree.shared.end() || leaf->region != order[place]) continue;
    buffer.shared.push_back({.region = place, .pages = leaf->pages});
  }
}

// The mirror of a tied array that is left out would be uploaded over the result.
void stage_only(const Value& tree, std::span<const size_t> order, Hold::OnDevice& on_device) {
  std::unordered_set<size_t> offsets;
  for (const size_t leaf : order) offsets.insert(tree.layout.regions()[leaf].offset);
  nb::list targets = new_list();
  for (const nb::handle target : on_device.targets) {
    if (offsets.contains(nb::cast<size_t>(target[1]))) targets.append(target);
  }
  on_device.targets = std::move(targets);
}

}  // namespace

bool is_tree(PyObject* x) {
  if (has_usual_array_type(x)) return false;
  return PyDict_CheckExact(x) || PyList_CheckExact(x) || PyTuple_CheckExact(x) || is_plain(x) ||
         is_numpy_scalar(x) || !tree_hooks().is_one_array(nb::handle(x)).is(Py_True);
}

void prepare_tree(Endpoint& self, CollectiveCall& call, Hold& hold, PyObject* x, PyObject* op) {
  const nb::object op_name = op_from(op);
  Collective& collective = call.collective;
  call.more_values = std::vector<Value>(2);
  Value& tree = call.more_values[0];
  const nb::object opened = hold.capture_to_combine(x, tree);
  const std::shared_ptr<const Recipe> recipe = recipe_for(self, op_name, tree, hold);
  collective.plan = recipe->plan;
  arrange(tree, recipe->order, collective.value);
  collective.buffers.push_back(&collective.value);
  if (hold.on_device() != nullptr) stage_only(tree, recipe->order, *hold.on_device());
  if (recipe->numbers.is_none()) {
    call.returns = Returns::kFirstArgument;
    call.finish = nb::borrow(x);
    return;
  }
  const nb::object taken = recipe->numbers(nb::handle(x), or_none(opened.ptr()));
  hold.capture(nb::object(taken[0]).ptr(), Access::kRead, call.more_values[1]);
  collective.buffers.push_back(&call.more_values[1]);
  collective.arrived.resize(collective.plan->roles.size());
  while (collective.buffers.size() < collective.arrived.size())
    collective.buffers.push_back(nullptr);
  call.finish = taken[1];
  call.finish_computes = true;
}

}  // namespace tw
