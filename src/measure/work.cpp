#include "measure/work.h"

#include <algorithm>
#include <cmath>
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
    const auto product_over = [&](double depth) { return 2 * size(value) * depth; };
    return value->dispatch<double>(
        [&](const prim::Map& map) { return map.op == MapOp::kCast ? 0 : elements; },
        [&](const prim::Moments&) { return 3 * size(inputs[0]); },
        [&](const OneOf<prim::Reduce, prim::Scan> auto&) { return size(inputs[0]); },
        // The usual count for an FFT: 5 n log2(n), and half that for a real signal.
        [&](const prim::Fourier&) {
          return 2.5 * size(inputs[0]) * std::log2(std::max(extent(inputs[0].dim(-2)), 1.0));
        },
        [&](const OneOf<prim::MatMul, prim::PackedMatMul, prim::QuantizedMatMul, prim::Scores> auto&) {
          return product_over(extent(inputs[0].dim(-1)));
        },
        [&](const OneOf<prim::Conv, prim::PackedConv> auto& conv) {
          const Shape taps(conv.window.taps.begin(), conv.window.taps.end());
          return product_over(extent(product(taps) * inputs[0].dim(-1)) / static_cast<double>(conv.groups));
        },
        [&](const prim::Depthwise& layer) {
          const auto taps = [](const prim::Window& window) {
            return static_cast<double>(window.taps[0] * window.taps[1]);
          };
          const double windows = product_over(taps(layer.window)) / (layer.takes_max ? 2 : 1);
          // Its Scores count one tap of the convolution.
          return layer.conv ? windows + 2 * size(inputs.back()) * extent(inputs[0].dim(-1)) * (taps(*layer.conv) - 1)
                            : windows;
        },
        [&](const prim::Attention&) { return product_over(extent(inputs[prim::Attention::kValues].dim(-2))); },
        [&](const prim::Recurrence&) {
          return 2 * size(inputs[prim::Recurrence::kProjected]) * extent(inputs[prim::Recurrence::kWeight].dim(1));
        },
        [&](const prim::RecurrenceStep&) {
          return 2 * size(inputs[prim::Recurrence::kWeight]) * extent(value.dim(-2));
        },
        [](const OneOf<prim::State, prim::Iterate, prim::View, prim::Reshape, prim::Pad, prim::Concat, prim::Gather,
                       prim::Scatter, prim::Stored, prim::CacheUpdate, prim::Sort, prim::Compact, prim::Suppress,
                       prim::RoiAlign, prim::TileSums, prim::Peak> auto&) { return 0.0; },
        [](const In<Category::kLeaf, Category::kMarker, Category::kTransfer, Category::kHostStep> auto&) {
          return 0.0;
        });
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
