#include "cuda/codegen/packed_codes.h"

#include <array>

#include "ir/byte_products.h"

namespace steppe::cuda {
namespace {

using Code = Instruction::Code;

/// What a load needs is also printed apart from the rest, where it has no neighbours.
std::vector<bool> find_needed_by_loads(const Program& program) {
  std::vector<bool> needed(program.size());
  for (auto at = program.size(); at-- > 0;) {
    if (!needed[at] && program[at].code != Code::kLoad) continue;
    for (const Register operand : program[at].operands) needed[operand] = true;
    if (program[at].guard != kAlways) needed[program[at].guard] = true;
  }
  return needed;
}

}  // namespace

bool encodes(const Instruction& instruction) { return instruction.code == Code::kApply && gives_codes(instruction.op); }

PackedCodes::PackedCodes(const Program& program) : places_(program.size()) {
  const std::vector<bool> stands_alone = find_needed_by_loads(program);
  const auto starts_max_of_words = [&](Register first) {
    std::array<std::vector<Register>, 2> sides;
    for (Register at = first; at < first + kCodesPerWord; ++at) {
      if (at == program.size() || !applies(program[at], MapOp::kMax) || stands_alone[at]) return false;
      for (int side = 0; side < 2; ++side) sides.at(side).push_back(program[at].operands[side]);
    }
    return !as_words(sides[0]).empty() && !as_words(sides[1]).empty();
  };
  std::optional<Place> vacant;
  for (Register at = 0; at < program.size(); ++at) {
    const Instruction& step = program[at];
    if (encodes(step)) {
      const bool joins = vacant && !stands_alone[at] && program[vacant->vector].op == step.op;
      const Place place = joins ? *vacant : Place{at, 0};
      places_[at] = place;
      vacant = Place{place.vector, place.lane + 1};
      if (stands_alone[at] || place.lane + 1 == kCodesPerWord) vacant.reset();
      continue;
    }
    vacant.reset();
    if (!is_byte(step.type) || places_[at]) continue;
    if (starts_max_of_words(at)) {
      for (int lane = 0; lane < kCodesPerWord; ++lane) places_[at + lane] = Place{at, lane};
    }
    if (step.code == Code::kLoad) places_[at] = Place{at, 0};
    if (step.code == Code::kLane) places_[at] = Place{step.operands[0], static_cast<int>(step.immediate)};
  }
}

int PackedCodes::count_from(Register first) const {
  int count = 1;
  while (first + count < places_.size() && places_[first + count] == Place{first, count}) ++count;
  return count;
}

std::vector<PackedCodes::Place> PackedCodes::as_words(std::span<const Register> values) const {
  if (values.size() % kCodesPerWord != 0) return {};
  std::vector<Place> words;
  for (int i = 0; i < values.size(); ++i) {
    const std::optional<Place> place = places_[values[i]];
    if (!place || place->lane % kCodesPerWord != i % kCodesPerWord) return {};
    if (i % kCodesPerWord == 0) words.push_back(*place);
    if (place != Place{words.back().vector, words.back().lane + i % kCodesPerWord}) return {};
  }
  return words;
}

}  // namespace steppe::cuda
