// Matrix products by kernels/matrix.cuh.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "base/fail.h"
#include "cuda/codegen/generated_routine.h"
#include "cuda/codegen/stage.h"
#include "cuda/kernels/matmul/sm80/matrix_tiles.h"
#include "passes/matrix_units.h"

namespace steppe::cuda {
namespace {

using Code = Instruction::Code;

/// More than any tile, or any number of steps in flight, reaches past the end of an operand.
constexpr int kMaxTileOverhang = 1 << 12;

/// If a loader's results are the lanes of its only load, in order: that load.
std::optional<Instruction> sole_load(const Program& program, int lanes) {
  std::optional<Instruction> load;
  for (const Instruction& step : program) {
    if (step.code == Code::kLoad && (std::exchange(load, step) || step.width != lanes)) return std::nullopt;
    if (step.code != Code::kResult) continue;
    const Instruction& lane = program[step.operands[0]];
    if (lane.code != Code::kLane || lane.immediate != step.immediate) return std::nullopt;
  }
  return load;
}

/// The loader with the offset and the guard of `load` as its results.
Program locating(Program program, const Instruction& load) {
  for (Instruction& step : program) {
    if (step.code == Code::kResult) step = {};
  }
  program.push_back({.code = Code::kResult, .immediate = 0, .operands = {load.operands[0]}});
  if (load.guard != kAlways) program.push_back({.code = Code::kResult, .immediate = 1, .operands = {load.guard}});
  return without_dead_code(std::move(program));
}

class MatrixRoutine final : public GeneratedRoutine {
 public:
  MatrixRoutine(const Plan& plan, const Kernel& kernel) : GeneratedRoutine(plan) {
    const Value product = kernel.head;
    const Target own = target_.at(product->sources);
    const bool uses_cores = uses_cores_ = uses_tensor_cores(product.dtype(), own);
    lanes_ = uses_cores ? 16 / operand_bytes(product.dtype(), own) : 4;
    const std::string_view multiplier = !uses_cores ? "Float32" : lanes_ == 8 ? "Float16" : "Tf32";
    kind = product_kind(plan, kernel);
    detail = !uses_cores ? "float32 FMA" : lanes_ == 8 ? "float16 mma.sync" : "tf32 mma.sync";

    const int line_axes = product->inputs[1].rank() == 2 ? product.rank() - 1 : 1;
    const Stack result = Stack::of(product.shape(), line_axes);
    const Shape extents{steppe::product(result.batch), steppe::product(result.lines), result.length,
                        product->inputs[0].dim(-1)};
    for (std::size_t i = 0; i < extents.size(); ++i)
      extents_.at(i) = i == 1 ? want_bound(extents[i]) : want(extents[i]);
    std::string support = print_loader("Left", plan, kernel, 0, Stack::of(product->inputs[0].shape(), line_axes));
    Stack right = Stack::of(product->inputs[1].shape(), 1);
    std::swap(right.lines[0], right.length);
    support += print_loader("Right", plan, kernel, 1, right);
    support += print_epilogue(plan, kernel, signature, result, lanes_);

    support += print_extents(plan, kernel, signature, {extents[1]});

    tiles_ = matrix_tiles_for(extents[2].range().high, uses_cores, copies_ == 2, target_);
    if (!is_forced_ && std::ranges::all_of(extents, &Expr::is_constant))
      tiles_ = {tiles_[tile_for(
          shape_of(extents[0].offset(), extents[1].offset(), extents[2].offset(), extents[3].offset()))]};
    for (const MatrixTile& tile : tiles_) {
      add_source({"matrix.cuh", "MatrixProblem problem;", support, fmt::format("{}, {}", tile.threads(), tile.sharers),
                  fmt::format("  Matrix<Multiplier::k{}, {}, {}, {}, {}, {}, {}, Arguments, Extents, Left, Right, "
                              "Epilogue>::run(args);\n",
                              multiplier, tile.row_warps, tile.column_warps, tile.depth_warps, tile.fragments,
                              tile.octets, tile.stages(target_, copies_ > 0))});
    }
  }

  bool prepare(Frame& frame, const Control& control, Launch& launch) const override {
    const std::int64_t batch = get(frame, extents_[0]);
    const std::int64_t rows = most(frame, extents_[1]);
    MatrixProblem problem{get(frame, extents_[2]), get(frame, extents_[3])};
    if (batch == 0 || rows == 0 || problem.columns == 0) return false;
    const MatrixShape shape = shape_of(batch, rows, problem.columns, problem.depth);
    const std::size_t chosen = tile_for(shape);
    const MatrixTile& tile = tiles_[chosen];
    problem.row_tiles = divisor_for(divide_up(rows, tile.rows()));
    problem.column_tiles = divisor_for(divide_up(problem.columns, tile.columns()));
    launch.variant = static_cast<int>(chosen);
    const std::int64_t blocks = shape.blocks(tile);
    if (blocks > std::numeric_limits<int>::max()) {
      fail(ErrorKind::kInvalidArgument, "{} products of {} by {} are more than a GPU can launch at once", batch, rows,
           problem.columns);
    }
    launch.grid = {static_cast<unsigned>(blocks), 1, 1};
    launch.block = {static_cast<unsigned>(tile.threads()), 1, 1};
    launch.cluster = 1;
    launch.shared_bytes = matrix_shared_bytes(shape, tile, target_, copies_ > 0);
    write_arguments(frame, control, launch, problem);
    return true;
  }

 private:
  MatrixShape shape_of(std::int64_t batch, std::int64_t rows, std::int64_t columns, std::int64_t depth) const {
    return {batch, rows, columns, depth, 16 / lanes_, uses_cores_};
  }

  std::size_t tile_for(const MatrixShape& shape) const {
    return is_forced_ ? forced_tile() % tiles_.size() : choose_matrix_tile(shape, tiles_, target_);
  }

  /// Lines are the rows of the left operand or the columns of the right one; what lies outside is zero.
  Program write_loader(const Plan& plan, const Kernel& kernel, int input, const Stack& stack, bool across,
                       Signature& into) const {
    ProgramWriter writer(plan, into, /*shareable=*/true);
    const Expr matrix = writer.coordinate(kBatchArgument, product(stack.batch));
    // A tile may reach past the end of either axis, so the guard has coordinates of its own, with room for that.
    const auto coordinate = [&](int position, const Dim& extent, bool is_vector, int lane) {
      const Expr own = writer.symbol_for(writer.argument(writer.index_type(), position),
                                         is_vector ? ceil_div(extent, lanes_) : extent);
      return is_vector ? own * lanes_ + lane : own;
    };
    Points points;
    for (int lane = 0; lane < lanes_; ++lane) {
      Register guard = kAlways;
      const auto guarded = [&](int position, const Dim& extent, bool is_vector) {
        guard = writer.narrow(guard, less(coordinate(position, extent + kMaxTileOverhang, is_vector, lane), extent));
        return coordinate(position, extent, is_vector, lane);
      };
      const Expr line = guarded(kLineArgument, product(stack.lines), across);
      const Expr depth = guarded(kPositionArgument, stack.length, !across);
      points.push_back({stack.index(matrix, line, depth), guard});
      if (input == 1) std::swap(points.back().index.rbegin()[0], points.back().index.rbegin()[1]);
    }
    FusedCode code(plan, kernel, writer);
    const Value operand = kernel.head->inputs[input];
    const Registers values = code.evaluate(operand, points);
    const Register zero = writer.constant(DType::kFloat32, 0);
    for (int lane = 0; lane < lanes_; ++lane) {
      writer.result(lane, writer.apply(MapOp::kSelect,
                                       {code.is_loaded(operand) ? kAlways : points[lane].guard, values[lane], zero}));
    }
    return writer.finish();
  }

  std::string print_loader(std::string_view name, const Plan& plan, const Kernel& kernel, int input,
                           const Stack& stack) {
    const auto count_loads = [&](bool across) {
      Signature unused;
      const Program program = write_loader(plan, kernel, input, stack, across, unused);
      return std::count_if(program.begin(), program.end(),
                           [](const Instruction& step) { return step.code == Code::kLoad; });
    };
    // The direction that the kernel wants in shared memory, unless the other takes fewer loads.
    const bool wanted = input == 1 && !uses_cores_;
    const auto loads_as_wanted = count_loads(wanted);
    const bool turns = loads_as_wanted > 1 && count_loads(!wanted) < loads_as_wanted;
    const bool across = wanted != turns;
    Program program = write_loader(plan, kernel, input, stack, across, signature);
    const auto load = turns ? std::nullopt : sole_load(program, lanes_);
    const bool is_stored_so = load && size_of(signature.buffers[load->immediate].dtype) * lanes_ == 16 &&
                              signature.buffers[load->immediate].dtype != DType::kBfloat16;
    const bool is_copied = is_stored_so && target_.compute_capability >= 80;
    std::string base;
    if (is_copied) {
      ++copies_;
      base = fmt::format("  static STEPPE_DEVICE auto base(const Arguments& args) {{ return args.b{}; }}\n",
                         load->immediate);
      program = locating(std::move(program), *load);
    }
    // The pass that lowers products has rounded their weights.
    const bool is_rounded = input == 1 && kernel.head->inputs[1]->is_constant;
    int overflow = -1;
    if (lanes_ == 8 && !is_stored_so && kernel.head.dtype() == DType::kFloat32) {
      const int source = kernel.head->sources.empty() ? -1 : kernel.head->sources.front();
      overflow = ProgramWriter(plan, signature).add_failure({Failure::Kind::kHalfOverflow, source});
    }
    const std::string loads = fmt::format("{}Loads", name);
    return print_stage(loads, plan, kernel, signature, program, false) +
           fmt::format(
               "struct {} : {} {{\n  static constexpr bool kAcross = {}, kIsCopied = {}, kNeedsRounding = {};\n"
               "  static constexpr int kOverflow = {};\n{}}};\n",
               name, loads, across, is_copied, is_copied && uses_cores_ && lanes_ == 4 && !is_rounded, overflow, base);
  }

  int lanes_ = 4;
  bool uses_cores_ = false;
  /// The operands that go to shared memory without passing through registers.
  int copies_ = 0;
  /// The batch, the rows, the columns and the depth.
  std::array<Wanted, 4> extents_{};
  std::vector<MatrixTile> tiles_;
};

}  // namespace

std::unique_ptr<GeneratedRoutine> make_matrix_routine(const Plan& plan, const Kernel& kernel) {
  return std::make_unique<MatrixRoutine>(plan, kernel);
}

}  // namespace steppe::cuda
