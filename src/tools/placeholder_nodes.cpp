#include "tools/placeholder_nodes.h"

#include <cstring>

#include "onnx/schema.h"
#include "onnx/tensor_proto.h"
#include "onnx/writer.h"

namespace steppe {
namespace {

onnx::Message start_node(std::string_view op_type, const std::vector<std::string>& inputs, const std::string& output) {
  onnx::Message node;
  for (const std::string& input : inputs) node.add(onnx::node_field::kInput, input);
  node.add(onnx::node_field::kOutput, output).add(onnx::node_field::kOpType, op_type);
  return node;
}

std::string zeros_node(const std::string& output, DType dtype, const std::vector<std::int64_t>& shape) {
  const Tensor zeros(dtype, shape);
  std::memset(zeros.data(), 0, zeros.bytes());
  onnx::Message value;
  value.add(onnx::attribute_field::kName, "value")
      .add(onnx::attribute_field::kType, onnx::attribute_type::kTensor)
      .add(onnx::attribute_field::kTensor, onnx::encode("", zeros));
  return start_node("Constant", {}, output).add(onnx::node_field::kAttribute, value.take()).take();
}

}  // namespace

// A Gather from a table with no rows has the shape of a row, and any index is out of range.
std::vector<std::string> failing_nodes(const std::string& output, DType dtype, std::vector<std::int64_t> shape,
                                       const std::string& trigger) {
  const std::string table = output + "/impossible/table";
  const std::string indices = output + "/impossible/indices";
  const std::string index = output + "/impossible/index";
  shape.insert(shape.begin(), 0);
  onnx::Message to;
  to.add(onnx::attribute_field::kName, "to")
      .add(onnx::attribute_field::kType, onnx::attribute_type::kInteger)
      .add(onnx::attribute_field::kInteger, onnx::element_type_of(DType::kInt64));
  return {zeros_node(table, dtype, shape),
          start_node("Cast", {trigger}, indices).add(onnx::node_field::kAttribute, to.take()).take(),
          start_node("Squeeze", {indices}, index).take(),
          start_node("Gather", {table, index}, output).add(onnx::node_field::kName, output + "/impossible").take()};
}

std::string unused_constant(const std::string& output, DType dtype, std::size_t rank) {
  return zeros_node(output, dtype, std::vector<std::int64_t>(rank));
}

}  // namespace steppe
