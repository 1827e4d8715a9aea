#include "plan/program.h"

namespace steppe {

bool has_effect(const Instruction& instruction) {
  switch (instruction.code) {
    case Instruction::Code::kStore:
    case Instruction::Code::kRaise:
    case Instruction::Code::kFail:
    case Instruction::Code::kResult:
    case Instruction::Code::kAssign:
    case Instruction::Code::kLoop:
    case Instruction::Code::kEndLoop:
      return true;
    default:
      return false;
  }
}

bool is_row_control(const Instruction& instruction) {
  using enum Instruction::Code;
  const Instruction::Code code = instruction.code;
  return code == kVariable || code == kAssign || code == kLoop || code == kEndLoop || code == kGroupReduce;
}

Program without_dead_code(Program program) {
  std::vector<bool> needed(program.size());
  for (auto i = static_cast<Register>(program.size()); i-- > 0;) {
    if (!needed[i] && !has_effect(program[i])) continue;
    needed[i] = true;
    for (const Register operand : program[i].operands) needed[operand] = true;
    if (program[i].guard != kAlways) needed[program[i].guard] = true;
  }
  Program kept;
  std::vector<Register> renamed(program.size());
  for (std::size_t i = 0; i < program.size(); ++i) {
    if (!needed[i]) continue;
    renamed[i] = static_cast<Register>(kept.size());
    Instruction& instruction = kept.emplace_back(std::move(program[i]));
    for (Register& operand : instruction.operands) operand = renamed[operand];
    if (instruction.guard != kAlways) instruction.guard = renamed[instruction.guard];
  }
  return kept;
}

}  // namespace steppe
