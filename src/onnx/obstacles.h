// Which of a model's nodes Steppe cannot run, for a host that can run them itself.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "onnx/model.h"

namespace steppe::onnx {

struct Obstacle {
  std::size_t node = 0;  ///< Its place in the main graph. The fault may lie in one of its subgraphs.
  std::string reason;
};

/// Every node whose operator or types Steppe lacks.
STEPPE_API std::vector<Obstacle> missing_operators(const Model& model);

/// The first node whose attributes or shapes its lowering refuses, if the import gets to one before a call's values or
/// ranks are needed.
STEPPE_API std::vector<Obstacle> import_obstacles(const Model& model);

}  // namespace steppe::onnx
