// A fused attention multiplies floats and never sees its softmax's result, so it has no use for the roundings that a
// QDQ file puts on its queries, keys, values, scores and weights. Saturation is another matter: a quantiser may have
// dropped a Relu or a Clip that it makes redundant.
#include <algorithm>
#include <unordered_set>

#include "passes/codings.h"
#include "passes/rewriter.h"

namespace steppe {
namespace {

constexpr int kMostStepsBack = 32;

/// A quantisation and its inverse.
std::optional<Coded> as_round_trip(Value value) {
  const auto out = as_static_dequantization(value);
  const auto in = out ? as_static_quantization(out->from) : std::nullopt;
  return in && in->coding == out->coding && in->from.dtype() == value.dtype() ? in : std::nullopt;
}

bool multiplies_activations(Value value) {
  return value->is<prim::MatMul>() && is_float(value.dtype()) && !value->inputs[0]->is_constant &&
         !value->inputs[1]->is_constant;
}

bool is_softmax(Value x) {
  return x->is_map(MapOp::kDiv) && x->inputs[0]->is_map(MapOp::kExp) && x->inputs[1]->is<prim::Reduce>() &&
         x->inputs[0]->inputs[0]->is_map(MapOp::kSub);
}

class Unrounder {
 public:
  Unrounder(const Graph& graph, Rewriter& rewriter) : r_(rewriter), b_(rewriter.builder()) {
    for (const Node& node : graph.nodes) {
      if (multiplies_activations(Value(&node)) && r_.target().precision_of(node.sources) != Precision::kFp32)
        survey(Value(&node));
    }
  }

  Value operator()(Value value) {
    const auto trip = dropped_.contains(value) || saturated_.contains(value) ? as_round_trip(value) : std::nullopt;
    if (trip) r_.absorb({as_static_dequantization(value)->from});
    if (trip && dropped_.contains(value)) return r_[trip->from];
    if (trip) {
      const Coding& coding = trip->coding;
      return saturate(r_[trip->from], b_.scalar(value.dtype(), coding.least_steps() * coding.scale),
                      b_.scalar(value.dtype(), coding.most_steps() * coding.scale));
    }
    // A bias goes before the bounds, so that they can merge with the next.
    if (!biases_.contains(value)) return {};
    const bool is_first = value->inputs[0]->is_constant;
    const Value bias = r_[value->inputs[is_first ? 0 : 1]];
    const auto inner = clamps_.find(r_[value->inputs[is_first ? 1 : 0]]);
    if (inner == clamps_.end()) return {};
    const auto [x, low, high] = inner->second;
    return clamp({x + bias, low + bias, high + bias});
  }

 private:
  struct Clamp {
    Value x;
    Value low;
    Value high;
  };

  /// Goes back from `x` until `is_end`, and notes the round trips on the way.
  Value walk_back(Value x, bool (*is_end)(Value), Values& trips) const {
    for (int step = 0; step < kMostStepsBack && !is_end(x); ++step) {
      if (const auto trip = as_round_trip(x)) {
        trips.push_back(x);
        x = trip->from;
      } else if (x->is<prim::View, prim::Reshape, prim::Map>()) {
        x = x->is_map(MapOp::kSelect) ? x->inputs[x->inputs[1]->is_constant ? 2 : 1] : main_input(x);
      }
    }
    return is_end(x) ? x : Value();
  }

  void survey(Value second) {
    Values on_weights;
    Values on_scores;
    const Value softmax = walk_back(second->inputs[0], is_softmax, on_weights);
    if (!softmax) return;
    const Value first = walk_back(softmax->inputs[0]->inputs[0]->inputs[0], multiplies_activations, on_scores);
    if (!first) return;
    dropped_.insert(on_weights.begin(), on_weights.end());
    for (const Value value : on_scores) {
      // Nothing that could have been dropped lies between a product and the quantisation of its own result.
      const Coded trip = as_round_trip(value).value_or(Coded{});
      const bool has_both_signs = trip.coding.least_steps() < 0 && trip.coding.most_steps() > 0;
      (trip.from == first && has_both_signs ? dropped_ : saturated_).insert(value);
    }
    for (const Value operand : {first->inputs[0], first->inputs[1], second->inputs[1]}) survey_operand(operand);
  }

  void survey_operand(Value x) {
    const auto has_weight = [](Value user) { return is_anchor(user) && user->inputs[1]->is_constant; };
    for (int step = 0; step < kMostStepsBack && std::ranges::none_of(r_.users(x), has_weight); ++step) {
      if (const auto trip = as_round_trip(x)) {
        saturated_.insert(x);
        x = trip->from;
      } else if (x->is_map(MapOp::kAdd) &&
                 std::ranges::count_if(x->inputs, &Node::is_constant, &Value::operator*) == 1) {
        biases_.insert(x);
        x = x->inputs[x->inputs[0]->is_constant ? 1 : 0];
      } else if (x->is<prim::View, prim::Reshape>()) {
        x = x->inputs[0];
      }
    }
  }

  /// The bounds have rank 0. They go before any reshape, where a projection can take them.
  Value saturate(Value x, Value low, Value high) {
    if (x->is<prim::Reshape>() || permutation_of(x))
      return b_.add(x->primitive, {saturate(x->inputs[0], low, high)}, x.dtype(), x.shape());
    const auto inner = clamps_.find(x);
    if (inner == clamps_.end()) return clamp({x, low, high});
    const auto within = [&](Value bound) { return b_.min(b_.max(bound, low), high); };
    return clamp({inner->second.x, within(inner->second.low), within(inner->second.high)});
  }

  Value clamp(const Clamp& parts) {
    const Value result = b_.min(b_.max(parts.x, parts.low), parts.high);
    clamps_[result] = parts;
    return result;
  }

  Rewriter& r_;
  Builder& b_;
  /// Round trips of the old graph.
  std::unordered_set<Value> dropped_;
  std::unordered_set<Value> saturated_;
  std::unordered_set<Value> biases_;
  /// By their results in the new graph.
  std::unordered_map<Value, Clamp> clamps_;
};

}  // namespace

std::unique_ptr<Graph> unround_attention(const Graph& graph, const Target& target) {
  Rewriter rewriter(graph, target);
  return rewriter.apply(Unrounder(graph, rewriter));
}

}  // namespace steppe
