#include "steppe/compile.h"

#include <fmt/format.h>

#include <cstdio>

#include "commands.h"
#include "fail.h"
#include "shapes.h"
#include "steppe/terminal.h"
#include "text.h"

namespace steppe::cli {

void compile_command(const Arguments& arguments) {
  const CompileOptions options{arguments.targets, parse_precision(arguments.precision), arguments.cache_dir,
                               arguments.keep_fp32};
  const Model model = arguments.open_model();
  std::vector<std::vector<NamedTensor>> examples;
  if (!arguments.shapes.empty() || !arguments.input_files.empty() || !arguments.input_folders.empty())
    examples = all_cases(model.info(), arguments);
  const CompileSummary summary = compile_kernels(model, options, examples);
  print_table({{"For", fmt::format("{} in {}", fmt::join(summary.targets, ", "), name_of(options.precision))},
               {"NVRTC", fmt::format("{}", fmt::join(summary.compilers, ", "))},
               {"Cache", printable(summary.cache_dir.string())},
               {"Kernels",
                fmt::format("{} compiled, {} there already", summary.kernels_compiled, summary.kernels_from_cache)}});
  if (summary.guards.empty()) return;

  std::vector<Row> rows;
  for (const ExplainedReadback& guard : summary.guards)
    rows.push_back({describe_node(guard.node), printable(guard.reason)});
  std::fflush(stdout);
  fmt::print(stderr, "{} this model's kernels depend on values of its calls:\n{}{}\n",
             coloured("steppe:", Colour::kYellow), format_table(rows, "  "),
             examples.empty()
                 ? "Its first call will compile, unless you give examples with --shape, --input or --inputs."
                 : "A call with other values than the examples' may compile.");
}

}  // namespace steppe::cli
