#include <algorithm>

#include "base/dtype.h"
#include "base/fail.h"
#include "onnx/model.h"
#include "steppe/device.h"
#include "steppe/model_tools.h"

namespace steppe {

Model replace_initializers(const Model& model, const std::vector<NamedTensor>& values) {
  const auto result = std::make_shared<onnx::Model>(model.parsed());
  for (const NamedTensor& value : values) {
    const auto found = std::ranges::find(result->graph.initializers, value.name, &onnx::TensorProto::name);
    if (found == result->graph.initializers.end()) continue;
    std::optional<Tensor>& own = found->tensor;
    if (!own || own->dtype() != value.tensor.dtype() || own->shape() != value.tensor.shape()) {
      fail(ErrorKind::kInvalidArgument, "the value for initializer {} is {}, but must be {} as in the model",
           quote(value.name), describe(value.tensor.dtype(), value.tensor.shape()),
           own ? describe(own->dtype(), own->shape()) : onnx::element_type_name(found->element_type));
    }
    own = copy_to(value.tensor, Device::cpu());
  }
  return Model(result);
}

}  // namespace steppe
