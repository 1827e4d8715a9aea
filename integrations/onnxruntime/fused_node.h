#pragma once

#include <string>
#include <vector>

#include "api.h"
#include "options.h"
#include "steppe/session.h"

namespace steppe::ort {

/// A group of nodes that ONNX Runtime runs as one, in a session of Steppe's.
class FusedNode : public OrtNodeComputeInfo {
 public:
  /// The model's inputs, optional ones included, and its outputs are in the order of the fused node's.
  FusedNode(const Model& model, const ProviderOptions& options);

  void release_memory() const { session_.release_memory(); }

 private:
  struct Input {
    std::string name;
    bool has_default = false;
  };

  void compute_in_host_memory(OrtKernelContext* context) const;
  void compute_on_gpu(OrtKernelContext* context) const;

  Session session_;
  std::vector<Input> inputs_;
  bool has_gpu_tensors_;
  void* stream_;
};

}  // namespace steppe::ort
