#pragma once

#include <cstdint>
#include <vector>

#include "ir/expr.h"

namespace steppe {

/// The result of the instruction at this index.
using Register = int;
constexpr Register kAlways = -1;

/// One step of a kernel's scalar code. Its type is never a half: loads widen those and stores round them.
struct Instruction {
  enum class Code : std::uint8_t {
    kConstant,   ///< The `Bits` in `immediate`.
    kParameter,  ///< `Signature::parameters[immediate]`.
    kArgument,   ///< What the kernel passes at position `immediate`: a coordinate, or an anchor's result.
    kApply,      ///< `op` on the operands.
    kRoundTo,    ///< The float32 operand rounded to the half type in `immediate`, as a float32.
    /// The floor of one index over a positive one. If `immediate` is not -1, `Signature::divisors[immediate]` is that
    /// divisor too.
    kFloorDiv,
    /// `width` elements of `Signature::buffers[immediate]` from the offset in the operand. Zeros unless `guard` holds,
    /// and then nothing is read. With `width` over 1, kLane picks from the result.
    kLoad,
    kLane,
    /// If `guard` holds, writes the operands after the first to `Signature::buffers[immediate]`, at the offset in the
    /// first.
    kStore,
    kFail,    ///< If `guard` holds, fails the run with `Signature::failures[immediate]`. The kernel goes on.
    kResult,  ///< Gives the operand back to the kernel, at position `immediate`.
    // Only on a GPU:
    /// Raises one of `width` elements of `Signature::buffers[immediate]` to the second operand, atomically. They are
    /// the first operand apart, and none of these floats is negative.
    kRaise,
    kVariable,  ///< Starts as the operand, and may be assigned to.
    kAssign,    ///< The first operand, a variable, becomes the second.
    /// An index that runs from the first operand while below the second, in steps of the third. The compiler unrolls
    /// `immediate` iterations.
    kLoop,
    kEndLoop,
    kGroupReduce,  ///< The operand reduced by `op` over the threads that share a row.
  };
  Code code = Code::kConstant;
  DType type = DType::kInt64;
  MapOp op = MapOp::kAdd;
  int width = 1;
  std::int64_t immediate = 0;
  Register guard = kAlways;
  std::vector<Register> operands;
  /// For a store that narrows float32 to float16 for speed: the failure to report if a value overflows, or -1.
  int overflow = -1;
  /// For kFloorDiv: the dividend is known not to be negative.
  bool is_unsigned = false;
  /// For a store of one element: it joins what is there by `op`, atomically.
  bool accumulates = false;
  /// Index arithmetic on the way to a division or a comparison. Tests trap it if it wraps.
  bool must_not_wrap = false;
};

/// Straight-line code in which every operand comes before its use.
using Program = std::vector<Instruction>;

inline bool applies(const Instruction& instruction, MapOp op) {
  return instruction.code == Instruction::Code::kApply && instruction.op == op;
}
bool has_effect(const Instruction& instruction);
/// Whether it is a variable, a loop or a reduction over threads, which only a GPU's kernels have.
bool is_row_control(const Instruction& instruction);
/// Whether its value follows from its operands and memory alone, so that it may move to any place after them.
inline bool is_pure(const Instruction& instruction) { return !has_effect(instruction) && !is_row_control(instruction); }
/// Keeps the instructions that have an effect, and those that they need.
Program without_dead_code(Program program);

/// Why a kernel failed a run.
struct Failure {
  enum class Kind : std::uint8_t { kBadIndex, kHalfOverflow };
  Kind kind = Kind::kBadIndex;
  int source = -1;  ///< The ONNX node.
  Expr extent;      ///< Of the indexed axis.
};

/// What the programs of one kernel take from the host.
struct Signature {
  struct Parameter {
    Expr value;  ///< As `Bits`.
    DType type = DType::kInt64;
  };
  struct BufferUse {
    int buffer = 0;  ///< In `Plan::buffers`.
    DType dtype = DType::kFloat32;
    bool written = false;
    bool is_weight = false;  ///< No kernel of a run writes it.
    /// Only on a GPU: the element at which the kernel's pointer starts.
    Expr start;
  };
  std::vector<BufferUse> buffers;
  std::vector<Parameter> parameters;
  std::vector<Expr> divisors;
  std::vector<Failure> failures;
  /// The indices that the programs divide or compare, whose true values must fit the index type.
  std::vector<Expr> exact_indices;
};

}  // namespace steppe
