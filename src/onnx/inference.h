// The type and shape of every value of a file. The operators' own lowerings work them out; but where a plan follows
// only what can run, this takes in both sides of each If, and nodes that nothing reads.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "ir/graph.h"
#include "onnx/model.h"
#include "onnx/value.h"

namespace steppe::onnx {

struct Inferred {
  /// One for each rank that the value may have, which is nearly always one. With none, `problem` says why.
  Values forms;
  std::string problem;
  /// No run gives the value: a node on the way to it is certain to fail.
  bool is_impossible = false;
  /// A weight of a narrow type has no form, but operators can read it.
  OnnxValue narrow_weight;

  /// Null unless there is exactly one.
  Value only_form() const { return forms.size() == 1 ? forms.front() : Value(); }
};

using InferredValues = std::unordered_map<std::string_view, Inferred>;

struct Inference {
  /// Owns the values. Its first inputs are the model's; the rest stand for the results of an If or a Loop.
  std::unique_ptr<Graph> graph;
  /// The symbols before this one are extents of the model's inputs.
  int input_symbol_count = 0;
  /// For each graph, the values that it writes or reads.
  std::unordered_map<const GraphProto*, InferredValues> values;
};

using InputShapes = std::map<std::string, std::vector<std::int64_t>>;

/// `shapes` fixes those of some inputs. Fails if the model is unsupported or impossible. `model` outlives the result.
Inference infer(const Model& model, const InputShapes& shapes = {});

}  // namespace steppe::onnx
