#include "cuda/kernels/matmul/skinny/product.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/switches.h"
#include "cuda/codegen/printer.h"
#include "cuda/kernels/matmul/sm90/packing.h"
#include "plan/indexing.h"

namespace steppe::cuda::skinny {
namespace {

/// With a smaller float weight, any kernel takes only as long as its launch.
constexpr std::int64_t kLeastDepth = 256;
constexpr std::int64_t kLeastWeights = 1 << 16;
/// Its columns and its steps' bytes fit an int.
constexpr std::int64_t kMostExtent = 1 << 23;
/// A thread keeps two octets of a row in registers.
constexpr int kLongestNorm = 2 * kOctet * kSkinnyThreads;

/// Where an input of the head lies, if that is at plain strides.
std::optional<Placement> placement_of(const Plan& plan, const Kernel& kernel, int input) {
  if (kernel.operands[input]) return kernel.operands[input];
  const Value operand = kernel.head->inputs[input];
  Value base = operand;
  while (!plan.placements.contains(base) && base->is<prim::View, prim::Reshape>()) base = base->inputs[0];
  const auto found = plan.placements.find(base);
  return found == plan.placements.end() ? std::nullopt : viewed_placement(operand, base, found->second);
}

/// With all but the last axis as one, if its rows are evenly spaced and made of whole vectors.
std::optional<Placement> as_matrix(const Plan& plan, Placement placement, const Shape& shape,
                                   const OperandTraits& operand) {
  Expr pitch = shape.back();
  Expr rows = 1;
  for (std::size_t axis = shape.size() - 1; axis-- > 0; rows = rows * shape[axis]) {
    if (shape[axis] == 1) continue;
    if (rows == 1) pitch = placement.strides[axis];
    if (placement.strides[axis] != pitch * rows) return std::nullopt;
  }
  const auto is_whole = [&](const Expr& elements) { return elements.known_factor() % operand.lanes() == 0; };
  if (plan.buffers[placement.buffer].dtype != operand.dtype || placement.strides.back() != 1 || !is_whole(pitch) ||
      !is_whole(placement.offset))
    return std::nullopt;
  placement.strides = {pitch, 1};
  return placement;
}

std::string print_config(const Product& product, DType scale, bool has_zero_points, bool are_integers) {
  constexpr std::array kStorages{"kColumns", "kWgmma", "kCodes"};
  return fmt::format(R"(
struct Config {{
  using Scale = {};
  static constexpr OperandType kType = {};
  static constexpr SkinnyStorage kStorage = SkinnyStorage::{};
  static constexpr int kBits = {}, kBlocksPerStep = {};
  static constexpr bool kHasZeroPoints = {}, kHasIntegerZeroPoints = {};
}};
)",
                     device_type(scale), product.operand->device_name,
                     kStorages.at(static_cast<std::size_t>(product.format.storage)), product.format.bits,
                     product.format.blocks_per_step, has_zero_points, are_integers);
}

void describe_codes(Product& product, const prim::QuantizedMatMul& quantized) {
  using enum prim::QuantizedMatMul::Operand;
  const Kernel& kernel = *product.kernel;
  const Value scales = kernel.head->inputs[kScales];
  product.format.storage = SkinnyStorage::kCodes;
  product.format.bits = quantized.bits;
  product.format.scale_bytes = static_cast<int>(scales.dim(-1).offset() * size_of(scales.dtype()));
  product.format.blocks_per_step = static_cast<int>(std::max<std::int64_t>(kQuantizedStepK / quantized.block, 1));
  product.steps_per_block = static_cast<int>(std::max<std::int64_t>(quantized.block / kQuantizedStepK, 1));
  product.zero_point = quantized.zero_point.value_or(0);
  product.x = kernel.operands[kA].value();
  product.weight = kernel.operands[kCodes].value();
  product.scales = kernel.operands[kScales].value();
  product.pitch = static_cast<int>(scales.dim(1).offset()) * kPanelColumns * product.format.scale_bytes;
  product.config = print_config(product, scales.dtype(), !quantized.zero_point, quantized.has_integer_zero_points);
}

bool describe_floats(const Plan& plan, Product& product) {
  const Kernel& kernel = *product.kernel;
  const Value weight = kernel.head->inputs[1];
  const std::optional<Placement> rows = placement_of(plan, kernel, 0);
  const auto x = rows ? as_matrix(plan, *rows, kernel.head->inputs[0].shape(), *product.operand) : std::nullopt;
  std::optional<Placement> columns = placement_of(plan, kernel, 1);
  if (!x || !columns) return false;
  if (kernel.head->is<prim::PackedMatMul>()) {
    if (weight.dim(sm90::kTileKAxis) != product.format.step_k()) return false;
    product.format.storage = SkinnyStorage::kWgmma;
    product.pitch = static_cast<int>(weight.dim(sm90::kOutputAxis).offset()) * kFloatStepBytes;
  } else {
    if (weight.rank() != 2) return false;
    std::swap(columns->strides[0], columns->strides[1]);
    columns = as_matrix(plan, *columns, {product.n, product.k}, *product.operand);
    if (!columns || !columns->strides[0].is_constant()) return false;
    product.pitch = static_cast<int>(columns->strides[0].offset()) * product.operand->bytes();
  }
  product.x = *x;
  product.weight = *columns;
  product.config = print_config(product, DType::kFloat32, false, false);
  return true;
}

bool is_plain_product(const Node& head) {
  if (const auto* packed = head.as<prim::PackedMatMul>()) return !packed->is_convolution;
  return head.is<prim::MatMul>() && !head.as<prim::MatMul>()->is_convolution;
}

}  // namespace

bool Product::is_sibling_of(const Product& other) const {
  return x.buffer == other.x.buffer && x.offset == other.x.offset && x.strides == other.x.strides && m == other.m &&
         k == other.k && config == other.config && steps_per_block == other.steps_per_block &&
         zero_point == other.zero_point;
}

std::optional<Product> as_product(const Plan& plan, const Kernel& kernel) {
  const Value head = kernel.head;
  const auto* quantized = head->as<prim::QuantizedMatMul>();
  if (kernel.copies || (quantized == nullptr && !is_plain_product(*head)) || !head->inputs[1]->is_constant)
    return std::nullopt;
  const Value x = head->inputs[0];
  const std::int64_t n = head.dim(-1).constant().value_or(0);
  const std::int64_t k = x.dim(-1).constant().value_or(0);
  Product result{.kernel = &kernel,
                 .operand = &card_of(plan.target).operand(x.dtype(), plan.target.precision_of(head->sources)),
                 .m = product(Shape(head.shape().begin(), head.shape().end() - 1)),
                 .n = static_cast<int>(n),
                 .k = static_cast<int>(k)};
  result.format.element_bytes = result.operand->bytes();
  if (quantized != nullptr) {
    describe_codes(result, *quantized);
    return result;
  }
  const bool gains = result.m.range().low <= kFewRows && k >= kLeastDepth && n * k >= kLeastWeights &&
                     !switches::kNoDecodingKernels.is_on();
  const bool fits = result.operand->uses_tensor_cores() && k % kOctet == 0 && std::max(n, k) <= kMostExtent;
  return gains && fits && describe_floats(plan, result) ? std::optional(result) : std::nullopt;
}

bool is_norm_of(const Plan& plan, const Kernel& kernel, const Product& product) {
  if (kernel.kind != Kernel::Kind::kRow || kernel.stores.size() != 1 || kernel.reductions.size() > kMostNormSums ||
      product.k > kLongestNorm || product.m.range().low > kFewRows)
    return false;
  const auto has_products_rows = [&](Value x) { return x.dim(-1) == product.k && x.size() == product.m * product.k; };
  const auto sums_rows = [&](Value reduction) {
    const prim::Reduce& reduce = *reduction->as<prim::Reduce>();
    return reduce.op == MapOp::kAdd && reduce.axes == Axes{reduction.rank() - 1} &&
           reduction.dtype() == DType::kFloat32 && has_products_rows(reduction->inputs[0]);
  };
  if (kernel.root.rank() == 0 || !has_products_rows(kernel.root) ||
      !std::ranges::all_of(kernel.reductions, sums_rows) ||
      !std::ranges::all_of(kernel.views, [](Value view) { return view->is<prim::Reshape>(); }))
    return false;
  const auto stored = as_matrix(plan, kernel.stores[0], kernel.root.shape(), *product.operand);
  return stored && stored->buffer == product.x.buffer && stored->offset == product.x.offset &&
         (product.m == 1 || stored->strides[0] == product.x.strides[0]);
}

}  // namespace steppe::cuda::skinny
