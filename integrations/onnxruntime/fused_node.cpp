#include "fused_node.h"

#include <algorithm>
#include <cstring>

#include "gpu_memory.h"
#include "onnx/model.h"
#include "stream_order.h"

namespace steppe::ort {
namespace {

const OrtValue* input_at(OrtKernelContext* context, std::size_t index) {
  const OrtValue* value = nullptr;
  check(api().KernelContext_GetInput(context, index, &value));
  return value;
}

const OrtValue* make_output(OrtKernelContext* context, std::size_t index, const std::vector<std::int64_t>& shape) {
  OrtValue* value = nullptr;
  check(api().KernelContext_GetOutput(context, index, shape.data(), shape.size(), &value));
  return value;
}

}  // namespace

FusedNode::FusedNode(const Model& model, const ProviderOptions& options)
    : OrtNodeComputeInfo{},
      session_(model, options.session),
      has_gpu_tensors_(options.has_gpu_tensors),
      stream_(options.stream) {
  for (const onnx::ValueInfoProto& input : model.parsed().graph.inputs) {
    const std::string& name = input.info.name;
    inputs_.push_back({name, std::ranges::count(model.info().optional_inputs, name, &ValueInfo::name) > 0});
  }
  ort_version_supported = kApiVersion;
  CreateState = [](OrtNodeComputeInfo* self, OrtNodeComputeContext*, void** state) -> OrtStatus* {
    *state = self;
    return nullptr;
  };
  ReleaseState = [](OrtNodeComputeInfo*, void*) {};
  Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* context) {
    const auto& node = *static_cast<const FusedNode*>(self);
    return guarded(
        [&] { node.has_gpu_tensors_ ? node.compute_on_gpu(context) : node.compute_in_host_memory(context); });
  };
}

void FusedNode::compute_in_host_memory(OrtKernelContext* context) const {
  std::vector<NamedTensor> inputs;
  inputs.reserve(inputs_.size());
  for (const Input& input : inputs_) inputs.push_back({input.name, view_of(input_at(context, inputs.size()))});
  const std::vector<Tensor> results = session_.run(inputs);
  for (std::size_t i = 0; i < results.size(); ++i) {
    const Tensor& result = results[i];
    const OrtValue* output = make_output(context, i, result.shape());
    if (result.size() > 0) std::memcpy(view_of(output).data(), result.data(), result.bytes());
  }
}

void FusedNode::compute_on_gpu(OrtKernelContext* context) const {
  std::vector<NamedTensor> inputs;
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    const OrtValue* value = input_at(context, i);
    // The session has that weight already, packed for its kernels.
    if (inputs_[i].has_default && is_initializer(value)) continue;
    inputs.push_back({inputs_[i].name, tensor_of(value)});
  }
  std::vector<OutputRequest> requests;
  for (const ValueInfo& output : session_.info().outputs) {
    const auto allocate = [context, index = requests.size()](DType, const std::vector<std::int64_t>& shape) {
      return tensor_of(make_output(context, index, shape));
    };
    requests.push_back({output.name, session_.device(), std::nullopt, allocate});
  }
  if (stream_ == nullptr) {
    session_.run(inputs, requests);
  } else {
    StreamOrder::of_thread().add(session_.enqueue(inputs, requests, stream_).handle);
  }
}

}  // namespace steppe::ort
