#pragma once

#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "onnx/node.h"

namespace steppe::onnx {

/// The newest opset of the default domain whose changes the lowerings know.
constexpr int kNewestOpset = 29;

/// A function that builds an operator's outputs, or its only one, from primitives.
class Lowering {
 public:
  template <class Result>
  Lowering(Result (*lower)(Builder&, OnnxNode&))  // NOLINT(google-explicit-constructor)
      : lower_(lower) {}
  OnnxValues operator()(Builder& b, OnnxNode& node) const;

 private:
  template <class Result>
  using Function = Result (*)(Builder&, OnnxNode&);
  std::variant<Function<Value>, Function<Values>, Function<OnnxValue>, Function<OnnxValues>> lower_;
};

struct Operator {
  std::string_view name;  ///< After its domain and a dot, unless that is the default one.
  int since = 1;          ///< The first opset that has it.
  Lowering lower;
  std::string_view notes;  ///< What a user must know, for docs/operators.md.
};

using Operators = std::vector<Operator>;

// One for each file in ops/.
Operators activation_operators();
Operators arithmetic_operators();
Operators attention_operators();
Operators bit_operators();
Operators container_operators();
Operators contrib_attention_operators();
Operators contrib_fused_operators();
Operators contrib_normalization_operators();
Operators contrib_quantized_operators();
Operators contrib_weight_operators();
Operators control_operators();
Operators convolution_operators();
Operators detection_operators();
Operators einsum_operators();
Operators generator_operators();
Operators indexing_operators();
Operators loss_operators();
Operators matrix_operators();
Operators mmcv_operators();
Operators ngram_operators();
Operators normalization_operators();
Operators packed_weight_operators();
Operators plugin_nms_operators();
Operators pooling_operators();
Operators quantization_operators();
Operators random_operators();
Operators recurrent_operators();
Operators reduction_operators();
Operators resize_operators();
Operators sampling_operators();
Operators scan_operators();
Operators selection_operators();
Operators shape_operators();
Operators signal_operators();
Operators slicing_operators();
Operators withdrawn_operators();

/// Null if there is none. The default domain is empty.
const Operator* find_operator(std::string_view domain, std::string_view name);

/// Whether any operator is of `domain`, which is not the default one.
bool has_domain(std::string_view domain);

/// The Markdown table of docs/operators.md.
std::string operator_table();

}  // namespace steppe::onnx
