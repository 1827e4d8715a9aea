#include <algorithm>
#include <unordered_set>

#include "base/switches.h"
#include "ir/stored_order.h"
#include "passes/quantized_weights.h"
#include "passes/rewriter.h"
#include "passes/space_to_depth.h"
#include "passes/widened_products.h"

namespace steppe {
namespace {

constexpr std::size_t kMaxCpuSpatialAxes = 3;
/// Of the widest load that a GPU has.
constexpr int kGpuVectorBytes = 16;

Shape joined(Shape shape, const Shape& more) {
  shape.insert(shape.end(), more.begin(), more.end());
  return shape;
}

/// Whether only maps, reshapes and convolutions lie between a reduction and this value, and few of them.
bool follows_pooling(Value value) {
  constexpr int kMostSteps = 32;
  for (int step = 0; step < kMostSteps && value->is<prim::Map, prim::Reshape, prim::View, prim::Conv>(); ++step)
    value = main_input(value);
  return value->is<prim::Reduce>();
}

/// The second product of a squeeze-and-excitation block: a few values for each picture become a scale for each channel.
/// Its rounding error would be the same at every pixel, where no later sum evens it out, and it is too small to gain
/// from the tensor cores.
bool is_excitation(Value value) {
  constexpr std::int64_t kMostWeights = 1 << 17;
  const auto* conv = value->as<prim::Conv>();
  if (conv == nullptr || conv->groups != 1 || value.dtype() != DType::kFloat32) return false;
  const Value x = value->inputs[0];
  const Value weight = value->inputs[1];
  const auto is_one_pixel = [](const Shape& extents) {
    return product(Shape(extents.begin() + 1, extents.end() - 1)) == 1;
  };
  const std::int64_t depth = weight.dim(-1).constant().value_or(0);
  const std::int64_t outputs = weight.dim(0).constant().value_or(0);
  return depth > 0 && 2 * depth <= outputs && depth * outputs <= kMostWeights && is_one_pixel(x.shape()) &&
         is_one_pixel(weight.shape()) && is_one_pixel(value.shape()) &&
         std::ranges::all_of(conv->window.before, [](const Dim& pad) { return pad == 0; }) && follows_pooling(x);
}

/// Whether a float32 product with these extents gains nothing from the tensor cores: it is no deeper than one of their
/// steps, or its whole weight is a few numbers. Such products make angles from positions and move points, so each
/// thread sums its own results exactly, and memory still sets the pace.
bool is_shallow(DType dtype, const Dim& depth, const Dim& columns) {
  constexpr std::int64_t kMaxDepth = 8;
  // A deeper weight of this size is a network's head, such as 32 channels to 2 classes. Its threads would read apart.
  constexpr std::int64_t kMaxWeights = 64;
  constexpr std::int64_t kMaxDepthOfFewWeights = 16;
  return dtype == DType::kFloat32 && depth.is_constant() &&
         (depth.offset() <= kMaxDepth ||
          (depth.offset() <= kMaxDepthOfFewWeights && (depth * columns).range().high <= kMaxWeights));
}

/// Whether these may be thousands of products that each fill a small part of a tile. A matrix kernel would spend a
/// block on each.
bool are_tiny_matrices(Value a, Value b) {
  constexpr std::int64_t kLeastBatch = 1024;
  constexpr std::int64_t kMaxDepth = 32;
  constexpr std::int64_t kMaxMultiplyAdds = 1 << 13;
  if (b.rank() < 3 || !a.dim(-1).is_constant() || a.dim(-1).offset() > kMaxDepth) return false;
  return product(Shape(b.shape().begin(), b.shape().end() - 2)).range().high >= kLeastBatch &&
         (a.dim(-2) * a.dim(-1) * b.dim(-1)).range().high <= kMaxMultiplyAdds;
}

/// For each node, whether all the maps and views after it end in bytes, which nodes of other kinds read. A
/// reduction dequantises as it loads, so it too reads bytes.
std::vector<bool> find_givers_of_codes(const Graph& graph) {
  std::vector<bool> reaches_bytes(graph.nodes.size());
  std::vector<bool> reaches_others(graph.nodes.size());
  const auto end_at = [&](Value x) { (is_byte(x.dtype()) ? reaches_bytes : reaches_others)[x->id] = true; };
  std::ranges::for_each(graph.outputs, end_at);
  // Whether a product, or the caller, reads what follows it as floats.
  std::vector<bool> is_widened(graph.nodes.size());
  for (const Value output : graph.outputs) is_widened[output->id] = !is_byte(output.dtype());
  std::vector<bool> gives(graph.nodes.size());
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    gives[node->id] = reaches_bytes[node->id] && (is_byte(node->dtype) || !reaches_others[node->id]);
    if (!reaches_bytes[node->id] && !reaches_others[node->id]) continue;
    if (is_quantization(Value(&*node)) && !is_widened[node->id]) gives[node->id] = true;
    for (const Value input : node->inputs) {
      if (is_anchor(Value(&*node)) && !is_byte(input.dtype())) is_widened[input->id] = true;
      if (node->is<prim::Map, prim::View, prim::Reshape>()) {
        if (is_widened[node->id] && !gives[node->id]) is_widened[input->id] = true;
        (gives[node->id] ? reaches_bytes : reaches_others)[input->id] = true;
      } else {
        end_at(input);
      }
    }
  }
  return gives;
}

class Lowering {
 public:
  Lowering(Rewriter& rewriter, const Graph& graph)
      : r_(rewriter),
        b_(rewriter.builder()),
        gpu_(rewriter.target().accelerator.get()),
        on_gpu_(gpu_ != nullptr),
        givers_of_codes_(find_givers_of_codes(graph)) {}

  Value operator()(Value value) {
    if (!value->is<prim::Conv, prim::MatMul>()) return follow_planes(value);
    gives_codes_ = byte_product_of(*value) && givers_of_codes_[value->id];
    if (byte_product_of(*value)) return lower(value, r_[value->inputs[0]], r_[value->inputs[1]]);
    if (value.dtype() != value->inputs[0].dtype())
      return with_float32_sums(lower(value, r_[value->inputs[0]], r_[value->inputs[1]]));
    if (const Value packed = multiply_quantized(value)) return packed;
    if (const Value narrowed = multiply_in_halves(value)) return narrowed;
    const DType dtype = has_kernel(value.dtype()) ? value.dtype() : arithmetic_type(value.dtype());
    const Value x = b_.cast(r_[value->inputs[0]], dtype);
    const Value weight = b_.cast(r_[value->inputs[1]], dtype);
    if (on_gpu_ && is_excitation(value)) {
      const Value filters = plain_reshape(weight, {weight.dim(0), weight.dim(-1)});
      return plain_reshape(b_.reduce(MapOp::kAdd, plain_reshape(x, {x.dim(0), 1, x.dim(-1)}) * filters, {2}),
                           value.shape());
    }
    return lower(value, x, weight);
  }

 private:
  Value lower(Value value, Value x, Value weight) {
    const auto* conv = value->as<prim::Conv>();
    const auto* product = value->as<prim::MatMul>();
    const Value result = conv != nullptr ? convolve(x, weight, *conv, value.shape())
                                         : multiply(x, weight, value.shape(), *product, !product->computes_a);
    if (result->is<prim::View>() && conv != nullptr) planar_.insert(value);
    return b_.cast(result, value.dtype());
  }

  /// Products of bytes are made only for a target that takes them.
  bool has_kernel(Value x, Value weight) const { return byte_product_of(x, weight) || has_kernel(x.dtype()); }
  bool has_kernel(DType dtype) const { return on_gpu_ ? gpu_->multiplies(dtype) : dtype == DType::kFloat32; }

  Value multiply_quantized(Value value) {
    if (!on_gpu_ || !value->is<prim::MatMul>() || switches::kWidenWeights.is_on()) return {};
    const Value x = r_[value->inputs[0]];
    const Value weight = r_[value->inputs[1]];
    if (!has_kernel(x.dtype()) || is_dequantized(x)) return {};
    const std::optional<QuantizedWeight> parts = as_quantized_weight(weight);
    return parts ? gpu_->lower_quantized_matmul({x, weight, value.shape(), r_.precision()}, *parts) : Value();
  }

  /// The sums and the result stay float32.
  Value multiply_in_halves(Value value) {
    if (!on_gpu_ || !value->is<prim::MatMul>() || r_.precision() == Precision::kFp32) return {};
    const auto half = exact_operand_type(value);
    if (!half || !has_kernel(*half) || are_tiny_matrices(r_[value->inputs[0]], r_[value->inputs[1]])) return {};
    return with_float32_sums(
        multiply(before_widening(r_[value->inputs[0]]), b_.cast(r_[value->inputs[1]], *half), value.shape(), {}, true));
  }

  /// A lowered product of halves, without the rounding of its result.
  Value with_float32_sums(Value x) {
    if (x->is_map(MapOp::kCast)) return with_float32_sums(x->inputs[0]);
    if (x->is<prim::Reduce>()) return x;
    return b_.add(x->primitive, is_anchor(x) ? x->inputs : Values{with_float32_sums(x->inputs[0])}, DType::kFloat32,
                  x.shape());
  }

  /// The maps, reductions and transposes after a convolution that left its channels first keep to that order.
  Value follow_planes(Value value) {
    if (std::ranges::none_of(value->inputs, [&](Value input) { return planar_.contains(input); })) return {};
    Values inputs;
    for (const Value input : value->inputs) inputs.push_back(r_[input]);
    if (const auto* map = value->as<prim::Map>()) {
      planar_.insert(value);
      return map->op == MapOp::kCast ? b_.cast(inputs[0], value.dtype()) : b_.map(map->op, inputs);
    }
    if (const auto* reduce = value->as<prim::Reduce>(); reduce != nullptr && !reduce->windowed) {
      planar_.insert(value);
      return b_.reduce(reduce->op, inputs[0], reduce->axes);
    }
    const auto order = permutation_of(value);
    return order ? b_.transpose(inputs[0], *order) : Value();
  }

  Value convolve(Value x, Value weight, const prim::Conv& conv, const Shape& shape) {
    if (!on_gpu_ && has_kernel(x, weight) && conv.window.taps.size() <= kMaxCpuSpatialAxes) {
      return b_.add(conv, {x, weight}, sum_type(x, weight), shape);
    }
    if (conv.groups > 1 && weight.dim(-1) == 1) return depthwise(x, weight, conv, shape);
    const Dim depth = product(Shape(weight.shape().begin() + 1, weight.shape().end()));
    if (conv.groups == 1 && is_shallow(x.dtype(), depth, shape.back())) return as_product(x, weight, conv, shape);
    if (on_gpu_ && has_kernel(x, weight)) {
      const auto squares = is_byte(x.dtype()) ? space_to_depth(x, weight, conv, kGpuVectorBytes) : std::nullopt;
      if (squares) return convolve(squares->x, squares->weight, squares->conv, shape);
      if (const Value packed = gpu_->lower_conv({x, weight, shape, r_.precision(), gives_codes_}, conv)) return packed;
      if (conv.groups == 1) make_vectors(x, weight);
    }
    return as_product(x, weight, conv, shape);
  }

  /// A GPU loads the channels as vectors, so they must be innermost in memory, and fill whole vectors.
  void make_vectors(Value& x, Value& weight) {
    const auto order = stored_order(x);
    const std::int64_t lanes = kGpuVectorBytes / size_of(gpu_->operand_dtype(x.dtype(), r_.precision()));
    const Value padded = pad_rows_to_multiple(x, lanes);
    if (padded == x && (!order || order->back() == x.rank() - 1)) return;
    x = b_.add(prim::Stored{}, {padded}, x.dtype(), padded.shape());
    weight = pad_rows_to_multiple(weight, lanes);
  }

  /// Too little work for the tensor cores: each thread sums its own window.
  Value depthwise(Value x, Value weight, const prim::Conv& conv, const Shape& shape) {
    const int rank = x.rank();
    const Shape pixels(x.shape().begin(), x.shape().end() - 1);
    if (x.dim(-1) != shape.back()) {
      const Shape repeated = joined(x.shape(), {floor_div(shape.back(), x.dim(-1))});
      x = plain_reshape(b_.expand(plain_reshape(x, joined(x.shape(), {1})), repeated), joined(pixels, {shape.back()}));
    }
    const Value windows = b_.unfold(x, conv.window, b_.scalar(x.dtype(), 0));
    const Shape taps(weight.shape().begin(), weight.shape().end() - 1);
    if (const auto order = stored_order(x); order && order->back() != rank - 1 && order->back() != 0)
      return depthwise_in_planes(windows, plain_reshape(weight, joined(Shape(rank - 1, 1), taps)), *order);
    Axes outputs_last = axis_range(1, rank - 1);
    outputs_last.push_back(0);
    const Value filters = stored_in_order(plain_reshape(weight, taps), outputs_last);
    const Value terms =
        b_.add(prim::Map{MapOp::kMul}, {windows, plain_reshape(filters, joined(Shape(rank - 1, 1), taps))}, x.dtype(),
               windows.shape());
    return plain_reshape(b_.reduce(MapOp::kAdd, terms, axis_range(rank, terms.rank()), /*windowed=*/true), shape);
  }

  /// A spatial axis is innermost, as in a model's input. Neighbouring threads then take neighbouring pixels.
  Value depthwise_in_planes(Value windows, Value filters, const Axes& order) {
    const int rank = static_cast<int>(order.size());
    Axes with_taps = order;
    for (const int axis : order) {
      if (axis != 0 && axis != rank - 1) with_taps.push_back(rank - 1 + axis);
    }
    const Value planes = b_.transpose(windows, with_taps);
    const bool keeps_taps = std::is_sorted(with_taps.begin() + rank, with_taps.end());
    filters =
        keeps_taps ? plain_reshape(filters, permuted(filters.shape(), with_taps)) : b_.transpose(filters, with_taps);
    const Value terms = b_.add(prim::Map{MapOp::kMul}, {planes, filters}, planes.dtype(), planes.shape());
    const Value sums = b_.reduce(MapOp::kAdd, terms, axis_range(rank, terms.rank()), /*windowed=*/true);
    return b_.transpose(plain_reshape(sums, {planes.shape().begin(), planes.shape().begin() + rank}), inverse(order));
  }

  /// A product whose first operand is a view of the windows. A GPU gathers them as it loads.
  Value as_product(Value x, Value weight, const prim::Conv& conv, const Shape& shape) {
    constexpr prim::MatMul kOfWindows{.is_convolution = true};
    const int rank = x.rank();
    const Value windows = b_.unfold(x, conv.window, b_.scalar(x.dtype(), 0));
    const Value channels_last = b_.move_axis(windows, rank - 1, windows.rank() - 1);
    const Shape pixels(shape.begin(), shape.end() - 1);
    const Dim depth = floor_div(weight.size(), weight.dim(0));
    if (conv.groups == 1) {
      // Windows that do not overlap, as a vision transformer's patches, cost nothing to store.
      const bool are_patches = std::equal(conv.window.taps.begin(), conv.window.taps.end(), conv.window.strides.begin(),
                                          std::less_equal<>());
      return multiply(plain_reshape(channels_last, joined(pixels, {depth})),
                      b_.transpose(plain_reshape(weight, {weight.dim(0), depth}), {1, 0}), shape, kOfWindows,
                      are_patches);
    }
    const Dim rows = product(pixels);
    const Dim outputs = floor_div(weight.dim(0), conv.groups);
    const Value split =
        plain_reshape(channels_last, {rows, floor_div(depth, weight.dim(-1)), conv.groups, weight.dim(-1)});
    const Value a = plain_reshape(b_.transpose(split, {2, 0, 1, 3}), {conv.groups, rows, depth});
    const Value filters = b_.transpose(plain_reshape(weight, {conv.groups, outputs, depth}), {0, 2, 1});
    return plain_reshape(b_.transpose(multiply(a, filters, {conv.groups, rows, outputs}, kOfWindows, false), {1, 0, 2}),
                         shape);
  }

  Value multiply(Value a, Value b, const Shape& shape, const prim::MatMul& product, bool may_store_a) {
    const int rank = a.rank();
    if (!has_kernel(a, b)) {
      const Value terms = b_.unsqueeze(a, {rank}) * b_.unsqueeze(b, {b.rank() - 2});
      return b_.reshape(b_.reduce(MapOp::kAdd, terms, {rank - 1}), shape);
    }
    if (on_gpu_ && (is_shallow(a.dtype(), a.dim(-1), b.dim(-1)) || (is_float(a.dtype()) && are_tiny_matrices(a, b)))) {
      const DType wide = arithmetic_type(a.dtype());
      const Shape terms = joined(a.shape(), {b.dim(-1)});
      const Shape matrices = b.rank() == 2 ? Shape(rank - 2, 1) : Shape(b.shape().begin(), b.shape().end() - 2);
      const Values factors{plain_reshape(b_.cast(a, wide), joined(a.shape(), {1})),
                           plain_reshape(b_.cast(b, wide), joined(matrices, {1, b.dim(-2), b.dim(-1)}))};
      const Value products = b_.add(prim::Map{MapOp::kMul}, factors, wide, terms);
      return b_.cast(plain_reshape(b_.reduce(MapOp::kAdd, products, {rank - 1}, /*windowed=*/true), shape), a.dtype());
    }
    return on_gpu_ ? gpu_->lower_matmul({a, b, shape, r_.precision(), gives_codes_}, product, may_store_a)
                   : b_.add(product, {a, b}, sum_type(a, b), shape);
  }

  Rewriter& r_;
  Builder& b_;
  const Accelerator* gpu_;
  bool on_gpu_;
  std::vector<bool> givers_of_codes_;
  /// Of the product that is being lowered.
  bool gives_codes_ = false;
  std::unordered_set<Value> planar_;
};

}  // namespace

std::unique_ptr<Graph> lower_matrices(const Graph& graph, const Target& target) {
  Rewriter rewriter(graph, target);
  return rewriter.apply(Lowering(rewriter, graph));
}

}  // namespace steppe
