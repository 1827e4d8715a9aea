#include "measure/work.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

namespace steppe {
namespace {

class Counter {
 public:
  Counter(const Plan& plan, const Kernel& kernel, Evaluator& values) : plan_(plan), kernel_(kernel), values_(values) {}

  Work run() {
    for (const Placement& store : kernel_.stores) work_.bytes += written() * width(store.buffer);
    if (kernel_.copies) {
      read(kernel_.root, size(kernel_.root));
    } else {
      compute(kernel_.root, size(kernel_.root));
    }
    for (const auto& [value, elements] : elements_read_) work_.bytes += elements * stored_width(value);
    return work_;
  }

 private:
  double extent(const Dim& dim) { return static_cast<double>(std::max<std::int64_t>(values_.of(dim), 0)); }

  double size(Value value) {
    double elements = 1;
    for (const Dim& dim : value.shape()) elements *= extent(dim);
    return elements;
  }

  double written() { return size(kernel_.scatters() ? kernel_.root->inputs.back() : kernel_.root); }
  double width(int buffer) const { return static_cast<double>(size_of(plan_.buffers[buffer].dtype)); }

  double stored_width(Value value) const {
    const auto placed = plan_.placements.find(value);
    return placed != plan_.placements.end() ? width(placed->second.buffer)
                                            : static_cast<double>(size_of(value.dtype()));
  }

  void read(Value value, double elements) { elements_read_[value] = std::max(elements_read_[value], elements); }

  double flops_of(Value value, double elements) {
    const Values& inputs = value->inputs;
    if (value->is<prim::Map>()) return value->is_map(MapOp::kCast) ? 0 : elements;
    if (value->is<prim::Reduce>()) return size(inputs[0]);
    if (value->is<prim::MatMul>()) return 2 * size(value) * extent(inputs[0].dim(-1));
    if (value->is<prim::Conv>()) return 2 * size(value) * size(inputs[1]) / std::max(extent(inputs[1].dim(0)), 1.0);
    if (value->is<prim::Recurrence>()) return 2 * size(inputs[0]) * extent(inputs[1].dim(1));
    if (value->is<prim::Scores>()) return 2 * size(value) * extent(inputs[0].dim(-1));
    if (value->is<prim::Attention>()) return 2 * size(value) * extent(inputs[2].dim(-2));
    const auto* conv = value->as<prim::PackedConv>();
    if (conv == nullptr) return 0;
    const auto taps = static_cast<double>(conv->window.taps[0] * conv->window.taps[1]);
    return 2 * size(value) * taps * extent(inputs[0].dim(-1)) / static_cast<double>(conv->groups);
  }

  /// An operand of an anchor may be a view of overlapping windows, which is larger than the memory under it.
  void read_operand(Value operand, const Placement& placement) {
    work_.bytes += std::min(size(operand), extent(plan_.buffers[placement.buffer].size)) * width(placement.buffer);
  }

  /// Follows the nodes that the kernel computes, of which it needs `elements`, back to those that it loads.
  void compute(Value value, double elements) {
    if (!seen_.insert(value).second) return;
    work_.flops += flops_of(value, elements);
    for (std::size_t i = 0; i < value->inputs.size(); ++i) {
      const Value input = value->inputs[i];
      const bool is_operand = value == kernel_.head && i < kernel_.operands.size() && kernel_.operands[i];
      if (is_operand) read_operand(input, kernel_.operands[i].value());
      if (is_operand || value->is<prim::Scores>() || (value->is<prim::Scatter>() && i == 0)) continue;
      const bool picks = value->is<prim::View, prim::Reshape, prim::Gather, prim::Map, prim::RoiAlign>();
      const double needed = picks ? std::min(size(input), elements) : size(input);
      if (std::ranges::find(kernel_.members, input) != kernel_.members.end()) {
        compute(input, needed);
      } else if (!input->is<prim::Known, prim::Iota>()) {
        read(input, needed);
      }
    }
  }

  const Plan& plan_;
  const Kernel& kernel_;
  Evaluator& values_;
  Work work_;
  std::unordered_set<Value> seen_;
  std::unordered_map<Value, double> elements_read_;
};

}  // namespace

Work work_of(const Plan& plan, const Kernel& kernel, Evaluator& values) { return Counter(plan, kernel, values).run(); }

}  // namespace steppe
