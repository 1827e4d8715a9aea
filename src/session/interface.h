// Checks a caller's arguments against what the model declares, and puts them in the graph's order.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "onnx/import.h"
#include "plan/executable.h"

namespace steppe {

/// A call's inputs in the graph's order, and the graph that they ask for.
struct Feed {
  std::vector<Tensor> tensors;
  onnx::Assumptions assumptions;
};

/// Where a call's outputs go.
struct Routes {
  /// For each output of the graph.
  std::vector<Destination> destinations;
  /// For each request, the output that serves it.
  std::vector<int> outputs;
  /// Some request is served by a copy after the run: it repeats an output, or kernels cannot write its memory.
  bool has_copies = false;
};

class Interface {
 public:
  /// `model` outlives the interface.
  Interface(const Model& model, Device device);

  Feed arrange(const std::vector<NamedTensor>& inputs) const;
  Routes route(const std::vector<OutputRequest>& requests, const Feed& feed) const;
  /// The same, for a run on the caller's stream, which puts every result on the GPU first.
  Routes route_through_gpu(const std::vector<OutputRequest>& requests, const Feed& feed) const;
  /// Every output, in host memory.
  const std::vector<Destination>& all_to_host() const { return all_to_host_; }

  /// The declaration of a required or optional input. Fails for any other name.
  const ValueInfo& input(const std::string& name) const { return input_at(input_position(name)); }

 private:
  std::size_t input_position(const std::string& name) const;
  const ValueInfo& input_at(std::size_t position) const;
  void require_reachable(const char* role, const std::string& name, Device device) const;

  const ModelInfo& info_;
  bool shapes_are_hints_;
  Device device_;
  /// The optional inputs count on from the required ones.
  std::unordered_map<std::string_view, std::size_t> input_positions_;
  std::unordered_map<std::string_view, int> output_positions_;
  std::vector<Destination> all_to_host_;
};

/// A `Transfer` that waits for its copy.
Tensor transfer_now(const Tensor& result, const OutputRequest& request);

/// The tensors that answer `requests`, from a run's results for `routes.destinations`.
std::vector<Tensor> deliver(const std::vector<OutputRequest>& requests, const Routes& routes,
                            std::vector<Tensor> results, const Transfer& transfer = transfer_now);

}  // namespace steppe
