#include "cuda/codegen/printer.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "cuda/codegen/activations.h"
#include "ir/byte_products.h"

namespace steppe::cuda {
namespace {

using Code = Instruction::Code;

std::string name(Register value) { return fmt::format("r{}", value); }

std::string word_at(const PackedCodes::Place& place) {
  return fmt::format("v{}.words[{}]", place.vector, place.lane / PackedCodes::kCodesPerWord);
}

std::string literal(DType type, Bits bits) {
  const double number = as_double(bits);
  if (type == DType::kFloat32) {
    return std::isfinite(number)
               ? fmt::format("{:.8e}F", number)
               : fmt::format("__uint_as_float({:#x})", std::bit_cast<std::uint32_t>(static_cast<float>(number)));
  }
  if (type == DType::kFloat64) return fmt::format("__longlong_as_double({:#x}ULL)", static_cast<std::uint64_t>(bits));
  return size_of(type) == 8 && bits < 0 ? fmt::format("{:#x}ULL", static_cast<std::uint64_t>(bits))
                                        : fmt::to_string(bits);
}

bool decides(const Instruction& instruction) {
  if (instruction.code != Code::kApply) return false;
  const MapOp op = instruction.op;
  return compares(op) || op == MapOp::kFloor || op == MapOp::kCeil || op == MapOp::kRound || op == MapOp::kRem ||
         (op == MapOp::kCast && !is_float(instruction.type));
}

bool is_inexact(const Instruction& instruction) {
  const MapOp op = instruction.op;
  return instruction.code == Code::kApply &&
         (op == MapOp::kExp || op == MapOp::kSigmoid || op == MapOp::kErf || op == MapOp::kTanh || op == MapOp::kSqrt);
}

/// Whether it is a layer's scale, which is a parameter, and has a size at which its reciprocal loses nothing.
bool is_moderate_scale(const Instruction& instruction, const Signature& signature) {
  const double value = instruction.code == Code::kParameter ? number_in(instruction, signature).value_or(0) : 0;
  return value > 0x1p-60 && value < 0x1p20;
}

}  // namespace

std::string_view device_type(DType dtype) {
  // clang-format off
  switch (dtype) {
    case DType::kBool: return "bool";
    case DType::kInt8: return "signed char";
    case DType::kUint8: return "unsigned char";
    case DType::kInt16: return "short";
    case DType::kUint16: return "unsigned short";
    case DType::kInt32: return "int";
    case DType::kUint32: return "unsigned";
    case DType::kInt64: return "long long";
    case DType::kUint64: return "unsigned long long";
    case DType::kFloat16: return "Float16";
    case DType::kBfloat16: return "Bfloat16";
    case DType::kFloat32: return "float";
    case DType::kFloat64: return "double";
  }
  // clang-format on
  return "";
}

bool stores_only_halves(const Plan& plan, const Kernel& kernel) {
  return std::ranges::all_of(kernel.stores,
                             [&](const Placement& store) { return size_of(plan.buffers[store.buffer].dtype) <= 2; });
}

bool stores_only_bytes(const Plan& plan, const Kernel& kernel) {
  return std::ranges::all_of(kernel.stores,
                             [&](const Placement& store) { return is_byte(plan.buffers[store.buffer].dtype); });
}

Printer::Printer(const Plan& plan, const Kernel& kernel, const Signature& signature, const Program& program)
    : signature_(signature),
      program_(program),
      codes_(program),
      wide_indices_(plan.target.wide_indices),
      is_decisive_(program.size()) {
  for (auto i = program.size(); i-- > 0;) {
    if (!is_decisive_[i] && !decides(program[i])) continue;
    for (const Register operand : program[i].operands) is_decisive_[operand] = true;
  }
  may_approximate_ = plan.target.precision_of(kernel.sources) != Precision::kFp32 && !kernel.is_setup &&
                     (kernel.kind == Kernel::Kind::kAnchor || std::any_of(program.begin(), program.end(), is_inexact));
  stores_halves_ = stores_only_halves(plan, kernel);
}

std::string Printer::application(MapOp op, Register at, const std::vector<std::string>& operands) const {
  const DType type = program_[at].type;
  std::string function =
      op == MapOp::kCast ? fmt::format("math::cast<{}>", device_type(type)) : fmt::format("math::{}", name_of(op));
  if (program_[at].must_not_wrap)
    function = fmt::format("exactly<'{}'>", op == MapOp::kAdd ? '+' : op == MapOp::kSub ? '-' : '*');
  if (type == DType::kFloat32) {
    const bool is_quick = may_approximate_ && !is_decisive_[at];
    if (op == MapOp::kMax) function = "max_or_nan";
    if (op == MapOp::kMin) function = "min_or_nan";
    if (op == MapOp::kMul && is_decisive_[at]) function = "__fmul_rn";  // Is never fused with a sum.
    if (op == MapOp::kDiv && is_quick) function = "quick_divide";
    if (op == MapOp::kDiv && is_quick && is_moderate_scale(program_[program_[at].operands[1]], signature_))
      function = "quick_divide_by_scale";
    if (op == MapOp::kExp && is_quick) function = "quick_exp";
    if (op == MapOp::kErf && is_quick) function = "quick_erf";
    if (op == MapOp::kSigmoid && is_quick) function = "quick_sigmoid";
  }
  if (op == MapOp::kCast && is_integer(type) && size_of(type) <= 2 &&
      program_[program_[at].operands[0]].type == DType::kFloat32)
    function = fmt::format("saturate_to<{}>", device_type(type));
  return fmt::format("{}({})", function, fmt::join(operands, ", "));
}

// A constant added to the pointer, rather than to the index, becomes part of the instruction.
std::string Printer::address(const Instruction& access) const {
  const Instruction& offset = program_[access.operands[0]];
  if (offset.code == Code::kApply && offset.op == MapOp::kAdd && program_[offset.operands[1]].code == Code::kConstant) {
    return fmt::format("args.b{} + r{} + r{}", access.immediate, offset.operands[0], offset.operands[1]);
  }
  return fmt::format("args.b{} + r{}", access.immediate, access.operands[0]);
}

std::string Printer::expression(Register at) const {
  const Instruction& instruction = program_[at];
  std::vector<std::string> operands;
  for (const Register operand : instruction.operands) operands.push_back(name(operand));
  switch (instruction.code) {
    case Code::kConstant:
      return literal(instruction.type, instruction.immediate);
    case Code::kParameter:
      return fmt::format("args.p{}", instruction.immediate);
    case Code::kArgument:
      return instruction.immediate >= kFirstValue ? fmt::format("lanes.in{}", instruction.immediate - kFirstValue)
                                                  : fmt::format("a{}", instruction.immediate);
    case Code::kRoundTo:
      return fmt::format("round_to({}(), {})", device_type(static_cast<DType>(instruction.immediate)), operands[0]);
    case Code::kFloorDiv:
      if (instruction.immediate >= 0 && !wide_indices_) operands[1] = fmt::format("args.d{}", instruction.immediate);
      return fmt::format("{}({})", instruction.is_unsigned ? "divide_natural" : "divide_down",
                         fmt::join(operands, ", "));
    case Code::kLane:
      return fmt::format("v{}[{}]", instruction.operands[0], instruction.immediate);
    case Code::kGroupReduce:
      return fmt::format("team.reduce({}, {}, [](auto a, auto b) {{ return {}; }})", operands[0], instruction.immediate,
                         application(instruction.op, at, {"a", "b"}));
    default:
      if (const Instruction* quotient = rounded_quotient(at))
        return fmt::format("round_quotient(r{}, r{})", quotient->operands[0], quotient->operands[1]);
      if (const auto decoded = decoding(at)) return *decoded;
      return quick_activation(at).value_or(application(instruction.op, at, operands));
  }
}

std::optional<std::string> Printer::quick_activation(Register at) const {
  if (!may_approximate_ || is_decisive_[at] || program_[at].type != DType::kFloat32) return std::nullopt;
  if (const auto x = stores_halves_ ? as_silu(program_, at) : std::nullopt)
    return fmt::format("silu_for_halves(r{})", *x);
  const auto gelu = as_gelu(program_, signature_, at);
  if (!gelu) return std::nullopt;
  if (gelu->step == MapOp::kTanh) return fmt::format("quick_tanh_gelu(r{}, r{})", gelu->x, gelu->argument);
  if (!stores_halves_) return std::nullopt;
  return fmt::format("gelu_for_halves(r{}, {:.8e}F)", gelu->x, gelu->scale);
}

std::optional<std::string> Printer::decoding(Register at) const {
  const Instruction& step = program_[at];
  const bool is_float8 = applies(step, MapOp::kFromFloat8);
  if (!is_float8 && (!applies(step, MapOp::kCast) || step.type != DType::kFloat32)) return std::nullopt;
  const auto place = codes_.place_of(step.operands[0]);
  if (!place) return std::nullopt;
  return fmt::format("{}(v{}, {})", is_float8 ? "from_float8" : "from_integer", place->vector, place->lane);
}

std::string Printer::encoding(Register at) const {
  const auto [vector, lane] = codes_.place_of(at).value();
  const Instruction& step = program_[at];
  std::string pick = fmt::format("  const {} r{} = v{}[{}];\n", device_type(step.type), at, vector, lane);
  if (lane > 0) return pick;
  if (!encodes(step)) {
    const auto word = [&](int operand) { return word_at(codes_.place_of(step.operands[operand]).value()); };
    return fmt::format("  const Vector<{}, 4> v{}{{max_of_quads<{}>({}, {})}};\n{}", device_type(step.type), at,
                       is_signed_integer(step.type), word(0), word(1), pick);
  }
  std::vector<std::string> numbers(codes_.count_from(at));
  for (int i = 0; i < numbers.size(); ++i) numbers[i] = name(program_[at + i].operands[0]);
  return fmt::format("  const auto v{} = {}({});\n{}", at, name_of(step.op), fmt::join(numbers, ", "), pick);
}

const Instruction* Printer::rounded_quotient(Register at) const {
  const Instruction& rounding = program_[at];
  if (rounding.type != DType::kFloat32 || !applies(rounding, MapOp::kRound)) return nullptr;
  const Instruction& quotient = program_[rounding.operands[0]];
  if (!applies(quotient, MapOp::kDiv)) return nullptr;
  return is_moderate_scale(program_[quotient.operands[1]], signature_) ? &quotient : nullptr;
}

int Printer::effort_of(Register at) const {
  constexpr int kConversion = 4;
  constexpr int kLibraryFunction = 8;
  constexpr int kSaturation = 12;
  const Instruction& instruction = program_[at];
  if (instruction.code != Code::kApply) return 0;
  if (decoding(at)) return 2;
  switch (instruction.op) {
    case MapOp::kAdd:
    case MapOp::kSub:
    case MapOp::kMul:
    case MapOp::kNeg:
    case MapOp::kAbs:
    case MapOp::kMax:
    case MapOp::kMin:
    case MapOp::kSelect:
      return 1;
    case MapOp::kFloor:
    case MapOp::kCeil:
    case MapOp::kRound:
      return kConversion;
    case MapOp::kCast:
      if (program_[instruction.operands[0]].type == DType::kInt32) return 1;
      if (is_float(instruction.type)) return kConversion;
      return is_float(program_[instruction.operands[0]].type) ? kSaturation : 1;
    default:
      return is_float(instruction.type) && !application(instruction.op, at, {}).starts_with("quick_") ? kLibraryFunction
                                                                                                      : 1;
  }
}

int Printer::effort(const std::vector<bool>& counted) const {
  int total = 0;
  for (Register at = 0; at < program_.size(); ++at) {
    if (counted[at]) total += effort_of(at);
  }
  return total;
}

std::string Printer::effect_guard(const Instruction& instruction) const {
  if (instruction.guard == kAlways) return std::string(effects_guard_);
  return effects_guard_.empty() ? name(instruction.guard) : fmt::format("{} & r{}", effects_guard_, instruction.guard);
}

std::string Printer::store(const Instruction& instruction) const {
  std::vector<std::string> elements;
  for (const Register value : std::span(instruction.operands).subspan(1)) {
    const bool is_rounded_twice =
        program_[value].code == Code::kRoundTo && !instruction.accumulates && instruction.overflow < 0 &&
        static_cast<DType>(program_[value].immediate) == signature_.buffers[instruction.immediate].dtype;
    elements.push_back(name(is_rounded_twice ? program_[value].operands[0] : value));
  }
  const std::string guard = effect_guard(instruction);
  if (instruction.accumulates && instruction.op == MapOp::kAdd)
    return fmt::format("  accumulate_sum({}, {}, {});\n", address(instruction), elements[0],
                       guard.empty() ? "true" : guard);
  if (instruction.accumulates) {
    return fmt::format("  accumulate({}, {}, {}, [](auto a, auto b) {{ return math::{}(a, b); }});\n",
                       address(instruction), elements[0], guard.empty() ? "true" : guard, name_of(instruction.op));
  }
  if (const auto words = codes_.as_words(std::span(instruction.operands).subspan(1)); !words.empty()) {
    elements.clear();
    for (const PackedCodes::Place& word : words) elements.push_back(word_at(word));
    return fmt::format("  store(reinterpret_cast<unsigned*>({}), {{{}}}{});\n", address(instruction),
                       fmt::join(elements, ", "), guard.empty() ? "" : ", " + guard);
  }
  const std::string check = instruction.overflow < 0
                                ? ""
                                : fmt::format("    if (overflows_float16(elements){}) report(args.control, {});\n",
                                              guard.empty() ? "" : " & " + guard, instruction.overflow);
  return fmt::format("  {{\n    const {} elements[] = {{{}}};\n    store({}, elements{});\n{}  }}\n",
                     device_type(instruction.type), fmt::join(elements, ", "), address(instruction),
                     guard.empty() ? "" : ", " + guard, check);
}

std::string Printer::vector_declaration(Register load) const {
  const Instruction& instruction = program_[load];
  return fmt::format("Vector<{}, {}> v{}", device_type(signature_.buffers[instruction.immediate].dtype),
                     instruction.width, load);
}

std::string Printer::statement(Register at, std::string_view fetched) const {
  const Instruction& instruction = program_[at];
  const std::string_view type = device_type(instruction.type);
  const std::vector<Register>& operands = instruction.operands;
  const std::string guard = instruction.guard == kAlways ? "true" : name(instruction.guard);
  switch (instruction.code) {
    case Code::kLoad: {
      const std::string vector = !fetched.empty()
                                     ? fmt::format("{}.v{}", fetched, at)
                                     : fmt::format("load<{}, {}{}>({}, {})", instruction.width,
                                                   signature_.buffers[instruction.immediate].is_weight,
                                                   wants_lines_ ? ", true" : "", address(instruction), guard);
      return fmt::format("  const auto v{} = {};\n", at, vector) +
             (instruction.width == 1 ? fmt::format("  const {0} r{1} = v{1}[0];\n", type, at) : "");
    }
    case Code::kStore:
      return store(instruction);
    case Code::kRaise:
      return fmt::format("  raise_peak(args.b{} + blockIdx.x % {} * r{}, r{}{}{});\n", instruction.immediate,
                         instruction.width, operands[0], operands[1], effects_guard_.empty() ? "" : ", ",
                         effects_guard_);
    case Code::kFail:
      return fmt::format("  if ({}) report(args.control, {});\n", effect_guard(instruction), instruction.immediate);
    case Code::kResult:
      return fmt::format("  lanes.out{} = r{};\n", instruction.immediate, operands[0]);
    case Code::kVariable:
      return fmt::format("  {} r{} = r{};\n", type, at, operands[0]);
    case Code::kAssign:
      return fmt::format("  r{} = r{};\n", operands[0], operands[1]);
    case Code::kLoop:
      return fmt::format("#pragma unroll {5}\n  for ({0} r{1} = r{2}; r{1} < r{3}; r{1} += r{4}) {{\n", type, at,
                         operands[0], operands[1], operands[2], instruction.immediate);
    case Code::kEndLoop:
      return "  }\n";
    default:
      if (instruction.code == Code::kApply && codes_.place_of(at)) return encoding(at);
      return fmt::format("  const {} r{} = {};\n", type, at, expression(at));
  }
}

std::string Printer::kernel_body(int early_words) const {
  bool past_loop = false;
  std::vector<bool> is_early(program_.size());
  const std::vector<bool> must_wait = depends_on(program_, [&](const Instruction& instruction) {
    past_loop = past_loop || instruction.code == Code::kLoop;
    if (instruction.code != Code::kLoad) return past_loop || !is_pure(instruction);
    const Signature::BufferUse& buffer = signature_.buffers[instruction.immediate];
    if (buffer.is_weight) early_words -= static_cast<int>(instruction.width * size_of(buffer.dtype) + 3) / 4;
    return past_loop || !buffer.is_weight || early_words < 0;
  });
  for (auto i = program_.size(); i-- > 0;) {
    if (!is_early[i] && (must_wait[i] || program_[i].code != Code::kLoad)) continue;
    is_early[i] = true;
    for (const Register operand : program_[i].operands) is_early[operand] = true;
    if (program_[i].guard != kAlways) is_early[program_[i].guard] = true;
  }
  std::string early;
  std::string rest;
  for (Register at = 0; at < program_.size(); ++at) (is_early[at] ? early : rest) += statement(at);
  return early + "  begin();\n" + rest;
}

}  // namespace steppe::cuda
