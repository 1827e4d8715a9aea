#include "steppe/explain.h"

#include <fmt/format.h>

#include "commands.h"
#include "fail.h"
#include "shapes.h"
#include "text.h"

namespace steppe::cli {
namespace {

void print_kernels(const std::vector<ExplainedKernel>& kernels) {
  std::vector<Row> rows{{"#", "kind", "output", "implementation", "ONNX nodes"}};
  for (const ExplainedKernel& kernel : kernels) {
    std::vector<std::string> nodes;
    nodes.reserve(kernel.nodes.size());
    for (const ExplainedNode& node : kernel.nodes) nodes.push_back(describe_node(node));
    rows.push_back({std::to_string(rows.size()), kernel.kind, printable(kernel.output),
                    kernel.detail + (kernel.misses_tensor_cores ? ", no tensor cores" : ""),
                    fmt::format("{}", fmt::join(nodes, ", "))});
  }
  if (kernels.empty()) return;
  fmt::print("\nKernels\n");
  print_table(rows, "  ");
}

void print_reasons(const char* title, const std::vector<ExplainedReadback>& entries) {
  if (entries.empty()) return;
  std::vector<Row> rows;
  rows.reserve(entries.size());
  for (const ExplainedReadback& entry : entries) rows.push_back({describe_node(entry.node), printable(entry.reason)});
  fmt::print("\n{}\n", title);
  print_table(rows, "  ");
}

void print_explanation(const Explanation& explanation) {
  fmt::print("Plan for {} in {}: {}, {}\n", explanation.target, name_of(explanation.precision),
             counted(explanation.kernels.size(), "kernel"), counted(explanation.readbacks.size(), "readback"));
  if (explanation.is_one_graph) fmt::print("On a shape that recurs, it runs as one CUDA graph.\n");
  if (explanation.enqueue_waits)
    fmt::print("An enqueued run waits for the GPU, and cannot be captured into a CUDA graph.\n");
  print_kernels(explanation.kernels);
  print_reasons("Readbacks, where the host waits for the device", explanation.readbacks);
  print_reasons("Guards: another value gets another plan, and the plan after an unknown value is not shown",
                explanation.guards);
  print_reasons("Attention that is not fused, and stores its scores", explanation.unfused_attention);
  print_reasons("Quantised layers that do not run in 8 bits", explanation.float_layers);

  const std::string shapes = explanation.shapes.empty() ? "" : " at " + format_shapes(explanation.shapes);
  const std::string arena = explanation.arena_bytes
                                ? format_bytes(*explanation.arena_bytes) + shapes
                                : fmt::format("unknown{} (--shape sets others): {}", shapes, explanation.arena_problem);
  fmt::print("\n");
  print_table({{"Weights", format_bytes(explanation.weight_bytes)},
               {"Arena", arena},
               {"At load", fmt::format("{} to prepare weights, {}", counted(explanation.setup_kernels, "kernel"),
                                       counted(explanation.compilations, "compilation"))}});
}

}  // namespace

void explain_command(const Arguments& arguments) {
  ExplainOptions options{
      arguments.target, parse_precision(arguments.precision), {}, arguments.compile, arguments.keep_fp32};
  if (const std::optional<Device> device = parse_device(arguments.device)) options.target = name_of(*device);
  const Model model = arguments.open_model();
  options.shapes = parse_single_shapes(model.info(), arguments.shapes, "explain");
  const Explanation explanation = explain(model, options);
  if (arguments.json) {
    fmt::print("{}\n", to_json(explanation));
  } else {
    print_explanation(explanation);
  }
}

}  // namespace steppe::cli
