#include "steppe/check.h"

#include <cstdio>

#include "commands.h"
#include "fail.h"
#include "shapes.h"
#include "text.h"

namespace steppe::cli {
namespace {

/// The names as one word of a shell's command.
std::string shell_word(const std::vector<std::string>& names) {
  std::string word = "'";
  for (const std::string& name : names) {
    if (&name != names.data()) word += ',';
    for (const char letter : printable(name)) word += letter == '\'' ? R"('\'')" : std::string(1, letter);
  }
  return word + "'";
}

void print_parting(const CheckResult& result) {
  if (!result.failure.empty()) {
    fmt::print("The GPU's run failed: {}\n", result.failure);
  } else if (result.node && result.at_node) {
    fmt::print("\nThey first part at {} {}, with an error of {:.2g}:\n  {} has {}\n", printable(result.node->op_type),
               quote(result.node->name), result.at_node->error, quote(result.at_node->name), result.at_node->detail);
  } else {
    fmt::print("\nNo node differs once its result is stored, so the difference arises between fused nodes.\n");
  }
  if (!result.keep_fp32.empty()) {
    fmt::print("\n{} with:\n  --keep-fp32 {}\n",
               result.mends_outputs ? "The outputs agree" : "That node agrees, though the outputs still differ,",
               shell_word(result.keep_fp32));
  } else if (result.precision != Precision::kFp32) {
    fmt::print("\nNo few nodes were found that mend it in float32. Try --precision fp32.\n");
  } else {
    fmt::print("\nUnless that is a near tie or a cancellation, please report it; steppe extract cuts the node out.\n");
  }
}

}  // namespace

void check_command(const Arguments& arguments) {
  const CheckOptions options{arguments.session_options(), arguments.tolerance};
  const Model model = arguments.open_model();
  const CheckResult result = check(model, single_case(model.info(), arguments, "check"), options);
  fmt::print("{} in {} against the CPU, with a tolerance of {}\n\n", name_of(result.device), name_of(result.precision),
             result.tolerance);
  std::vector<Row> rows{{"output", "error", "largest difference"}};
  for (const Difference& output : result.outputs) {
    rows.push_back(
        {printable(output.name), fmt::format("{:.2g}", output.error), output.detail.empty() ? "none" : output.detail});
  }
  if (!result.outputs.empty()) print_table(rows);
  if (result.agrees) return fmt::print("\nThey agree.\n");
  print_parting(result);
  std::fflush(stdout);
  fail(ErrorKind::kRunFailed, "the GPU and the CPU do not agree");
}

}  // namespace steppe::cli
