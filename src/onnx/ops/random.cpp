// Random numbers. Each is a hash of the run's key, the node, the iterations of the loops round it, and its own place,
// so it fuses like any map, and is the same on both back ends and wherever it is recomputed.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "onnx/model.h"
#include "onnx/ops/common.h"
#include "onnx/random_key.h"

namespace steppe::onnx {
namespace {

Value word(Builder& b, std::uint64_t bits) { return b.known(DType::kUint64, {}, {std::bit_cast<std::int64_t>(bits)}); }
Value shifted_right(Builder& b, Value x, int bits) { return b.map(MapOp::kShiftRight, {x, word(b, bits)}); }

/// The number at `place` in the SplitMix64 sequence that starts from `state`.
Value split_mix(Builder& b, Value state, Value place) {
  const auto folded = [&](Value x, int bits) { return b.map(MapOp::kXor, {x, shifted_right(b, x, bits)}); };
  Value x = state + (b.cast(place, DType::kUint64) + word(b, 1)) * word(b, 0x9e3779b97f4a7c15);
  x = folded(x, 30) * word(b, 0xbf58476d1ce4e5b9);
  x = folded(x, 27) * word(b, 0x94d049bb133111eb);
  return folded(x, 31);
}

/// The numbers of the iterations of the loops that are being built.
Exprs open_iterations(const Graph& graph) {
  Exprs iterations;
  for (const Node& node : graph.nodes) {
    if (const auto* loop = node.as<prim::Loop>()) iterations.push_back(loop->symbols.front());
    if (node.is<prim::Repeat>()) iterations.pop_back();
  }
  return iterations;
}

/// The state of the node's own sequence in this run.
Value stream_of(Builder& b, OnnxNode& node) {
  const auto key = [&](int place) { return b.squeeze(b.slice(random_key(b), 0, place, 1), {0}); };
  const Value seed =
      node.has("seed") ? word(b, std::bit_cast<std::uint64_t>(node.real("seed"))) : b.cast(key(0), DType::kUint64);
  // Each node has a source of its own, and so has each copy of it in an unrolled loop.
  Value state = split_mix(b, split_mix(b, seed, key(1)), b.scalar(std::ssize(b.graph().sources)));
  for (const Expr& iteration : open_iterations(b.graph())) state = split_mix(b, state, b.scalar(iteration));
  return b.stored(state);
}

/// Evenly spread inside (0, 1), in the arithmetic type of `dtype`.
Value unit_draws(Builder& b, Value state, const Shape& shape, DType dtype) {
  if (!is_float(dtype)) invalid("the result's type is {}, but must be a floating-point type.", name_of(dtype));
  Value place = b.scalar(0);
  const Values at = coordinates(b, shape);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) place = place * b.scalar(shape[axis]) + at[axis];
  // One bit fewer than the type holds leaves room for the half.
  const int bits = dtype == DType::kFloat64 ? 52 : 23;
  const Value steps = b.cast(shifted_right(b, split_mix(b, state, place), 64 - bits), arithmetic_type(dtype));
  return b.expand((steps + 0.5) * std::ldexp(1.0, -bits), shape);
}

Value uniform(Builder& b, OnnxNode& node, const Shape& shape, DType dtype) {
  const double low = node.real("low", 0);
  return b.cast(unit_draws(b, stream_of(b, node), shape, dtype) * (node.real("high", 1) - low) + low, dtype);
}

// By the Box-Muller transform.
Value normal(Builder& b, OnnxNode& node, const Shape& shape, DType dtype) {
  const Value state = stream_of(b, node);
  const auto draws = [&](int which) { return unit_draws(b, split_mix(b, state, b.scalar(which)), shape, dtype); };
  const Value radius = unary(b, MapOp::kSqrt, unary(b, MapOp::kLog, draws(0)) * -2.0);
  const Value x = radius * unary(b, MapOp::kCos, draws(1) * (2 * std::numbers::pi));
  return b.cast(x * node.real("scale", 1) + node.real("mean", 0), dtype);
}

using Distribution = Value (*)(Builder&, OnnxNode&, const Shape&, DType);

template <Distribution kDraw>
Value lower_of_shape(Builder& b, OnnxNode& node) {
  const Integers extents = node.integers("shape");
  const Shape shape = host_shape(b, b.list({extents.begin(), extents.end()}), "the extents");
  return kDraw(b, node, shape, node.dtype("dtype", DType::kFloat32));
}

template <Distribution kDraw>
Value lower_like(Builder& b, OnnxNode& node) {
  const Value x = node.input(0);
  return kDraw(b, node, x.shape(), node.dtype("dtype", x.dtype()));
}

Value lower_bernoulli(Builder& b, OnnxNode& node) {
  const Value chance = require_float(node.input(0));
  const Value draws = unit_draws(b, stream_of(b, node), chance.shape(), chance.dtype());
  return b.cast(b.less(draws, widened(b, chance)), node.dtype("dtype", chance.dtype()));
}

// The greatest of the log-probabilities, each plus Gumbel noise, falls on a class with that class's probability.
Value lower_multinomial(Builder& b, OnnxNode& node) {
  const Value logits = require_float(node.input(0, 2, 2));
  const std::int64_t samples = node.integer("sample_size", 1);
  if (samples < 1) invalid("sample_size is {}, but must be positive.", samples);
  const DType dtype = node.dtype("dtype", DType::kInt32);
  if (dtype != DType::kInt32 && dtype != DType::kInt64)
    invalid("dtype is {}, but must be int32 or int64.", name_of(dtype));
  const Value draws = unit_draws(b, stream_of(b, node), {logits.dim(0), samples, logits.dim(1)}, logits.dtype());
  const Value scores = b.unsqueeze(widened(b, logits), {1}) - unary(b, MapOp::kLog, -unary(b, MapOp::kLog, draws));
  return b.cast(b.squeeze(place_of_extreme(b, MapOp::kMax, scores, 2, /*last=*/false), {2}), dtype);
}

Values lower_dropout(Builder& b, OnnxNode& node) {
  const Value x = node.input(0);
  for (const std::string_view name : {"ratio", "seed", "is_test"}) node.ignore(name);
  const Value ratio = node.optional_input(1);
  if (const Value training = node.optional_input(2)) {
    const Value rate = ratio ? as_scalar(b, ratio, "the ratio") : b.scalar(DType::kFloat32, 0.5);
    const Value drops = b.map(MapOp::kAnd, {as_scalar(b, training, "training_mode"), b.less(like(b, rate, 0), rate)});
    if (b.pin_elements(drops, "the training mode").front() != 0) {
      const Value draws = unit_draws(b, stream_of(b, node), x.shape(), x.dtype());
      const Value chance = b.cast(rate, draws.dtype());
      const Value is_kept = b.less_equal(chance, draws);
      return {b.select(is_kept, b.cast(widened(b, x) * (1 / (1 - chance)), x.dtype()), like(b, x, 0)), is_kept};
    }
  }
  return {x, b.expand(b.scalar(node.opset() < 10 ? x.dtype() : DType::kBool, 1), x.shape())};
}

/// Whether the graph's own constant `name` is false, as exporters make the training mode of a Dropout.
bool is_constant_false(const GraphProto& graph, const std::string& name) {
  const auto is_false = [](const TensorProto& proto) {
    const auto& flag = proto.tensor;
    return flag && flag->dtype() == DType::kBool && flag->size() == 1 && !*flag->data_as<bool>();
  };
  if (std::ranges::any_of(graph.inputs, [&](const ValueInfoProto& input) { return input.info.name == name; }))
    return false;
  for (const NodeProto& node : graph.nodes) {
    if (node.op_type != "Constant" || !node.domain.empty() || node.outputs != Strings{name} ||
        node.attributes.size() != 1)
      continue;
    const auto* value = std::get_if<TensorProto>(&node.attributes[0].value);
    return value != nullptr && node.attributes[0].reference.empty() && is_false(*value);
  }
  const auto is_named = [&](const TensorProto& proto) { return proto.name == name; };
  return std::ranges::any_of(graph.initializers, is_named) &&
         std::ranges::all_of(graph.initializers,
                             [&](const TensorProto& proto) { return !is_named(proto) || is_false(proto); });
}

bool draws(const GraphProto& graph, const Operators& random) {
  const auto holds_one = [&](const AttributeProto& attribute) {
    const auto* subgraph = std::get_if<Subgraph>(&attribute.value);
    return subgraph != nullptr && draws(**subgraph, random);
  };
  return std::ranges::any_of(graph.nodes, [&](const NodeProto& node) {
    if (node.op_type == "Dropout") {
      return node.inputs.size() > 2 && !node.inputs[2].empty() && !is_constant_false(graph, node.inputs[2]);
    }
    return std::ranges::count(random, node.op_type, &Operator::name) != 0 ||
           std::ranges::any_of(node.attributes, holds_one);
  });
}

}  // namespace

bool needs_random_key(const Model& model) {
  const Operators random = random_operators();
  return draws(model.graph, random) ||
         std::ranges::any_of(model.functions, [&](const auto& entry) { return draws(entry.second.body, random); });
}

Operators random_operators() {
  return {
      {"Bernoulli", 15, lower_bernoulli},
      {"Dropout", 1, lower_dropout, "Whether it drops anything is a guard."},
      {"Multinomial", 7, lower_multinomial},
      {"RandomNormal", 1, lower_of_shape<normal>},
      {"RandomNormalLike", 1, lower_like<normal>},
      {"RandomUniform", 1, lower_of_shape<uniform>},
      {"RandomUniformLike", 1, lower_like<uniform>},
  };
}

}  // namespace steppe::onnx
