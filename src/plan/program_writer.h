#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "plan/plan.h"
#include "plan/program.h"

namespace steppe {

/// Appends instructions to one program, merging equal ones, and turns index expressions into instructions. What the
/// host can compute of such an expression becomes a parameter; a GPU loads counts, which its host may not know.
class ProgramWriter {
 public:
  /// With `shareable`, constant extents and strides become parameters too, so that kernels which differ only in those
  /// have the same code.
  ProgramWriter(const Plan& plan, Signature& signature, bool shareable = false);

  /// From now on, the host adds its part of an offset to the pointer. A GPU kernel that reads or writes a slice then
  /// has the code of one that takes a whole buffer.
  void fold_offsets_into_pointers() { folds_offsets_ = true; }

  const Plan& plan() const { return plan_; }
  /// int32 or int64.
  DType index_type() const { return index_type_; }
  DType type_of(Register value) const { return program_[value].type; }
  std::optional<Bits> constant_in(Register value) const;

  /// The index that the kernel passes at `position`, known to lie below `extent`.
  Expr coordinate(int position, const Expr& extent);
  /// A register of the index type as a symbol, which lies below `extent` at every point whose guard holds.
  Expr symbol_for(Register value, const Expr& extent);
  Register index(const Expr& expr);
  /// A bool register for an expression that is 1 or 0.
  Register condition(const Expr& expr);
  /// The conjunction of two guards.
  Register both(Register a, Register b);
  /// `guard` and `condition`.
  Register narrow(Register guard, const Expr& condition);

  Register constant(DType type, Bits bits);
  /// A host value, as `Bits`.
  Register host_value(DType type, const Expr& value);
  /// The same, but passed at launch even if it is a constant.
  Register parameter(DType type, const Expr& value);
  Register argument(DType type, int position);
  Register apply(MapOp op, std::vector<Register> operands);
  /// To a half type: rounds, and gives a float32.
  Register cast(Register value, DType type);
  void result(int position, Register value);
  /// The buffer's place in the signature.
  int use_buffer(int buffer, bool written, const Expr& start = 0);
  /// The part of an access's `offset` that belongs in `Signature::BufferUse::start`.
  Expr start_of(const Expr& offset) const;
  int add_failure(const Failure& failure);

  Register add(Instruction instruction);
  /// Opens a loop and returns its index. Nothing computed inside is reused after `end_loop`.
  Expr begin_loop(const Expr& first, const Expr& end, const Expr& step, int unrolling = 4);
  void end_loop();

  /// The register already computed for `key`, if it is valid in the current loop.
  std::optional<Register> recall(const Digest& key) const;
  void remember(const Digest& key, Register value);

  /// The program, without the instructions that nothing needs.
  Program finish();

 private:
  Register from_counts(DType type, const Expr& value);
  Register sum(const Expr& expr);
  Register atom(const Expr& expr);
  /// `index`, for what a division or a comparison reads.
  Register exact_index(const Expr& expr);
  void forbid_wrapping(Register value);

  const Plan& plan_;
  Signature& signature_;
  bool shareable_;
  bool folds_offsets_ = false;
  DType index_type_;
  Program program_;
  std::vector<std::unordered_map<Digest, Register>> scopes_;
};

}  // namespace steppe
