#include "plan/program_writer.h"

#include <algorithm>
#include <span>

#include "base/fail.h"

namespace steppe {
namespace {

using Code = Instruction::Code;
using Kind = ExprNode::Kind;

/// Even shareable code spells out offsets below this: they are those of a vector's lanes.
constexpr std::int64_t kLaneOffsets = 16;

Digest digest_of(const Instruction& instruction) {
  Digest digest;
  digest.add(static_cast<int>(instruction.code)).add(static_cast<int>(instruction.type));
  digest.add(static_cast<int>(instruction.op)).add(instruction.width).add(instruction.immediate).add(instruction.guard);
  for (const Register operand : instruction.operands) digest.add(operand);
  return digest;
}

Expr without_host_part(const Expr& expr) {
  std::vector<Term> terms = expr.terms();
  std::erase_if(terms, [](const Term& term) {
    return std::ranges::none_of(term.factors, [](const Expr& factor) { return factor.has(Origin::kLocal); });
  });
  return polynomial(std::move(terms));
}

template <class T, class Same>
int find_or_append(std::vector<T>& list, T item, Same same) {
  const auto found = std::find_if(list.begin(), list.end(), same);
  if (found != list.end()) return static_cast<int>(found - list.begin());
  list.push_back(std::move(item));
  return static_cast<int>(list.size()) - 1;
}

}  // namespace

ProgramWriter::ProgramWriter(const Plan& plan, Signature& signature, bool shareable)
    : plan_(plan),
      signature_(signature),
      shareable_(shareable),
      index_type_(plan.target.wide_indices ? DType::kInt64 : DType::kInt32),
      scopes_(1) {}

std::optional<Bits> ProgramWriter::constant_in(Register value) const {
  return program_[value].code == Code::kConstant ? std::optional(program_[value].immediate) : std::nullopt;
}

Expr ProgramWriter::coordinate(int position, const Expr& extent) {
  return Expr::coordinate(argument(index_type_, position), extent);
}

Expr ProgramWriter::symbol_for(Register value, const Expr& extent) {
  if (const auto known = constant_in(value)) return *known;
  return Expr::coordinate(value, extent);
}

Register ProgramWriter::index(const Expr& expr) {
  if (expr.is_constant()) {
    const bool spelled = !shareable_ || std::abs(expr.offset()) < kLaneOffsets;
    return spelled ? constant(index_type_, wrap(expr.offset(), index_type_)) : parameter(index_type_, expr);
  }
  if (!expr.has(Origin::kLocal)) return parameter(index_type_, expr);
  const Digest key = expr.digest().add(0x1d);
  if (const auto known = recall(key)) return *known;
  const Register result = expr.node()->kind == Kind::kSum ? sum(expr) : atom(expr);
  remember(key, result);
  return result;
}

Register ProgramWriter::exact_index(const Expr& expr) {
  const Register value = index(expr);
  if (!program_[value].must_not_wrap) signature_.exact_indices.push_back(expr);
  forbid_wrapping(value);
  return value;
}

void ProgramWriter::forbid_wrapping(Register value) {
  Instruction& instruction = program_[value];
  const MapOp op = instruction.op;
  if (instruction.code != Code::kApply || instruction.must_not_wrap) return;
  if (op != MapOp::kAdd && op != MapOp::kSub && op != MapOp::kMul) return;
  instruction.must_not_wrap = true;
  for (const Register operand : instruction.operands) forbid_wrapping(operand);
}

// The constant is added last and the host's part before it, so that neighbouring offsets share all the rest.
Register ProgramWriter::sum(const Expr& expr) {
  const std::int64_t lane = shareable_ ? expr.offset() % kLaneOffsets : expr.offset();
  if (lane != 0) return apply(MapOp::kAdd, {index(expr - lane), index(lane)});
  const LocalForm form = local_form(expr);
  if (form.host != 0) return apply(MapOp::kAdd, {index(without_host_part(expr)), index(form.host)});

  std::vector<std::pair<Register, Expr>> scaled;
  for (const auto& [atoms, scale] : form.terms) {
    const std::vector<Expr> factors = atoms.terms().front().factors;
    Register varying = index(factors[0]);
    for (const Expr& factor : std::span(factors).subspan(1)) varying = apply(MapOp::kMul, {varying, index(factor)});
    scaled.emplace_back(varying, scale);
  }
  std::sort(scaled.begin(), scaled.end(), [](const auto& a, const auto& b) { return a.first < b.first; });
  std::optional<Register> total;
  for (const auto& [varying, scale] : scaled) {
    const Register part = scale == 1 ? varying : apply(MapOp::kMul, {varying, index(scale)});
    total = total ? apply(MapOp::kAdd, {*total, part}) : part;
  }
  return *total;
}

Register ProgramWriter::atom(const Expr& expr) {
  const ExprNode& node = *expr.node();
  switch (node.kind) {
    case Kind::kSymbol:
      return node.id;
    case Kind::kFloorDiv: {
      const Expr& divisor = node.operands[1];
      Instruction division{Code::kFloorDiv, index_type_};
      division.operands = {exact_index(node.operands[0]), exact_index(divisor)};
      division.is_unsigned = node.operands[0].range().low >= 0;
      division.immediate = -1;
      if (!divisor.has(Origin::kLocal) && !divisor.has(Origin::kCount) && !constant_in(division.operands[1])) {
        division.immediate =
            find_or_append(signature_.divisors, divisor, [&](const Expr& known) { return known == divisor; });
      }
      return add(std::move(division));
    }
    case Kind::kRemainder:
      return apply(MapOp::kSub,
                   {index(node.operands[0]), apply(MapOp::kMul, {index(node.operands[2]), index(node.operands[1])})});
    case Kind::kMin:
    case Kind::kMax:
      return apply(node.kind == Kind::kMin ? MapOp::kMin : MapOp::kMax,
                   {exact_index(node.operands[0]), exact_index(node.operands[1])});
    case Kind::kSelect:
      return apply(MapOp::kSelect, {condition(node.operands[0]), index(node.operands[1]), index(node.operands[2])});
    case Kind::kApply: {
      std::vector<Register> operands;
      for (const Expr& operand : node.operands) operands.push_back(exact_index(operand));
      return cast(node.op == MapOp::kCast ? cast(operands[0], node.result_type) : apply(node.op, operands),
                  index_type_);
    }
    default:
      return cast(condition(expr), index_type_);
  }
}

Register ProgramWriter::condition(const Expr& expr) {
  if (!expr.has(Origin::kLocal)) return host_value(DType::kBool, expr);
  const ExprNode& node = *expr.node();
  if (node.kind == Kind::kIsNegative) return apply(MapOp::kLess, {exact_index(node.operands[0]), index(0)});
  if (node.kind == Kind::kIsZero) return apply(MapOp::kEqual, {exact_index(node.operands[0]), index(0)});
  if (node.kind == Kind::kMin) return apply(MapOp::kAnd, {condition(node.operands[0]), condition(node.operands[1])});
  return apply(MapOp::kLess, {index(0), index(expr)});
}

Register ProgramWriter::both(Register a, Register b) {
  if (a == kAlways || a == b) return b;
  if (b == kAlways) return a;
  if (constant_in(a) == 0) return a;
  return constant_in(b) == 0 ? b : apply(MapOp::kAnd, {a, b});
}

Register ProgramWriter::narrow(Register guard, const Expr& condition) {
  return condition == 1 ? guard : both(guard, this->condition(condition));
}

Register ProgramWriter::constant(DType type, Bits bits) {
  Instruction instruction{Code::kConstant, arithmetic_type(type)};
  instruction.immediate = bits;
  return add(std::move(instruction));
}

Register ProgramWriter::host_value(DType type, const Expr& value) {
  return value.is_constant() ? constant(type, value.offset()) : parameter(arithmetic_type(type), value);
}

// In 64 bits, and step by step as the shape program would.
Register ProgramWriter::from_counts(DType type, const Expr& value) {
  const ExprNode& node = *value.node();
  const auto whole = [&](const Expr& operand) { return host_value(DType::kInt64, operand); };
  if (node.kind == Kind::kGroup) return cast(whole(node.operands[0]), type);
  if (node.kind == Kind::kSelect) {
    return apply(MapOp::kSelect,
                 {condition(node.operands[0]), host_value(type, node.operands[1]), host_value(type, node.operands[2])});
  }
  std::vector<Register> operands;
  for (const Expr& operand : node.operands) operands.push_back(host_value(node.operand_type, operand));
  switch (node.kind) {
    case Kind::kSymbol: {
      Instruction load{Code::kLoad, DType::kInt64};
      load.immediate = use_buffer(plan_.count_buffer, false);
      // As a parameter, so that kernels which differ only in their counts have the same code.
      load.operands = {parameter(index_type_, node.id)};
      return cast(add(std::move(load)), type);
    }
    case Kind::kSum: {
      Register total = whole(node.offset);
      for (const Term& term : node.terms) {
        Register part = whole(term.coefficient);
        for (const Expr& factor : term.factors) part = apply(MapOp::kMul, {part, whole(factor)});
        total = apply(MapOp::kAdd, {total, part});
      }
      return cast(total, type);
    }
    case Kind::kFloorDiv: {
      const Register quotient = apply(MapOp::kDiv, operands);
      if (node.operands[0].range().low >= 0 && node.operands[1].range().low >= 0) return cast(quotient, type);
      const Register remainder = apply(MapOp::kRem, operands);
      const Register is_inexact = apply(MapOp::kNot, {apply(MapOp::kEqual, {remainder, whole(0)})});
      const Register differ = apply(MapOp::kLess, {apply(MapOp::kXor, {remainder, operands[1]}), whole(0)});
      return cast(apply(MapOp::kSub, {quotient, cast(both(is_inexact, differ), DType::kInt64)}), type);
    }
    case Kind::kMin:
    case Kind::kMax:
      return cast(apply(node.kind == Kind::kMin ? MapOp::kMin : MapOp::kMax, operands), type);
    case Kind::kApply:
      return cast(cast(node.op == MapOp::kCast ? operands[0] : apply(node.op, operands), node.result_type), type);
    default:
      return cast(apply(node.kind == Kind::kIsZero ? MapOp::kEqual : MapOp::kLess, {operands[0], whole(0)}), type);
  }
}

Register ProgramWriter::parameter(DType type, const Expr& value) {
  if (plan_.count_buffer >= 0 && value.has(Origin::kCount)) {
    const Digest key = value.digest().add(0xc0).add(static_cast<int>(type));
    if (!recall(key)) remember(key, from_counts(type, value));
    return recall(key).value_or(kAlways);
  }
  Instruction instruction{Code::kParameter, type};
  instruction.immediate = find_or_append(signature_.parameters, {value, type}, [&](const Signature::Parameter& known) {
    return known.type == type && known.value == value;
  });
  return add(std::move(instruction));
}

Register ProgramWriter::argument(DType type, int position) {
  Instruction instruction{Code::kArgument, type};
  instruction.immediate = position;
  return add(std::move(instruction));
}

Register ProgramWriter::apply(MapOp op, std::vector<Register> operands) {
  if (op == MapOp::kSelect) {
    if (operands[0] == kAlways || operands[1] == operands[2]) return operands[1];
    if (const auto known = constant_in(operands[0])) return operands[*known != 0 ? 1 : 2];
  }
  Instruction instruction{Code::kApply, result_type(op, type_of(operands.back())), op};
  instruction.operands = std::move(operands);
  return add(std::move(instruction));
}

Register ProgramWriter::cast(Register value, DType type) {
  if (type_of(value) == type) return value;
  Instruction instruction{Code::kApply, arithmetic_type(type), MapOp::kCast};
  if (is_half(type)) {
    instruction.code = Code::kRoundTo;
    instruction.immediate = static_cast<int>(type);
    value = cast(value, DType::kFloat32);
  }
  instruction.operands = {value};
  return add(std::move(instruction));
}

void ProgramWriter::result(int position, Register value) {
  Instruction instruction{Code::kResult, type_of(value)};
  instruction.immediate = position;
  instruction.operands = {value};
  add(std::move(instruction));
}

// Neither part may be negative, so that each fits the index type if their sum does.
Expr ProgramWriter::start_of(const Expr& offset) const {
  if (!folds_offsets_ || !offset.has(Origin::kLocal)) return 0;
  const Expr start = local_form(offset - offset.offset() % kLaneOffsets).host;
  return start.has(Origin::kCount) || start.range().low < 0 || (offset - start).range().low < 0 ? 0 : start;
}

int ProgramWriter::use_buffer(int buffer, bool written, const Expr& start) {
  const Buffer& described = plan_.buffers[buffer];
  const int position = find_or_append(
      signature_.buffers, {buffer, described.dtype, false, described.home == Buffer::Home::kWeights, start},
      [&](const Signature::BufferUse& use) { return use.buffer == buffer && use.start == start; });
  signature_.buffers[position].written |= written;
  return position;
}

int ProgramWriter::add_failure(const Failure& failure) {
  return find_or_append(signature_.failures, failure, [&](const Failure& known) {
    return known.kind == failure.kind && known.source == failure.source && known.extent == failure.extent;
  });
}

Register ProgramWriter::add(Instruction instruction) {
  const bool merges = !has_effect(instruction) && instruction.code != Code::kVariable;
  const Digest key = digest_of(instruction);
  if (const auto known = merges ? recall(key) : std::nullopt) return *known;
  program_.push_back(std::move(instruction));
  const auto added = static_cast<Register>(program_.size()) - 1;
  if (merges) remember(key, added);
  return added;
}

Expr ProgramWriter::begin_loop(const Expr& first, const Expr& end, const Expr& step, int unrolling) {
  Instruction loop{Code::kLoop, index_type_};
  loop.immediate = unrolling;
  loop.operands = {index(first), index(end), index(step)};
  const Register counter = add(std::move(loop));
  scopes_.emplace_back();
  return Expr::coordinate(counter, end);
}

void ProgramWriter::end_loop() {
  scopes_.pop_back();
  add({Code::kEndLoop});
}

std::optional<Register> ProgramWriter::recall(const Digest& key) const {
  for (const auto& scope : scopes_) {
    if (const auto found = scope.find(key); found != scope.end()) return found->second;
  }
  return std::nullopt;
}

void ProgramWriter::remember(const Digest& key, Register value) { scopes_.back()[key] = value; }

Program ProgramWriter::finish() {
  expect(scopes_.size() == 1, "every loop has ended");
  return without_dead_code(std::move(program_));
}

}  // namespace steppe
