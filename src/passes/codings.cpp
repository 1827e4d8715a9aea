#include "passes/codings.h"

#include <algorithm>
#include <cmath>

#include "ir/byte_products.h"

namespace steppe {
namespace {

constexpr double kLargestFloat8 = 448;

/// Whether `map` applies `op` to a first operand of its own shape.
bool applies(Value map, MapOp op) { return map->is_map(op) && map->inputs[0].shape() == map.shape(); }

/// The second operand if `x` applies `op`, and `x` then becomes the first.
Value take_operand(Value& x, MapOp op) {
  if (!applies(x, op)) return {};
  const Value operand = x->inputs[1];
  x = x->inputs[0];
  return operand;
}

std::optional<Coded> coded(Value from, MapOp op, Value scale, Value zero_point) {
  const auto step = scale ? uniform_number(scale) : 1;
  const auto zero = zero_point ? uniform_number(zero_point) : 0;
  if (!step || !zero || !std::isnormal(*step) || *step < 0 || std::abs(*zero) > 255 || *zero != std::floor(*zero))
    return std::nullopt;
  return Coded{from, {op, *step, static_cast<int>(*zero)}};
}

bool casts_floats(Value x) { return x->is_map(MapOp::kCast) && is_float(x.dtype()) && is_float(x->inputs[0].dtype()); }

}  // namespace

std::optional<Quantization> as_quantization(Value value) {
  if (!is_quantization(value)) return std::nullopt;
  Quantization parts{value->inputs[0]};
  if (!value->is_map(MapOp::kToFloat8)) {
    parts.zero_point = take_operand(parts.x, MapOp::kAdd);
    if (!parts.x->is_map(MapOp::kRound)) return std::nullopt;
    parts.x = parts.x->inputs[0];
  }
  parts.scale = take_operand(parts.x, MapOp::kDiv);
  return parts;
}

double Coding::least_steps() const {
  return is_integer() ? static_cast<double>(lowest(dtype()) - zero_point) : -kLargestFloat8;
}

double Coding::most_steps() const {
  return is_integer() ? static_cast<double>(highest(dtype()) - zero_point) : kLargestFloat8;
}

std::optional<Coded> as_static_quantization(Value value) {
  const auto parts = as_quantization(value);
  if (!parts) return std::nullopt;
  const bool widens = casts_floats(parts->x) && is_half(parts->x->inputs[0].dtype());
  return coded(widens ? parts->x->inputs[0] : parts->x, value->as<prim::Map>()->op, parts->scale, parts->zero_point);
}

std::optional<Coded> as_static_dequantization(Value value) {
  Value x = casts_floats(value) ? value->inputs[0] : value;
  if (x.dtype() != DType::kFloat32) return std::nullopt;
  const Value scale = take_operand(x, MapOp::kMul);
  if (x->is_map(MapOp::kFromFloat8)) return coded(x->inputs[0], MapOp::kToFloat8, scale, {});
  if (!x->is_map(MapOp::kCast) || x->inputs[0].dtype() != DType::kInt32) return std::nullopt;
  x = x->inputs[0];
  const Value zero_point = take_operand(x, MapOp::kSub);
  if (!x->is_map(MapOp::kCast) || !is_byte(x->inputs[0].dtype())) return std::nullopt;
  const Value codes = x->inputs[0];
  return coded(codes, codes.dtype() == DType::kInt8 ? MapOp::kToInt8 : MapOp::kToUint8, scale, zero_point);
}

std::vector<bool> find_followers(const Graph& graph, bool (*starts)(Value)) {
  std::vector<bool> follows(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    follows[node.id] = starts(Value(&node)) || std::ranges::any_of(node.inputs, [&](Value input) {
                         return static_cast<bool>(follows[input->id]);
                       });
  }
  return follows;
}

std::optional<double> uniform_number(Value x) {
  const auto number = [&](Bits bits) { return is_float(x.dtype()) ? as_double(bits) : static_cast<double>(bits); };
  if (const auto bits = uniform_constant(x)) return number(*bits);
  const bool widens = x->is_map(MapOp::kCast) && is_byte(x->inputs[0].dtype()) && size_of(x.dtype()) >= 4 &&
                      (is_float(x.dtype()) || x.dtype() == DType::kInt32);
  if (widens || x->is<prim::View, prim::Reshape>()) return uniform_number(x->inputs[0]);
  const auto* constant = x->as<prim::Constant>();
  if (constant == nullptr || constant->tensor.size() == 0) return std::nullopt;
  const Bits first = read_element(constant->tensor.data(), x.dtype(), 0);
  for (std::int64_t i = 1; i < constant->tensor.size(); ++i) {
    if (read_element(constant->tensor.data(), x.dtype(), i) != first) return std::nullopt;
  }
  return number(first);
}

}  // namespace steppe
