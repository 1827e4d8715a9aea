#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "onnx/node.h"

namespace steppe::onnx {

/// The newest opset of the default domain whose changes the lowerings know.
constexpr int kNewestOpset = 29;

/// A function that builds an operator's outputs, or its only one, from primitives.
class Lowering {
 public:
  Lowering(Value (*one)(Builder&, OnnxNode&)) : one_(one) {}      // NOLINT(google-explicit-constructor)
  Lowering(Values (*many)(Builder&, OnnxNode&)) : many_(many) {}  // NOLINT(google-explicit-constructor)
  Values operator()(Builder& b, OnnxNode& node) const {
    return one_ != nullptr ? Values{one_(b, node)} : many_(b, node);
  }

 private:
  Value (*one_)(Builder&, OnnxNode&) = nullptr;
  Values (*many_)(Builder&, OnnxNode&) = nullptr;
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
Operators control_operators();
Operators convolution_operators();
Operators detection_operators();
Operators einsum_operators();
Operators generator_operators();
Operators indexing_operators();
Operators loss_operators();
Operators matrix_operators();
Operators ngram_operators();
Operators normalization_operators();
Operators packed_weight_operators();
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

/// Null if there is none. The default domain is empty.
const Operator* find_operator(std::string_view domain, std::string_view name);

/// The Markdown table of docs/operators.md.
std::string operator_table();

}  // namespace steppe::onnx
