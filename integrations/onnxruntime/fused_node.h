#pragma once

#include "api.h"
#include "steppe/session.h"

namespace steppe::ort {

/// A group of nodes that ONNX Runtime runs as one, in a session of Steppe's. Tensors cross in host memory.
class FusedNode : public OrtNodeComputeInfo {
 public:
  /// The model's inputs and outputs are in the order of the fused node's.
  FusedNode(const Model& model, const SessionOptions& options);

 private:
  void compute(OrtKernelContext* context) const;

  Session session_;
};

}  // namespace steppe::ort
