// Whether Steppe can run a model, found with no GPU and without compiling anything.
#pragma once

#include <string>

#include "steppe/model.h"

namespace steppe {

struct Support {
  /// The error that a session's load would give. Empty if nothing stands in the way.
  std::string obstacles;
  /// Why some attributes and shapes are checked only by the first call. Empty if the whole model was checked.
  std::string unchecked;
};

/// Looks up every operator and type, and then lowers the model as a session's load does.
STEPPE_API Support check_support(const Model& model);

}  // namespace steppe
