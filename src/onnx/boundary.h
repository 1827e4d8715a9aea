// A model's inputs and outputs as the plain tensors that a session takes and gives. See `ValueInfo`.
#pragma once

#include <vector>

#include "ir/builder.h"
#include "onnx/value.h"

namespace steppe::onnx {

/// The value of the input `declared`. `shapes` is null unless that is a container.
OnnxValue value_from_caller(Builder& b, const ValueInfo& declared, Value tensor, Value shapes);

/// The tensor for the output `declared`, and then for a container its shapes.
Values value_for_caller(Builder& b, const ValueInfo& declared, const OnnxValue& value);

}  // namespace steppe::onnx
