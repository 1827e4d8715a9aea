#include "ir/state_layout.h"

#include <algorithm>
#include <unordered_set>

#include "ir/stored_order.h"

namespace steppe {
namespace {

/// For one thread: the elements of any node, and of all the states.
constexpr std::int64_t kMaxElements = 64;
/// A thread takes about as long over this many simple operations as a host's loop does over its launches.
constexpr std::int64_t kMaxWork = 1024;
constexpr std::int64_t kWorkOfCostlyMap = 12;
constexpr int kMaxLanes = 32;

/// A thread keeps a vector of a split axis, or two if that saves a shuffle among many.
int lanes_for(std::int64_t extent) {
  const std::int64_t least = extent >= 64 ? 8 : 4;
  int lanes = 1;
  while (lanes < kMaxLanes && extent % (2 * lanes) == 0 && extent / (2 * lanes) >= least) lanes *= 2;
  return lanes;
}

/// Sorts the nodes' axes into classes, whose members always have the same coordinate.
class AxisClasses {
 public:
  std::optional<StateLayout> find(const Values& states, const Values& nexts, const Values& results) {
    for (const Values* operands : {&states, &nexts, &results})
      std::ranges::for_each(*operands, [&](Value x) { visit(x); });
    for (std::size_t i = 0; i < states.size(); ++i) join_all_but({}, nexts[i], states[i]);
    if (!is_regular_) return std::nullopt;
    for (const Value node : nodes_) {
      for (int axis = 1; axis < node.rank(); ++axis) {
        for (int other = 1; other < axis; ++other)
          class_of(node, axis).is_mixed |= &class_of(node, axis) == &class_of(node, other);
      }
    }
    StateLayout layout;
    if (!choose_grid(layout)) return std::nullopt;
    choose_split(layout);
    for (const Value node : nodes_) {
      std::vector<int>& roles = layout.roles[node] = {StateLayout::kWhole};
      for (int axis = 1; axis < node.rank(); ++axis) roles.push_back(class_of(node, axis).role);
    }
    const auto has_threads = [&](Value result) {
      for (int place = 0; place < layout.grid.size(); ++place) {
        if (layout.grid[place].range().low < 1 && std::ranges::count(layout.roles.at(result), place) == 0) return false;
      }
      return true;
    };
    return fits_registers(layout, states) && std::ranges::all_of(results, has_threads) ? std::optional(layout)
                                                                                       : std::nullopt;
  }

 private:
  struct Class {
    std::size_t parent = 0;
    bool is_reduced = false;
    /// Some node moves elements along it.
    bool is_mixed = false;
    int role = StateLayout::kWhole;
  };

  bool is_stateful(Value x) const { return first_class_.contains(x); }

  Class& class_of(Value x, int axis) {
    std::size_t at = first_class_.at(x) + axis;
    while (classes_[at].parent != at) at = classes_[at].parent;
    return classes_[at];
  }

  void join(Value a, int a_axis, Value b, int b_axis) {
    const Class from = class_of(b, b_axis);
    Class& to = class_of(a, a_axis);
    to.is_reduced |= from.is_reduced;
    to.is_mixed |= from.is_mixed;
    classes_[from.parent].parent = to.parent;
  }

  void mix(Value x, int axis) {
    if (is_stateful(x)) class_of(x, axis).is_mixed = true;
  }

  void join_all_but(const Axes& axes, Value input, Value node) {
    for (int axis = 1; is_stateful(input) && axis < input.rank(); ++axis) {
      if (input.dim(axis) != 1 && std::ranges::count(axes, axis) == 0) join(input, axis, node, axis);
    }
  }

  void visit(Value node) {
    if (!node->is_in(Category::kFusible) || !seen_.insert(node).second) return;
    if (!node->is<prim::State>()) {
      for (const Value input : node->inputs) {
        // Nothing before the first State depends on one.
        if (input->id > first_state_) visit(input);
      }
      if (std::ranges::none_of(node->inputs, [&](Value input) { return is_stateful(input); })) return;
    }
    first_state_ = nodes_.empty() ? node->id : std::min(first_state_, node->id);
    nodes_.push_back(node);
    first_class_[node] = classes_.size();
    for (int axis = 0; axis < node.rank(); ++axis) classes_.push_back({classes_.size()});
    if (!node->is<prim::State>()) relate(node);
  }

  void relate(Value node) {
    const Value x = node->inputs[0];
    Axes moved;
    if (const auto* view = node->as<prim::View>()) return relate_view(*view, x, node);
    if (node->is<prim::Reshape>()) return relate_reshape(x, node);
    if (const auto* reduce = node->as<prim::Reduce>()) {
      for (const int axis : reduce->axes) class_of(x, axis).is_reduced = true;
      return join_all_but(reduce->axes, x, node);
    }
    if (const auto* concat = node->as<prim::Concat>()) {
      moved = {concat->axis};
      for (const Value part : node->inputs) is_regular_ &= part.dim(concat->axis).is_constant();
    } else if (const auto* pad = node->as<prim::Pad>()) {
      for (int axis = 1; axis < x.rank(); ++axis) {
        if (node.dim(axis) != x.dim(axis)) moved.push_back(axis);
        is_regular_ &= pad->before[axis].is_constant();
      }
    } else {
      is_regular_ &= node->is<prim::Map>() || (node->is<prim::Gather>() && !is_stateful(x));
    }
    for (const Value input : node->inputs) join_all_but(moved, input, node);
    for (const int axis : moved) {
      mix(node, axis);
      for (const Value input : node->inputs) mix(input, axis);
    }
  }

  void relate_view(const prim::View& view, Value x, Value node) {
    std::vector<bool> is_kept(x.rank());
    for (int axis = 1; axis < node.rank(); ++axis) {
      const auto& [source, step] = view.axes[axis];
      if (source < 0 || node.dim(axis) == 1) continue;
      is_kept[source] = view.permutes || (view.starts[source] == 0 && step == 1 && node.dim(axis) == x.dim(source) &&
                                          std::ranges::count(view.axes, source, &prim::View::Axis::source) == 1);
      is_kept[source] ? join(x, source, node, axis) : mix(node, axis);
      is_regular_ &= step.is_constant();
    }
    for (int axis = 1; axis < x.rank(); ++axis) {
      if (!is_kept[axis]) mix(x, axis);
      is_regular_ &= view.starts[axis].is_constant();
    }
  }

  void relate_reshape(Value x, Value node) {
    const auto one_step = [](Shape shape) {
      shape[0] = 1;
      return shape;
    };
    for (const AxisGroup& group : group_axes(one_step(x.shape()), one_step(node.shape()))) {
      if (group.from.size() == 1 && group.to.size() == 1) {
        join(x, group.from[0], node, group.to[0]);
        continue;
      }
      for (const int axis : group.from) mix(x, axis);
      for (const int axis : group.to) mix(node, axis);
    }
  }

  Axes pointwise_axes(Value node) {
    Axes axes;
    for (int axis = 1; axis < node.rank(); ++axis) {
      if (node.dim(axis) != 1 && !class_of(node, axis).is_mixed && !class_of(node, axis).is_reduced)
        axes.push_back(axis);
    }
    return axes;
  }

  /// Some node must span the grid, or else unrelated axes would multiply.
  bool choose_grid(StateLayout& layout) {
    const Value widest = std::ranges::max(nodes_, {}, [&](Value node) { return pointwise_axes(node).size(); });
    for (const int axis : pointwise_axes(widest)) {
      class_of(widest, axis).role = static_cast<int>(layout.grid.size());
      layout.grid.push_back(widest.dim(axis));
    }
    return std::ranges::all_of(nodes_, [&](Value node) {
      return std::ranges::all_of(pointwise_axes(node), [&](int axis) { return class_of(node, axis).role >= 0; });
    });
  }

  void choose_split(StateLayout& layout) {
    Class* best = nullptr;
    for (const Value node : nodes_) {
      for (int axis = 1; axis < node.rank(); ++axis) {
        Class& own = class_of(node, axis);
        const int lanes = lanes_for(node.dim(axis).constant().value_or(1));
        if (!own.is_reduced || own.is_mixed || lanes <= layout.lanes) continue;
        best = &own;
        layout.lanes = lanes;
      }
    }
    if (best != nullptr) best->role = StateLayout::kSplit;
  }

  bool fits_registers(const StateLayout& layout, const Values& states) const {
    std::int64_t work = 0;
    std::int64_t carried = 0;
    for (const Value node : nodes_) {
      Expr size = 1;
      for (int axis = 1; axis < node.rank(); ++axis) {
        const int role = layout.roles.at(node)[axis];
        if (role < 0) size = size * floor_div(node.dim(axis), role == StateLayout::kSplit ? layout.lanes : 1);
      }
      if (!size.is_constant() || size.offset() > kMaxElements) return false;
      const bool is_costly = node->is<prim::Map>() && traits_of(node->as<prim::Map>()->op).is_costly;
      if (!node->is<prim::View, prim::Reshape>()) work += size.offset() * (is_costly ? kWorkOfCostlyMap : 1);
      carried += std::ranges::count(states, node) * size.offset();
    }
    return work <= kMaxWork && carried <= kMaxElements;
  }

  /// Those that depend on a State, each after its inputs.
  Values nodes_;
  int first_state_ = 0;
  std::unordered_set<Value> seen_;
  std::unordered_map<Value, std::size_t> first_class_;
  std::vector<Class> classes_;
  /// Each coordinate on a mixed axis will be a constant.
  bool is_regular_ = true;
};

}  // namespace

std::optional<StateLayout> find_state_layout(const Values& states, const Values& nexts, const Values& results) {
  return AxisClasses().find(states, nexts, results);
}

}  // namespace steppe
