#include "fused_node.h"

#include <cstring>

namespace steppe::ort {

FusedNode::FusedNode(const Model& model, const SessionOptions& options)
    : OrtNodeComputeInfo{}, session_(model, options) {
  ort_version_supported = kApiVersion;
  CreateState = [](OrtNodeComputeInfo* self, OrtNodeComputeContext*, void** state) -> OrtStatus* {
    *state = self;
    return nullptr;
  };
  ReleaseState = [](OrtNodeComputeInfo*, void*) {};
  Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* context) {
    return guarded([&] { static_cast<const FusedNode*>(self)->compute(context); });
  };
}

void FusedNode::compute(OrtKernelContext* context) const {
  std::vector<NamedTensor> inputs;
  for (const ValueInfo& input : session_.info().inputs) {
    const OrtValue* value = nullptr;
    check(api().KernelContext_GetInput(context, inputs.size(), &value));
    inputs.push_back({input.name, view_of(value)});
  }
  const std::vector<Tensor> results = session_.run(inputs);
  for (std::size_t i = 0; i < results.size(); ++i) {
    const Tensor& result = results[i];
    OrtValue* output = nullptr;
    check(api().KernelContext_GetOutput(context, i, result.shape().data(), result.shape().size(), &output));
    if (result.size() > 0) std::memcpy(view_of(output).data(), result.data(), result.bytes());
  }
}

}  // namespace steppe::ort
