// An ONNX file as parsed. The structures keep the names that onnx.proto gives them.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <tuple>
#include <variant>
#include <vector>

#include "onnx/storage.h"
#include "onnx/tensor_proto.h"
#include "steppe/model.h"

namespace steppe::onnx {

struct GraphProto;

using Integers = std::vector<std::int64_t>;
using Floats = std::vector<float>;
using Strings = std::vector<std::string>;
using Subgraph = std::shared_ptr<const GraphProto>;

struct AttributeProto {
  std::string name;
  /// Inside a function: the caller's attribute whose value this one takes.
  std::string reference;
  /// The monostate stands for the kinds that no supported operator takes.
  std::variant<std::monostate, std::int64_t, float, std::string, Integers, Floats, Strings, TensorProto, Subgraph>
      value;
};

struct NodeProto {
  /// `<op_type>_<place in its graph>` when the file gives none, as in ONNX Runtime's profiles.
  std::string name;
  std::string op_type;
  std::string domain;  ///< Empty for the default one, however the file spells it.
  std::string overload;
  std::vector<std::string> inputs;  ///< An empty name leaves an optional one out; the same for outputs.
  std::vector<std::string> outputs;
  std::vector<AttributeProto> attributes;
  std::string_view encoded;  ///< As it lies in the file, like those below.
};

struct ValueInfoProto {
  /// For a container, the type and shape are those of its items.
  ValueInfo info;
  /// When `info` has no element type, what the value is instead: "a map", "a tensor of string".
  std::string other_type;
};

struct GraphProto {
  std::string name;
  std::vector<NodeProto> nodes;
  std::vector<TensorProto> initializers;
  std::vector<ValueInfoProto> inputs;
  std::vector<ValueInfoProto> outputs;
  std::string_view encoded;
};

struct FunctionProto {
  GraphProto body;
  std::vector<AttributeProto> defaults;
  std::int64_t opset = 0;  ///< Of the default domain; 0 when the function does not import it.
  std::string_view encoded;

  std::int64_t opset_or(std::int64_t callers) const { return opset > 0 ? opset : callers; }
};

struct Model {
  Storage storage;
  ModelInfo info;
  GraphProto graph;
  /// By domain, name and overload.
  std::map<std::tuple<std::string, std::string, std::string>, FunctionProto> functions;
  /// The models that some of `functions` came from, and point into.
  std::vector<std::shared_ptr<const Model>> libraries;
  /// The inputs' shapes were inferred or declared inside a larger model, and nothing holds a run to them.
  bool input_shapes_are_hints = false;

  /// Of the default domain. Files before IR version 3 name no opsets, and mean the first.
  std::int64_t opset() const { return info.opset == 0 && info.ir_version < 3 ? 1 : info.opset; }

  /// The model's own function that `node` calls, or null.
  const FunctionProto* function_of(const NodeProto& node) const {
    const auto found = functions.find({node.domain, node.op_type, node.overload});
    return found == functions.end() ? nullptr : &found->second;
  }
};

}  // namespace steppe::onnx
