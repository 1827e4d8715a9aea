// The generated parts of an anchor's kernel. Each is a struct whose functions take a batch, a line and a position along
// the line:
//
//   Columns fetch_columns(args, batch, position)    the loads that all lines share
//   Cell fetch(args, batch, line, position)         the other loads
//   void finish(args, batch, line, position, columns, cell, values, inside)
//
// `kColumnsAreWeights` says whether the first may be called before the kernel has begun. `finish` reads `values`, or
// writes them, or both; it stores only if `inside` holds. The kernel calls the first two early, to hide their latency.
#pragma once

#include <string>
#include <string_view>

#include "plan/fused_code.h"

namespace steppe::cuda {

/// A tensor seen as a stack of matrices.
struct Stack {
  Shape batch;
  Shape lines;
  Dim length;

  /// The axes before the last are `line_axes` for the lines, and the rest for the batch.
  static Stack of(const Shape& shape, int line_axes);
  Index index(const Expr& matrix, const Expr& line, const Expr& position) const;
};

constexpr int kBatchArgument = 0;
constexpr int kLineArgument = 1;
constexpr int kPositionArgument = 2;

enum class StageLoads : std::uint8_t {
  kColumnsAndCells,
  /// The cell has all the loads.
  kCells,
  /// As the first, where a warp's load takes only parts of lines. Memory is faster if asked for whole ones.
  kPartsOfLines,
};

std::string print_stage(std::string_view name, const Plan& plan, const Kernel& kernel, const Signature& signature,
                        const Program& program, StageLoads loads = StageLoads::kColumnsAndCells);

/// `lanes` neighbours on a line, whose position counts in vectors. The kernel asks only for vectors that start inside.
Points vector_points(ProgramWriter& writer, const Stack& stack, int lanes);
/// The registers of `values`.
Registers value_arguments(ProgramWriter& writer, int lanes, DType type = DType::kFloat32);

/// A struct whose `values` are `lanes` neighbours of `input`.
std::string print_input(std::string_view name, const Plan& plan, const Kernel& kernel, Signature& signature,
                        Value input, const Stack& stack, int lanes);
/// The struct `Extents`, whose `values` are these. Its `kIsCounted` says whether any depends on a count.
std::string print_extents(const Plan& plan, const Kernel& kernel, Signature& signature, const Shape& extents);

/// The struct `Epilogue`, which takes the anchor's results and stores the kernel's.
std::string print_epilogue(const Plan& plan, const Kernel& kernel, Signature& signature, const Stack& stack, int lanes);
/// The same under another name, for a kernel that has several and unrolls none.
std::string print_rolled_epilogue(std::string_view name, const Plan& plan, const Kernel& kernel, Signature& signature,
                                  const Stack& stack, int lanes);

/// The same, but a struct `Addends` gives the terms that are added first, such as a bias and a residual. The sums may
/// start from them. `Addends::kIsZero` says that there are none, and `Epilogue::Result` is the type of such a sum in
/// the model. A product of bytes has its whole epilogue once more instead, in two parts: `Epilogue::Scaling` applies
/// scales and biases, and gives values of the type `Epilogue::Rest::Result` to `Epilogue::Rest`.
std::string print_addends_and_epilogue(const Plan& plan, const Kernel& kernel, Signature& signature, const Stack& stack,
                                       int lanes);

}  // namespace steppe::cuda
