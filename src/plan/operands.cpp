#include "plan/operands.h"

#include <algorithm>

#include "plan/indexing.h"
#include "plan/regions.h"

namespace steppe {
namespace {

/// The CPU's kernels take dense tensors.
OperandLayout layout_of(Value anchor, int input, const Target& target) {
  return target.is_gpu() ? target.accelerator->layout_of(*anchor, input)
                         : OperandLayout{.is_direct = true, .is_dense = true};
}

/// Whether every stride on the way from `base` to `value` is positive.
bool only_steps_forward(Value value, Value base) {
  for (; value != base; value = value->inputs[0]) {
    const auto* view = value->as<prim::View>();
    for (int axis = 0; view != nullptr && axis < value.rank(); ++axis) {
      const Expr& step = view->axes[axis].step;
      // A step of 0 or 1 is a broadcast that is decided in the run.
      const bool forward = step.is_constant() ? step.offset() > 0 : step.range().low >= 0 && step.range().high > 1;
      if (value.dim(axis) != 1 && !forward) return false;
    }
  }
  return true;
}

bool is_dense(const Placement& placement, const Shape& shape) {
  const Placement dense = row_major_placement(0, shape);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != 1 && placement.strides[axis] != dense.strides[axis]) return false;
  }
  return true;
}

bool accumulates(const Node& node) { return node.is<prim::Scatter>() && node.as<prim::Scatter>()->op; }

/// Operations whose result is far more sensitive to rounding than their operand.
bool magnifies_rounding(const Node& node) {
  const auto* map = node.as<prim::Map>();
  if (map == nullptr) return node.is<prim::Fourier, prim::Iterate>();
  switch (map->op) {
    case MapOp::kFloor:
    case MapOp::kCeil:
    case MapOp::kRound:
    case MapOp::kRem:
    case MapOp::kExp:
    case MapOp::kExpm1:
    case MapOp::kSin:
    case MapOp::kCos:
    case MapOp::kTan:
      return true;
    default:
      return false;
  }
}

/// Whether `user` takes it through windows in float32, and not through the tensor cores.
bool is_in_windows(Value value, Value user) {
  const auto* layer = user->as<prim::Depthwise>();
  return layer != nullptr && (!layer->conv || user->inputs[prim::Depthwise::kFilters] == value);
}

bool is_row_statistic(Value value) { return !value->is_constant && value.rank() > 0 && value.dim(-1) == 1; }

/// Whether it is a row scaled by its own statistic, and then perhaps by weights.
bool is_normalised(Value value) {
  while (value->is<prim::Map>()) {
    const auto is_whole = [&](Value input) { return !input->is_constant && input.shape() == value.shape(); };
    if (std::ranges::count_if(value->inputs, is_whole) != 1) return false;
    if (std::ranges::any_of(value->inputs, is_row_statistic))
      return value->is_map(MapOp::kMul) || value->is_map(MapOp::kDiv);
    value = *std::ranges::find_if(value->inputs, is_whole);
  }
  return false;
}

/// Whether it starts a short chain of maps that ends in codes.
bool quantizes(Value value, const std::vector<Values>& users) {
  constexpr int kMostSteps = 4;
  for (int step = 0;
       step < kMostSteps && value->is<prim::Map>() && !is_quantization(value) && users[value->id].size() == 1; ++step)
    value = users[value->id][0];
  return is_quantization(value);
}

/// Whether it scales integer sums. The factor may be far too small for a half.
bool scales_sums(Value user) {
  return user->is_map(MapOp::kMul) && std::ranges::any_of(user->inputs, [](Value input) {
           return input->is_map(MapOp::kCast) && input->inputs[0].dtype() == DType::kInt32;
         });
}

/// Whether it is the x of norm(x + f(x)) and comes from a norm too, as in BERT. It is rounded for f anyway, so the sum
/// may read it so. The sum itself has no bound.
bool is_between_norms(Value x, const std::vector<Values>& users, const std::vector<bool>& leads) {
  const auto multiplies = [&](Value user) {
    return is_anchor(user) || quantizes(user, users) ||
           (user->is<prim::Reshape>() && leads[user->id] && std::ranges::any_of(users[user->id], is_anchor));
  };
  const auto adds_before_norm = [&](Value user) {
    const Values& readers = users[user->id];
    return user->is_map(MapOp::kAdd) && readers.size() == 2 && readers[0]->is<prim::Reduce>() &&
           is_row_statistic(readers[0]) && readers[1]->is_map(MapOp::kSub) && is_row_statistic(readers[1]->inputs[1]);
  };
  return std::ranges::any_of(users[x->id], multiplies) && is_normalised(x) &&
         std::ranges::all_of(users[x->id], [&](Value user) { return multiplies(user) || adds_before_norm(user); });
}

}  // namespace

bool reads_directly(Value anchor, int input, const Target& target) {
  return layout_of(anchor, input, target).is_direct;
}

DType operand_type(Value anchor, const Target& target) {
  const DType given = is_anchor(anchor) ? anchor->inputs[0].dtype() : anchor.dtype();
  return target.is_gpu() ? target.accelerator->operand_dtype(given, target.precision_of(anchor->sources)) : given;
}

DType narrow_type(const Target& target) {
  return target.is_gpu() ? target.accelerator->operand_dtype(DType::kFloat32, target.precision) : DType::kFloat32;
}

std::optional<Placement> operand_placement(Value anchor, int input, Value base, const Placement& placement,
                                           const Target& target) {
  const Value operand = anchor->inputs[input];
  auto viewed = viewed_placement(operand, base, placement);
  if (!viewed) return std::nullopt;
  const OperandLayout layout = layout_of(anchor, input, target);
  const auto aligned = [&](const Expr& elements) {
    return elements.known_factor() * size_of(operand_type(anchor, target)) % layout.alignment_bytes == 0;
  };
  const auto is_flipped = [](const Expr& stride) { return stride.range().high <= 0 && stride != 0; };
  if (layout.avoids_flips && std::ranges::any_of(viewed->strides, is_flipped)) return std::nullopt;
  const bool usable = layout.is_dense ? is_dense(*viewed, operand.shape())
                                      : (operand.dim(-1) == 1 || viewed->strides.back() == 1) &&
                                            (!layout.steps_forward || only_steps_forward(operand, base)) &&
                                            aligned(viewed->offset) &&
                                            std::all_of(viewed->strides.begin(), viewed->strides.end() - 1, aligned);
  return usable ? viewed : std::nullopt;
}

std::vector<bool> find_narrowable(const Graph& graph, const std::vector<Values>& users, const Target& target) {
  const std::size_t count = graph.nodes.size();
  std::vector<bool> narrowable(count);
  if (narrow_type(target) == DType::kFloat32) return narrowable;

  // A tensor that no matrix kernel has rounded yet may be an image in 0..255 or a table of any range, and a long sum
  // may pass the largest half.
  std::vector<bool> is_activation(count);
  std::vector<bool> is_sum(count);
  for (const Node& node : graph.nodes) {
    is_activation[node.id] = is_anchor(Value(&node));
    is_sum[node.id] = node.is<prim::Moments, prim::Iterate, prim::Scan, prim::Fourier>() ||
                      (node.is<prim::Reduce>() && !node.as<prim::Reduce>()->windowed);
    for (const Value input : node.inputs) {
      if (is_activation[input->id]) is_activation[node.id] = true;
      if (is_sum[input->id] && !is_anchor(Value(&node)) && input.size() == product(node.shape)) is_sum[node.id] = true;
    }
  }

  std::vector<bool> leads(count, true);       // Every use leads to a matrix operand.
  std::vector<bool> is_operand(count, true);  // Every use is one.
  for (const Value output : graph.outputs) leads[output->id] = false;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const Value value(&*node);
    if (target.precision_of(node->sources) != target.precision) leads[node->id] = false;
    if (node->dtype != DType::kFloat32 || node->is<prim::Readback, prim::Carried, prim::RecurrenceStep>() ||
        accumulates(*node))
      leads[node->id] = false;
    const auto has_usual_precision = [&](Value user) { return target.precision_of(user->sources) == target.precision; };
    const bool is_narrow_stream = leads[node->id] && is_between_norms(value, users, leads) &&
                                  std::ranges::all_of(users[node->id], has_usual_precision);
    for (const Value user : users[node->id]) {
      if (!has_usual_precision(user)) leads[node->id] = false;
      if ((is_anchor(user) && !is_in_windows(value, user)) || user->is<prim::Scores>()) {
        if (user->is<prim::Attention>() &&
            std::count(user->inputs.begin() + prim::Attention::kScores, user->inputs.end(), value) != 0)
          leads[node->id] = false;
        if (user->is<prim::QuantizedMatMul>() && user->inputs[prim::QuantizedMatMul::kScales] == value)
          leads[node->id] = false;
        continue;
      }
      // Codes have fewer bits than a half.
      if (is_quantization(user)) {
        is_operand[node->id] = false;
        continue;
      }
      const bool is_box = user->is<prim::RoiAlign>() && user->inputs[prim::RoiAlign::kBoxes] == value;
      if (!leads[user->id] || magnifies_rounding(*user) || is_box) leads[node->id] = false;
      const bool moves = user->is<prim::View, prim::Reshape, prim::Pad, prim::Concat, prim::Stored>();
      if (!moves || !is_operand[user->id]) is_operand[node->id] = false;
    }
    // The sums of one pass of a large pool are many times its averages.
    const auto* reduce = node->as<prim::Reduce>();
    if (reduce != nullptr && reduce->op == MapOp::kAdd && reduce->windowed && node->inputs[0]->is<prim::View>())
      continue;
    const auto is_scaled = [&](Value user) { return scales_sums(user) && user.size() != value.size(); };
    if (std::ranges::any_of(users[node->id], is_scaled)) continue;
    narrowable[node->id] =
        is_narrow_stream ||
        (leads[node->id] && (is_operand[node->id] || (is_activation[node->id] && !is_sum[node->id])));
  }
  return narrowable;
}

}  // namespace steppe
