#include <algorithm>
#include <cmath>

#include "ir/stored_order.h"
#include "passes/codings.h"
#include "passes/rewriter.h"

namespace steppe {
namespace {

/// A convolution or product of the old graph, with the weight and bias that stand for it and the maps after it.
struct Linear {
  Value anchor;
  Value weight;
  Value bias;  ///< One for each channel of the result; may be missing.
  Values absorbed;
  Value flattened;  ///< Replaces the first operand, if it is there.
};

class Simplifier {
 public:
  explicit Simplifier(Rewriter& rewriter) : r_(rewriter), b_(rewriter.builder()) {}

  Value operator()(Value value) {
    if (value->is<prim::Conv>() || (value->is<prim::MatMul>() && value->inputs[1].rank() == 2)) {
      Linear linear{value, r_[value->inputs[1]], {}, {value}};
      if (value->is<prim::MatMul>() && linear.weight->is_constant) flatten_as_stored(linear);
      // Folding into halves would round the weights again.
      if (linear.weight->is_constant && value.dtype() == DType::kFloat32) linears_[value] = linear;
      return build(linear);
    }
    if (value->is_map(MapOp::kAtan)) return phase_of_bin(value);
    if (const Value variance = corrected_variance(value)) return variance;
    if (value->is_map(MapOp::kTanh)) return tanh_of_softplus(value);
    if (value->is_map(MapOp::kPow)) return small_power(value);
    return value->is<prim::Map>() && value->inputs.size() == 2 ? extend_linear(value) : Value();
  }

 private:
  /// Exporters spell a spectrum's phase as atan(imaginary / real), which is NaN for an empty bin. Such files rely on a
  /// transform's rounding errors, but an FFT of a constant often has none.
  Value phase_of_bin(Value angle) {
    const auto is_of_spectrum = [](Value part) {
      while (part->is<prim::View, prim::Reshape>() || part->is_map(MapOp::kCast)) part = part->inputs[0];
      return part->is<prim::Fourier>();
    };
    const Value slope = angle->inputs[0];
    if (!slope->is_map(MapOp::kDiv) || !std::ranges::all_of(slope->inputs, is_of_spectrum)) return {};
    const Value imaginary = r_[slope->inputs[0]];
    const Value zero = b_.scalar(angle.dtype(), 0);
    const Value is_empty = b_.map(MapOp::kAnd, {b_.equal(imaginary, zero), b_.equal(r_[slope->inputs[1]], zero)});
    return b_.map(MapOp::kAtan, {b_.select(is_empty, zero, r_[slope])});
  }

  /// Mish's factor, with one exponential in place of three functions: n / (n + 2), where n = eˣ (eˣ + 2).
  Value tanh_of_softplus(Value value) {
    constexpr double kSaturated = 20;
    const Value sum = value->inputs[0]->is_map(MapOp::kCast) ? value->inputs[0]->inputs[0] : value->inputs[0];
    if (!sum->is_map(MapOp::kAdd) || !sum->inputs[0]->is_map(MapOp::kMax)) return {};
    Value x = sum->inputs[1];
    for (const MapOp op : {MapOp::kLog1p, MapOp::kExp, MapOp::kNeg, MapOp::kAbs}) {
      if (!x->is_map(op)) return {};
      x = x->inputs[0];
    }
    if (sum->inputs[0]->inputs[0] != x || uniform_constant(sum->inputs[0]->inputs[1]) != 0) return {};
    r_.absorb({sum});
    const Value power = b_.map(MapOp::kExp, {b_.min(r_[x], b_.scalar(x.dtype(), kSaturated))});
    const Value n = power * (power + 2);
    return b_.cast(n / (n + 2), value.dtype());
  }

  /// Exporters spell Bessel's correction as x * n / (n - 1). Where n is too large for a float16, the factor is 1.
  Value corrected_variance(Value value) {
    if (!value->is_map(MapOp::kDiv) || value.dtype() != DType::kFloat16 || !value->inputs[0]->is_map(MapOp::kMul))
      return {};
    const auto may_overflow = [](Value n) {
      return n->is<prim::Known>() && n.size() == 1 && uniform_number(n).value_or(HUGE_VAL) == HUGE_VAL;
    };
    const Values& factors = value->inputs[0]->inputs;
    if (!may_overflow(factors[1]) || !may_overflow(value->inputs[1]) || factors[0].shape() != value.shape()) return {};
    constexpr double kLargestHalf = 65504;
    const Value has_overflowed =
        b_.less_equal(b_.scalar(value.dtype(), kLargestHalf), b_.min(r_[factors[1]], r_[value->inputs[1]]));
    return b_.select(has_overflowed, r_[factors[0]], r_[value->inputs[0]] / r_[value->inputs[1]]);
  }

  /// A product with a flattened feature map reads that in the order in which it is stored, and permutes the weight.
  void flatten_as_stored(Linear& linear) {
    const Value flat = r_[linear.anchor->inputs[0]];
    const auto order = flat->is<prim::Reshape>() ? stored_order(flat->inputs[0]) : std::nullopt;
    if (!order) return;
    const Value x = flat->inputs[0];
    int first = x.rank();
    Shape depth;
    while (first > 0 && product(depth) != linear.weight.dim(0)) depth.insert(depth.begin(), x.dim(--first));
    const Axes rows = axis_range(0, first);
    if (product(depth) != linear.weight.dim(0) || !std::equal(rows.begin(), rows.end(), order->begin())) return;
    Axes weight_order;
    for (int axis = first; axis < x.rank(); ++axis) weight_order.push_back((*order)[axis] - first);
    weight_order.push_back(x.rank() - first);
    depth.push_back(linear.weight.dim(1));
    linear.weight =
        plain_reshape(b_.transpose(plain_reshape(linear.weight, depth), weight_order), linear.weight.shape());
    linear.flattened = plain_reshape(b_.transpose(x, *order), flat.shape());
  }

  Value small_power(Value power) {
    const Value x = r_[power->inputs[0]];
    const auto exponent = uniform_constant(power->inputs[1]);
    if (x.shape() != power.shape()) return {};
    if (exponent == to_bits(2, x.dtype())) return x * x;
    return exponent == to_bits(3, x.dtype()) ? x * x * x : Value();
  }

  /// The constant as one value for each of `channels`, if it varies along the last axis at most.
  Value per_channel(Value constant, const Dim& channels) {
    if (!constant->is_constant || constant.size() != constant.dim(-1)) return {};
    return b_.expand(b_.reshape(r_[constant], {constant.dim(-1)}), {channels});
  }

  Value extend_linear(Value map) {
    const MapOp op = map->as<prim::Map>()->op;
    const bool commutes = op == MapOp::kAdd || op == MapOp::kMul;
    if (!commutes && op != MapOp::kSub && op != MapOp::kDiv) return {};
    const int side = commutes && linears_.contains(map->inputs[1]) ? 1 : 0;
    const Value before = map->inputs[side];
    if (!linears_.contains(before) || r_.only_user(before) != map || before.shape() != map.shape()) return {};
    const Value amount = per_channel(map->inputs[1 - side], map.dim(-1));
    if (!amount) return {};

    Linear linear = linears_[before];
    if (op == MapOp::kMul || op == MapOp::kDiv) {
      Shape along_outputs(linear.weight.rank(), 1);
      (linear.anchor->is<prim::Conv>() ? along_outputs.front() : along_outputs.back()) = map.dim(-1);
      linear.weight = b_.map(op, {linear.weight, b_.reshape(amount, along_outputs)});
    }
    if (linear.bias) {
      linear.bias = b_.map(op, {linear.bias, amount});
    } else if (op == MapOp::kAdd || op == MapOp::kSub) {
      linear.bias = op == MapOp::kAdd ? amount : -amount;
    }
    linear.absorbed.push_back(map);
    return build(linears_[map] = linear);
  }

  Value build(const Linear& linear) {
    r_.absorb(linear.absorbed);
    Primitive primitive = linear.anchor->primitive;
    Value x = linear.anchor->inputs[0];
    if (auto* conv = std::get_if<prim::Conv>(&primitive)) {
      for (; pads_only_space(x); x = x->inputs[0]) {
        r_.absorb({x});
        for (std::size_t axis = 0; axis < conv->window.taps.size(); ++axis) {
          conv->window.before[axis] = conv->window.before[axis] + x->as<prim::Pad>()->before[axis + 1];
          conv->window.after[axis] = conv->window.after[axis] + x->as<prim::Pad>()->after[axis + 1];
        }
      }
    }
    const Value product = b_.add(primitive, {linear.flattened ? linear.flattened : r_[x], linear.weight}, x.dtype(),
                                 linear.anchor.shape());
    return linear.bias ? product + linear.bias : product;
  }

  static bool pads_only_space(Value x) {
    return x->is<prim::Pad>() && uniform_constant(x->inputs[prim::Pad::kFill]) == 0 &&
           x.dim(0) == x->inputs[0].dim(0) && x.dim(-1) == x->inputs[0].dim(-1);
  }

  Rewriter& r_;
  Builder& b_;
  std::unordered_map<Value, Linear> linears_;
};

}  // namespace

std::unique_ptr<Graph> simplify(const Graph& graph, const Target& target) {
  Rewriter rewriter(graph, target);
  return rewriter.apply(Simplifier(rewriter));
}

}  // namespace steppe
