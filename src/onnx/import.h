#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "onnx/value.h"

namespace steppe::onnx {

struct Model;
struct NodeProto;

/// What one graph of a model takes for granted. Nearly every model only ever needs the default.
struct Assumptions {
  /// Input dimensions with one name are equal, which lets broadcasts and reshapes be proven. Placeholder names, such
  /// as "?", never tie. A call that breaks this gets a graph without it.
  bool tie_named_dimensions = true;
  /// No pool's input is shorter than its window, and no Concat has an empty input whose other extents differ. That
  /// keeps shapes and kernels simple. A call that breaks this gets a graph without it.
  bool regular_shapes = true;
  /// The ranks of the inputs that have no declared shape, or whose declared shape is a hint that the call contradicts.
  std::map<std::string, int> ranks;
  /// The ranks of the declared scalars that are fed as [1], [1,1] and so on.
  std::map<std::string, int> scalar_ranks;
  /// The optional inputs that the caller feeds.
  std::set<std::string> replaced_defaults;
  /// The values of the guards, in order. The graph is partial if it meets one more.
  std::vector<std::int64_t> guards;

  auto operator<=>(const Assumptions&) const = default;
};

/// Fails with one error that lists every node that Steppe cannot run.
void require_supported(const Model& model);

/// Lowers the model to primitives. The graph's inputs are `ModelInfo::inputs`, then `replaced_defaults` in order.
/// Its constants share the model's memory.
std::unique_ptr<Graph> import_graph(const Model& model, const Assumptions& assumptions);

/// Lowers a node that has no subgraph on the given inputs. Its outputs are null where the node names none.
using NodeLowering = std::function<Values(const NodeProto&, const OnnxValues&)>;
/// For tools that follow the graphs themselves: adds only the inputs, and leaves the nodes to `walk`.
std::unique_ptr<Graph> import_by_node(const Model& model, const Assumptions& assumptions,
                                      const std::function<void(Builder&, const NodeLowering&)>& walk);

/// Gives the pages of the model's files back to the system, once its weights are on the device.
void release_pages(const Model& model);

}  // namespace steppe::onnx
