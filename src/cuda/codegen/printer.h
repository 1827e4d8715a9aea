#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cuda/codegen/packed_codes.h"
#include "plan/plan.h"
#include "plan/program.h"

namespace steppe::cuda {

/// Arguments from this position on are the members `inN` of `lanes`, and results are its `outN`.
constexpr int kFirstValue = 8;

/// The name of the type in device code.
std::string_view device_type(DType dtype);

/// Or types that are narrower still.
bool stores_only_halves(const Plan& plan, const Kernel& kernel);
/// int8 or uint8.
bool stores_only_bytes(const Plan& plan, const Kernel& kernel);

/// Prints the instructions of a program as CUDA C++. The kernel's parameter is `args`, and argument N is `aN`. No text
/// of the model's reaches the code.
class Printer {
 public:
  Printer(const Plan& plan, const Kernel& kernel, const Signature& signature, const Program& program);

  /// Stores and failures obey this variable too.
  void guard_effects(std::string_view variable) { effects_guard_ = variable; }
  /// Loads of whole vectors bring their lines into L2.
  void want_lines() { wants_lines_ = true; }

  /// The statements of one instruction. A load takes its vector from `fetched`, a struct, if that is given.
  std::string statement(Register at, std::string_view fetched = {}) const;
  /// "Vector<float, 4> v7", for a load.
  std::string vector_declaration(Register load) const;
  /// The whole program, with a call of `begin` after the loads of weights that are worth doing before it.
  std::string kernel_body(int early_words) const;

  /// Roughly the machine instructions that the `counted` steps become.
  int effort(const std::vector<bool>& counted) const;

 private:
  int effort_of(Register at) const;
  /// The division, if `at` rounds a quotient that `round_quotient` can compute.
  const Instruction* rounded_quotient(Register at) const;
  std::string expression(Register at) const;
  std::string application(MapOp op, Register at, const std::vector<std::string>& operands) const;
  std::optional<std::string> quick_activation(Register at) const;
  /// The conversion of a packed byte to float32, if `at` is one.
  std::optional<std::string> decoding(Register at) const;
  std::string encoding(Register at) const;
  std::string address(const Instruction& access) const;
  std::string effect_guard(const Instruction& instruction) const;
  std::string store(const Instruction& instruction) const;

  const Signature& signature_;
  bool wants_lines_ = false;
  const Program& program_;
  PackedCodes codes_;
  bool wide_indices_;
  std::string_view effects_guard_;
  /// The result decides an index or a comparison, so its last bit must be what the model's operators give.
  std::vector<bool> is_decisive_;
  /// Quotients and exponentials may be off by a few units in the last place.
  bool may_approximate_ = false;
  bool stores_halves_ = false;
};

/// For each instruction, whether `is_seed` holds for it or for one that it depends on.
template <class Predicate>
std::vector<bool> depends_on(const Program& program, Predicate is_seed) {
  std::vector<bool> found(program.size());
  for (std::size_t i = 0; i < program.size(); ++i) {
    bool own = is_seed(program[i]) || (program[i].guard != kAlways && found[program[i].guard]);
    for (const Register operand : program[i].operands) own = own || found[operand];
    found[i] = own;
  }
  return found;
}

}  // namespace steppe::cuda
