// Keeps tensors in 8 bits between layers. A quantisation moves ahead of whatever only moves or picks elements, and
// vanishes where it meets its inverse.
#include <algorithm>
#include <span>

#include "passes/codings.h"
#include "passes/dynamic_ranges.h"
#include "passes/rewriter.h"

namespace steppe {
namespace {

constexpr int kMostMoves = 12;

/// The same numbers as codes of the other integer type.
Coding with_other_sign(Coding coding) {
  const bool is_signed = coding.op == MapOp::kToInt8;
  return {is_signed ? MapOp::kToUint8 : MapOp::kToInt8, coding.scale,
          coding.zero_point + (is_signed ? kHalfRange : -kHalfRange)};
}

/// The same for the codes themselves.
Value with_type(Value codes, DType dtype) {
  Builder& b = builder_of(codes);
  return codes.dtype() == dtype
             ? codes
             : b.cast(b.map(MapOp::kXor, {codes, b.known(codes.dtype(), {}, {wrap(kHalfRange, codes.dtype())})}),
                      dtype);
}

/// The inputs of which the result's elements are some, so that they may as well be quantised first.
std::span<const Value> sources_of_elements(Value x, const Coding& coding) {
  const std::span<const Value> inputs = x->inputs;
  if (x->is_constant) return {};
  if (x->is<prim::View, prim::Reshape, prim::Pad, prim::Concat>()) return inputs;
  const auto* reduce = x->as<prim::Reduce>();
  const bool picks = reduce != nullptr && reduce->op == MapOp::kMax && coding.is_integer();
  return inputs.first(picks || (x->is<prim::Gather>() && !inputs[0]->is_constant) ? 1 : 0);
}

/// For each node, whether a padded convolution reads it with no other product between.
std::vector<bool> find_padded_later(const Graph& graph) {
  std::vector<bool> found(graph.nodes.size());
  const auto is_padding = [](const Dim& amount) { return amount != 0; };
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const auto* conv = node->as<prim::Conv>();
    const bool pads = conv != nullptr && (std::ranges::any_of(conv->window.before, is_padding) ||
                                          std::ranges::any_of(conv->window.after, is_padding));
    if (is_anchor(Value(&*node)) ? !pads : !found[node->id] && !node->is<prim::Pad>()) continue;
    for (const Value input : node->inputs) found[input->id] = true;
  }
  return found;
}

class Keeper {
 public:
  Keeper(const Graph& graph, Rewriter& rewriter)
      : r_(rewriter),
        b_(rewriter.builder()),
        is_never_negative_(find_never_negative(graph)),
        is_padded_later_(find_padded_later(graph)),
        follows_anchor_(find_followers(graph, is_anchor)) {}

  Value operator()(Value value) {
    if (value->is_constant) return {};
    if (const auto range = as_dynamic_range(value); range && is_never_negative_[range->x->id])
      return b_.scalar(DType::kUint8, 0);
    if (const Value reduce = clipped_minimum(value); reduce && is_never_negative_[reduce->inputs[0]->id])
      return b_.scalar(value.dtype(), 0);
    if (const auto coded = as_static_quantization(value)) return restate(value, *coded);
    if (value->is_map(MapOp::kCast) && recoded_.contains(value->inputs[0])) return centred(value->inputs[0], 0);
    if (!value->is_map(MapOp::kSub) || !value->inputs[0]->is_map(MapOp::kCast)) return {};
    const Value codes = value->inputs[0]->inputs[0];
    const auto zero_point = uniform_number(value->inputs[1]);
    return zero_point && recoded_.contains(codes) && codes.shape() == value.shape() ? centred(codes, *zero_point)
                                                                                    : Value();
  }

 private:
  /// Padding is the code 0, so what one convolution leaves for another is best with that as its zero point. Otherwise
  /// uint8 is: it is quicker to make on a GPU, lets layers share kernels, and is what the CPU multiplies.
  Coding best_coding(Value codes, const Coding& coding) const {
    const Coding other = with_other_sign(coding);
    const Coding& as_signed = coding.op == MapOp::kToInt8 ? coding : other;
    const MapOp best =
        r_.target().is_gpu() && follows_anchor_[codes->id] && is_padded_later_[codes->id] && as_signed.zero_point == 0
            ? MapOp::kToInt8
            : MapOp::kToUint8;
    return coding.op == best ? coding : other;
  }

  Value restate(Value value, const Coded& coded) {
    const auto widens = [](Value user) { return user->is_map(MapOp::kCast) && user.dtype() == DType::kInt32; };
    const bool is_free = coded.coding.is_integer() && std::ranges::all_of(r_.users(value), widens) &&
                         std::ranges::count(value->graph->outputs, value) == 0;
    const Coding stored = is_free ? best_coding(value, coded.coding) : coded.coding;
    scope_ = value->scope;
    const Value codes = quantize(coded.from, coded.coding, stored, 0);
    if (stored == coded.coding) return codes;
    recoded_[value] = codes;
    return with_type(codes, value.dtype());
  }

  /// Old codes less a zero point, in int32.
  Value centred(Value old, double zero_point) {
    const Value codes = recoded_.at(old);
    return b_.cast(codes, DType::kInt32) - (zero_point + (codes.dtype() == DType::kUint8 ? kHalfRange : -kHalfRange));
  }

  /// Whether its elements are all dequantised from this coding.
  static bool is_coded(Value x, const Coding& coding, int steps) {
    if (const auto coded = as_static_dequantization(x); coded && coded->coding == coding) return true;
    const auto sources = sources_of_elements(x, coding);
    const auto holds = [&](Value source) { return source->is_constant || is_coded(source, coding, steps + 1); };
    return !sources.empty() && steps < kMostMoves && std::ranges::all_of(sources, holds);
  }

  /// Whether quantising its sources leaves them in 8 bits alone, and quantises nothing in vain.
  bool gains(Value x) const {
    const Value user = r_.only_user(x);
    if (x->is<prim::Gather>() && !r_.only_user(x->inputs[0])) return false;
    return user && (!x->is<prim::View>() || permutation_of(x) || user->is<prim::Reduce>());
  }

  /// The codes of `x` of the old graph. `stored` is `coding`, or that with the other sign.
  Value quantize(Value x, const Coding& coding, const Coding& stored, int steps) {
    if (const auto coded = as_static_dequantization(x); coded && coded->coding == coding) {
      const auto recoded = recoded_.find(coded->from);
      return with_type(recoded != recoded_.end() ? recoded->second : r_[coded->from], stored.dtype());
    }
    const auto sources = sources_of_elements(x, coding);
    if (sources.empty() || steps == kMostMoves || x->scope != scope_ || (!gains(x) && !is_coded(x, coding, steps))) {
      const Value scaled = b_.cast(r_[x], DType::kFloat32) / stored.scale;
      return b_.map(stored.op, {stored.is_integer() ? b_.map(MapOp::kRound, {scaled}) + stored.zero_point : scaled});
    }
    Values inputs;
    for (const Value source : sources) inputs.push_back(quantize(source, coding, stored, steps + 1));
    for (const Value index : std::span(x->inputs).subspan(sources.size())) inputs.push_back(r_[index]);
    r_.absorb({x});
    return b_.add(x->primitive, std::move(inputs), stored.dtype(), x.shape());
  }

  Rewriter& r_;
  Builder& b_;
  std::vector<bool> is_never_negative_;
  std::vector<bool> is_padded_later_;
  std::vector<bool> follows_anchor_;
  /// Of the quantisation that is being moved.
  int scope_ = -1;
  /// Old codes that are stored with the other sign.
  std::unordered_map<Value, Value> recoded_;
};

}  // namespace

std::unique_ptr<Graph> keep_codes(const Graph& graph, const Target& target) {
  Rewriter rewriter(graph, target);
  return rewriter.apply(Keeper(graph, rewriter));
}

}  // namespace steppe
