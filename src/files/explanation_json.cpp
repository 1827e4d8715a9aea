#include <nlohmann/json.hpp>

#include "steppe/explain.h"

namespace steppe {
namespace {

using Json = nlohmann::ordered_json;

Json node_json(const ExplainedNode& node) { return {{"name", node.name}, {"op_type", node.op_type}}; }

Json kernels_json(const std::vector<ExplainedKernel>& kernels) {
  Json list = Json::array();
  for (const ExplainedKernel& kernel : kernels) {
    Json nodes = Json::array();
    for (const ExplainedNode& node : kernel.nodes) nodes.push_back(node_json(node));
    list.push_back({{"kind", kernel.kind},
                    {"detail", kernel.detail},
                    {"output", kernel.output},
                    {"nodes", nodes},
                    {"misses_tensor_cores", kernel.misses_tensor_cores}});
  }
  return list;
}

Json readbacks_json(const std::vector<ExplainedReadback>& readbacks) {
  Json list = Json::array();
  for (const ExplainedReadback& readback : readbacks) {
    list.push_back({{"node", node_json(readback.node)}, {"reason", readback.reason}});
  }
  return list;
}

}  // namespace

std::string to_json(const Explanation& explanation) {
  Json result;
  result["target"] = explanation.target;
  result["precision"] = name_of(explanation.precision);
  result["kernels"] = kernels_json(explanation.kernels);
  result["readbacks"] = readbacks_json(explanation.readbacks);
  result["one_graph"] = explanation.is_one_graph;
  result["enqueue_waits"] = explanation.enqueue_waits;
  result["guards"] = readbacks_json(explanation.guards);
  result["unfused_attention"] = readbacks_json(explanation.unfused_attention);
  result["float_layers"] = readbacks_json(explanation.float_layers);
  result["setup_kernels"] = explanation.setup_kernels;
  result["compilations"] = explanation.compilations;
  result["weight_bytes"] = explanation.weight_bytes;
  result["arena_bytes"] = explanation.arena_bytes ? Json(*explanation.arena_bytes) : Json();
  result["arena_problem"] = explanation.arena_bytes ? Json() : Json(explanation.arena_problem);
  result["shapes"] = explanation.shapes;
  return result.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

}  // namespace steppe
