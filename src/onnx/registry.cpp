#include "onnx/registry.h"

#include <algorithm>
#include <map>

namespace steppe::onnx {
namespace {

const std::map<std::string_view, Operator>& registry() {
  static const auto by_name = [] {
    std::map<std::string_view, Operator> all;
    for (const auto family : {activation_operators,
                              arithmetic_operators,
                              attention_operators,
                              bit_operators,
                              container_operators,
                              contrib_attention_operators,
                              contrib_fused_operators,
                              contrib_normalization_operators,
                              contrib_quantized_operators,
                              contrib_weight_operators,
                              control_operators,
                              convolution_operators,
                              detection_operators,
                              einsum_operators,
                              generator_operators,
                              indexing_operators,
                              loss_operators,
                              matrix_operators,
                              mmcv_operators,
                              ngram_operators,
                              normalization_operators,
                              packed_weight_operators,
                              plugin_nms_operators,
                              pooling_operators,
                              quantization_operators,
                              random_operators,
                              recurrent_operators,
                              reduction_operators,
                              resize_operators,
                              sampling_operators,
                              scan_operators,
                              selection_operators,
                              shape_operators,
                              signal_operators,
                              slicing_operators,
                              withdrawn_operators}) {
      for (const Operator& entry : family()) expect(all.emplace(entry.name, entry).second, "operators' names differ");
    }
    return all;
  }();
  return by_name;
}

}  // namespace

OnnxValues Lowering::operator()(Builder& b, OnnxNode& node) const {
  const Overloaded as_list{[](const OnnxValue& one) { return OnnxValues{one}; },
                           [](const Values& all) { return OnnxValues(all.begin(), all.end()); },
                           [](const OnnxValues& all) { return all; }};
  return std::visit([&](auto lower) { return as_list(lower(b, node)); }, lower_);
}

const Operator* find_operator(std::string_view domain, std::string_view name) {
  const auto found = domain.empty() ? registry().find(name) : registry().find(fmt::format("{}.{}", domain, name));
  return found == registry().end() ? nullptr : &found->second;
}

bool has_domain(std::string_view domain) {
  return std::ranges::any_of(registry(), [&](const auto& entry) {
    const std::size_t dot = entry.first.rfind('.');
    return dot != std::string_view::npos && entry.first.substr(0, dot) == domain;
  });
}

std::string operator_table() {
  std::string table = "| Operator | Opsets | Notes |\n|---|---|---|\n";
  for (const auto& [name, entry] : registry()) {
    const bool is_foreign = name.find('.') != std::string_view::npos;
    const std::string opsets = is_foreign ? "1" : fmt::format("{}–{}", entry.since, kNewestOpset);
    table += fmt::format("| {} | {} | {} |\n", name, opsets, entry.notes);
  }
  return table;
}

}  // namespace steppe::onnx
