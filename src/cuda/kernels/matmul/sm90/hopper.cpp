// Convolutions and products by kernels/hopper_conv.cuh.
#include <fmt/format.h>

#include <algorithm>

#include "base/fail.h"
#include "cuda/codegen/generated_routine.h"
#include "cuda/codegen/stage.h"
#include "cuda/driver/driver.h"
#include "cuda/kernels/matmul/sm90/hopper_tiles.h"
#include "plan/operands.h"

namespace steppe::cuda {
namespace {

using Pair = std::array<std::int64_t, 2>;

/// The input as a tensor map sees it: channels, width, height, batch.
struct Input {
  void* address = nullptr;
  std::array<cuuint64_t, 4> extents{};
  std::array<cuuint64_t, 3> stride_bytes{};
  Pair before{};
  Pair after{};
};

Digest digest_of(const ConvShape& shape) {
  const auto packed = [](std::uint64_t high, std::uint64_t low) { return high << 32 | low; };
  return Digest()
      .add(packed(shape.extents[0], shape.extents[1]))
      .add(packed(shape.batch, shape.columns))
      .add(packed(shape.chunks, shape.epilogue_bytes))
      .add(packed(shape.taps[0], shape.taps[1]))
      .add(packed(shape.strides[0], shape.strides[1]));
}

CUtensorMap encode_map(const Input& input, const ConvShape& shape, const HopperTile& tile, const Division& division) {
  // The TFLOAT32 type rounds on the way in; wgmma alone would truncate.
  const auto type = shape.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16 : CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  const auto swizzle = shape.row_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                       : shape.row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                               : CU_TENSOR_MAP_SWIZZLE_32B;
  const auto channels = static_cast<cuuint32_t>(shape.row_bytes / shape.element_bytes);
  const std::array<cuuint32_t, 4> steps{1, static_cast<cuuint32_t>(shape.strides[1]),
                                        static_cast<cuuint32_t>(division.is_boxed ? 1 : shape.strides[0]), 1};
  CUtensorMap map;
  if (division.is_boxed) {
    const std::array<cuuint32_t, 4> box{channels, static_cast<cuuint32_t>(division.box.loaded[1]),
                                        static_cast<cuuint32_t>(division.box.loaded[0]), 1};
    check(driver().cuTensorMapEncodeTiled(&map, type, 4, input.address, input.extents.data(), input.stride_bytes.data(),
                                          box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                          CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
          "describe a convolution's input");
  } else {
    const std::array lower{static_cast<int>(-input.before[1]), static_cast<int>(-input.before[0])};
    const std::array upper{static_cast<int>(input.after[1] - shape.span(1)),
                           static_cast<int>(input.after[0] - shape.span(0))};
    check(driver().cuTensorMapEncodeIm2col(&map, type, 4, input.address, input.extents.data(),
                                           input.stride_bytes.data(), lower.data(), upper.data(), channels, tile.rows(),
                                           steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                           CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
          "describe a convolution's input");
  }
  // Drivers up to 13.1 set a bit that is wrong for tensors under 128 KiB.
  cuuint64_t reach = input.extents[0] * shape.element_bytes;
  for (std::size_t axis = 0; axis < 3; ++axis) reach += (input.extents.at(axis + 1) - 1) * input.stride_bytes.at(axis);
  static const bool is_affected = driver_version() <= 13010;
  if (reach < 128 * 1024 && is_affected) map.opaque[1] &= ~(std::uint64_t{1} << 21);
  return map;
}

class HopperRoutine final : public GeneratedRoutine {
 public:
  HopperRoutine(const Plan& plan, const Kernel& kernel) : GeneratedRoutine(plan) {
    const prim::PackedConv& conv = *kernel.head->as<prim::PackedConv>();
    const Value x = kernel.head->inputs[0];
    const Value weight = kernel.head->inputs[1];
    shape_.element_bytes = static_cast<int>(size_of(operand_type(kernel.head, target_)));
    shape_.row_bytes = conv.row_bytes;
    shape_.chunks = static_cast<int>(weight.dim(0).offset());
    shape_.columns = static_cast<int>(kernel.head.dim(3).offset());
    shape_.groups = static_cast<int>(conv.groups);
    padded_columns_ = static_cast<int>(weight.dim(2).offset());
    for (int axis = 0; axis < 2; ++axis) {
      shape_.taps.at(axis) = static_cast<int>(conv.window.taps[axis]);
      shape_.strides.at(axis) = static_cast<int>(conv.window.strides[axis]);
      shape_.dilations.at(axis) = static_cast<int>(conv.window.dilations[axis]);
      before_.at(axis) = want(conv.window.before[axis]);
      after_.at(axis) = want(conv.window.after[axis]);
    }
    kind = product_kind(plan, kernel);
    detail = shape_.element_bytes == 2 ? "float16 wgmma" : "tf32 wgmma";

    std::string support =
        print_seed_and_epilogue(plan, kernel, signature, Stack::of(kernel.head.shape(), 3), 16 / shape_.element_bytes);
    shape_.epilogue_bytes = 0;
    for (const Signature::BufferUse& use : signature.buffers)
      shape_.epilogue_bytes += use.is_weight ? 0 : static_cast<int>(size_of(use.dtype));
    input_ = want_operand(plan, kernel.operands[0].value());
    weights_ = want_operand(plan, kernel.operands[1].value());
    const Shape result = describe_geometry(conv, x.shape(), kernel.operands[0].value().strides, kernel.head.shape());

    // Others get the rows with the problem, so that their code is the same whatever those are.
    const Dim rows = result[0] * result[1] * result[2];
    support += print_extents(plan, kernel, signature, rows.has(Origin::kCount) ? Shape{rows} : Shape{});

    tiles_ = tiles_for(shape_);
    if (product(result).is_constant() && !is_forced_) {
      ConvShape shape = shape_;
      shape.batch = result[0].offset();
      shape.extents = {result[1].offset(), result[2].offset()};
      fixed_ = divide(shape, tiles_, target_, forced_tile());
      tiles_ = {tiles_[std::exchange(fixed_->tile, 0)]};
    }
    for (const HopperTile& tile : tiles_) {
      add_source(
          {"hopper_conv.cuh", "TensorMap map;\n  HopperProblem problem;", support,
           fmt::format("{}, {}", tile.threads(), tile.blocks_per_multiprocessor()),
           fmt::format(
               "  HopperConv<{}, {}, {}, {}, {}, {}, {}, Arguments, Extents, Seed, Epilogue>(args, {}.map).run();\n",
               shape_.element_bytes, shape_.row_bytes, tile.groups, tile.slabs, tile.columns, tile.registers(),
               tile.needs_spare_registers(), parameter_name())});
    }
  }

  bool prepare(Frame& frame, const Control& control, Launch& launch) const override {
    ConvShape shape = shape_;
    shape.batch = most(frame, result_[0]);
    shape.extents = {get(frame, result_[1]), is_line_ ? most(frame, result_[2]) : get(frame, result_[2])};
    if (shape.pixels() == 0) return false;
    const Input input = input_in(frame);
    if (shape.pixels() > std::numeric_limits<int>::max() || input.extents[1] == 0 || input.extents[2] == 0) {
      fail(ErrorKind::kInvalidArgument, "a convolution of {} by {} pixels into {} cannot be run on this GPU.",
           input.extents[2], input.extents[1], shape.pixels());
    }
    Division division = fixed_ ? *fixed_ : division_for(shape);
    const HopperTile& tile = tiles_[division.tile];
    if (launch.shares_gpu) division = leaving_room(shape, tile, target_, division);
    HopperProblem problem = problem_for(shape, input, division);
    problem.weights = reinterpret_cast<const char*>(address_of(frame, weights_));

    launch.variant = division.tile;
    launch.grid = {static_cast<unsigned>(division.blocks), 1, 1};
    launch.block = {static_cast<unsigned>(tile.threads()), 1, 1};
    launch.cluster = 1U << division.log_splits;
    launch.shared_bytes = division.shared_bytes;
    if (launch.wants_note && control.independent == 0) launch.note = describe(shape, tile, division, target_);
    struct alignas(64) {
      std::array<std::byte, sizeof(CUtensorMap)> bytes;
    } const map{std::bit_cast<std::array<std::byte, sizeof(CUtensorMap)>>(encode_map(input, shape, tile, division))};
    write_arguments(frame, control, launch, map, problem);
    return true;
  }

 private:
  /// Models repeat their layers, and one that cannot be a graph all of them, so a thread remembers its last choices.
  Division division_for(const ConvShape& shape) const {
    if (is_forced_) return divide(shape, tiles_, target_, forced_tile());
    struct Choice {
      ConvShape shape;
      int multiprocessors = 0;
      int max_cluster_blocks = 0;
      Division division;
    };
    thread_local std::array<Choice, 256> choices;
    Choice& choice = choices.at(digest_of(shape).low % choices.size());
    if (choice.shape != shape || choice.multiprocessors != target_.multiprocessors ||
        choice.max_cluster_blocks != target_.max_cluster_blocks)
      choice = {shape, target_.multiprocessors, target_.max_cluster_blocks, divide(shape, tiles_, target_, -1)};
    return choice.division;
  }

  /// Returns the result's batch, height and width. A pointwise convolution of evenly spaced pixels sees them as one
  /// line.
  Shape describe_geometry(const prim::PackedConv& conv, Shape x, std::vector<Expr> strides, Shape result) {
    const prim::Window& window = conv.window;
    bool is_line = shape_.tap_count() == 1 && shape_.strides == std::array{1, 1} && window.before == Shape{0, 0} &&
                   window.after == Shape{0, 0};
    Expr pixel_stride;
    Expr pixels = 1;
    for (int axis = 2; axis >= 0; pixels = pixels * x[axis--]) {
      if (x[axis] == 1) continue;
      if (pixels == 1) pixel_stride = strides[axis];
      is_line = is_line && strides[axis] == pixel_stride * pixels;
    }
    is_line_ = is_line;
    if (is_line) {
      x = {1, 1, pixels, x[3]};
      result = {1, 1, pixels};
      strides = {0, 0, pixel_stride};
    }
    for (int axis = 0; axis < 4; ++axis)
      input_extents_.at(axis) = axis == 3 || is_line ? want_bound(x[3 - axis]) : want(x[3 - axis]);
    for (int axis = 0; axis < 3; ++axis) {
      input_strides_.at(axis) = want(strides[2 - axis] * shape_.element_bytes);
      result_.at(axis) = axis == 0 || is_line ? want_bound(result[axis]) : want(result[axis]);
    }
    return result;
  }

  Input input_in(Frame& frame) const {
    Input input{address_of(frame, input_)};
    for (std::size_t axis = 0; axis < 4; ++axis) input.extents.at(axis) = most(frame, input_extents_.at(axis));
    cuuint64_t inner_bytes = divide_up(static_cast<std::int64_t>(input.extents[0]) * shape_.element_bytes, 16) * 16;
    for (std::size_t axis = 0; axis < 3; ++axis) {
      input.stride_bytes.at(axis) = input.extents.at(axis + 1) == 1 ? inner_bytes : get(frame, input_strides_.at(axis));
      inner_bytes = input.stride_bytes.at(axis) * input.extents.at(axis + 1);
    }
    input.before = {get(frame, before_[0]), get(frame, before_[1])};
    input.after = {get(frame, after_[0]), get(frame, after_[1])};
    return input;
  }

  HopperProblem problem_for(const ConvShape& shape, const Input& input, const Division& d) const {
    HopperProblem p;
    p.columns = shape.columns;
    p.padded_columns = padded_columns_;
    p.group_columns = divisor_for(shape.columns / shape.groups);
    p.group_channels = static_cast<int>(input.extents[0]) / shape.groups;
    p.rows = static_cast<int>(shape.pixels());
    for (std::size_t axis = 0; axis < 2; ++axis) {
      p.extents[axis] = static_cast<int>(shape.extents.at(axis));
      p.strides[axis] = shape.strides.at(axis);
      p.dilations[axis] = shape.dilations.at(axis);
      p.spans[axis] = shape.span(static_cast<int>(axis));
      p.pads[axis] = static_cast<int>(input.before.at(axis));
      p.tile_extents[axis] = d.box.tile.at(axis);
      p.places[axis] = divisor_for(divide_up(shape.extents.at(axis), d.box.tile.at(axis)));
    }
    p.taps = divisor_for(shape.tap_count());
    p.taps_across = divisor_for(shape.taps[1]);
    p.taps_down = shape.taps[0];
    p.tiles = static_cast<int>(d.row_tiles * d.column_tiles);
    const bool counts_images = d.is_boxed && !is_line_;
    p.unit_rows = divisor_for(counts_images ? shape.extents[0] * shape.extents[1] : tiles_[d.tile].rows());
    p.tiles_per_unit = counts_images ? static_cast<int>(p.tiles / shape.batch) : d.column_tiles;
    p.column_tiles = divisor_for(d.column_tiles);
    p.is_boxed = d.is_boxed ? 1 : 0;
    p.steps_per_item = d.is_boxed ? shape.tap_count() : 1;
    p.items = shape.chunks * shape.tap_count() / p.steps_per_item;
    p.tap_shifts[1] = shape.dilations[1] * shape.row_bytes / 16;
    p.tap_shifts[0] = shape.dilations[0] * d.box.loaded[1] * shape.row_bytes / 16 - shape.taps[1] * p.tap_shifts[1];
    p.pitch = divisor_for(d.box.pitch);
    p.octet_bytes = d.box.octet_pixels * shape.row_bytes;
    p.item_bytes = d.item_bytes;
    p.input_stage_bytes = d.input_stage_bytes;
    p.input_stages = d.input_stages;
    p.steps_per_weight_stage = d.keeps_weights ? p.steps_per_item : 1;
    p.weight_stages = d.weight_stages / p.steps_per_weight_stage;
    p.keeps_weights = d.keeps_weights ? 1 : 0;
    p.log_splits = d.log_splits;
    return p;
  }

  ConvShape shape_;
  int padded_columns_ = 0;
  bool is_line_ = false;
  std::vector<HopperTile> tiles_;
  /// When the extents are constants.
  std::optional<Division> fixed_;
  Operand input_;
  Operand weights_;
  std::array<Wanted, 4> input_extents_{};
  std::array<Wanted, 3> input_strides_{};
  std::array<Wanted, 3> result_{};
  std::array<Wanted, 2> before_{};
  std::array<Wanted, 2> after_{};
};

}  // namespace

std::unique_ptr<GeneratedRoutine> make_hopper_routine(const Plan& plan, const Kernel& kernel) {
  return std::make_unique<HopperRoutine>(plan, kernel);
}

}  // namespace steppe::cuda
