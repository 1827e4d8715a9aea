#include "passes/passes.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "base/switches.h"
#include "passes/rewriter.h"

namespace steppe {
namespace {

struct Pass {
  std::string_view name;
  std::unique_ptr<Graph> (*run)(const Graph&, const Target&);
  /// A pass copies the whole graph, so it runs only if there is such a node.
  bool (*works_on)(const Node&) = [](const Node&) { return true; };
  bool only_for_gpus = false;
  bool is_needed = false;
};

template <class... Primitives>
bool is_one_of(const Node& node) {
  return node.is<Primitives...>();
}

bool holds_codes(const Node& node) { return is_byte(node.dtype) && !node.is_constant; }

constexpr std::array kPasses{
    Pass{.name = "scale_operands", .run = scale_operands, .works_on = holds_codes},
    Pass{.name = "unround_attention", .run = unround_attention, .works_on = holds_codes, .only_for_gpus = true},
    Pass{.name = "keep_codes", .run = keep_codes, .works_on = holds_codes},
    Pass{.name = "simplify", .run = simplify},
    Pass{.name = "limit_suppression", .run = limit_suppression, .works_on = is_one_of<prim::Suppress>},
    Pass{.name = "merge_roi_levels",
         .run = merge_roi_levels,
         .works_on = is_one_of<prim::RoiAlign>,
         .only_for_gpus = true},
    Pass{.name = "merge_shared_heads",
         .run = merge_shared_heads,
         .works_on = is_one_of<prim::Conv>,
         .only_for_gpus = true},
    Pass{.name = "fuse_loops", .run = fuse_loops, .works_on = is_one_of<prim::Loop>, .only_for_gpus = true},
    Pass{.name = "step_wide_recurrences",
         .run = step_wide_recurrences,
         .works_on = is_one_of<prim::Recurrence>,
         .is_needed = true},
    Pass{.name = "separate_biases", .run = separate_biases, .works_on = is_one_of<prim::MatMul>, .only_for_gpus = true},
    Pass{.name = "fuse_attention", .run = fuse_attention, .works_on = is_one_of<prim::MatMul>, .only_for_gpus = true},
    Pass{.name = "merge_projections",
         .run = merge_projections,
         .works_on = is_one_of<prim::MatMul>,
         .only_for_gpus = true},
    Pass{.name = "pair_columns",
         .run = pair_columns,
         .works_on = is_one_of<prim::Conv, prim::MatMul>,
         .only_for_gpus = true},
    Pass{.name = "fold_upsampling", .run = fold_upsampling, .works_on = is_one_of<prim::Conv>, .only_for_gpus = true},
    Pass{.name = "multiply_codes", .run = multiply_codes, .works_on = holds_codes},
    Pass{.name = "fold_scales", .run = fold_scales, .works_on = holds_codes},
    Pass{.name = "fuse_stems", .run = fuse_stems, .works_on = is_one_of<prim::Conv>, .only_for_gpus = true},
    Pass{.name = "join_shortcuts", .run = join_shortcuts, .works_on = is_one_of<prim::Conv>, .only_for_gpus = true},
    Pass{.name = "fuse_pointwise", .run = fuse_pointwise, .works_on = is_one_of<prim::Conv>, .only_for_gpus = true},
    Pass{.name = "merge_siblings", .run = merge_siblings, .works_on = is_one_of<prim::Conv>, .only_for_gpus = true},
    Pass{.name = "sum_tiles",
         .run = sum_tiles,
         .works_on = is_one_of<prim::Conv, prim::Depthwise>,
         .only_for_gpus = true},
    Pass{.name = "squeeze_tile_sums",
         .run = squeeze_tile_sums,
         .works_on = is_one_of<prim::TileSums>,
         .only_for_gpus = true},
    Pass{.name = "fuse_prologues", .run = fuse_prologues, .works_on = is_one_of<prim::Conv>, .only_for_gpus = true},
    Pass{.name = "scale_on_load", .run = scale_on_load, .works_on = is_one_of<prim::Conv>, .only_for_gpus = true},
    Pass{.name = "lower_matrices", .run = lower_matrices, .is_needed = true},
    Pass{.name = "fuse_ranges", .run = fuse_ranges, .works_on = holds_codes, .only_for_gpus = true},
    Pass{.name = "split_reductions", .run = split_reductions, .only_for_gpus = true},
};

bool names(const Switch& list, std::string_view pass) {
  return ("," + list.text() + ",").find(fmt::format(",{},", pass)) != std::string::npos;
}

void print_after(std::string_view pass, const Graph& graph) {
  if (names(switches::kPrintAfter, pass)) fmt::print(stderr, "After {}:\n{}\n", pass, to_string(graph));
}

}  // namespace

std::unique_ptr<Graph> optimize(std::unique_ptr<Graph> graph, const Target& target) {
  print_after("import", *graph);
  for (const Pass& pass : kPasses) {
    const bool is_off =
        (!pass.is_needed && names(switches::kSkipPasses, pass.name)) || (pass.only_for_gpus && !target.is_gpu());
    if (!is_off && std::ranges::any_of(graph->nodes, pass.works_on)) graph = pass.run(*graph, target);
    print_after(pass.name, *graph);
  }
  return graph;
}

}  // namespace steppe
