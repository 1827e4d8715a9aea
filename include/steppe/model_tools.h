// Writing ONNX files. None of this needs a GPU, or changes the files of the model that it reads. A file appears whole
// or not at all.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "steppe/model.h"

namespace steppe {

using InputShapes = std::map<std::string, std::vector<std::int64_t>>;

struct UnshapedTensor {
  std::string name;
  std::string reason;
};

struct ShapesSummary {
  std::int64_t tensors = 0;  ///< The results of nodes, in all graphs.
  std::int64_t symbols = 0;  ///< Distinct names of extents.
  /// The tensors that have no one rank, or that no run can give.
  std::vector<UnshapedTensor> unshaped;
};

/// Writes the model to `path` with a type and shape on every tensor, subgraphs included. Extents that depend on inputs
/// or data get names, and those that are provably equal share one. `shapes` fixes those of some inputs.
/// If `path` is in another folder than the model, external data is copied to `path` + ".data".
STEPPE_API ShapesSummary write_shapes(const Model& model, const std::filesystem::path& path,
                                      const InputShapes& shapes = {});

struct ExtractSummary {
  std::int64_t nodes = 0;
  std::vector<ValueInfo> inputs;
  std::vector<ValueInfo> outputs;
  std::int64_t weights_replaced = 0;
  std::int64_t constants_kept = 0;  ///< Shapes, axes, scales and other small settings.
};

/// Writes the named nodes to `path` as a model of their own, with random weights and without the file's metadata.
/// `nodes` is as `SessionOptions::keep_fp32`. The new model's inputs have the extents that `shapes`, of the whole
/// model's inputs, leads to.
STEPPE_API ExtractSummary extract(const Model& model, const std::vector<std::string>& nodes,
                                  const std::filesystem::path& path, const InputShapes& shapes = {});

/// The model with copies of `values` in place of its main graph's initializers of those names, for a session to load.
/// Types and shapes must be equal. A name that the model lacks is passed over, so that one list can serve several.
STEPPE_API Model replace_initializers(const Model& model, const std::vector<NamedTensor>& values);

}  // namespace steppe
