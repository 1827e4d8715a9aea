#include "cpu/block_program.h"

#include <algorithm>
#include <numeric>

#include "base/fail.h"
#include "base/switches.h"

namespace steppe::cpu {
namespace {

using Code = Instruction::Code;

/// Steps run in the order of these numbers.
enum class Stage : std::uint8_t { kInvariant = 0, kIndex = 1, kData = 2 };

std::vector<Stage> stages_of(const Program& program) {
  std::vector<Stage> stages;
  for (const Instruction& instruction : program) {
    Stage stage = instruction.code == Code::kArgument ? Stage::kIndex : Stage::kInvariant;
    for (const Register operand : instruction.operands) stage = std::max(stage, stages[operand]);
    if (instruction.guard != kAlways) stage = std::max(stage, stages[instruction.guard]);
    const bool computes =
        instruction.code == Code::kArgument || instruction.code == Code::kFloorDiv || instruction.code == Code::kApply;
    const bool gives_index = instruction.type == DType::kInt64 || instruction.type == DType::kBool;
    if (stage == Stage::kIndex && !(computes && gives_index)) stage = Stage::kData;
    stages.push_back(instruction.code == Code::kStore ? Stage::kData : stage);
  }
  return stages;
}

BlockProgram::Step step_for(const Instruction& instruction, const Program& program, const Signature& signature) {
  expect(instruction.width == 1 && instruction.code != Code::kLane && !is_row_control(instruction),
         "a CPU kernel is scalar code without loops");
  BlockProgram::Step step;
  step.code = instruction.code;
  step.op = instruction.op;
  step.type = instruction.type;
  step.operand_count = static_cast<int>(instruction.operands.size());
  step.size = static_cast<int>(size_of(instruction.type));
  step.immediate = instruction.immediate;
  if (step.code == Code::kApply) {
    const DType operand = program[instruction.operands.back()].type;
    step.loop = loop_for(step.op, operand, step.type);
    step.on_indices = operand == DType::kInt64 && arity(step.op) == 2;
  } else if (step.code == Code::kRoundTo) {
    step.loop = rounding_loop(static_cast<DType>(step.immediate));
  } else if (step.code == Code::kLoad || step.code == Code::kStore) {
    const DType stored = signature.buffers.at(step.immediate).dtype;
    step.loop = step.code == Code::kLoad ? widening_loop(stored) : narrowing_loop(stored);
    step.size = static_cast<int>(size_of(arithmetic_type(stored)));
    if (instruction.accumulates) step.accumulated = stored;
    step.stored_size = static_cast<int>(size_of(stored));
  }
  return step;
}

/// Reuses slots as soon as their registers are dead, so that a block's work stays in the first-level cache.
void assign_slots(BlockProgram& program) {
  const int count = static_cast<int>(program.steps.size());
  std::vector<int> last_use(count);
  for (int i = 0; i < count; ++i) {
    const BlockProgram::Step& step = program.steps[i];
    last_use[i] = i;
    for (int operand = 0; operand < step.operand_count; ++operand) last_use[step.operands[operand]] = i;
    if (step.guard != kAlways) last_use[step.guard] = i;
  }
  std::vector<std::vector<Register>> dying(count);
  for (Register i = program.invariant_end; i < count; ++i) {
    if (i != program.result) dying[last_use[i]].push_back(i);
  }
  std::vector<int> free;
  for (int i = 0; i < count; ++i) {
    if (free.empty()) free.push_back(program.slot_count++);
    program.steps[i].slot = free.back();
    free.pop_back();
    for (const Register dead : dying[i]) free.push_back(program.steps[dead].slot);
  }
}

}  // namespace

BlockProgram arrange(const Program& program, Signature signature) {
  const std::vector<Stage> stages = stages_of(program);
  std::vector<Register> order(program.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](Register a, Register b) { return stages[a] < stages[b]; });

  const bool traps = switches::kTrapWraps.is_on();
  BlockProgram arranged;
  arranged.steps.reserve(program.size());
  std::vector<Register> renamed(program.size());
  for (const Register old : order) {
    const Instruction& instruction = program[old];
    if (instruction.code == Code::kResult) {
      arranged.result = renamed[instruction.operands[0]];
      continue;
    }
    BlockProgram::Step step = step_for(instruction, program, signature);
    step.traps = traps && instruction.must_not_wrap;
    for (int i = 0; i < step.operand_count; ++i) step.operands.at(i) = renamed[instruction.operands[i]];
    if (instruction.guard != kAlways) step.guard = renamed[instruction.guard];
    renamed[old] = static_cast<Register>(arranged.steps.size());
    arranged.steps.push_back(step);
    if (stages[old] == Stage::kInvariant) ++arranged.invariant_end;
    if (stages[old] <= Stage::kIndex) ++arranged.index_end;
  }
  assign_slots(arranged);
  arranged.signature = std::move(signature);
  return arranged;
}

bool divides_argument(const Program& program, int position) {
  std::vector<bool> depends;
  for (const Instruction& instruction : program) {
    bool found = instruction.code == Code::kArgument && instruction.immediate == position;
    for (const Register operand : instruction.operands) found = found || depends[operand];
    if (found && instruction.code == Code::kFloorDiv) return true;
    depends.push_back(found);
  }
  return false;
}

}  // namespace steppe::cpu
