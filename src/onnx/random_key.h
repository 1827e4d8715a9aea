// A graph is a pure function, so random operators hash a key that the session feeds: its seed and the run's number.
#pragma once

#include "ir/builder.h"

namespace steppe::onnx {

struct Model;

/// Whether the model has a random operator. Its graph then takes the key, an int64[2], after all other inputs.
bool needs_random_key(const Model& model);

inline void add_random_key(Builder& b) { b.input("(random key)", DType::kInt64, {2}); }
inline Value random_key(Builder& b) { return b.graph().inputs.back(); }

}  // namespace steppe::onnx
