// Decides, from the outputs back, which tensors are stored and which are computed where they are needed.
#include "plan/fusion.h"

#include <algorithm>
#include <unordered_set>

#include "ir/plain_views.h"
#include "plan/indexing.h"
#include "plan/operands.h"
#include "plan/regions.h"
#include "steppe/interrupt.h"

namespace steppe {
namespace {

/// Work that may be repeated to save a trip through memory, in simple operations: on one loaded tensor, and on none.
constexpr int kCheapWork = 4;
constexpr int kCheapFormula = 48;
constexpr int kExpensive = 1000;
/// These bound a kernel's compile time and its parameters.
constexpr std::size_t kMaxKernelNodes = 200;
constexpr std::size_t kMaxSelectedParts = 8;
constexpr std::size_t kMaxSelectedElements = 4;
/// A GPU computes this many elements in one wave of threads, and in less time than a launch takes.
constexpr std::int64_t kLaunchBoundElements = 1 << 16;
/// The same for the bound of what a selection leaves, which is seldom reached.
constexpr std::int64_t kLaunchBoundSelection = 1 << 19;
/// To save a launch, a kernel may evaluate a node at this many places.
constexpr std::size_t kMaxRepeatedUses = 16;
constexpr int kMaxSharedWork = 16;

/// One place where a kernel evaluates a node.
struct Use {
  int kernel = 0;
  /// Identifies the views on the way: uses with one route are at the same elements.
  std::uint64_t route = 0;
  /// Each element is evaluated several times.
  bool repeats = false;
  /// In a kernel's innermost loop, where even cheap work counts.
  bool is_hot = false;
  /// Under a sliding window.
  bool is_windowed = false;
  /// Among the data of a gather.
  bool is_gathered = false;
  /// The kernel's neighbouring threads take elements that are not neighbours here.
  bool is_transposed = false;

  Digest digest() const {
    return Digest()
        .add(kernel)
        .add(route)
        .add(repeats)
        .add(is_hot)
        .add(is_windowed)
        .add(is_gathered)
        .add(is_transposed);
  }
};

/// What computing one element in place would take, at most.
struct Cost {
  int work = 0;
  int loads = 0;         ///< Of full-size tensors that are not weights.
  bool samples = false;  ///< It includes a gather at places that the data give.

  bool is_cheap() const { return loads == 0 ? work <= kCheapFormula : loads == 1 && work <= kCheapWork; }
};

bool is_free(Value value) {
  return value->is<prim::View, prim::Reshape, prim::Pad, prim::Iota>() ||
         (value->is<prim::Known>() && !is_uploaded(value));
}

int work_of(Value value) {
  if (is_free(value)) return 0;
  if (value->is<prim::Reduce>()) return kExpensive;
  const auto* map = value->as<prim::Map>();
  if (map == nullptr) return kCheapWork;
  // These reduce their argument exactly, in dozens of instructions.
  if (is_trigonometric(value)) return kCheapFormula + 1;
  // So does a 64-bit division by an extent, as in the indices of a Resize.
  const bool divides = map->op == MapOp::kDiv || map->op == MapOp::kRem;
  if (divides && value.dtype() == DType::kInt64 && !uniform_constant(value->inputs[1])) return kCheapFormula + 1;
  // So does the exact quotient before a rounding, as where a bias is quantised with a dynamic scale.
  const Value x = value->inputs[0];
  const bool rounds = map->op == MapOp::kFloor || map->op == MapOp::kCeil || map->op == MapOp::kRound;
  if (rounds && x->is_map(MapOp::kDiv) && x->inputs[0]->is_constant) return kCheapFormula + 1;
  return traits_of(map->op).is_costly ? kCheapWork : 1;
}

/// Whether two axes of the result run along one of the input's.
bool slides(const prim::View& view) {
  return std::ranges::any_of(view.axes, [&](const prim::View::Axis& axis) {
    return axis.source >= 0 && std::ranges::count(view.axes, axis.source, &prim::View::Axis::source) > 1;
  });
}

/// Whether `user` reads elements of its input `position` more than once.
bool repeats_input(Value user, int position) {
  const Value input = user->inputs[position];
  if (user->is<prim::Map>()) return input.shape() != user.shape();
  if (user->is<prim::Gather>()) return position == 0 || input.shape() != user.shape();
  if (user->is<prim::Scatter>()) return input.shape() != user->inputs.back().shape();
  if (user->is<prim::CacheUpdate>()) return position == prim::CacheUpdate::kFirst;
  if (user->is<prim::Pad>()) return position == prim::Pad::kFill;
  const auto* view = user->as<prim::View>();
  if (view == nullptr || view->permutes) return is_anchor(user) || (is_special(user) && !is_streaming(user));
  // How far the axes seen so far reach along each of the input's; -1 if that is not known.
  std::vector<std::int64_t> reach(input.rank(), 0);
  for (int axis = user.rank(); axis-- > 0;) {
    const auto& from = view->axes[axis];
    if (user.dim(axis) == 1) continue;
    if (from.source < 0) return true;
    const std::int64_t step = std::abs(from.step.constant().value_or(0));
    if (reach[from.source] < 0 || (reach[from.source] > 0 && step <= reach[from.source])) return true;
    const auto extent = user.dim(axis).constant();
    reach[from.source] = extent && step > 0 ? reach[from.source] + (*extent - 1) * step : -1;
  }
  return false;
}

/// For each node, whether it is a small tensor of what a sort or a count has selected, such as a detector's boxes.
std::vector<bool> find_small_selections(const Graph& graph) {
  std::vector<bool> found;
  for (const Node& node : graph.nodes) {
    const bool follows = std::ranges::any_of(node.inputs, [&](Value input) { return found[input->id]; });
    const Dim size = product(node.shape);
    found.push_back((size.has(Origin::kCount) && size.range().high <= kLaunchBoundSelection) ||
                    ((node.is<prim::Sort>() || (follows && !is_anchor(Value(&node)))) &&
                     size.range().high <= kLaunchBoundElements));
  }
  return found;
}

/// For each node, whether it is a scalar that follows from peaks and constants alone, as a dynamic scale does.
std::vector<bool> find_scalars_of_peaks(const Graph& graph) {
  std::vector<bool> found(graph.nodes.size());
  const auto is_known = [&](Value input) { return found[input->id] || input->is<prim::Peak>() || input->is_constant; };
  for (const Node& node : graph.nodes) {
    found[node.id] = node.is<prim::Map, prim::View, prim::Reshape>() && !node.is_constant &&
                     std::ranges::all_of(node.inputs, is_known) && product(node.shape) == 1;
  }
  return found;
}

class Fuser {
 public:
  Fuser(Plan& plan, const std::vector<Values>& users)
      : plan_(plan),
        graph_(*plan.graph),
        users_(users),
        roles_(graph_.nodes.size()),
        region_(graph_.nodes.size(), -1),
        costs_(graph_.nodes.size()),
        is_unstorable_(find_unstorable_nodes(graph_)),
        is_in_loop_(find_loop_bodies(graph_)),
        is_small_selection_(find_small_selections(graph_)),
        is_scalar_of_peaks_(find_scalars_of_peaks(graph_)),
        uses_(graph_.nodes.size()) {}

  std::vector<Role> run() {
    plan_.kernels = grow_regions(graph_, users_, plan_.target);
    for (int i = 0; i < plan_.kernels.size(); ++i) {
      Kernel& kernel = plan_.kernels[i];
      kernel.is_setup = kernel.root->is_constant;
      for (const Value member : kernel.members) region_[member->id] = i;
      for (const Value result : {kernel.root, kernel.codes}) {
        if (result) roles_[result->id] = {.is_stored = true, .kernel = i};
      }
    }
    for (const Value output : graph_.outputs) require_stored(output, true);
    const std::vector<bool> live = live_nodes(graph_);
    for (const Node& node : graph_.nodes) {
      if (live[node.id] && node.is<prim::Peak>()) find_writer_of_peak(Value(&node));
    }
    for (const Node& node : graph_.nodes) {
      if (live[node.id]) survey(Value(&node));
    }
    for (auto node = graph_.nodes.rbegin(); node != graph_.nodes.rend(); ++node) {
      if (live[node->id] && !node->is_effect()) decide(Value(&*node));
    }
    return std::move(roles_);
  }

 private:
  void require_stored(Value value, bool in_run) {
    roles_[value->id].is_stored = true;
    roles_[value->id].is_read_in_run |= in_run;
  }

  void find_writer_of_peak(Value peak) {
    Value x = peak->inputs[prim::Peak::kX];
    while (!is_region_root(x) && keeps_values(x)) x = x->inputs[0];
    for (const Value stored : {peak, x, peak->inputs[prim::Peak::kZeros]}) require_stored(stored, true);
    roles_[peak->id].beside = x;
  }

  /// Element kernels compute a scalar of peaks themselves. One of them writes it for the other kernels, if those wait
  /// for its root anyway, as a product waits for its codes. So a dynamic scale needs no launch.
  void find_writer_of_scalar(Value value) {
    std::vector<Use>& uses = uses_[value->id];
    const auto is_element = [&](const Use& use) { return plan_.kernels[use.kernel].kind == Kernel::Kind::kElement; };
    const auto others = std::ranges::stable_partition(uses, is_element);
    const auto writer = std::find_if(uses.begin(), others.begin(), [&](const Use& use) {
      const Kernel& kernel = plan_.kernels[use.kernel];
      const Role& root = roles_[kernel.root->id];
      return !kernel.scatters() && std::ranges::all_of(others, [&](const Use& other) {
        return std::ranges::count(root.readers, other.kernel) != 0 ||
               std::ranges::count(root.operand_uses, other.kernel, &Role::OperandUse::kernel) != 0;
      });
    });
    if (others.empty() || writer == others.begin()) return;
    Role& role = roles_[value->id];
    role.beside = plan_.kernels[writer->kernel].root;
    for (const Use& other : others) role.readers.push_back(other.kernel);
    uses.erase(others.begin(), others.end());
  }

  void survey(Value value) {
    if (value->is<prim::Readback>()) require_stored(value->inputs[0], true);
    if (value->is<prim::Input, prim::CacheUpdate, prim::Scatter, prim::Yield, prim::Merge, prim::Carried,
                  prim::TileSums>() ||
        is_uploaded(value) || (value->is<prim::Stored>() && !marks_stored_result(value)))
      require_stored(value, false);
    Cost cost{work_of(value)};
    for (int i = 0; i < value->inputs.size(); ++i) {
      const Value input = value->inputs[i];
      if (input->is_constant && !value->is_constant) continue;
      const Cost& own = costs_[input->id];
      const bool repeats = repeats_input(value, i);
      if (!repeats || own.is_cheap()) cost.work += own.work;
      if (!repeats || !value->is<prim::Map>()) cost.loads += repeats && !own.is_cheap() ? 1 : own.loads;
    }
    cost = {std::min(cost.work, kExpensive), std::min(cost.loads, kExpensive), note_samples(value)};
    if (plan_.target.is_gpu() && !cost.is_cheap() && feeds_split_reduction(value)) require_stored(value, false);
    costs_[value->id] = roles_[value->id].is_stored || value->is<prim::Stored>() ? Cost{0, 1} : cost;
  }

  /// Whether `value` samples a picture, or is a map of such samples. Notes the shape of the places.
  bool note_samples(Value value) {
    if (value->is<prim::Map>())
      return std::ranges::any_of(value->inputs, [&](Value input) { return costs_[input->id].samples; });
    if (is_free(value)) return !value->inputs.empty() && costs_[value->inputs[0]->id].samples;
    const auto* gather = value->as<prim::Gather>();
    if (gather == nullptr || !plan_.target.is_gpu() || value.rank() != value->inputs[0].rank() ||
        std::ranges::count(gather->checked, true) != 0)
      return false;
    const auto is_place = [&](Value index) {
      return base_of(index)->is<prim::Map>() && costs_[index->id].loads > 0 && index.size() != value.size();
    };
    const auto place = std::find_if(value->inputs.begin() + 1, value->inputs.end(), is_place);
    if (place == value->inputs.end()) return false;
    const Shape& shape = base_of(*place).shape();
    if (std::ranges::count(place_shapes_, shape) == 0) place_shapes_.push_back(shape);
    return true;
  }

  /// Whether it is an index or a weight of samples that one element kernel takes. A thread of that kernel takes several
  /// channels, and computes it once for them all.
  bool is_shared_by_channels(Value value) const {
    const std::vector<Use>& uses = uses_[value->id];
    if (uses.empty() || !value->is<prim::Map>() || std::ranges::count(place_shapes_, value.shape()) == 0) return false;
    const int kernel = uses[0].kernel;
    return plan_.kernels[kernel].kind == Kernel::Kind::kElement && std::ranges::all_of(uses, [&](const Use& use) {
             return use.kernel == kernel && !use.is_windowed && !use.is_gathered;
           });
  }

  /// Whether the first stage of a split reduction reads it, and so does another kernel. It will be stored, so what
  /// follows it need not count its cost.
  bool feeds_split_reduction(Value value) const {
    const auto leads_to_chunks = [&](Value user) {
      bool is_padded = false;
      for (; is_free(user) && users_[user->id].size() == 1; user = users_[user->id][0])
        is_padded |= user->is<prim::Pad>();
      return is_padded && user->is<prim::Reduce>() && !user->as<prim::Reduce>()->windowed;
    };
    const auto is_shared = [&](Value x) {
      return users_[x->id].size() > 1 && std::ranges::any_of(users_[x->id], leads_to_chunks);
    };
    // Halves are stored before they are widened.
    const auto widens = [&](Value user) {
      return user->is_map(MapOp::kCast) && is_half(value.dtype()) && is_shared(user);
    };
    return value->is<prim::Map, prim::Concat>() && !value->is_constant && region_[value->id] < 0 &&
           !is_unstorable_[value->id] && (is_shared(value) || std::ranges::any_of(users_[value->id], widens));
  }

  /// Whether a kernel that cannot transpose would read through it.
  bool scatters_loads(Value value) const {
    return plan_.target.is_gpu() && crosses_layouts(value) &&
           std::ranges::any_of(uses_[value->id], [&](const Use& use) {
             const Kernel& kernel = plan_.kernels[use.kernel];
             return use.repeats ? use.is_windowed : kernel.kind == Kernel::Kind::kRow || kernel.head->is<prim::Scan>();
           });
  }

  bool is_region_root(Value value) const { return region_[value->id] >= 0; }

  /// Whether it asks to store what a kernel stores anyway. Its readers then read that, and nothing is copied.
  bool marks_stored_result(Value value) const {
    return value->is<prim::Stored>() && !value->is_constant && is_region_root(value->inputs[0]);
  }

  /// Whether it transposes a tensor that would be stored for its sake alone, since readers take each element many
  /// times.
  bool is_table_in_readers_order(Value value) const {
    const std::vector<Use>& uses = uses_[value->id];
    if (!value->is<prim::View>() || !is_rearrangement(value) || costs_[value->id].is_cheap() || uses.empty() ||
        !std::ranges::all_of(uses, [](const Use& use) { return use.repeats && !use.is_hot; }))
      return false;
    for (; is_rearrangement(value); value = value->inputs[0]) {
      if (users_[value->inputs[0]->id].size() != 1) return false;
    }
    return value->is<prim::Map>();
  }

  bool may_inline(Value value) const {
    const std::vector<Use>& uses = uses_[value->id];
    if (is_unstorable_[value->id] || is_scalar_of_peaks_[value->id] || marks_stored_result(value) ||
        (value->is<prim::Gather>() && value->as<prim::Gather>()->is_lookup))
      return true;
    const auto any = [&](auto predicate) { return std::any_of(uses.begin(), uses.end(), predicate); };
    if (value->is_constant && any([&](const Use& use) { return !plan_.kernels[use.kernel].is_setup; })) {
      const auto* view = value->as<prim::View>();
      return is_free(value) && !value->is<prim::Pad>() && (view == nullptr || !view->permutes);
    }
    if (value->inputs.empty()) return true;
    if (any([&](const Use& use) { return plan_.kernels[use.kernel].members.size() >= kMaxKernelNodes; })) return false;
    if (is_free(value)) return !is_table_in_readers_order(value) && !scatters_loads(value);
    if (any([](const Use& use) { return use.is_hot; })) return false;
    if (is_shared_by_channels(value)) return true;
    if (costs_[value->id].samples && any([&](const Use& use) {
          return plan_.kernels[use.kernel].kind != Kernel::Kind::kElement || use.is_windowed || use.is_transposed;
        }))
      return false;
    const bool is_single = uses.size() == 1 && !uses[0].repeats;
    if (value->is<prim::Reduce>()) {
      return is_single && uses[0].route == 0 && plan_.kernels[uses[0].kernel].kind == Kernel::Kind::kElement;
    }
    if (saves_launch_after_selection(value)) return true;
    if (value->is<prim::Concat>()) {
      const Values& parts = value->inputs;
      const bool is_placed_free =
          std::all_of(parts.begin(), parts.end(), [&](Value part) { return is_region_root(part); });
      if ((is_placed_free && !interleaves(value)) || parts.size() > kMaxSelectedParts) return false;
    }
    return is_single || costs_[value->id].is_cheap() || saves_launch_in_loop(value);
  }

  /// Whether repeating its work in its one small reader costs less than a launch in each iteration of a loop.
  bool saves_launch_in_loop(Value value) const {
    const std::vector<Use>& uses = uses_[value->id];
    if (!plan_.target.is_gpu() || !is_in_loop_[value->id] || uses.size() != 1 || value->is<prim::Concat>() ||
        costs_[value->id].work > kCheapFormula)
      return false;
    const Kernel& reader = plan_.kernels[uses[0].kernel];
    const auto is_reduction = [](Value member) { return member->is<prim::Reduce>(); };
    return reader.kind == Kernel::Kind::kElement && std::ranges::none_of(reader.members, is_reduction) &&
           product(reader.domain()).range().high <= kLaunchBoundElements;
  }

  /// Whether all its readers are kernels of small selections, for which repeating its work costs less than a launch.
  /// They then also compute only those elements of a large tensor that they gather.
  bool saves_launch_after_selection(Value value) const {
    const std::vector<Use>& uses = uses_[value->id];
    if (!plan_.target.is_gpu() || uses.empty() || uses.size() > kMaxRepeatedUses) return false;
    if (value->is<prim::Concat>() && !is_small_selection_[value->id] &&
        (!value.dim(value->as<prim::Concat>()->axis).is_constant() || value->inputs.size() > kMaxSelectedElements))
      return false;
    // Several kernels repeat only a little work on what has been selected already.
    const bool is_shareable = is_small_selection_[value->inputs[0]->id] &&
                              (value->is<prim::Gather>() || costs_[value->id].work <= kMaxSharedWork);
    return value->inputs.size() <= kMaxSelectedParts && std::ranges::all_of(uses, [&](const Use& use) {
             const Kernel& reader = plan_.kernels[use.kernel];
             const bool reads_once = reader.kind == Kernel::Kind::kElement || reader.head->is<prim::Compact>();
             return reads_once && !use.is_windowed && !reader.scatters() && is_small_selection_[reader.root->id] &&
                    reader.root->scope == value->scope && (is_shareable || use.kernel == uses[0].kernel);
           });
  }

  /// One kernel that selects is better than one for each part only if the parts would have no kernels of their own.
  bool is_better_by_parts(Value concat) const {
    const Values& parts = concat->inputs;
    if (parts.size() > kMaxSelectedParts || parts[0]->is<prim::Carried>()) return true;
    const auto has_kernel = [&](Value part) { return is_region_root(part); };
    if (plan_.target.is_gpu() && is_small_selection_[concat->id]) return std::ranges::all_of(parts, has_kernel);
    return !interleaves(concat) &&
           std::ranges::any_of(parts, [&](Value part) { return has_kernel(part) || !costs_[part->id].is_cheap(); });
  }

  /// Whether its parts take turns, element by element. Written in place, each would touch every sector of the whole.
  bool interleaves(Value concat) const {
    const auto axis = concat.shape().begin() + concat->as<prim::Concat>()->axis;
    return plan_.target.is_gpu() && product(Shape(axis, concat.shape().end())) == std::ssize(concat->inputs) &&
           concat.size().range().high > kLaunchBoundSelection;
  }

  void decide(Value value) {
    InterruptCheck::poll();
    Role& role = roles_[value->id];
    const int region = region_[value->id];
    if (region < 0 && !role.is_stored && may_inline(value)) {
      if (is_scalar_of_peaks_[value->id]) find_writer_of_scalar(value);
      for (const Use& use : uses_[value->id]) {
        Values& members = plan_.kernels[use.kernel].members;
        if (members.back() != value) members.push_back(value);
        if (!value->is<prim::Scores>()) pass_on(value, use);
      }
      return;
    }
    if (region < 0 || role.is_stored) {
      role.is_stored = true;
      for (const Use& use : uses_[value->id]) {
        if (use.kernel != region) role.readers.push_back(use.kernel);
        role.is_read_in_run |= !plan_.kernels[use.kernel].is_setup;
      }
    }
    if (region >= 0) {
      pass_on(value, {region});
    } else if (value->is<prim::Yield, prim::Merge>() || (value->is<prim::Concat>() && is_better_by_parts(value))) {
      role.by_parts = true;
      for (const Value part : value->inputs) require_stored(part, !value->is_constant);
    } else if (!value->is<prim::Input, prim::Carried, prim::TileSums, prim::Peak>() && !is_uploaded(value)) {
      role.kernel = static_cast<int>(plan_.kernels.size());
      Kernel& kernel = plan_.kernels.emplace_back();
      kernel.head = kernel.root = value;
      kernel.members = {value};
      kernel.is_setup = value->is_constant;
      pass_on(value, {role.kernel});
    }
  }

  void pass_on(Value value, const Use& use) {
    const bool keeps_elements = value->is<prim::Map, prim::Reshape, prim::Stored>() || region_[value->id] >= 0;
    for (int i = 0; i < value->inputs.size(); ++i) {
      if (value->is<prim::Scatter>() && i == 0) {
        require_stored(value->inputs[0], !value->is_constant);
        continue;
      }
      if ((is_anchor(value) || is_special(value)) && reads_directly(value, i, plan_.target)) {
        store_operand(value, i, use.kernel);
        continue;
      }
      Use inner = use;
      if (!keeps_elements) inner.route = Digest().add(use.route).add(value->id).add(i).low;
      inner.repeats = use.repeats || repeats_input(value, i) || value->inputs[i]->scope != value->scope;
      const auto* view = value->as<prim::View>();
      inner.is_windowed = use.is_windowed || (view != nullptr && slides(*view));
      inner.is_gathered = use.is_gathered || (value->is<prim::Gather>() && i == 0);
      inner.is_transposed = use.is_transposed || crosses_layouts(value);
      // A product reads each operand once for every tile along the other one, and fastest if it only copies it.
      const auto* attention = value->as<prim::Attention>();
      inner.is_hot = use.is_hot || value->is<prim::PackedConv>() ||
                     (attention != nullptr && !(attention->computes_mask && i == prim::Attention::kScores)) ||
                     (value->is<prim::MatMul>() && value->inputs[prim::MatMul::kB]->is_constant &&
                      !value->as<prim::MatMul>()->computes_a);
      std::vector<Use>& uses = uses_[value->inputs[i]->id];
      if (known_uses_.insert(inner.digest().add(value->inputs[i]->id)).second) uses.push_back(inner);
    }
  }

  /// An operand costs no kernel if the anchor can read it where the tensor under its views lies.
  void store_operand(Value anchor, int input, int kernel) {
    const Value operand = anchor->inputs[input];
    Value base = operand;
    while (!is_region_root(base) && base->is<prim::View, prim::Reshape>()) base = base->inputs[0];
    const auto suits = [&](bool padded) {
      const Placement placement = row_major_placement(0, base.shape(), padded ? padded_elements(base.dtype()) : 1);
      return operand_placement(anchor, input, base, placement, plan_.target);
    };
    if (!suits(false) && !(plan_.target.is_gpu() && suits(true))) base = operand;
    for (Value view = operand; view != base; view = view->inputs[0]) plan_.kernels[kernel].members.push_back(view);
    require_stored(base, !plan_.kernels[kernel].is_setup);
    roles_[base->id].operand_uses.push_back({kernel, input});
  }

  Plan& plan_;
  const Graph& graph_;
  const std::vector<Values>& users_;
  std::vector<Role> roles_;
  std::vector<int> region_;
  std::vector<Cost> costs_;
  std::vector<bool> is_unstorable_;
  std::vector<bool> is_in_loop_;
  std::vector<bool> is_small_selection_;
  std::vector<bool> is_scalar_of_peaks_;
  std::vector<std::vector<Use>> uses_;
  /// Of the indices at which pictures are sampled.
  std::vector<Shape> place_shapes_;
  /// Of all nodes, since one may have thousands.
  std::unordered_set<Digest> known_uses_;
};

}  // namespace

bool is_uploaded(Value value) {
  if (value->is<prim::Known>()) return value->is_constant && value->elements.size() > kMaxSelectedElements;
  return value->is<prim::Constant>();
}

std::vector<Role> fuse(Plan& plan, const std::vector<Values>& users) { return Fuser(plan, users).run(); }

}  // namespace steppe
