#include "steppe/model_tools.h"

#include <algorithm>

#include "commands.h"
#include "fail.h"
#include "shapes.h"
#include "text.h"

namespace steppe::cli {
namespace {

constexpr std::size_t kMostReasonsShown = 10;

/// One node's trouble passes to all that follow it, so each reason is shown once, with its first tensor.
void print_unshaped(const std::vector<UnshapedTensor>& tensors) {
  fmt::print("{} left without a shape:\n", counted(std::ssize(tensors), "tensor"));
  std::vector<std::string_view> reasons;
  for (const UnshapedTensor& tensor : tensors) {
    if (std::ranges::find(reasons, tensor.reason) != reasons.end()) continue;
    if (reasons.size() == kMostReasonsShown) return fmt::print("  ...\n");
    reasons.emplace_back(tensor.reason);
    const auto others = std::ranges::count(tensors, tensor.reason, &UnshapedTensor::reason) - 1;
    fmt::print("  {}{}: {}\n", quote(tensor.name), others > 0 ? fmt::format(" and {} more", others) : "",
               tensor.reason.substr(0, tensor.reason.find('\n')));
  }
}

}  // namespace

void shapes_command(const Arguments& arguments) {
  const Model model = arguments.open_model();
  const ShapesSummary summary =
      write_shapes(model, arguments.output_file, parse_single_shapes(model.info(), arguments.shapes, "shapes"));
  fmt::print("Wrote {}: {} with a shape, {}\n", printable(arguments.output_file),
             counted(summary.tensors - std::ssize(summary.unshaped), "tensor"),
             counted(summary.symbols, "named extent"));
  if (!summary.unshaped.empty()) print_unshaped(summary.unshaped);
}

void extract_command(const Arguments& arguments) {
  const Model model = arguments.open_model();
  const ExtractSummary summary = extract(model, arguments.nodes, arguments.output_file,
                                         parse_single_shapes(model.info(), arguments.shapes, "extract"));
  fmt::print("Wrote {}: {}, {} made random, {} kept\n", printable(arguments.output_file),
             counted(summary.nodes, "node"), counted(summary.weights_replaced, "weight"),
             counted(summary.constants_kept, "small constant"));
  std::vector<Row> rows;
  for (const ValueInfo& input : summary.inputs) rows.push_back({"input", printable(input.name), describe(input)});
  for (const ValueInfo& output : summary.outputs) rows.push_back({"output", printable(output.name), describe(output)});
  print_table(rows, "  ");
}

}  // namespace steppe::cli
