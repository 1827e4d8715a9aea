#include <algorithm>
#include <array>
#include <optional>

#include "passes/rewriter.h"

namespace steppe {
namespace {

constexpr std::array kSteps{MapOp::kAdd, MapOp::kMax, MapOp::kMin};

/// A product with a constant matrix that gains nothing from an epilogue of its own, but for a bias and bounds. Only
/// attention reads it, or maps that broadcast it, as where a diffusion model adds its time step.
struct Projection {
  Value product;
  Value result;
  /// The operand of each of `kSteps`, if the projection has that step.
  std::array<Value, kSteps.size()> operands;
};

std::optional<Projection> as_projection(const Rewriter& r, Value product) {
  if (!product->is<prim::MatMul>() || !product->inputs[1]->is_constant || product->inputs[1].rank() != 2)
    return std::nullopt;
  Projection projection{product, product};
  for (std::size_t step = 0; step < kSteps.size(); ++step) {
    const Value next = r.only_user(projection.result);
    if (!next || !next->is_map(kSteps[step]) || next.shape() != product.shape()) continue;
    const Value operand = next->inputs[next->inputs[0] == projection.result ? 1 : 0];
    if (!operand->is_constant || operand.size() != operand.dim(-1)) return std::nullopt;
    projection.result = next;
    projection.operands[step] = operand;
  }
  Value viewed = projection.result;
  while (r.only_user(viewed) && r.only_user(viewed)->is<prim::View, prim::Reshape>()) viewed = r.only_user(viewed);
  const Values& users = r.users(viewed);
  const auto reads_stored = [&](Value user) {
    return user->is<prim::Attention, prim::Scores>() || (user->is<prim::Map>() && user.shape() != viewed.shape());
  };
  return !users.empty() && std::ranges::all_of(users, reads_stored) ? std::optional(projection) : std::nullopt;
}

}  // namespace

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
    for (const Projection& sibling : siblings) {
      r.absorb({sibling.product, sibling.result});
      weights.push_back(r.copy_constant(sibling.product->inputs[1]));
    }
    const Value weight = b.concat(weights, 1);
    Shape shape = value.shape();
    shape.back() = weight.dim(1);
    Value all = b.add(prim::MatMul{}, {r[value->inputs[0]], weight}, value.dtype(), shape);
    for (std::size_t step = 0; step < kSteps.size(); ++step) {
      if (std::ranges::none_of(siblings, [&](const Projection& sibling) { return !!sibling.operands[step]; })) continue;
      Values parts;
      for (const Projection& sibling : siblings) {
        const Value part = sibling.operands[step]
                               ? r.copy_constant(sibling.operands[step])
                               : b.known(value.dtype(), {}, {identity_of(kSteps[step], value.dtype())});
        parts.push_back(b.expand(b.reshape(part, {part.size()}), {sibling.product.dim(-1)}));
      }
      all = b.map(kSteps[step], {all, b.concat(parts, 0)});
    }
    Expr start;
    for (const Projection& sibling : siblings) {
      merged[sibling.result] = b.slice(all, value.rank() - 1, start, sibling.product.dim(-1));
      start = start + sibling.product.dim(-1);
    }
    return merged.contains(value) ? merged[value] : Value();
  });
}

}  // namespace steppe
