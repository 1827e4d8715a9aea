#include "steppe/support.h"

#include <algorithm>

#include "base/fail.h"
#include "onnx/model.h"
#include "session/specialisation.h"

namespace steppe {
namespace {

/// Returns why it stopped short of the model's end, if it did.
std::string lower_as_far_as_possible(const onnx::Model& model) {
  const auto open = std::ranges::find_if(model.info.inputs, [](const ValueInfo& input) { return !input.shape; });
  if (open != model.info.inputs.end()) return fmt::format("the file gives no rank for input {}", quote(open->name));
  return import_tied_if_possible(model, {})->is_partial ? "the plan depends on a value that only a call brings" : "";
}

}  // namespace

Support check_support(const Model& model) {
  try {
    onnx::require_supported(model.parsed());
    return {.unchecked = lower_as_far_as_possible(model.parsed())};
  } catch (const Error& error) {
    const ErrorKind kind = error.kind();
    if (kind != ErrorKind::kUnsupported && kind != ErrorKind::kInvalidModel && kind != ErrorKind::kNoSuchFile) throw;
    return {.obstacles = error.what()};
  }
}

}  // namespace steppe
