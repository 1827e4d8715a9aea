#pragma once

#include "api.h"
#include "steppe/model.h"

namespace steppe::triton {

/// Fills in what the configuration leaves out: inputs, outputs, their types and shapes, and batching.
void complete_config(Json& config, const ModelInfo& model, std::int64_t default_max_batch_size);

}  // namespace steppe::triton
