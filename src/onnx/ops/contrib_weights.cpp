// The operators of com.microsoft whose weights are packed in blocks of a few bits each.
#include "onnx/ops/bits.h"
#include "onnx/ops/narrow.h"
#include "onnx/ops/quantization.h"
#include "onnx/ops/window.h"

namespace steppe::onnx {
namespace {

std::int64_t extent_attribute(OnnxNode& node, std::string_view name, std::optional<std::int64_t> fallback = {}) {
  const std::int64_t extent = node.integer(name, fallback);
  if (extent < 1 || extent > Builder::kMaxExtent) invalid("{} is {}, but must be a positive extent.", name, extent);
  return extent;
}

int code_width(OnnxNode& node) {
  const std::int64_t bits = node.integer("bits", 4);
  if (bits != 2 && bits != 4 && bits != 8) unsupported("bits is {}, but must be 2, 4 or 8.", bits);
  return static_cast<int>(bits);
}

/// `x`, which files give flat or not, at `shape`.
Value laid_out(Builder& b, Value x, const Shape& shape, std::string_view what) {
  b.require_equal(x.size(), product(shape), fmt::format("there are {{}} {}, but the attributes need {{}}.", what));
  return b.reshape(x, shape);
}

Value lower_matmul_n_bits(Builder& b, OnnxNode& node) {
  node.ignore("accuracy_level");  // It allows the input to be rounded, and does not demand it.
  if (node.flag("weight_prepacked")) unsupported("weights that are prepacked for one chip are not supported.");
  const Value x = require_float(node.input(0, 1));
  const std::int64_t depth = extent_attribute(node, "K");
  const std::int64_t columns = extent_attribute(node, "N");
  const std::int64_t block = extent_attribute(node, "block_size");
  const int bits = code_width(node);
  if (block * bits % 8 != 0) invalid("a block of {} codes of {} bits does not fill whole bytes.", block, bits);
  const Dim blocks = ceil_div(depth, block);
  const Value bytes = laid_out(b, node.input(1), {columns, blocks * (block * bits / 8)}, "bytes of weights");
  const Value codes = unpacked_codes(b, bytes, bits, depth);

  const Value groups = node.optional_input(4);
  if (groups)
    b.require(less_equal(depth, node.input(4, 1, 1).dim(0)), "g_idx has {} entries, but K is {}.",
              {groups.dim(0), depth});
  const auto for_each_code = [&](Value parameter) {
    return groups ? b.take(parameter, 1, b.slice(groups, 0, 0, depth), /*checked=*/true)
                  : per_block(b, parameter, codes, 1, block);
  };
  const Value scales = widened(b, laid_out(b, require_float(node.input(2)), {columns, blocks}, "scales"));
  Value zero_points = like(b, scales, 1 << (bits - 1));
  if (const Value given = node.optional_input(3); given && is_float(given.dtype())) {
    zero_points = for_each_code(laid_out(b, given, {columns, blocks}, "zero points"));
  } else if (given) {
    const Value packed = laid_out(b, given, {columns, ceil_div(blocks * bits, 8)}, "bytes of zero points");
    zero_points = for_each_code(unpacked_codes(b, packed, bits, blocks));
  }
  const Value weights = dequantized(b, b.cast(codes, scales.dtype()), for_each_code(scales), zero_points);
  return with_bias(b, b.matmul(x, b.transpose(b.cast(weights, x.dtype()), {1, 0})), node.optional_input(5));
}

/// The numbers of bitsandbytes' two types: FP4, scaled to a greatest of 1, and NormalFloat4.
std::vector<float> bitsandbytes_numbers(std::int64_t quant_type) {
  if (quant_type == 1) {
    return {-1.0F,      -0.6961928F, -0.52507305F, -0.3949175F, -0.28444138F, -0.18477343F, -0.091050036F, 0.0F,
            0.0795803F, 0.1609302F,  0.2461123F,   0.33791524F, 0.44070983F,  0.562617F,    0.72295684F,   1.0F};
  }
  if (quant_type != 0) invalid("quant_type is {}, but must be 0 for FP4 or 1 for NF4.", quant_type);
  std::vector<float> numbers;
  for (const float sign : {1.0F, -1.0F}) {
    for (const float magnitude : {0.0F, 0.0625F, 8.0F, 12.0F, 4.0F, 6.0F, 2.0F, 3.0F})
      numbers.push_back(sign * magnitude / 12);
  }
  return numbers;
}

/// The weights are one flat run of blocks, and the high half of a byte comes first.
Value lower_matmul_bnb4(Builder& b, OnnxNode& node) {
  node.ignore("training_mode");
  const Value x = require_float(node.input(0, 1));
  const Shape shape{extent_attribute(node, "N"), extent_attribute(node, "K")};
  const std::int64_t block = extent_attribute(node, "block_size");
  const Dim count = product(shape);
  const Value bytes = laid_out(b, node.input(1), {ceil_div(count, 2), 1}, "bytes of weights");
  const Value codes = b.slice(merge_axes(b, reversed(b, unpacked_codes(b, bytes, 4, 2), 1), 0, 2), 0, 0, count);
  const Value table = vector_constant(b, DType::kFloat32, bitsandbytes_numbers(node.integer("quant_type")));
  const Value scales = laid_out(b, require_float(node.input(2)), {ceil_div(count, block)}, "scales");
  const Value numbers = gather_inside(b, table, {b.cast(codes, DType::kInt32)});
  const Value weights =
      b.reshape(b.cast(dequantized(b, numbers, per_block(b, scales, codes, 0, block), {}), x.dtype()), shape);
  return b.matmul(x, node.flag("transB", true) ? b.transpose(weights, {1, 0}) : weights);
}

/// Gathers first where it can, so that the table stays small.
Value lower_gather_block_quantized(Builder& b, OnnxNode& node) {
  const OnnxValue& data = node.narrow_input(0);
  const Value indices = node.input(1);
  const int rank = data.tensor.rank();
  const int gather_axis = node.axis("gather_axis", rank, 0);
  const int block_axis = node.axis("quantize_axis", rank, 1);
  const std::int64_t block = extent_attribute(node, "block_size", 128);
  const int bits = code_width(node);
  const bool is_packed = data.narrow == nullptr;
  if (is_packed && block_axis != rank - 1)
    invalid("quantize_axis is {}, but must be the last for uint8 data.", block_axis);
  Shape blocks = data.tensor.shape();
  const Dim length = blocks[block_axis] * (is_packed ? 8 / bits : 1);
  blocks[block_axis] = ceil_div(length, block);

  const bool gathers_first = gather_axis != block_axis;
  const int axis = gathers_first && block_axis > gather_axis ? block_axis + indices.rank() - 1 : block_axis;
  const auto rows = [&](Value x, const Shape& shape, std::string_view what) {
    if (x.rank() != rank) invalid("the {} have rank {}, but need rank {}.", what, x.rank(), rank);
    for (int i = 0; i < rank; ++i) {
      b.require(equal(x.dim(i), shape[i]), fmt::format("the {} have extent {{}} on axis {{}}, but need {{}}.", what),
                {x.dim(i), i, shape[i]});
    }
    return gathers_first ? b.take(b.relabel(x, shape), gather_axis, indices, /*checked=*/true) : b.relabel(x, shape);
  };
  Value codes = rows(data.tensor, data.tensor.shape(), "data");
  if (is_packed) codes = unpacked_codes(b, codes, bits, length);
  const Value scales = per_block(b, rows(require_float(node.input(2)), blocks, "scales"), codes, axis, block);
  Value zero_points = is_packed ? like(b, codes, 1 << (bits - 1)) : Value();
  if (node.any_input(3)) {
    const OnnxValue& given = node.narrow_input(3);
    if (given.narrow != data.narrow) invalid("the zero points are {}, but must have the data's type.", describe(given));
    Shape shape = blocks;
    if (is_packed) shape.back() = ceil_div(shape.back() * bits, 8);
    zero_points = rows(given.tensor, shape, "zero points");
    if (is_packed) zero_points = unpacked_codes(b, zero_points, bits, blocks.back());
    zero_points = per_block(b, zero_points, codes, axis, block);
  }
  const Value y = b.cast(dequantized(b, codes, scales, zero_points), scales.dtype());
  return gathers_first ? y : b.take(y, gather_axis, indices, /*checked=*/true);
}

}  // namespace

Operators contrib_weight_operators() {
  constexpr std::string_view kWidened = "The weights are dequantised at load, so they take the memory of floats.";
  return {
      {"com.microsoft.GatherBlockQuantized", 1, lower_gather_block_quantized},
      {"com.microsoft.MatMulBnb4", 1, lower_matmul_bnb4, kWidened},
      {"com.microsoft.MatMulNBits", 1, lower_matmul_n_bits,
       "On a GPU, the weights stay packed. With g_idx, they are dequantised at load."},
  };
}

}  // namespace steppe::onnx
