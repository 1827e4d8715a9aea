// Operators that pass values on.
#include <algorithm>

#include "onnx/ops/carried.h"

namespace steppe::onnx {
namespace {

Value as_flag(Builder& b, Value flag, std::string_view what) {
  if (flag.dtype() != DType::kBool) invalid("{} is {}, but must be bool.", what, name_of(flag.dtype()));
  return as_scalar(b, flag, what);
}

OnnxValue lower_identity(Builder& /*b*/, OnnxNode& node) {
  return node.any_input(0) ? node.any_input(0) : node.input(0);
}

OnnxValues lower_if(Builder& b, OnnxNode& node) {
  for (const std::string_view name : {"then_branch", "else_branch"}) node.ignore(name);
  return branch_on_values(
      b, as_flag(b, node.input(0), "the condition"),
      [&](bool taken) { return node.inline_any_subgraph(taken ? "then_branch" : "else_branch"); }, node.site());
}

OnnxValues lower_loop(Builder& b, OnnxNode& node) {
  const Value most = node.optional_input(0);
  const Value enters = node.optional_input(1);
  OnnxValues initial;
  std::vector<std::optional<int>> item_ranks;
  for (int i = 2; i < node.input_count(); ++i) {
    initial.push_back(node.any_input(i) ? node.any_input(i) : node.input(i));
    item_ranks.push_back(node.subgraph_input_rank("body", i));
  }
  const Expr trips = most ? host_integer(b, most, "the trip count") : std::numeric_limits<std::int64_t>::max();
  // As in ONNX Runtime, the counter and the condition are vectors of one if the body declares them with an axis.
  const auto parameter_shape = [&](int index, int undeclared_rank) {
    return Shape(std::min(node.subgraph_input_rank("body", index).value_or(undeclared_rank), 1), 1);
  };
  const Shape counter_shape = parameter_shape(0, 0);
  const Shape condition_shape = parameter_shape(1, enters ? enters.rank() : 0);
  const auto body = [&](Value iteration, const OnnxValues& carried) {
    OnnxValues inputs{b.reshape(iteration, counter_shape), b.known(DType::kBool, condition_shape, {1})};
    inputs.insert(inputs.end(), carried.begin(), carried.end());
    const OnnxValues outputs = node.inline_any_subgraph("body", inputs);
    if (outputs.size() <= carried.size())
      invalid("the body has {} outputs, but needs {}.", outputs.size(), carried.size() + 1);
    const auto tensor_of = [&](std::size_t index) {
      if (outputs[index].is_plain()) return outputs[index].tensor;
      unsupported("output {} of the body is {}, but must be a plain tensor.", index, describe(outputs[index]));
    };
    // As in ONNX Runtime, the body's condition counts even if the node has none.
    ValueIteration step{as_flag(b, tensor_of(0), "the body's condition"),
                        {outputs.begin() + 1, outputs.begin() + 1 + std::ssize(carried)}};
    for (std::size_t i = carried.size() + 1; i < outputs.size(); ++i) step.stacked.push_back(tensor_of(i));
    return step;
  };
  const Value enters_flag = enters ? as_flag(b, enters, "the condition") : Value();
  OnnxValues results = loop_on_values(b, trips, enters_flag, initial, body, node.site(), item_ranks);
  if (results.size() < node.output_count())
    invalid("it has {} outputs, but its body gave {} for these inputs.", node.output_count(), results.size());
  return results;
}

}  // namespace

Operators control_operators() {
  return {
      {"Identity", 1, lower_identity},
      {"If", 1, lower_if, "Branches that differ in rank make the condition a guard."},
      {"Loop", 1, lower_loop, "Carried values may change their extents, but not their rank."},
  };
}

}  // namespace steppe::onnx
