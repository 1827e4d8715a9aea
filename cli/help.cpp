#include "help.h"

#include <fmt/core.h>

namespace steppe::cli {
namespace {

struct Example {
  std::string_view command;
  std::string_view arguments;
};

/// The first of each command also stands in the program's help.
constexpr Example kExamples[] = {
    {"run", "model.onnx --input image=cat.npy --output results"},
    {"run", "model.onnx --inputs test_data_set_0 --device cpu"},
    {"bench", "model.onnx --shape image=1x3x224x224 --precision fp16"},
    {"bench", "ocr.onnx --shape x=1x3x48x168,1x3x48x328 --json"},
    {"profile", "model.onnx --shape image=1x3x224x224 -o before.json"},
    {"profile", "model.onnx --inputs test_data_set_0 --html profile.html"},
    {"report", "onnxruntime_profile.json"},
    {"report", "before.json --anonymize --html report.html"},
    {"diff", "before.json after.json"},
    {"diff", "before.json after.json --fail-above 5"},
    {"compile", "model.onnx --target sm_89 --cache kernels"},
    {"compile", "model.onnx --target sm_80,sm_90 --precision fp16 --cache kernels"},
    {"calibrate", "--precision fp16"},
    {"calibrate", "--device cuda:1 --cache kernels"},
    {"info", "model.onnx"},
    {"explain", "model.onnx --target sm_90 --shape image=8x3x224x224"},
    {"check", "model.onnx --input image=cat.npy --precision fp16"},
    {"shapes", "model.onnx -o shaped.onnx"},
    {"shapes", "model.onnx --shape image=1x3x224x224 -o fixed.onnx"},
    {"extract", "model.onnx --nodes '/layer1/*' -o part.onnx"},
};

constexpr std::string_view kStatuses = R"(

Exit status:
  0  Success
  1  A failure, which standard error explains
  2  The command line cannot be parsed
  3  diff --fail-above found a slowdown

For a subcommand's flags: steppe SUBCOMMAND --help)";

}  // namespace

std::string help_footer(std::string_view command) {
  const bool is_program = command == "steppe";
  std::string text = "Examples:";
  std::string_view previous;
  for (const Example& example : kExamples) {
    if (is_program ? example.command != previous : example.command == command)
      text += fmt::format("\n  steppe {} {}", example.command, example.arguments);
    previous = example.command;
  }
  return is_program ? text.append(kStatuses) : text;
}

}  // namespace steppe::cli
