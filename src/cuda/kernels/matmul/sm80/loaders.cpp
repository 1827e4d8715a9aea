#include "cuda/kernels/matmul/sm80/loaders.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "cuda/codegen/printer.h"

namespace steppe::cuda::sm80 {
namespace {

using Code = Instruction::Code;

/// More than any tile, or any number of stages in flight, reaches past the end of an operand.
constexpr int kMaxTileOverhang = 1 << 12;

/// What the loader of a copied operand gives.
enum LocatingResult : std::uint8_t { kOffsetResult, kExistsResult, kSharedOffsetResult };

std::vector<bool> depends_on_argument(const Program& program, int position) {
  return depends_on(
      program, [&](const Instruction& step) { return step.code == Code::kArgument && step.immediate == position; });
}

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
  program.push_back({.code = Code::kResult, .immediate = kOffsetResult, .operands = {load.operands[0]}});
  if (load.guard != kAlways)
    program.push_back({.code = Code::kResult, .immediate = kExistsResult, .operands = {load.guard}});
  return without_dead_code(std::move(program));
}

/// Regroups each sum of indices as the terms of the line plus the others. A thread's vectors differ only in their
/// lines, so the first part leaves the main loop and the second is shared. An offset then costs one addition for each
/// vector, and a window's bound one comparison:
///
///     y * stride + tap - end < 0    becomes    y * stride < 0 - (tap - end)
class LineSeparator {
 public:
  explicit LineSeparator(const Program& program) {
    const std::vector<bool> has_line = depends_on_argument(program, kLineArgument);
    const std::vector<bool> has_position = depends_on_argument(program, kPositionArgument);
    Registers renamed;
    for (Register at = 0; at < program.size(); ++at) {
      Instruction step = program[at];
      for (Register& operand : step.operands) operand = renamed[operand];
      if (step.guard != kAlways) step.guard = renamed[step.guard];
      const std::optional<Parts> parts = has_line[at] && has_position[at] ? regroup(step) : std::nullopt;
      if (has_position[at] && !has_line[at]) move_bound(step);
      if (step.code == Code::kResult && step.immediate == kOffsetResult) share_offset(step);
      renamed.push_back(append(std::move(step)));
      parts_.back() = !has_line[at]       ? Parts{.rest = renamed.back()}
                      : !has_position[at] ? Parts{.line = renamed.back()}
                                          : parts;
    }
  }

  Program finish() { return without_dead_code(std::move(result_)); }

 private:
  static constexpr Register kNone = -1;

  struct Parts {
    Register line = kNone;
    Register rest = kNone;
  };

  Register append(Instruction step) {
    result_.push_back(std::move(step));
    parts_.emplace_back();
    return static_cast<Register>(result_.size()) - 1;
  }

  bool compares_with_zero(const Instruction& step) const {
    if (!applies(step, MapOp::kLess)) return false;
    const Instruction& bound = result_[step.operands[1]];
    return bound.code == Code::kConstant && bound.immediate == 0 && result_[step.operands[0]].must_not_wrap;
  }

  /// k + bound < 0 becomes k < 0 - bound. The compiler would test a sign by shifts, and combine guards as integers.
  void move_bound(Instruction& step) {
    if (!compares_with_zero(step) || !applies(result_[step.operands[0]], MapOp::kAdd)) return;
    const Instruction sum = result_[step.operands[0]];
    step.operands = {sum.operands[0], compute(MapOp::kSub, sum.type, step.operands[1], sum.operands[1], true)};
  }

  void share_offset(Instruction& result) {
    const std::optional<Parts> parts = parts_[result.operands[0]];
    if (!parts || parts->line == kNone || parts->rest == kNone) return;
    result.operands = {parts->line};
    append({.code = Code::kResult, .immediate = kSharedOffsetResult, .operands = {parts->rest}});
  }

  /// Rewrites an instruction that depends on both the line and the position. Returns a sum's parts.
  std::optional<Parts> regroup(Instruction& step) {
    if (!applies(step, MapOp::kAdd) && !applies(step, MapOp::kLess)) return std::nullopt;
    const DType type = result_[step.operands[0]].type;
    const std::optional<Parts> left = parts_[step.operands[0]];
    const std::optional<Parts> right = parts_[step.operands[1]];
    if (!left || !right) return std::nullopt;
    if (step.op == MapOp::kLess) {
      if (!compares_with_zero(step)) return std::nullopt;
      const Register negated = negation_of(left->line);
      step.operands = negated != kNone
                          ? Registers{left->rest, negated}
                          : Registers{left->line, compute(MapOp::kSub, type, step.operands[1], left->rest, true)};
      return std::nullopt;
    }
    if (type != DType::kInt32 && type != DType::kInt64) return std::nullopt;
    const auto add = [&](Register a, Register b) {
      return a == kNone ? b : b == kNone ? a : compute(MapOp::kAdd, type, a, b, step.must_not_wrap);
    };
    const Parts sum{add(left->line, right->line), add(left->rest, right->rest)};
    step.operands = {sum.line, sum.rest};
    return sum;
  }

  /// Of a multiple by a negative constant. A window's lower bound then reads the same register as its upper one.
  Register negation_of(Register value) {
    const Instruction product = result_[value];
    if (!applies(product, MapOp::kMul)) return kNone;
    Instruction factor = result_[product.operands[1]];
    if (factor.code != Code::kConstant || factor.immediate >= 0) return kNone;
    if (factor.immediate == -1) return product.operands[0];
    factor.immediate = -factor.immediate;
    const auto same = std::ranges::find_if(result_, [&](const Instruction& known) {
      return known.code == Code::kConstant && known.type == factor.type && known.immediate == factor.immediate;
    });
    const Register positive = same != result_.end() ? static_cast<Register>(same - result_.begin()) : append(factor);
    return compute(MapOp::kMul, product.type, product.operands[0], positive, true);
  }

  Register compute(MapOp op, DType type, Register a, Register b, bool must_not_wrap) {
    const auto same = std::ranges::find_if(result_, [&](const Instruction& known) {
      return applies(known, op) && known.operands == Registers{a, b};
    });
    if (same != result_.end()) return static_cast<Register>(same - result_.begin());
    return append({.code = Code::kApply, .type = type, .op = op, .operands = {a, b}, .must_not_wrap = must_not_wrap});
  }

  Program result_;
  /// For each of its registers, unless that is no such sum.
  std::vector<std::optional<Parts>> parts_;
};

/// What the main loop keeps for each vector: the values of its line, and its elements if they pass through registers.
int registers_per_vector(const Program& program, const Signature& signature, int copied_bytes) {
  const std::vector<bool> has_line = depends_on_argument(program, kLineArgument);
  const std::vector<bool> has_position = depends_on_argument(program, kPositionArgument);
  const auto words = [](std::int64_t bytes) { return static_cast<int>(bytes + 3) / 4; };
  int registers = words(copied_bytes);
  std::set<Register> kept;
  for (Register at = 0; at < program.size(); ++at) {
    const Instruction& step = program[at];
    if (step.code == Code::kLoad) registers += words(step.width * size_of(signature.buffers[step.immediate].dtype));
    for (const Register operand : step.operands) {
      const bool is_in_loop = has_position[at] || step.code == Code::kResult;
      if (is_in_loop && has_line[operand] && !has_position[operand] && kept.insert(operand).second)
        registers += words(size_of(program[operand].type));
    }
  }
  return registers;
}

/// What lies past the end of K is zero. So is what lies past the last line, for vectors that run across lines.
Program write_loader(const Plan& plan, const Kernel& kernel, Signature& signature, int input, const Stack& stack,
                     int lanes, bool is_k_major) {
  ProgramWriter writer(plan, signature, /*shareable=*/true);
  const Expr matrix = writer.coordinate(kBatchArgument, product(stack.batch));
  // A tile may reach past the end of either axis, so the guard has coordinates of its own, with room for that.
  const auto coordinate = [&](int position, const Dim& extent, bool is_vector, int lane) {
    const Expr own =
        writer.symbol_for(writer.argument(writer.index_type(), position), is_vector ? ceil_div(extent, lanes) : extent);
    return is_vector ? own * lanes + lane : own;
  };
  Points points;
  for (int lane = 0; lane < lanes; ++lane) {
    Register guard = kAlways;
    const auto guarded = [&](int position, const Dim& extent, bool is_vector) {
      guard = writer.narrow(guard, less(coordinate(position, extent + kMaxTileOverhang, is_vector, lane), extent));
      return coordinate(position, extent, is_vector, lane);
    };
    const Dim lines = product(stack.lines);
    const Expr line = is_k_major ? coordinate(kLineArgument, lines, false, lane) : guarded(kLineArgument, lines, true);
    const Expr k = guarded(kPositionArgument, stack.length, is_k_major);
    points.push_back({stack.index(matrix, line, k), guard});
    if (input == prim::MatMul::kB) std::swap(points.back().index.rbegin()[0], points.back().index.rbegin()[1]);
  }
  FusedCode code(plan, kernel, writer);
  const Value operand = kernel.head->inputs[input];
  const Registers values = code.evaluate(operand, points);
  const Register zero = writer.constant(is_byte(operand.dtype()) ? operand.dtype() : DType::kFloat32, 0);
  for (int lane = 0; lane < lanes; ++lane) {
    writer.result(lane, writer.apply(MapOp::kSelect,
                                     {code.is_loaded(operand) ? kAlways : points[lane].guard, values[lane], zero}));
  }
  return writer.finish();
}

}  // namespace

Loader print_loader(const Plan& plan, const Kernel& kernel, Signature& signature, const OperandTraits& operand,
                    int input, const Stack& stack) {
  const int lanes = operand.lanes();
  const auto count_loads = [&](bool is_k_major) {
    Signature unused;
    return std::ranges::count(write_loader(plan, kernel, unused, input, stack, lanes, is_k_major), Code::kLoad,
                              &Instruction::code);
  };
  // The order that the kernel prefers in shared memory, unless the other takes fewer loads.
  const bool is_b = input == prim::MatMul::kB;
  const bool wants_k_major = !is_b || operand.uses_tensor_cores();
  const auto loads_as_wanted = count_loads(wants_k_major);
  const bool takes_other = loads_as_wanted > 1 && count_loads(!wants_k_major) < loads_as_wanted;
  const bool is_k_major = wants_k_major != takes_other;
  const bool transposes = takes_other && !takes_mn_major(operand);
  Program program = write_loader(plan, kernel, signature, input, stack, lanes, is_k_major);
  const auto load = transposes ? std::nullopt : sole_load(program, lanes);
  const DType wanted = operand.byte_product ? kernel.head->inputs[input].dtype() : operand.dtype;
  const bool is_copied = load && signature.buffers[load->immediate].dtype == wanted;
  const bool uses_cp_async = is_copied && card_of(plan.target).chip->features.cp_async;
  std::string base;
  if (is_copied) {
    base = fmt::format("  static STEPPE_DEVICE auto base(const Arguments& args) {{ return args.b{}; }}\n",
                       load->immediate);
    program = LineSeparator(locating(std::move(program), *load)).finish();
  }
  // `lower_matmul` has rounded a weight.
  const bool needs_rounding = is_copied && operand.rounding && !(is_b && kernel.head->inputs[input]->is_constant);
  int overflow = -1;
  if (operand.may_overflow && !is_copied && kernel.head->inputs[input].dtype() != operand.dtype) {
    const int source = kernel.head->sources.empty() ? -1 : kernel.head->sources.front();
    overflow = ProgramWriter(plan, signature).add_failure({Failure::Kind::kHalfOverflow, source});
  }
  const std::string_view name = is_b ? "LoaderB" : "LoaderA";
  const std::string loads = fmt::format("{}Loads", name);
  return {
      .source = print_stage(loads, plan, kernel, signature, program, StageLoads::kCells) +
                fmt::format("struct {} : {} {{\n  static constexpr bool kIsKMajor = {}, kIsCopied = {}, "
                            "kUsesCpAsync = {}, kNeedsRounding = {};\n  static constexpr int kOverflow = {};\n{}}};\n",
                            name, loads, is_k_major, is_copied, uses_cp_async, needs_rounding, overflow, base),
      .cost = {.is_copied = is_copied,
               .uses_cp_async = uses_cp_async,
               .is_mn_major = !is_k_major && takes_mn_major(operand),
               .registers_per_vector =
                   registers_per_vector(program, signature, is_copied && !uses_cp_async ? kVectorBytes : 0)}};
}

}  // namespace steppe::cuda::sm80
