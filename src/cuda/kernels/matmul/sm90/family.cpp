// The family for convolutions and products with packed weights on Hopper: sm90_matmul.cuh.
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "cuda/codegen/stage.h"
#include "cuda/kernels/families.h"
#include "cuda/kernels/matmul/promotion.h"
#include "cuda/kernels/matmul/sm90/cost.h"
#include "cuda/kernels/matmul/sm90/packing.h"
#include "cuda/kernels/matmul/sm90/tensor_map.h"

namespace steppe::cuda {
namespace sm90 {
namespace {

/// What the kernel computes, as [batch, height, width, channels], or with a depth before the height. A product has one
/// tap, and one line of pixels.
struct Geometry {
  prim::Window window{.taps = {1, 1}, .strides = {1, 1}, .dilations = {1, 1}, .before = {0, 0}, .after = {0, 0}};
  std::int64_t groups = 1;
  Shape x;
  std::vector<Expr> strides;
  Shape result;
  bool is_convolution = true;
  bool gives_codes = false;
};

Geometry geometry_of(const Kernel& kernel) {
  const Value head = kernel.head;
  if (const auto* conv = head->as<prim::PackedConv>()) {
    return {.window = conv->window,
            .groups = conv->groups,
            .x = head->inputs[prim::PackedConv::kX].shape(),
            .strides = kernel.operands[prim::PackedConv::kX].value().strides,
            .result = head.shape(),
            .gives_codes = conv->gives_codes};
  }
  const Value a = head->inputs[prim::PackedMatMul::kA];
  return {.x = {1, 1, a.dim(0), a.dim(1)},
          .strides = {0, 0, kernel.operands[prim::PackedMatMul::kA].value().strides[0], 1},
          .result = {1, 1, head.dim(0), head.dim(1)},
          .is_convolution = head->as<prim::PackedMatMul>()->is_convolution,
          .gives_codes = head->as<prim::PackedMatMul>()->gives_codes};
}

Digest digest_of(const ProblemShape& shape) {
  const auto packed = [](std::uint64_t high, std::uint64_t low) { return high << 32 | low; };
  return Digest()
      .add(packed(shape.extents[0], shape.extents[1]))
      .add(packed(shape.batch, shape.n))
      .add(packed(shape.chunks, shape.epilogue_bytes))
      .add(packed(shape.taps[0], shape.taps[1]))
      .add(packed(shape.strides[0], shape.strides[1]));
}

int epilogue_bytes_of(const Signature& signature) {
  std::set<int> seen;
  int bytes = 0;
  for (const Signature::BufferUse& use : signature.buffers) {
    if (!use.is_weight && seen.insert(use.buffer).second) bytes += static_cast<int>(size_of(use.dtype));
  }
  return bytes;
}

/// NVRTC's time grows with the accumulators, and faster than the width of one instruction. Generated code is unrolled
/// across the accumulators.
int compile_ms_of(const Sm90Tile& tile, std::string_view generated) {
  constexpr int kPlainBytes = 3500;  // For a bias and a ReLU.
  const int further_bytes = std::max(static_cast<int>(generated.size()) - kPlainBytes, 0);
  const int ms = 150 + (4 + further_bytes / 400) * tile.accumulators() + tile.tile_n * tile.tile_n / 200;
  return tile.is_large() ? ms * (tile.defers_epilogue() ? 4 : 3) / 2 : ms;
}

/// The struct `Prologue`, which turns a vector of x into one of the operand.
std::string print_prologue(const Plan& plan, const Kernel& kernel, Signature& signature, const OperandTraits& operand) {
  const Value x = kernel.head->inputs[prim::PackedConv::kX];
  ProgramWriter writer(plan, signature, /*shareable=*/true);
  const Points points = vector_points(writer, Stack::of(x.shape(), x.rank() - 1), operand.lanes());
  FusedCode code(plan, kernel, writer);
  code.bind(x, points, value_arguments(writer, operand.lanes()));
  const Registers values = code.evaluate(kernel.head->inputs[prim::PackedConv::kPrologue], points);
  for (int lane = 0; lane < values.size(); ++lane) writer.result(lane, values[lane]);
  const int overflow = operand.may_overflow && x.dtype() != operand.dtype && !kernel.sources.empty()
                           ? writer.add_failure({Failure::Kind::kHalfOverflow, kernel.sources.front()})
                           : -1;
  return print_stage("PrologueCode", plan, kernel, signature, writer.finish()) +
         fmt::format("struct Prologue : PrologueCode {{\n  static constexpr int kOverflow = {};\n}};\n", overflow);
}

class MatmulRoutine final : public GeneratedRoutine {
 public:
  MatmulRoutine(const Plan& plan, const Kernel& kernel)
      : GeneratedRoutine(plan),
        operand_(card_.operand(kernel.head->inputs[0], kernel.head->inputs[1],
                               plan.target.precision_of(kernel.head->sources))) {
    using enum prim::PackedConv::Operand;
    static_assert(int{kX} == prim::PackedMatMul::kA && int{kWeight} == prim::PackedMatMul::kWeight);
    const Geometry geometry = geometry_of(kernel);
    const Value weight = kernel.head->inputs[kWeight];
    shape_.element_bytes = operand_.bytes();
    shape_.tile_k_bytes = static_cast<int>(weight.dim(kTileKAxis).offset()) * operand_.bytes();
    shape_.n = static_cast<int>(kernel.head.dim(-1).offset());
    shape_.groups = static_cast<int>(geometry.groups);
    padded_n_ = static_cast<int>(weight.dim(kOutputAxis).offset());
    want_window(geometry);
    shape_.chunks = static_cast<int>(weight.dim(kChunkAxis).offset()) * depth_.taps.value;
    shape_.gives_codes = geometry.gives_codes;
    shape_.promotes = needs_promotion(operand_, shape_.depth());
    kind = geometry.is_convolution ? "conv" : "matmul";
    shape_.has_prologue = kernel.head->inputs.size() > kPrologue;
    detail = fmt::format("{} wgmma{}", operand_.name, shape_.has_prologue ? ", with a prologue" : "");

    std::string support = print_addends_and_epilogue(
        plan, kernel, signature, Stack::of(kernel.head.shape(), kernel.head.rank() - 1), shape_.lanes());
    // Scaling and converting a sum of bytes takes about as long as moving one byte more.
    shape_.epilogue_bytes = epilogue_bytes_of(signature) + (operand_.byte_product ? 1 : 0);
    if (shape_.has_prologue) support += print_prologue(plan, kernel, signature, operand_);
    input_ = want_operand(plan, kernel.operands[kX].value());
    weights_ = want_operand(plan, kernel.operands[kWeight].value());
    const bool awaits_weights = !weight->is_constant;
    if (geometry.is_convolution) reversible_input = input_.buffer;
    triggers_early = geometry.is_convolution;
    if (!awaits_weights) packed_weights = weights_.buffer;
    const Shape result = want_geometry(geometry);

    // Others get the rows with the problem, so that their code is the same whatever those are.
    const Dim rows = result[0] * result[1] * result[2];
    shape_.is_counted = rows.has(Origin::kCount);
    support += print_extents(plan, kernel, signature, shape_.is_counted ? Shape{rows} : Shape{});

    tiles_ = tiles_for(shape_);
    if (product(result).is_constant() && !is_forced_) {
      ProblemShape shape = shape_;
      shape.batch = result[0].offset();
      shape.extents = {result[1].offset(), result[2].offset()};
      fixed_ = choose_schedule(shape, tiles_, card_, forced_tile());
      tiles_ = {tiles_[std::exchange(fixed_->tile, 0)]};
    }
    const std::string operands =
        fmt::format("Sm90Operands<{}, {}, {}>", is_volume_, awaits_weights, shape_.has_prologue ? "Prologue" : "void");
    const std::string members =
        fmt::format("TensorMap map;\n  Sm90Problem problem;{}", is_volume_ ? "\n  Sm90Depth depth;" : "");
    for (const Sm90Tile& tile : tiles_) {
      const std::string of_bytes =
          operand_.byte_product ? fmt::format(", {}, {}", tile.gives_codes, tile.promotes) : "";
      const std::string config =
          fmt::format("Sm90Config<{}, {}, {}, {}, {}, {}{}>", operand_.device_name, shape_.tile_k_bytes,
                      tile.warpgroups, tile.mmas_m, tile.tile_n, tile.is_large(), of_bytes);
      add_source({.header = "sm90_matmul.cuh",
                  .members = members,
                  .support = support,
                  .bounds = fmt::format("{}, {}", tile.threads(), tile.blocks_per_sm()),
                  .body = fmt::format("  sm90_matmul<{}, Extents, Addends, Epilogue, {}>(args, {}.map);\n", config,
                                      operands, parameter_name()),
                  .compile_ms = compile_ms_of(tile, support),
                  .entry = "gemm"});
    }
  }

  bool prepare(Frame& frame, const Control& control, Launch& launch) const override {
    ProblemShape shape = shape_;
    shape.batch = most(frame, result_[0]);
    shape.extents = {get(frame, result_[1]), is_line_ ? most(frame, result_[2]) : get(frame, result_[2])};
    if (shape.m() == 0) return false;
    const Input input = input_in(frame);
    if (shape.m() > std::numeric_limits<int>::max() || input.extents[1] == 0 || input.extents[2] == 0 ||
        input.extents[3] == 0) {
      fail(ErrorKind::kInvalidArgument, "a convolution of {} by {} pixels into {} cannot be run on this GPU.",
           input.extents[2], input.extents[1], shape.m());
    }
    Schedule schedule = fixed_ ? *fixed_ : schedule_for(shape);
    const Sm90Tile& tile = tiles_[schedule.tile];
    if (launch.shares_gpu) schedule = leaving_room(shape, tile, card_, schedule);
    Sm90Problem problem = problem_for(shape, input, schedule);
    problem.weights = reinterpret_cast<const char*>(address_of(frame, weights_));
    if (control.runs_backward && !shape.is_counted) problem.first_tile_m = static_cast<int>(schedule.tiles_m) - 1;

    launch.variant = schedule.tile;
    launch.grid = {static_cast<unsigned>(schedule.blocks), 1, 1};
    launch.block = {static_cast<unsigned>(tile.threads()), 1, 1};
    launch.cluster = schedule.multicasts ? 2 : schedule.split_k();
    launch.shared_bytes = schedule.shared_bytes;
    if (launch.wants_note && !control.independent) launch.note = describe(shape, tile, schedule, card_);
    // A prologue rounds its results, so its input need not be.
    const bool is_exact = shape.has_prologue && operand_.rounding;
    const TensorMapBytes map = encode_tensor_map(
        input, is_exact ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : operand_.tensor_map_type, shape, tile, schedule);
    if (is_volume_) {
      write_arguments(frame, control, launch, map, problem, input.depth);
    } else {
      write_arguments(frame, control, launch, map, problem);
    }
    return true;
  }

 private:
  /// Models repeat their layers, and one that cannot be a graph all of them, so a thread remembers its last choices.
  Schedule schedule_for(const ProblemShape& shape) const {
    if (is_forced_) return choose_schedule(shape, tiles_, card_, forced_tile());
    struct Choice {
      ProblemShape shape;
      int multiprocessors = 0;
      int max_cluster_blocks = 0;
      Schedule schedule;
    };
    thread_local std::array<Choice, 256> choices;
    Choice& choice = choices.at(digest_of(shape).low % choices.size());
    if (choice.shape != shape || choice.multiprocessors != card_.multiprocessors ||
        choice.max_cluster_blocks != card_.max_cluster_blocks)
      choice = {shape, card_.multiprocessors, card_.max_cluster_blocks, choose_schedule(shape, tiles_, card_, -1)};
    return choice.schedule;
  }

  void want_window(const Geometry& geometry) {
    const prim::Window& window = geometry.window;
    is_volume_ = window.taps.size() == 3;
    const int height_axis = is_volume_ ? 1 : 0;
    for (int axis = 0; axis < 2; ++axis) {
      shape_.taps.at(axis) = static_cast<int>(window.taps[height_axis + axis]);
      shape_.strides.at(axis) = static_cast<int>(window.strides[height_axis + axis]);
      shape_.dilations.at(axis) = static_cast<int>(window.dilations[height_axis + axis]);
      before_.at(axis) = want(window.before[height_axis + axis]);
      after_.at(axis) = want(window.after[height_axis + axis]);
    }
    depth_.taps = divisor_for(is_volume_ ? window.taps[0] : 1);
    if (!is_volume_) return;
    depth_.stride = static_cast<int>(window.strides[0]);
    depth_.dilation = static_cast<int>(window.dilations[0]);
    before_[2] = want(window.before[0]);
    after_[2] = want(window.after[0]);
    planes_ = want(geometry.result[1]);
  }

  /// Returns the result's images, height and width. A pointwise convolution of evenly spaced pixels sees them as one
  /// line.
  Shape want_geometry(Geometry geometry) {
    auto& [window, groups, x, strides, result, is_convolution, gives_codes] = geometry;
    if (is_volume_) result = {result[0] * result[1], result[2], result[3]};
    bool is_line = !is_volume_ && shape_.tap_count() == 1 && shape_.strides == std::array{1, 1} &&
                   window.before == Shape{0, 0} && window.after == Shape{0, 0};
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
    const int last = static_cast<int>(x.size()) - 1;
    for (int axis = 0; axis <= last; ++axis)
      input_extents_.at(axis) = axis == last || is_line ? want_bound(x[last - axis]) : want(x[last - axis]);
    for (int axis = 0; axis < last; ++axis)
      input_strides_.at(axis) = want(strides[last - 1 - axis] * shape_.element_bytes);
    for (int axis = 0; axis < 3; ++axis)
      result_.at(axis) = axis == 0 || is_line ? want_bound(result[axis]) : want(result[axis]);
    return {result[0], result[1], result[2]};
  }

  Input input_in(Frame& frame) const {
    Input input{.address = address_of(frame, input_), .rank = is_volume_ ? 5U : 4U, .depth = depth_};
    for (std::size_t axis = 0; axis < input.rank; ++axis) input.extents.at(axis) = most(frame, input_extents_.at(axis));
    cuuint64_t inner_bytes =
        divide_up(static_cast<std::int64_t>(input.extents[0]) * shape_.element_bytes, kVectorBytes) * kVectorBytes;
    for (std::size_t axis = 0; axis + 1 < input.rank; ++axis) {
      input.stride_bytes.at(axis) = input.extents.at(axis + 1) == 1 ? inner_bytes : get(frame, input_strides_.at(axis));
      inner_bytes = input.stride_bytes.at(axis) * input.extents.at(axis + 1);
    }
    for (std::size_t axis = 0; axis + 2 < input.rank; ++axis) {
      input.before.at(axis) = get(frame, before_.at(axis));
      input.after.at(axis) = get(frame, after_.at(axis));
    }
    if (is_volume_) {
      input.depth.planes = divisor_for(get(frame, planes_));
      input.depth.pad = static_cast<int>(input.before[2]);
    }
    return input;
  }

  Sm90Problem problem_for(const ProblemShape& shape, const Input& input, const Schedule& s) const {
    Sm90Problem p;
    p.n = shape.n;
    p.padded_n = padded_n_;
    p.group_n = divisor_for(shape.n / shape.groups);
    p.group_channels = static_cast<int>(input.extents[0]) / shape.groups;
    p.m = static_cast<int>(shape.m());
    for (std::size_t axis = 0; axis < 2; ++axis) {
      p.extents[axis] = static_cast<int>(shape.extents.at(axis));
      p.strides[axis] = shape.strides.at(axis);
      p.dilations[axis] = shape.dilations.at(axis);
      p.spans[axis] = shape.span(static_cast<int>(axis));
      p.pads[axis] = static_cast<int>(input.before.at(axis));
      p.tile_extents[axis] = s.box.tile.at(axis);
      p.places[axis] = divisor_for(divide_up(shape.extents.at(axis), s.box.tile.at(axis)));
    }
    p.taps = divisor_for(shape.tap_count());
    p.taps_across = divisor_for(shape.taps[1]);
    p.taps_down = shape.taps[0];
    p.tiles = static_cast<int>(s.tiles_m * s.tiles_n);
    const bool counts_images = s.has_halo && !is_line_;
    p.unit_m = divisor_for(counts_images ? shape.extents[0] * shape.extents[1] : tiles_[s.tile].tile_m());
    p.tiles_per_unit = counts_images ? static_cast<int>(p.tiles / shape.batch) : s.tiles_n;
    p.tiles_n = divisor_for(s.tiles_n);
    p.log_band = s.log_band;
    const std::int64_t last_band = s.tiles_m % (1 << s.log_band);
    p.tiles_in_whole_bands = static_cast<int>((s.tiles_m - last_band) * s.tiles_n);
    p.last_band = divisor_for(std::max<std::int64_t>(last_band, 1));
    p.has_halo = s.has_halo ? 1 : 0;
    p.steps_per_load = s.steps_per_load(shape);
    p.loads = s.loads(shape);
    p.tap_shifts[1] = shape.dilations[1] * shape.tile_k_bytes / kVectorBytes;
    p.tap_shifts[0] =
        shape.dilations[0] * s.box.loaded[1] * shape.tile_k_bytes / kVectorBytes - shape.taps[1] * p.tap_shifts[1];
    p.pitch = divisor_for(s.box.pitch);
    p.stride_byte_offset = s.box.stride_pixels * shape.tile_k_bytes;
    p.load_bytes = s.load_bytes;
    p.stage_bytes_a = s.stage_bytes_a;
    p.stages_a = s.stages_a;
    p.steps_per_stage_b = s.is_b_resident ? p.steps_per_load : 1;
    p.stages_b = s.stages_b / p.steps_per_stage_b;
    p.is_b_resident = s.is_b_resident ? 1 : 0;
    p.log_split_k = s.log_split_k;
    p.multicasts = s.multicasts ? 1 : 0;
    return p;
  }

  const OperandTraits& operand_;
  ProblemShape shape_;
  int padded_n_ = 0;
  bool is_line_ = false;
  bool is_volume_ = false;
  Sm90Depth depth_;
  Wanted planes_ = 0;
  std::vector<Sm90Tile> tiles_;
  /// When the extents are constants.
  std::optional<Schedule> fixed_;
  Operand input_;
  Operand weights_;
  std::array<Wanted, Input::kMaxRank> input_extents_{};
  std::array<Wanted, Input::kMaxRank - 1> input_strides_{};
  std::array<Wanted, 3> result_{};
  std::array<Wanted, 3> before_{};
  std::array<Wanted, 3> after_{};
};

class Family final : public FamilyOf<MatmulRoutine, MatrixFamily> {
  Value lower_conv(const MatrixWork& work, const prim::Conv& conv, const OperandTraits& operand) const override {
    return packed_conv(work, conv, operand);
  }

  Value lower_matmul(const MatrixWork& work, const prim::MatMul& product, const OperandTraits& operand,
                     bool may_store_x) const override {
    return may_store_x ? packed_matmul(work, product, operand) : Value();
  }

  /// What a tensor map can describe.
  OperandLayout layout_of(int input) const override {
    if (input == prim::PackedConv::kPrologue) return {};
    return {.is_direct = true, .steps_forward = true, .alignment_bytes = kVectorBytes};
  }
};

}  // namespace
}  // namespace sm90

const MatrixFamily& sm90_matrix_family() {
  static const sm90::Family kFamily;
  return kFamily;
}

}  // namespace steppe::cuda
