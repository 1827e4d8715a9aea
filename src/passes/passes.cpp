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
  bool only_for_gpus = false;
  bool is_needed = false;
  bool only_for_codes = false;
};

constexpr std::array kPasses{
    Pass{.name = "scale_operands", .run = scale_operands, .only_for_codes = true},
    Pass{.name = "unround_attention", .run = unround_attention, .only_for_gpus = true, .only_for_codes = true},
    Pass{.name = "keep_codes", .run = keep_codes, .only_for_codes = true},
    Pass{"simplify", simplify},
    Pass{"limit_suppression", limit_suppression},
    Pass{"merge_roi_levels", merge_roi_levels, true},
    Pass{"merge_shared_heads", merge_shared_heads, true},
    Pass{"fuse_loops", fuse_loops, true},
    Pass{"step_wide_recurrences", step_wide_recurrences, false, true},
    Pass{"separate_biases", separate_biases, true},
    Pass{"fuse_attention", fuse_attention, true},
    Pass{"merge_projections", merge_projections, true},
    Pass{"pair_columns", pair_columns, true},
    Pass{"fold_upsampling", fold_upsampling, true},
    Pass{.name = "multiply_codes", .run = multiply_codes, .only_for_codes = true},
    Pass{.name = "fold_scales", .run = fold_scales, .only_for_codes = true},
    Pass{"fuse_stems", fuse_stems, true},
    Pass{"join_shortcuts", join_shortcuts, true},
    Pass{"fuse_pointwise", fuse_pointwise, true},
    Pass{"merge_siblings", merge_siblings, true},
    Pass{"sum_tiles", sum_tiles, true},
    Pass{"squeeze_tile_sums", squeeze_tile_sums, true},
    Pass{"scale_on_load", scale_on_load, true},
    Pass{"lower_matrices", lower_matrices, false, true},
    Pass{"split_reductions", split_reductions, true},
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
  const bool has_codes =
      std::ranges::any_of(graph->nodes, [](const Node& node) { return is_byte(node.dtype) && !node.is_constant; });
  for (const Pass& pass : kPasses) {
    const bool is_off =
        (!pass.is_needed && names(switches::kSkipPasses, pass.name)) || (pass.only_for_codes && !has_codes);
    if (!is_off && (target.is_gpu() || !pass.only_for_gpus)) graph = pass.run(*graph, target);
    print_after(pass.name, *graph);
  }
  return graph;
}

}  // namespace steppe
