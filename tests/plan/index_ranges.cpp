// index_ranges MODEL CHIP PRECISION [SHAPE...]
//
// Plans a model for a chip, and bounds by interval arithmetic every index that its kernels divide or compare, with the
// inputs at the given shapes, such as 2x4x64x64. It prints a line for each kernel: its kind, how many indices it
// bounded and left open, and the greatest magnitude. An index is open if it depends on a value that is read back.
#include <fmt/core.h>

#include <algorithm>
#include <optional>
#include <sstream>
#include <unordered_map>
#include <utility>

#include "cuda/backend.h"
#include "cuda/codegen/routine.h"
#include "ir/evaluator.h"
#include "ir/range.h"
#include "session/replanning.h"
#include "session/specialisation.h"
#include "steppe/model.h"

namespace steppe {
namespace {

class Bounds {
 public:
  Bounds(const Graph& graph, const std::vector<std::vector<std::int64_t>>& shapes) {
    for (const InputSymbol& symbol : graph.input_symbols) {
      if (!symbol.is_element) extents_[symbol.symbol] = shapes.at(symbol.input).at(symbol.position);
    }
  }

  std::int64_t value(const Expr& expr) { return host_.of(expr); }

  /// Whether `of` has met a value that is read back since the last call.
  bool met_data() { return std::exchange(met_data_, false); }

  Range of(const Expr& expr) {
    const LocalForm form = local_form(expr);
    Range total = on_host(form.host);
    for (const auto& [atoms, scale] : form.terms) {
      Range term = on_host(scale);
      const std::vector<Term> product = atoms.terms();
      for (const Expr& atom : product.front().factors) term = term * of_atom(*atom.node());
      total = total + term;
    }
    return total;
  }

 private:
  Range on_host(const Expr& expr) {
    met_data_ = met_data_ || expr.has(Origin::kData);
    return {value(expr), value(expr)};
  }

  Range of_atom(const ExprNode& atom) {
    const auto up_to = [&](const Expr& extent) {
      return Range{0, std::max<std::int64_t>(on_host(extent).high - 1, 0)};
    };
    if (atom.kind == ExprNode::Kind::kSymbol) return up_to(atom.extent.value());
    if (atom.kind == ExprNode::Kind::kRemainder) return up_to(atom.operands[1]);
    if (atom.kind != ExprNode::Kind::kFloorDiv) return atom.range;
    const Range dividend = of(atom.operands[0]);
    const std::int64_t divisor = std::max<std::int64_t>(on_host(atom.operands[1]).low, 1);
    return {dividend.low / divisor - (dividend.low < 0 ? 1 : 0), dividend.high / divisor};
  }

  std::unordered_map<int, std::int64_t> extents_;
  bool met_data_ = false;
  /// A count stands at its bound.
  Evaluator host_{[this](const ExprNode& symbol, Evaluator& evaluator) -> std::int64_t {
    return symbol.extent ? evaluator.of(*symbol.extent) - 1 : extents_[symbol.id];
  }};
};

std::vector<std::int64_t> shape_in(const std::string& text) {
  std::vector<std::int64_t> shape;
  std::istringstream extents(text);
  for (std::string extent; std::getline(extents, extent, 'x');) shape.push_back(std::stoll(extent));
  return shape;
}

void print_bounds(const std::vector<std::string>& arguments) {
  const Model model = Model::open(arguments.at(0));
  const Target target = cuda::target_of_chip(arguments.at(1), parse_precision(arguments.at(2)));
  std::vector<std::vector<std::int64_t>> shapes;
  std::transform(arguments.begin() + 3, arguments.end(), std::back_inserter(shapes), shape_in);
  Plan plan = replan_until_served({}, [&](const PlanRequest& request) -> OrReplan<Plan> {
    Plan made = specialise(model.parsed(), request.assumptions, target);
    if (!made.graph->is_partial) return made;
    const prim::Guard& open = *made.graph->nodes.back().as<prim::Guard>();
    return Replan{Replan::Reason::kGuardMiss, open.ordinal, Bounds(*made.graph, shapes).value(open.value)};
  });
  Bounds bounds(*plan.graph, shapes);
  for (const auto& routine : cuda::make_routines(plan)) {
    int open = 0;
    std::int64_t greatest = 0;
    for (const Expr& index : routine->signature.exact_indices) {
      const Range range = bounds.of(index);
      if (bounds.met_data()) {
        ++open;
      } else {
        greatest = std::max({greatest, range.high, -(range.low + 1)});
      }
    }
    fmt::print("{} {} {} {}\n", routine->kind, routine->signature.exact_indices.size() - open, open, greatest);
  }
}

}  // namespace
}  // namespace steppe

int main(int count, char** arguments) try {
  steppe::print_bounds({arguments + 1, arguments + count});
} catch (const std::exception& error) {
  (void)std::fputs(error.what(), stderr);
  return 1;
}
