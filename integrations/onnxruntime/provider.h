#pragma once

#include <exception>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "api.h"
#include "fused_node.h"
#include "options.h"

namespace steppe::ort {

/// The provider of one ONNX Runtime session.
///
/// ONNX Runtime answers a failure in making a provider, or in asking what it can run, by carrying on with the CPU. So
/// such a failure is kept, some node is claimed, and compiling that node fails the session with the reason.
class Provider : public OrtEp {
 public:
  /// `tensors_gpu` is as for `read_options`.
  Provider(const OrtSessionOptions* session_options, std::optional<int> tensors_gpu, const OrtLogger* logger);

 private:
  void claim(const OrtGraph* graph, OrtEpGraphSupportInfo* support);
  void compile(const OrtGraph** graphs, const OrtNode** nodes, std::size_t count, OrtNodeComputeInfo** compiled);
  void report_left_nodes();
  void begin_run(const OrtRunOptions* run_options) const;
  void end_run(const OrtRunOptions* run_options) const;

  const OrtLogger* logger_;
  const char* name_;
  ProviderOptions options_;
  std::vector<const FusedNode*> nodes_;  ///< ONNX Runtime releases them when the session ends.
  std::exception_ptr failure_;
  std::vector<std::string> left_;  ///< Of the graph that was last offered, and not yet reported.
  bool is_in_subgraph_ = false;
  std::set<std::string> kept_;  ///< The patterns of keep_fp32 that have named a node.
  bool has_compiled_ = false;
};

}  // namespace steppe::ort
