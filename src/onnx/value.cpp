#include "onnx/value.h"

#include "onnx/tensor_proto.h"

namespace steppe::onnx {

std::string describe(const OnnxValue& value) {
  if (!value.tensor) return value.sequence ? "a sequence" : "an empty optional";
  if (value.narrow == nullptr) return steppe::describe(value.tensor);
  return element_type_name(value.narrow->element_type) + to_string(value.tensor.shape());
}

}  // namespace steppe::onnx
