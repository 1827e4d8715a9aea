#include <algorithm>
#include <optional>

#include "passes/rewriter.h"

namespace steppe {
namespace {

constexpr int kMaxScoreSteps = 16;

/// Whether it only regroups the batch axes of a stack of matrices.
bool regroups_batch(Value value) {
  if (!value->is<prim::Reshape>()) return false;
  const Value x = value->inputs[0];
  return value.rank() >= 2 && x.rank() >= 2 && value.dim(-1) == x.dim(-1) && value.dim(-2) == x.dim(-2);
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

class Matcher {
 public:
  explicit Matcher(Rewriter& rewriter) : r_(rewriter), b_(rewriter.builder()) {}

  Value operator()(Value value) {
    if (!is_stack_product(value) || !has_kernel(value, value.dim(-1))) return {};
    taken_.clear();
    nan_weight_ = {};
    const Value scores = softmax_input(value->inputs[0]);
    Values path;
    if (!scores || !find_product(scores, path) || path.back().dtype() != value.dtype()) return {};
    if (!may_fuse(taken_, value) || !may_fuse(path, value)) return {};
    r_.absorb(taken_);
    r_.absorb(path);

    const Shape batch(value.shape().begin(), value.shape().end() - 2);
    const auto stacked = [&](Value matrices) {
      Shape shape = batch;
      shape.insert(shape.end(), matrices.shape().end() - 2, matrices.shape().end());
      return b_.reshape(matrices, shape);
    };
    Values scales;
    const Value q = stacked(without_scale(path.back()->inputs[0], scales));
    const Value transposed_k = without_scale(path.back()->inputs[1], scales);
    const Value k = stacked(b_.move_axis(transposed_k, transposed_k.rank() - 1, transposed_k.rank() - 2));
    const Shape& shape = value->inputs[0].shape();
    Value result = b_.add(prim::Scores{}, {q, k}, value.dtype(), shape);
    const auto add_map = [&](Value old, Value fresh, Value before) {
      Values operands;
      for (const Value input : old->inputs) {
        operands.push_back(input == before ? fresh : aligned(r_[input], old, shape));
      }
      return b_.add(old->primitive, std::move(operands), old.dtype(), shape);
    };
    for (const Value scale : scales) result = add_map(scale, result, scale->inputs[scaled_side(scale)]);
    for (auto step = path.rbegin() + 1; step != path.rend(); ++step) {
      if ((*step)->is<prim::Map>()) result = add_map(*step, result, *(step - 1));
    }
    Values inputs{q, k, stacked(r_[value->inputs[1]]), result};
    if (nan_weight_) inputs.push_back(r_[nan_weight_]);
    return b_.add(prim::Attention{}, std::move(inputs), value.dtype(), value.shape());
  }

 private:
  bool has_kernel(Value product, const Dim& head_size) const {
    const Target& target = r_.target();
    return target.accelerator->fuses_attention(product.dtype(), target.precision_of(product->sources), head_size);
  }

  /// Nodes that are kept in float32 stay apart, unless the kernel has that precision.
  bool may_fuse(const Values& values, Value attention) const {
    const Target& target = r_.target();
    return std::all_of(values.begin(), values.end(), [&](Value value) {
      return target.accelerator->fuses_attention(attention.dtype(), target.precision_of(value->sources),
                                                 attention.dim(-1));
    });
  }

  /// An operand of the old `map`, for the same map over `shape`.
  Value aligned(Value operand, Value map, const Shape& shape) {
    if (operand.size() == 1) return b_.reshape(operand, Shape(shape.size(), 1));
    return map.shape() == shape ? operand : b_.reshape(b_.expand(operand, map.shape()), shape);
  }

  bool take(Value value, std::size_t users) {
    taken_.push_back(value);
    const Values& outputs = value->graph->outputs;
    return r_.users(value).size() == users && std::find(outputs.begin(), outputs.end(), value) == outputs.end();
  }

  bool take_row_reduce(Value value, MapOp op, Value x) {
    const auto* reduce = value->as<prim::Reduce>();
    return reduce != nullptr && reduce->op == op && reduce->axes == Axes{x.rank() - 1} && value->inputs[0] == x &&
           take(value, 1);
  }

  Value softmax_input(Value weights) {
    std::size_t users = 1;
    while ((weights->is_map(MapOp::kCast) && is_float(weights->inputs[0].dtype())) || regroups_batch(weights) ||
           zeroes_nans(weights)) {
      if (!take(weights, users)) return {};
      users = zeroes_nans(weights) ? 2 : 1;
      if (users == 2) {
        if (!take(weights->inputs[0], 1) || !take(weights->inputs[0]->inputs[0], 1)) return {};
        nan_weight_ = Selection(*weights).if_true;
      }
      weights = weights->inputs.back();
    }
    if (!weights->is_map(MapOp::kDiv) || !take(weights, users)) return {};
    const Value powers = weights->inputs[0];
    if (!powers->is_map(MapOp::kExp) || !take(powers, 2) || !take_row_reduce(weights->inputs[1], MapOp::kAdd, powers)) {
      return {};
    }
    const Value shifted = powers->inputs[0];
    if (!shifted->is_map(MapOp::kSub) || !take(shifted, 1)) return {};
    const Value scores = shifted->inputs[0];
    const bool fits = arithmetic_type(scores.dtype()) == DType::kFloat32 && take(scores, 2);
    return fits && take_row_reduce(shifted->inputs[1], MapOp::kMax, scores) ? scores : Value();
  }

  /// Appends the way from `value` back to q kᵀ.
  bool find_product(Value value, Values& path) {
    if (path.size() > kMaxScoreSteps || (!path.empty() && !r_.only_user(value))) return false;
    path.push_back(value);
    if (is_stack_product(value) && has_kernel(value, value->inputs[0].dim(-1))) return true;
    if (regroups_batch(value) && find_product(value->inputs[0], path)) return true;
    for (const Value input : value->inputs) {
      if (value->is<prim::Map>() && input.shape() == value.shape() && find_product(input, path)) return true;
    }
    path.pop_back();
    return false;
  }

  static int scaled_side(Value map) { return map->is_map(MapOp::kMul) && map->inputs[0].size() == 1 ? 1 : 0; }

  /// Exporters scale the queries or the keys. Scaling the scores instead saves storing them again.
  Value without_scale(Value operand, Values& scales) {
    if (operand->is<prim::View>() && operand->as<prim::View>()->permutes) {
      const Value inner = operand->inputs[0];
      if (!inner->is<prim::Map>()) return r_[operand];
      Axes order;
      for (const auto& axis : operand->as<prim::View>()->axes) order.push_back(axis.source);
      const Axes all = axis_range(0, inner.rank());
      if (!std::is_permutation(order.begin(), order.end(), all.begin(), all.end())) return r_[operand];
      return b_.relabel(b_.transpose(without_scale(inner, scales), order), operand.shape());
    }
    const bool scales_all = (operand->is_map(MapOp::kMul) || operand->is_map(MapOp::kDiv)) &&
                            operand->inputs[1 - scaled_side(operand)].size() == 1;
    if (!scales_all) return r_[operand];
    r_.absorb({operand});
    scales.push_back(operand);
    return r_[operand->inputs[scaled_side(operand)]];
  }

  Rewriter& r_;
  Builder& b_;
  Values taken_;
  Value nan_weight_;
};

/// A product with a constant matrix that only an attention reads, perhaps after a bias.
struct Projection {
  Value product;
  Value result;
  Value bias;
};

std::optional<Projection> as_projection(const Rewriter& r, Value product) {
  if (!product->is<prim::MatMul>() || !product->inputs[1]->is_constant || product->inputs[1].rank() != 2)
    return std::nullopt;
  Projection projection{product, product};
  if (const Value sum = r.only_user(product); sum && sum->is_map(MapOp::kAdd) && sum.shape() == product.shape()) {
    projection = {product, sum, sum->inputs[sum->inputs[0] == product ? 1 : 0]};
    if (!projection.bias->is_constant || projection.bias.size() != projection.bias.dim(-1)) return std::nullopt;
  }
  Value viewed = projection.result;
  while (r.only_user(viewed) && r.only_user(viewed)->is<prim::View, prim::Reshape>()) viewed = r.only_user(viewed);
  const Values& users = r.users(viewed);
  const auto attends = [](Value user) { return user->is<prim::Attention, prim::Scores>(); };
  return !users.empty() && std::all_of(users.begin(), users.end(), attends) ? std::optional(projection) : std::nullopt;
}

/// The constant in the new graph, where the rewriter may not have come to it yet.
Value copy_constant(Rewriter& r, Value old) {
  if (r[old]) return r[old];
  Values inputs;
  for (const Value input : old->inputs) inputs.push_back(copy_constant(r, input));
  return r.builder().add(old->primitive, std::move(inputs), old.dtype(), old.shape(), old->elements);
}

}  // namespace

std::unique_ptr<Graph> fuse_attention(const Graph& graph, const Target& target) {
  Rewriter rewriter(graph, target);
  return rewriter.apply(Matcher(rewriter));
}

std::unique_ptr<Graph> merge_projections(const Graph& graph, const Target& target) {
  Rewriter r(graph, target);
  Builder& b = r.builder();
  std::unordered_map<Value, Value> merged;
  return r.apply([&](Value value) {
    if (merged.contains(value) || !as_projection(r, value)) return merged.contains(value) ? merged[value] : Value();
    std::vector<Projection> siblings;
    for (const Value user : r.users(value->inputs[0])) {
      const auto sibling =
          user->scope == value->scope && user->inputs[0] == value->inputs[0] ? as_projection(r, user) : std::nullopt;
      if (sibling && !merged.contains(sibling->result)) siblings.push_back(*sibling);
    }
    if (siblings.size() < 2) return Value();
    Values weights;
    Values biases;
    for (const Projection& sibling : siblings) {
      r.absorb({sibling.product, sibling.result});
      weights.push_back(copy_constant(r, sibling.product->inputs[1]));
      const Value bias = sibling.bias ? copy_constant(r, sibling.bias) : b.scalar(value.dtype(), 0);
      biases.push_back(b.expand(b.reshape(bias, {bias.size()}), {sibling.product.dim(-1)}));
    }
    const Value weight = b.concat(weights, 1);
    Shape shape = value.shape();
    shape.back() = weight.dim(1);
    const Value all = b.add(prim::MatMul{}, {r[value->inputs[0]], weight}, value.dtype(), shape) + b.concat(biases, 0);
    Expr start;
    for (const Projection& sibling : siblings) {
      merged[sibling.result] = b.slice(all, value.rank() - 1, start, sibling.product.dim(-1));
      start = start + sibling.product.dim(-1);
    }
    return merged.contains(value) ? merged[value] : Value();
  });
}

}  // namespace steppe
