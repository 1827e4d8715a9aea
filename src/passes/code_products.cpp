// Makes a `ByteProduct` of each convolution and product whose operands are both made of 8-bit codes.
#include <algorithm>

#include "passes/codings.h"
#include "passes/quantized_weights.h"
#include "passes/rewriter.h"
#include "passes/zero_points.h"

namespace steppe {
namespace {

/// (codes - zero point) * scale. The last two have extent 1 along each axis where they do not vary, and may be missing.
struct Operand {
  CentredCodes centred;
  Value scale;
  bool is_float8 = false;
  /// The least and greatest codes.
  int least = 0;
  int most = 0;
  bool is_zero_point_a_code = false;
};

Value without_repeats(Value part) {
  if (!part) return part;
  Builder& b = builder_of(part);
  if (const Value base = base_of(part); base.size() == 1) return b.reshape(base, Shape(part.rank(), 1));
  Value slice = part;
  for (int axis = 0; axis < part.rank(); ++axis) {
    if (!varies_along(part, axis)) slice = b.slice(slice, axis, 0, 1);
  }
  return slice;
}

std::optional<Operand> as_operand(Value x) {
  const std::optional<CodeParts> parts = split_codes(x);
  if (!parts) return std::nullopt;
  Builder& b = builder_of(x);
  Value zero_point = b.known(DType::kInt32, Shape(x.rank(), 1), {parts->offset});
  if (parts->zero_points) zero_point = without_repeats(parts->zero_points) + zero_point;
  const int count = 1 << parts->bits;
  const int least = parts->codes.dtype() == DType::kInt8 ? -count / 2 : 0;
  return Operand{{parts->codes, zero_point}, without_repeats(parts->scales),
                 parts->is_float8,           least,
                 least + count - 1,          !parts->zero_points || parts->zero_point_type == parts->codes.dtype()};
}

/// Takes `amount` from the codes and their zero point, and stores the codes as `dtype`.
void shift(CentredCodes& operand, int amount, DType dtype) {
  Builder& b = builder_of(operand.codes);
  if (amount != 0 || operand.codes.dtype() != dtype)
    operand.codes = b.cast(b.cast(operand.codes, DType::kInt32) - amount, dtype);
  operand.zero_point = operand.zero_point - amount;
}

/// A weight's zero point costs a pass over the other operand, so it goes into the codes if they have room.
void make_signed(Operand& weight, Value& sign) {
  Builder& b = builder_of(weight.centred.codes);
  const auto zero = uniform_constant(weight.centred.zero_point);
  const auto fits = [](Bits least, Bits most) { return least >= -kHalfRange && most < kHalfRange; };
  if (zero && fits(weight.least - *zero, weight.most - *zero)) {
    shift(weight.centred, static_cast<int>(*zero), DType::kInt8);
  } else if (zero && fits(*zero - weight.most, *zero - weight.least)) {
    const Value negated = weight.centred.zero_point - b.cast(weight.centred.codes, DType::kInt32);
    weight.centred = {b.cast(negated, DType::kInt8), weight.centred.zero_point * 0};
    sign = -sign;
  } else {
    shift(weight.centred, weight.centred.codes.dtype() == DType::kUint8 ? kHalfRange : 0, DType::kInt8);
  }
}

/// oneDNN's convolutions pass their sums through float32, which holds any sum of this many terms.
constexpr std::int64_t kMostExactTerms = (1 << 24) / (255 * kHalfRange);

bool may_round_on_cpu(Value weight) { return floor_div(weight.size(), weight.dim(0)).offset() > kMostExactTerms; }

class Multiplier {
 public:
  Multiplier(const Graph& graph, Rewriter& rewriter)
      : r_(rewriter),
        b_(rewriter.builder()),
        gpu_(rewriter.target().accelerator.get()),
        follows_product_(find_followers(graph, is_anchor)) {}

  Value operator()(Value value) {
    const bool is_exact = value.dtype() == DType::kInt32;
    if (!value->is<prim::Conv, prim::MatMul>() || value->is_constant ||
        (!is_exact && arithmetic_type(value.dtype()) != DType::kFloat32))
      return {};
    std::optional<Operand> x = as_operand(r_[value->inputs[0]]);
    std::optional<Operand> weight = x ? as_operand(r_[value->inputs[1]]) : std::nullopt;
    if (!x || !weight) return {};
    b_.graph().multiplies_codes = true;
    if (const std::string_view reason = obstacle(value, *x, *weight); !reason.empty()) return decline(value, reason);

    if (gpu_ == nullptr && x->centred.codes.dtype() == DType::kInt8) shift(x->centred, -kHalfRange, DType::kUint8);
    const bool is_signed = x->centred.codes.dtype() == DType::kInt8;
    const ByteProduct kind = x->is_float8 ? ByteProduct::kFloat8 : is_signed ? ByteProduct::kInt8 : ByteProduct::kUint8;
    Value sign = b_.scalar(arithmetic_type(value.dtype()), 1);
    Value sums;
    if (gpu_ != nullptr && (!gpu_->multiplies(kind) || (x->is_float8 && r_.precision() == Precision::kFp32))) {
      decline(value, gpu_->multiplies(kind) ? "fp8 tensor cores sum less exactly than the precision fp32 asks"
                                            : "this GPU has no tensor cores for its type");
      if (is_exact) return {};
      sums = b_.add(value->primitive, {as_halves(*x), as_halves(*weight)}, DType::kFloat32, value.shape());
    } else if (x->is_float8) {
      sums = b_.add(value->primitive, {x->centred.codes, weight->centred.codes}, DType::kFloat32, value.shape());
    } else {
      make_signed(*weight, sign);
      for (CentredCodes* operand : {&x->centred, &weight->centred}) {
        if (uniform_constant(operand->zero_point) == 0) operand->zero_point = {};
      }
      // An element kernel makes such codes, and can pad them as it goes.
      const bool may_copy_x = gpu_ == nullptr || !follows_product_[value->inputs[0]->id] || !x->centred.zero_point ||
                              !x->centred.zero_point->is_constant;
      sums = centred_product(*value, x->centred, weight->centred, may_copy_x,
                             [&](const Primitive& product, Value codes, Value weights) {
                               return code_sums(product, codes, weights, value.shape(), is_exact);
                             });
    }
    Value scale = sign;
    if (weight->scale)
      scale = scale * (value->is<prim::Conv>() ? b_.reshape(weight->scale, {weight->scale.size()}) : weight->scale);
    if (x->scale) scale = scale * x->scale;
    return b_.cast(b_.cast(sums, scale.dtype()) * scale, value.dtype());
  }

 private:
  /// Works round the limits of the CPU's kernels.
  Value code_sums(const Primitive& product, Value x, Value weight, const Shape& shape, bool is_exact) {
    const bool is_conv = std::holds_alternative<prim::Conv>(product);
    if (gpu_ == nullptr && is_exact && is_conv && may_round_on_cpu(weight)) {
      const Dim half = floor_div(x.dim(-1), 2);
      const auto part = [&](const Dim& first, const Dim& count) {
        const int last = x.rank() - 1;
        return code_sums(product, b_.slice(x, last, first, count), b_.slice(weight, last, first, count), shape, true);
      };
      return part(0, half) + part(half, x.dim(-1) - half);
    }
    const auto sums = [&](Value weights) { return b_.add(product, {x, weights}, DType::kInt32, shape); };
    if (!(is_conv ? r_.target().byte_convs_saturate : r_.target().byte_matmuls_saturate)) return sums(weight);
    const Value half = b_.map(MapOp::kShiftRight, {weight, b_.scalar(weight.dtype(), 1)});
    return sums(half) + sums(weight - half);
  }

  Value decline(Value value, std::string_view reason) {
    if (!value->sources.empty()) b_.graph().float_layers.emplace_back(anchor_source(value), reason);
    return {};
  }

  /// Passes add the nodes that they fold into a product to its sources.
  int anchor_source(Value value) const {
    const auto is_product = [&](int source) { return names_product(b_.graph().sources[source]); };
    const auto found = std::ranges::find_if(value->sources, is_product);
    return found != value->sources.end() ? *found : value->sources.front();
  }

  std::string_view obstacle(Value value, const Operand& x, const Operand& weight) const {
    const auto* conv = value->as<prim::Conv>();
    if (conv != nullptr && conv->groups > 1 && value->inputs[1].dim(-1) == 1)
      return "it is depthwise, so it has too few sums for a matrix kernel";
    const Value filters = value->inputs[1];
    if (conv != nullptr && gpu_ == nullptr && value.dtype() == DType::kInt32 && may_round_on_cpu(filters) &&
        (conv->groups > 1 ||
         product(Shape(conv->window.taps.begin(), conv->window.taps.end())).offset() > kMostExactTerms))
      return "the CPU's kernel would round its longest sums";
    if (x.is_float8 != weight.is_float8) return "one operand has 8-bit floats, and the other has integers";
    if (x.is_float8 && gpu_ == nullptr) return "the CPU has no products of 8-bit floats";
    if (is_float(value.dtype()) && !value->inputs[1]->is_constant) return "neither operand is a weight";
    for (const Value part : {x.scale, x.centred.zero_point}) {
      if (part && (conv != nullptr ? part.size() : part.dim(-1)) != 1)
        return "its input's scale or zero point varies within a sum";
    }
    for (const Value part : {weight.scale, weight.centred.zero_point}) {
      if (part && (conv != nullptr ? part.size() != part.dim(0) : part.dim(-2) != 1))
        return "its weight's scale or zero point varies within a sum";
    }
    return conv != nullptr && !x.is_zero_point_a_code ? "its input's zero point is not a code" : "";
  }

  /// float16 holds each of these numbers exactly.
  Value as_halves(const Operand& operand) {
    const auto& [codes, zero_point] = operand.centred;
    return b_.cast(operand.is_float8 ? b_.map(MapOp::kFromFloat8, {codes}) : b_.cast(codes, DType::kInt32) - zero_point,
                   DType::kFloat16);
  }

  Rewriter& r_;
  Builder& b_;
  const Accelerator* gpu_;
  std::vector<bool> follows_product_;
};

}  // namespace

std::unique_ptr<Graph> multiply_codes(const Graph& graph, const Target& target) {
  Rewriter rewriter(graph, target);
  return rewriter.apply(Multiplier(graph, rewriter));
}

}  // namespace steppe
