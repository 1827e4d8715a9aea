// What a name in an ONNX graph stands for. The graph of primitives has only plain tensors, so the rest ends here.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ir/graph.h"
#include "onnx/narrow_type.h"
#include "steppe/model.h"

namespace steppe::onnx {

struct Sequence;

/// A tensor, a sequence, or an empty optional. An optional that holds a value is that value. With none of them, it is
/// an input that is left out.
struct OnnxValue {
  OnnxValue() = default;
  OnnxValue(Value tensor, const NarrowType* narrow = nullptr)  // NOLINT(google-explicit-constructor)
      : tensor(tensor), narrow(narrow) {}

  explicit operator bool() const { return tensor || sequence || is_empty_optional; }
  /// Whether `tensor` says all that there is to say.
  bool is_plain() const { return narrow == nullptr && !sequence && !is_empty_optional; }

  Value tensor;
  /// The tensor's type, if that is narrow. `tensor` then holds its numbers, in the type's carrier.
  const NarrowType* narrow = nullptr;
  std::shared_ptr<const Sequence> sequence;
  bool is_empty_optional = false;
};

using OnnxValues = std::vector<OnnxValue>;

using steppe::describe;
/// "float32[N,3]", "int4[64,32]", "a sequence" or "an empty optional".
std::string describe(const OnnxValue& value);

}  // namespace steppe::onnx
