#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "passes/attention_biases.h"

namespace steppe {
namespace {

constexpr int kMaxScoreSteps = 16;

/// Whether it only regroups the batch axes of a stack of matrices.
bool regroups_batch(Value value) {
  if (!value->is<prim::Reshape>()) return false;
  const Value x = value->inputs[0];
  return value.rank() >= 2 && x.rank() >= 2 && value.dim(-1) == x.dim(-1) && value.dim(-2) == x.dim(-2);
}

bool transposes_matrices(Value x) {
  if (x.rank() < 2) return false;
  Axes order = axis_range(0, x.rank());
  std::swap(order.rbegin()[0], order.rbegin()[1]);
  return permutation_of(x) == order;
}

/// Whether each matrix of the first operand has its own of the second.
bool is_stack_product(Value value) {
  if (!value->is<prim::MatMul>()) return false;
  const Value a = value->inputs[0];
  return a.rank() == value->inputs[1].rank() || a.size() == a.dim(-2) * a.dim(-1);
}

/// Whether it is Where(IsNaN(x), 0, x), which PyTorch puts after a masked softmax for the queries that see no key.
bool zeroes_nans(Value value) {
  if (!value->is_map(MapOp::kSelect)) return false;
  const auto [is_nan, replacement, x] = Selection(*value);
  return uniform_constant(replacement) == 0 && is_nan->is_map(MapOp::kNot) &&
         is_nan->inputs[0]->is_map(MapOp::kEqual) && is_nan->inputs[0]->inputs == Values{x, x} &&
         x.shape() == value.shape();
}

/// How many heads share each of these keys or values, which exporters spell as an Expand and a Reshape.
std::int64_t group_size(Value x) {
  for (bool is_merged = false; x->is<prim::View, prim::Reshape>(); x = x->inputs[0]) {
    const auto* view = x->as<prim::View>();
    is_merged = is_merged || view == nullptr;
    for (int axis = 0; is_merged && view != nullptr && axis < x.rank(); ++axis) {
      if (view->axes[axis].source < 0 && x.dim(axis) != 1) return x.dim(axis).constant().value_or(1);
    }
  }
  return 1;
}

/// Folds into `scale` a step that casts `scores`, or multiplies them by a positive constant.
bool fold_into_scale(const ScoreStep& step, float& scale) {
  const Value map = step.map;
  if (map->is_map(MapOp::kCast)) return is_float(map.dtype());
  const bool divides = map->is_map(MapOp::kDiv) && step.place == 0;
  const auto factor =
      divides || map->is_map(MapOp::kMul) ? uniform_constant(map->inputs[1 - step.place]) : std::nullopt;
  if (!factor) return false;
  const auto scaled = static_cast<float>(divides ? scale / as_double(*factor) : scale * as_double(*factor));
  if (!std::isnormal(scaled) || scaled < 0) return false;
  scale = scaled;
  return true;
}

class Matcher {
 public:
  explicit Matcher(Rewriter& rewriter) : r_(rewriter), b_(rewriter.builder()) {}

  Value operator()(Value value) {
    if (!is_stack_product(value) || !is_float(value.dtype())) return {};
    taken_.clear();
    attention_ = {};
    is_transposed_ = is_read_elsewhere_ = false;
    const Value scores = softmax_input(value->inputs[0]);
    if (!scores) return {};
    if (is_read_elsewhere_) return decline("its scores or weights are also read by another node, or are outputs");
    const Shape& weights = value->inputs[0].shape();
    std::vector<ScoreStep> path;
    if (!find_product(scores, is_transposed_, weights, path))
      return decline(
          "its input is not a pointwise function of a product that nothing else reads, with a constant head size");
    const Value product = path.back().map;
    Values nodes;
    for (const ScoreStep& step : path) nodes.push_back(step.map);
    nodes.insert(nodes.end(), taken_.begin(), taken_.end());
    nodes.push_back(value);
    const std::optional<DType> dtype = operand_dtype(product, value, nodes);
    if (!dtype) {
      return decline(
          fmt::format("this GPU has no fused kernel for heads of {} in {} and values of {} in {}, in the precision {}",
                      product->inputs[0].dim(-1), name_of(product.dtype()), value.dim(-1), name_of(value.dtype()),
                      name_of(r_.target().precision_of(taken_.back()->sources))));
    }
    r_.absorb(nodes);

    std::vector<ScoreStep> steps;
    Value q = bare(product->inputs[0], *dtype, &steps);
    const Value transposed_k = bare(product->inputs[1], *dtype, &steps);
    Value k = b_.move_axis(transposed_k, transposed_k.rank() - 1, transposed_k.rank() - 2);
    if (path.back().is_transposed) std::swap(q, k);
    Value v = bare(value->inputs[1], *dtype, nullptr);
    std::copy_if(path.rbegin(), path.rend(), std::back_inserter(steps),
                 [](const ScoreStep& step) { return step.map->is<prim::Map>(); });
    while (!steps.empty() && fold_into_scale(steps.front(), attention_.scale)) steps.erase(steps.begin());
    mark_bias(r_, steps, weights);

    // With an axis of its own for each group of heads, the keys' broadcast is a stride of 0 rather than a copy.
    Shape batch(value.shape().begin(), value.shape().end() - 2);
    if (const std::int64_t group = group_size(k);
        group > 1 && !batch.empty() && batch.back().known_factor() % group == 0) {
      batch.back() = floor_div(batch.back(), group);
      batch.emplace_back(group);
    }
    const auto stacked = [&](const Shape& matrices) {
      Shape shape = batch;
      shape.insert(shape.end(), matrices.end() - 2, matrices.end());
      return shape;
    };
    for (Value* operand : {&q, &k, &v}) *operand = b_.reshape(*operand, stacked(operand->shape()));
    const Shape shape = stacked(weights);
    Value result =
        b_.add(prim::Scores{}, {q, k}, steps.empty() ? scores.dtype() : steps.front().scores().dtype(), shape);
    Value bias;
    for (const ScoreStep& step : steps) {
      if (step.is_bias) {
        bias = bias_operand(r_, step, batch);
        continue;
      }
      result = b_.cast(result, step.scores().dtype());
      Values operands;
      for (const Value input : step.map->inputs) {
        const ScopedSources only_indexes(r_, {});
        operands.push_back(input == step.scores() ? result : aligned(step.operand(r_, input), step.shape(), shape));
      }
      result = b_.add(step.map->primitive, std::move(operands), step.map.dtype(), shape);
    }
    Values inputs{q, k, v, result};
    if (const Value blocks = classify_blocks(r_, steps, weights, batch, attention_)) inputs.push_back(blocks);
    attention_.has_bias = static_cast<bool>(bias);
    if (bias) inputs.push_back(bias);
    return b_.cast(b_.reshape(b_.add(attention_, std::move(inputs), *dtype, stacked(value.shape())), value.shape()),
                   value.dtype());
  }

 private:
  Value decline(std::string reason) {
    const std::vector<int>& sources = taken_.back()->sources;
    if (!sources.empty()) b_.graph().unfused_attention.emplace_back(sources.front(), std::move(reason));
    return {};
  }

  /// The type in which a kernel takes the operands of both products, if there is one. Files of halves often widen some
  /// of them first. Tensor cores would round the weights to float16's 11 bits anyway, so those stay narrow.
  /// Operands of different types are widened.
  std::optional<DType> operand_dtype(Value first, Value second, const Values& nodes) const {
    const Target& target = r_.target();
    const auto is_exact = [&](Value node) { return target.precision_of(node->sources) == Precision::kFp32; };
    const bool are_halves = is_widened_float16(first->inputs[0]) && is_widened_float16(first->inputs[1]) &&
                            is_widened_float16(second->inputs[1]);
    const bool narrows = are_halves && std::ranges::none_of(nodes, is_exact);
    const bool widens = first.dtype() != second.dtype() || !target.accelerator->multiplies(second.dtype());
    const DType dtype = narrows ? DType::kFloat16 : widens ? DType::kFloat32 : second.dtype();
    // One node that is kept in float32 makes the whole kernel exact.
    const auto fuses = [&](Value node) {
      return target.accelerator->fuses_attention(dtype, target.precision_of(node->sources), first->inputs[0].dim(-1),
                                                 second.dim(-1));
    };
    const bool sums_float32 =
        arithmetic_type(first.dtype()) == DType::kFloat32 && arithmetic_type(second.dtype()) == DType::kFloat32;
    return sums_float32 && std::ranges::all_of(nodes, fuses) ? std::optional(dtype) : std::nullopt;
  }

  /// An operand of a map over `from`, for the same map over `shape`.
  Value aligned(Value operand, const Shape& from, const Shape& shape) {
    if (operand.size() == 1) return b_.reshape(operand, Shape(shape.size(), 1));
    return from == shape ? operand : b_.reshape(b_.expand(operand, from), shape);
  }

  /// Claims a node that the pattern reads so many times.
  void take(Value value, std::size_t users) {
    taken_.push_back(value);
    is_read_elsewhere_ |= r_.users(value).size() != users || std::ranges::count(value->graph->outputs, value) > 0;
  }

  bool reduces_keys(Value value, MapOp op, Value x) const {
    const auto* reduce = value->as<prim::Reduce>();
    return reduce != nullptr && reduce->op == op && reduce->axes == Axes{x.rank() - (is_transposed_ ? 2 : 1)} &&
           value->inputs[0] == x;
  }

  /// What `weights` are the softmax of. The last node that it takes is the softmax's own.
  Value softmax_input(Value weights) {
    std::size_t users = 1;
    while ((weights->is_map(MapOp::kCast) && is_float(weights->inputs[0].dtype())) || regroups_batch(weights) ||
           transposes_matrices(weights) || zeroes_nans(weights)) {
      take(weights, users);
      is_transposed_ = is_transposed_ != transposes_matrices(weights);
      users = zeroes_nans(weights) ? 2 : 1;
      if (users == 2) {
        take(weights->inputs[0], 1);
        take(weights->inputs[0]->inputs[0], 1);
        attention_.zeroes_nans = true;
      }
      weights = weights->inputs.back();
    }
    if (!weights->is_map(MapOp::kDiv) || !weights->inputs[0]->is_map(MapOp::kExp)) return {};
    const Value powers = weights->inputs[0];
    const Value shifted = powers->inputs[0];
    if (!reduces_keys(weights->inputs[1], MapOp::kAdd, powers) || !shifted->is_map(MapOp::kSub)) return {};
    const Value scores = shifted->inputs[0];
    if (!reduces_keys(shifted->inputs[1], MapOp::kMax, scores) || arithmetic_type(scores.dtype()) != DType::kFloat32)
      return {};
    take(scores, 2);
    take(powers, 2);
    for (const Value once : {shifted->inputs[1], shifted, weights->inputs[1]}) take(once, 1);
    take(weights, users);
    return scores;
  }

  /// Appends the way from `value` back to the product of queries and keys, for weights of this shape. On the way the
  /// scores may have any shape, as for a bias by the rows and columns of a picture.
  bool find_product(Value value, bool is_transposed, const Shape& weights, std::vector<ScoreStep>& path) {
    if (path.size() > kMaxScoreSteps || (!path.empty() && !r_.only_user(value))) return false;
    path.push_back({.map = value, .is_transposed = is_transposed});
    const bool has_matrices =
        value.rank() >= 2 && std::equal(weights.end() - 2, weights.end(), path.back().shape().end() - 2);
    if (has_matrices && is_stack_product(value) && value->inputs[0].dim(-1).is_constant()) return true;
    const bool transposes = has_matrices && transposes_matrices(value);
    const bool passes =
        transposes || value->is<prim::Map>() || (is_transposed ? regroups_batch(value) : value->is<prim::Reshape>());
    for (int place = 0; passes && place < value->inputs.size(); ++place) {
      const Value input = value->inputs[place];
      path.back().place = place;
      if ((!value->is<prim::Map>() || input.shape() == value.shape()) &&
          find_product(input, is_transposed != transposes, weights, path))
        return true;
    }
    path.pop_back();
    return false;
  }

  /// Where the tensor is in a map that multiplies or divides all of it by one number; otherwise -1.
  static int scaled_side(Value map) {
    if (map->is_map(MapOp::kMul) && map->inputs[0].size() == 1) return 1;
    return (map->is_map(MapOp::kMul) || map->is_map(MapOp::kDiv)) && map->inputs[1].size() == 1 ? 0 : -1;
  }

  /// Whether it is float16, but for what `bare` can take off.
  static bool is_widened_float16(Value x) {
    while (x.dtype() == DType::kFloat32) {
      const bool is_scaled = scaled_side(x) >= 0 && uniform_constant(x->inputs[1 - scaled_side(x)]);
      if (!is_scaled && !permutation_of(x) && !x->is_map(MapOp::kCast)) return false;
      x = x->inputs[std::max(scaled_side(x), 0)];
    }
    return x.dtype() == DType::kFloat16;
  }

  /// The operand as `dtype`. Exporters scale the queries or the keys. Scaling the scores instead, by the steps that
  /// this adds to `scales`, saves storing them again.
  Value bare(Value operand, DType dtype, std::vector<ScoreStep>* scales) {
    if (const auto order = permutation_of(operand); order && operand->inputs[0]->is<prim::Map>())
      return b_.relabel(b_.transpose(bare(operand->inputs[0], dtype, scales), *order), operand.shape());
    const bool is_cast = operand.dtype() != dtype && operand->is_map(MapOp::kCast);
    const int side = scales != nullptr ? scaled_side(operand) : -1;
    if (!is_cast && side < 0) return b_.cast(r_[operand], dtype);
    r_.absorb({operand});
    if (!is_cast) scales->push_back({operand, side});
    return bare(operand->inputs[std::max(side, 0)], dtype, scales);
  }

  Rewriter& r_;
  Builder& b_;
  Values taken_;
  prim::Attention attention_;
  /// Whether the softmax sees the keys as rows.
  bool is_transposed_ = false;
  bool is_read_elsewhere_ = false;
};

}  // namespace

std::unique_ptr<Graph> fuse_attention(const Graph& graph, const Target& target) {
  Rewriter rewriter(graph, target);
  return rewriter.apply(Matcher(rewriter));
}

}  // namespace steppe
