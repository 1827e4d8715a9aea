// Reads ONNX Runtime's view of a graph into the structures that Steppe's importer takes. No bytes of ONNX come between,
// so a model may be larger than protobuf allows.
#pragma once

#include <string>
#include <vector>

#include "api.h"
#include "onnx/model.h"

namespace steppe::ort {

using Nodes = std::vector<const OrtNode*>;
using Values = std::vector<const OrtValueInfo*>;

/// In the order of the file, and each after those that it reads.
Nodes nodes_of(const OrtGraph* graph);

/// Whether it is the body of an If, a Loop or a Scan.
bool is_subgraph(const OrtGraph* graph);

// An optional value that is left out is null.
Values inputs_of(const OrtNode* node);
Values outputs_of(const OrtNode* node);
/// The values that the node's subgraphs take from the graphs around them.
Values captures_of(const OrtNode* node);
/// Its inputs and captures, with no nulls.
Values values_read(const OrtNode* node);

std::string name_of(const OrtValueInfo* value);
std::string name_of(const OrtNode* node);
/// Its operator and name, for a message.
std::string describe(const OrtNode* node);
bool is_constant(const OrtValueInfo* value);

/// Fails with the reason if the node touches a value or has an attribute of a kind that Steppe lacks.
onnx::NodeProto read_node(const OrtNode* node, bool copies_weights);

/// A model of some of a graph's nodes. Without `copies_weights` it must not outlive the graph.
/// With `keeps_defaults`, an initializer that a caller may replace is an optional input, and otherwise a required one.
Model read_model(const OrtGraph* graph, const Nodes& nodes, const Values& inputs, const Values& outputs,
                 bool copies_weights, bool keeps_defaults = false);

}  // namespace steppe::ort
