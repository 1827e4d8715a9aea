#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <vector>

#include "cpu/loops.h"
#include "plan/program.h"

namespace steppe::cpu {

/// A Program arranged for the interpreter, which takes each step for a block of elements at once.
struct BlockProgram {
  struct Step {
    Instruction::Code code = Instruction::Code::kConstant;
    MapOp op = MapOp::kAdd;
    DType type = DType::kInt64;
    /// It adds, multiplies or compares indices, which seldom needs a loop over the block.
    bool on_indices = false;
    /// See `Instruction::must_not_wrap`. Set only under $STEPPE_TRAP_WRAPS.
    bool traps = false;
    /// For a store that accumulates, the type of the buffer.
    std::optional<DType> accumulated;
    int operand_count = 0;
    int size = 0;         ///< Of one element of the result, or of the value that is stored.
    int stored_size = 0;  ///< Of one element of the buffer that is loaded or stored.
    int slot = 0;         ///< Where the block's elements go, when they must be spelled out.
    Register guard = kAlways;
    std::array<Register, 3> operands{};
    std::int64_t immediate = 0;
    Loop loop = nullptr;  ///< The operation, or the conversion from or to the buffer's type.
  };

  /// Registers are indices into this.
  std::vector<Step> steps;
  /// The steps before this depend on no coordinate, and are taken once.
  int invariant_end = 0;
  /// From there to here, steps compute indices and guards from coordinates alone.
  int index_end = 0;
  int slot_count = 0;
  Register result = kAlways;
  Signature signature;
};

BlockProgram arrange(const Program& program, Signature signature);

/// Whether the program divides something that depends on the argument at `position`.
bool divides_argument(const Program& program, int position);

}  // namespace steppe::cpu
