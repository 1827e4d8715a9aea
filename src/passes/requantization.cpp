// Shortens the arithmetic after a product of codes. Its zero points, scales and bias, a residual's, and those of the
// next quantisation become one multiply-add for each tensor that is read, with constants that are folded at load.
#include <algorithm>
#include <optional>

#include "passes/codings.h"
#include "passes/convolutions.h"
#include "passes/rewriter.h"

namespace steppe {
namespace {

constexpr std::size_t kMostTerms = 4;

/// The sum of `offset` and of each term's tensor times its scale. All are float32 of the new graph, and the scales and
/// the offset are constants.
struct Affine {
  struct Term {
    Value tensor;
    Value scale;
  };
  std::vector<Term> terms;
  Value offset;
  /// It reads a product's sums, which are too wide to store for the sake of a second reader.
  bool has_sums = false;

  Affine scaled(MapOp op, Value factor) const {
    Builder& b = builder_of(offset);
    Affine result = *this;
    for (Term& term : result.terms) term.scale = b.map(op, {term.scale, factor});
    // Zero stays a number that the host knows, even if the factor is a vector.
    if (uniform_number(offset) != 0) result.offset = b.map(op, {offset, factor});
    return result;
  }

  Value value() const {
    Value total = offset;
    for (const Term& term : terms) total = term.tensor * term.scale + total;
    return total;
  }
};

/// Where the GPU multiplies codes as halves, the sums are wider than the operands too.
bool multiplies_codes(Value x) { return x->is<prim::Conv, prim::MatMul>() && x.dtype() != x->inputs[0].dtype(); }

class Folder {
 public:
  Folder(const Graph& graph, Rewriter& rewriter)
      : r_(rewriter), b_(rewriter.builder()), follows_product_(find_followers(graph, multiplies_codes)) {}

  Value operator()(Value value) {
    // What comes before the first product keeps the file's own arithmetic.
    if (!follows_product_[value->id] || !value->is<prim::Map>()) return {};
    if (const auto parts = as_quantization(value)) return quantize(value, *parts);
    const std::optional<Affine> affine = affine_of(value);
    if (!affine) return {};
    affines_[value] = *affine;
    // A dequantisation by itself is exact, and no longer.
    if (!value->is_map(MapOp::kAdd) && !value->is_map(MapOp::kSub) &&
        (!affine->has_sums || value->is_map(MapOp::kCast)))
      return {};
    absorb_inputs(value);
    return b_.cast(affine->value(), value.dtype());
  }

 private:
  Value number(double value) { return b_.scalar(DType::kFloat32, value); }
  Value as_real(Value old) { return b_.cast(r_[old], DType::kFloat32); }

  void absorb_inputs(Value value) {
    for (const Value input : value->inputs) r_.absorb({r_[input]->is_constant ? value : r_[input]});
  }

  /// What an operand of a map is, if the map may fold it.
  std::optional<Affine> operand(Value x) {
    if (multiplies_codes(x) && x.dtype() == DType::kFloat32) return Affine{{{r_[x], number(1)}}, number(0), true};
    const auto found = affines_.find(x);
    if (found == affines_.end() || (found->second.has_sums && !r_.only_user(x))) return std::nullopt;
    return found->second;
  }

  std::optional<Affine> of_integers(Value x) {
    Value offset = number(0);
    if (x->is_map(MapOp::kSub) && is_per_channel(x->inputs[1]) && x->inputs[0].shape() == x.shape()) {
      offset = -as_real(x->inputs[1]);
      x = x->inputs[0];
    }
    if (x->is_map(MapOp::kCast) && is_byte(x->inputs[0].dtype()))
      return Affine{{{as_real(x->inputs[0]), number(1)}}, offset};
    Value sums = x;
    while (sums->is_map(MapOp::kSub) || sums->is_map(MapOp::kAdd)) sums = sums->inputs[0];
    return byte_product_of(*base_of(sums)) ? std::optional(Affine{{{as_real(x), number(1)}}, offset, true})
                                           : std::nullopt;
  }

  std::optional<Affine> affine_of(Value map) {
    if (arithmetic_type(map.dtype()) != DType::kFloat32) return std::nullopt;
    const MapOp op = map->as<prim::Map>()->op;
    if (op == MapOp::kCast)
      return map->inputs[0].dtype() == DType::kInt32 ? of_integers(map->inputs[0]) : operand(map->inputs[0]);
    if (op != MapOp::kAdd && op != MapOp::kSub && op != MapOp::kMul && op != MapOp::kDiv) return std::nullopt;
    const int side = map->inputs[0]->is_constant && (op == MapOp::kAdd || op == MapOp::kMul) ? 1 : 0;
    const Value other = map->inputs[1 - side];
    std::optional<Affine> affine = map->inputs[side].shape() == map.shape() ? operand(map->inputs[side]) : std::nullopt;
    if (!affine) return affine;
    if (is_per_channel(other)) {
      if (op == MapOp::kMul || op == MapOp::kDiv) return affine->scaled(op, as_real(other));
      affine->offset = b_.map(op, {affine->offset, as_real(other)});
      return affine;
    }
    const auto more = op == MapOp::kAdd && other.shape() == map.shape() ? operand(other) : std::nullopt;
    if (!more || affine->terms.size() + more->terms.size() > kMostTerms) return std::nullopt;
    affine->terms.insert(affine->terms.end(), more->terms.begin(), more->terms.end());
    return Affine{affine->terms, affine->offset + more->offset, affine->has_sums || more->has_sums};
  }

  /// `x` in steps of a positive scale, from the zero point on. Bounds that saturation makes redundant are left out.
  Value in_steps(Value x, const Coding& coding) {
    const bool widens = x->is_map(MapOp::kCast) && is_half(x->inputs[0].dtype());
    if (widens && r_.only_user(x)) return in_steps(x->inputs[0], coding);
    const bool is_floor = x->is_map(MapOp::kMax);
    const bool is_bounded =
        (is_floor || x->is_map(MapOp::kMin)) && x->inputs[0].shape() == x.shape() && r_.only_user(x);
    if (const auto bound = is_bounded ? uniform_number(x->inputs[1]) : std::nullopt) {
      r_.absorb({x});
      const double steps = *bound / coding.scale;
      const Value inner = in_steps(x->inputs[0], coding);
      if (is_floor ? steps <= coding.least_steps() : steps >= coding.most_steps()) return inner;
      return b_.map(x->as<prim::Map>()->op, {inner, number(steps + coding.zero_point)});
    }
    std::optional<Affine> affine = operand(x);
    if (affine) r_.absorb({r_[x]});
    affine = affine.value_or(Affine{{{as_real(x), number(1)}}, number(0)}).scaled(MapOp::kDiv, number(coding.scale));
    affine->offset = affine->offset + coding.zero_point;
    return affine->value();
  }

  Value quantize(Value value, const Quantization& parts) {
    const MapOp op = value->as<prim::Map>()->op;
    if (const auto coded = as_static_quantization(value)) return b_.map(op, {in_steps(parts.x, coded->coding)});
    if (!parts.scale || parts.scale.size() != 1 || value.size() == 1) return {};
    const Value scaled = r_[parts.x] * (1 / r_[parts.scale]);
    return b_.map(op, {parts.zero_point ? scaled + r_[parts.zero_point] : scaled});
  }

  Rewriter& r_;
  Builder& b_;
  std::vector<bool> follows_product_;
  std::unordered_map<Value, Affine> affines_;
};

}  // namespace

std::unique_ptr<Graph> fold_scales(const Graph& graph, const Target& target) {
  Rewriter rewriter(graph, target);
  return rewriter.apply(Folder(graph, rewriter));
}

}  // namespace steppe
