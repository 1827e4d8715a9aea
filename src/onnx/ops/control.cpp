// Operators that pass values on.
#include <algorithm>

#include "onnx/ops/common.h"

namespace steppe::onnx {
namespace {

Value as_flag(Builder& b, Value flag, std::string_view what) {
  if (flag.dtype() != DType::kBool) invalid("{} is {}, but must be bool.", what, name_of(flag.dtype()));
  return as_scalar(b, flag, what);
}

Value lower_identity(Builder& /*b*/, OnnxNode& node) { return node.input(0); }

Values lower_dropout(Builder& b, OnnxNode& node) {
  const Value x = node.input(0);
  for (const std::string_view name : {"ratio", "seed", "is_test"}) node.ignore(name);
  const Value ratio = node.optional_input(1);
  if (const Value training = node.optional_input(2)) {
    const Value rate = ratio ? as_scalar(b, ratio, "the ratio") : b.scalar(DType::kFloat32, 0.5);
    const Value drops = b.map(MapOp::kAnd, {as_scalar(b, training, "training_mode"), b.less(like(b, rate, 0), rate)});
    if (b.pin_elements(drops, "the training mode").front() != 0)
      unsupported("it drops elements at random; export the model for inference.");
  }
  return {x, b.expand(b.scalar(node.opset() < 10 ? x.dtype() : DType::kBool, 1), x.shape())};
}

Values lower_if(Builder& b, OnnxNode& node) {
  for (const std::string_view name : {"then_branch", "else_branch"}) node.ignore(name);
  return b.branch(
      as_flag(b, node.input(0), "the condition"),
      [&](bool taken) { return node.inline_subgraph(taken ? "then_branch" : "else_branch"); }, node.site());
}

Values lower_loop(Builder& b, OnnxNode& node) {
  const Value most = node.optional_input(0);
  const Value enters = node.optional_input(1);
  Values initial;
  for (int i = 2; i < node.input_count(); ++i) initial.push_back(node.input(i));
  const Expr trips = most ? host_integer(b, most, "the trip count") : std::numeric_limits<std::int64_t>::max();
  // As in ONNX Runtime, the counter and the condition are vectors of one if the body declares them with an axis.
  const auto parameter_shape = [&](int index, int undeclared_rank) {
    return Shape(std::min(node.subgraph_input_rank("body", index).value_or(undeclared_rank), 1), 1);
  };
  const Shape counter_shape = parameter_shape(0, 0);
  const Shape condition_shape = parameter_shape(1, enters ? enters.rank() : 0);
  Values results = b.loop(
      trips, enters ? as_flag(b, enters, "the condition") : Value(), initial,
      [&](Value iteration, const Values& carried) {
        Values inputs{b.reshape(iteration, counter_shape), b.known(DType::kBool, condition_shape, {1})};
        inputs.insert(inputs.end(), carried.begin(), carried.end());
        const Values outputs = node.inline_subgraph("body", inputs);
        if (outputs.size() <= carried.size())
          invalid("the body has {} outputs, but needs {}.", outputs.size(), carried.size() + 1);
        const auto stacked = outputs.begin() + 1 + std::ssize(carried);
        // As in ONNX Runtime, the body's condition counts even if the node has none.
        return Builder::Iteration{
            as_flag(b, outputs[0], "the body's condition"), {outputs.begin() + 1, stacked}, {stacked, outputs.end()}};
      },
      node.site());
  if (results.size() < node.output_count())
    invalid("it has {} outputs, but its body gave {} for these inputs.", node.output_count(), results.size());
  return results;
}

}  // namespace

Operators control_operators() {
  return {
      {"Dropout", 1, lower_dropout, "Inference only."},
      {"Identity", 1, lower_identity},
      {"If", 1, lower_if, "Branches that differ in rank make the condition a guard."},
      {"Loop", 1, lower_loop, "Carried values may change their extents, but not their rank."},
  };
}

}  // namespace steppe::onnx
