// Branches and loops over values of any kind. The builder's own take plain tensors, which these take the values apart
// into.
#pragma once

#include <functional>

#include "onnx/ops/common.h"

namespace steppe::onnx {

/// See `Builder::branch`. Branches whose results differ in kind, or in the length of a list, make the condition a
/// guard.
OnnxValues branch_on_values(Builder& b, Value condition, const std::function<OnnxValues(bool)>& body,
                            Builder::Site site);

struct ValueIteration {
  Value goes_on;
  OnnxValues carried;
  Values stacked;
};

/// See `Builder::loop`. `item_ranks` has, for some carried sequences, the rank that the file declares for their items.
OnnxValues loop_on_values(Builder& b, const Expr& trips, Value enters, const OnnxValues& initial,
                          const std::function<ValueIteration(Value, const OnnxValues&)>& body, Builder::Site site,
                          const std::vector<std::optional<int>>& item_ranks = {});

}  // namespace steppe::onnx
