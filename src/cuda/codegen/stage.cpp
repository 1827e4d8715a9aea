#include "cuda/codegen/stage.h"

#include <fmt/format.h>

#include <algorithm>

#include "cuda/codegen/printer.h"
#include "ir/byte_products.h"
#include "ir/plain_views.h"

namespace steppe::cuda {

namespace {

using Code = Instruction::Code;

bool is_value(const Instruction& instruction) {
  return instruction.code == Code::kArgument && instruction.immediate >= kFirstValue;
}

Program write_epilogue(ProgramWriter& writer, const Kernel& kernel, const Stack& stack, int lanes) {
  const Points points = vector_points(writer, stack, lanes);
  FusedCode code(writer.plan(), kernel, writer);
  code.bind(kernel.head, points, value_arguments(writer, lanes, arithmetic_type(kernel.head.dtype())));
  code.store_root(points);
  return writer.finish();
}

std::vector<Registers> users_in(const Program& program) {
  std::vector<Registers> users(program.size());
  for (Register at = 0; at < program.size(); ++at) {
    for (const Register operand : program[at].operands) users[operand].push_back(at);
  }
  return users;
}

Program without_effects(Program program) {
  std::ranges::replace_if(program, has_effect, Instruction{});
  return program;
}

/// Takes out of `epilogue` the terms that it adds to each value before anything else, and returns a program that gives
/// their sums.
Program extract_addends(Program& epilogue, int lanes, Value head) {
  // Sums of float8 have too few bits to start from anything.
  const bool takes_terms = byte_product_of(*head) != ByteProduct::kFloat8;
  const std::vector<bool> is_late = depends_on(epilogue, is_value);
  const std::vector<Registers> users = users_in(epilogue);
  Program addends = without_effects(epilogue);
  const auto append = [&](Code code, std::int64_t immediate, Registers operands) {
    addends.push_back({code, arithmetic_type(head.dtype()), MapOp::kAdd, 1, immediate, kAlways, std::move(operands)});
    return static_cast<Register>(addends.size()) - 1;
  };
  const Register zero = append(Code::kConstant, 0, {});
  Registers totals(lanes, zero);
  for (Register value = 0; value < epilogue.size(); ++value) {
    if (!is_value(epilogue[value])) continue;
    Register& total = totals[epilogue[value].immediate - kFirstValue];
    Register last = value;
    for (; takes_terms && users[last].size() == 1; last = users[last][0]) {
      const Instruction& sum = epilogue[users[last][0]];
      if (sum.code != Code::kApply || sum.op != MapOp::kAdd) break;
      const Register term = sum.operands[sum.operands[0] == last ? 1 : 0];
      if (is_late[term]) break;
      total = total == zero ? term : append(Code::kApply, 0, {total, term});
    }
    for (const Register user : users[last]) std::ranges::replace(epilogue[user].operands, last, value);
  }
  for (int lane = 0; lane < lanes; ++lane) append(Code::kResult, lane, {totals[lane]});
  epilogue = without_dead_code(std::move(epilogue));
  return without_dead_code(std::move(addends));
}

/// The steps that follow a value one by one, up to the last that needs a load and any rounding to halves after that.
Registers scaling_steps(const Program& epilogue, const std::vector<Registers>& users, const std::vector<bool>& is_late,
                        const std::vector<bool>& is_loaded, Register value) {
  Registers steps{value};
  std::size_t needed = 1;
  while (users[steps.back()].size() == 1) {
    const Register next = users[steps.back()][0];
    const Instruction& step = epilogue[next];
    Registers others = step.operands;
    std::erase(others, steps.back());
    if (!is_pure(step) || step.code == Code::kLoad ||
        std::ranges::any_of(others, [&](Register x) { return is_late[x]; }))
      break;
    const bool rounds = step.code == Code::kRoundTo && needed == steps.size();
    steps.push_back(next);
    if (rounds || std::ranges::any_of(others, [&](Register x) { return is_loaded[x]; })) needed = steps.size();
  }
  steps.resize(needed);
  return steps;
}

/// An epilogue in two parts. The first gives values of `type`, which the second takes.
struct CutEpilogue {
  Program scaling;
  Program rest;
  DType type = DType::kFloat32;
};

/// If the lanes differ in what they need, the first part is empty.
CutEpilogue cut_after_scaling(const Program& epilogue) {
  const std::vector<Registers> users = users_in(epilogue);
  const std::vector<bool> is_late = depends_on(epilogue, is_value);
  const std::vector<bool> is_loaded =
      depends_on(epilogue, [](const Instruction& step) { return step.code == Code::kLoad; });
  const auto type_at = [&](Register at) {
    return epilogue[at].code == Code::kRoundTo ? static_cast<DType>(epilogue[at].immediate) : epilogue[at].type;
  };
  std::vector<Registers> lanes;
  for (Register at = 0; at < epilogue.size(); ++at) {
    if (is_value(epilogue[at])) lanes.push_back(scaling_steps(epilogue, users, is_late, is_loaded, at));
  }
  const bool are_alike = std::ranges::all_of(
      lanes, [&](const Registers& steps) { return type_at(steps.back()) == type_at(lanes.front().back()); });
  CutEpilogue cut{without_effects(epilogue), epilogue};
  for (const Registers& steps : lanes) {
    const Register last = are_alike ? steps.back() : steps.front();
    cut.type = type_at(last);
    cut.scaling.push_back(
        {.code = Code::kResult, .immediate = epilogue[steps.front()].immediate - kFirstValue, .operands = {last}});
    cut.rest[last] = epilogue[steps.front()];
    cut.rest[last].type = epilogue[last].type;
  }
  return {without_dead_code(std::move(cut.scaling)), without_dead_code(std::move(cut.rest)), cut.type};
}

/// The type that the model gives the anchor's result with its addends.
DType sum_type(const Kernel& kernel) {
  const auto adds_to_widened = [](Value member) {
    return member->is_map(MapOp::kAdd) && !is_half(member.dtype()) &&
           std::ranges::any_of(member->inputs, [](Value term) { return base_of(term)->is_map(MapOp::kCast); });
  };
  const bool is_narrow =
      kernel.root.dtype() == kernel.head.dtype() && std::ranges::none_of(kernel.members, adds_to_widened);
  return is_narrow ? kernel.head.dtype() : DType::kFloat32;
}

/// `finish` takes any array, but the statements are in a plain function. In a template, NVRTC takes exponential time
/// over a chain of divisions.
std::string print_finish(const Program& program, std::string_view statements) {
  std::string members;
  std::string reads;
  std::string writes;
  for (const Instruction& instruction : program) {
    if (is_value(instruction)) {
      members += fmt::format(" {} in{};", device_type(instruction.type), instruction.immediate - kFirstValue);
      reads += fmt::format("  lanes.in{0} = values[{0}];\n", instruction.immediate - kFirstValue);
    } else if (instruction.code == Code::kResult) {
      members += fmt::format(" {} out{};", device_type(program[instruction.operands[0]].type), instruction.immediate);
      writes += fmt::format("  values[{0}] = lanes.out{0};\n", instruction.immediate);
    }
  }
  return fmt::format(R"(struct Lanes {{{1} }};
static STEPPE_DEVICE void compute({0}, Lanes& lanes, bool inside) {{
{2}}}
template <class Values>
static STEPPE_DEVICE void finish({0}, Values& values, bool inside = true) {{
  Lanes lanes;
{3}  compute(args, a0, a1, a2, columns, cell, lanes, inside);
{4}}}
)",
                     "const Arguments& args, Index a0, Index a1, Index a2, const Columns& columns, const Cell& cell",
                     members, statements, reads, writes);
}

/// Tells the kernel if it should not unroll the stage `Epilogue`. An exact GELU with a bias and a residual is just
/// short enough.
std::string print_length(const Plan& plan, const Kernel& kernel, const Signature& signature, const Program& epilogue,
                         int lanes) {
  constexpr int kMostEffortPerLane = 24;
  const int effort = Printer(plan, kernel, signature, epilogue).effort(depends_on(epilogue, is_value));
  return effort > kMostEffortPerLane * lanes ? "constexpr bool is_long(Epilogue) { return true; }\n" : "";
}

}  // namespace

Stack Stack::of(const Shape& shape, int line_axes) {
  const auto lines = shape.end() - 1 - line_axes;
  return {{shape.begin(), lines}, {lines, shape.end() - 1}, shape.back()};
}

Index Stack::index(const Expr& matrix, const Expr& line, const Expr& position) const {
  Index result = unflatten(matrix, batch);
  for (const Expr& coordinate : unflatten(line, lines)) result.push_back(coordinate);
  result.push_back(length == 1 ? 0 : position);
  return result;
}

std::string print_stage(std::string_view name, const Plan& plan, const Kernel& kernel, const Signature& signature,
                        const Program& program, StageLoads loads) {
  Printer printer(plan, kernel, signature, program);
  printer.guard_effects("inside");
  if (loads == StageLoads::kPartsOfLines) printer.want_lines();
  const std::vector<bool> is_late = depends_on(
      program, [](const Instruction& instruction) { return is_value(instruction) || !is_pure(instruction); });
  const std::vector<bool> varies = depends_on(program, [&](const Instruction& instruction) {
    return loads == StageLoads::kCells ||
           (instruction.code == Code::kArgument && instruction.immediate == kLineArgument);
  });
  const auto home_of = [&](Register at) -> std::string_view {
    return program[at].code != Code::kLoad || is_late[at] ? "" : varies[at] ? "cell" : "columns";
  };

  const auto fetcher = [&](std::string_view type, std::string_view home, std::string_view declaration) {
    std::vector<bool> needed(program.size());
    std::string members;
    std::string body;
    std::vector<std::string> results;
    for (auto at = static_cast<Register>(program.size()); at-- > 0;) {
      if (!needed[at] && home_of(at) != home) continue;
      needed[at] = true;
      for (const Register operand : program[at].operands) needed[operand] = true;
      if (program[at].guard != kAlways) needed[program[at].guard] = true;
    }
    for (Register at = 0; at < program.size(); ++at) {
      if (needed[at]) body += printer.statement(at);
      if (home_of(at) != home) continue;
      members += fmt::format(" {};", printer.vector_declaration(at));
      results.push_back(fmt::format("v{}", at));
    }
    return fmt::format("struct {0} {{{1} }};\nstatic STEPPE_DEVICE {0} {2} {{\n{3}  return {{{4}}};\n}}\n", type,
                       members, declaration, body, fmt::join(results, ", "));
  };
  bool are_weights = true;
  for (Register at = 0; at < program.size(); ++at)
    are_weights = are_weights && (home_of(at) != "columns" || signature.buffers[program[at].immediate].is_weight);
  std::string finish;
  for (Register at = 0; at < program.size(); ++at) finish += printer.statement(at, home_of(at));
  return fmt::format("\nstruct {} {{\nstatic constexpr bool kColumnsAreWeights = {};\n{}{}{}}};\n", name, are_weights,
                     fetcher("Columns", "columns", "fetch_columns(const Arguments& args, Index a0, Index a2)"),
                     fetcher("Cell", "cell", "fetch(const Arguments& args, Index a0, Index a1, Index a2)"),
                     print_finish(program, finish));
}

Points vector_points(ProgramWriter& writer, const Stack& stack, int lanes) {
  const Expr matrix = writer.coordinate(kBatchArgument, product(stack.batch));
  const Expr line = writer.coordinate(kLineArgument, product(stack.lines));
  const Expr vector = writer.coordinate(kPositionArgument, ceil_div(stack.length, lanes));
  // Lanes that end or go on together share a guard, so that they can still form a shorter vector.
  int together = lanes;
  while (stack.length.known_factor() % together != 0) together /= 2;
  Points points;
  for (int lane = 0; lane < lanes; ++lane) {
    const Expr inside = lane < together ? 1 : less(vector * lanes + lane / together * together, stack.length);
    if (inside != 0)
      points.push_back({stack.index(matrix, line, vector * lanes + lane), writer.narrow(kAlways, inside)});
  }
  return points;
}

Registers value_arguments(ProgramWriter& writer, int lanes, DType type) {
  Registers registers;
  for (int lane = 0; lane < lanes; ++lane) registers.push_back(writer.argument(type, kFirstValue + lane));
  return registers;
}

std::string print_input(std::string_view name, const Plan& plan, const Kernel& kernel, Signature& signature,
                        Value input, const Stack& stack, int lanes) {
  ProgramWriter writer(plan, signature, /*shareable=*/true);
  const Registers values = FusedCode(plan, kernel, writer).evaluate(input, vector_points(writer, stack, lanes));
  for (int lane = 0; lane < values.size(); ++lane) writer.result(lane, values[lane]);
  return print_stage(name, plan, kernel, signature, writer.finish());
}

std::string print_extents(const Plan& plan, const Kernel& kernel, Signature& signature, const Shape& extents) {
  ProgramWriter writer(plan, signature, /*shareable=*/true);
  for (int i = 0; i < extents.size(); ++i) writer.result(i, writer.index(extents[i]));
  const bool is_counted = std::ranges::any_of(extents, [](const Expr& extent) { return extent.has(Origin::kCount); });
  return print_stage("ExtentValues", plan, kernel, signature, writer.finish()) +
         fmt::format("struct Extents : ExtentValues {{\n  static constexpr bool kIsCounted = {};\n}};\n", is_counted);
}

std::string print_epilogue(const Plan& plan, const Kernel& kernel, Signature& signature, const Stack& stack,
                           int lanes) {
  ProgramWriter writer(plan, signature, /*shareable=*/true);
  const Program epilogue = write_epilogue(writer, kernel, stack, lanes);
  return print_stage("Epilogue", plan, kernel, signature, epilogue) +
         print_length(plan, kernel, signature, epilogue, lanes);
}

std::string print_rolled_epilogue(std::string_view name, const Plan& plan, const Kernel& kernel, Signature& signature,
                                  const Stack& stack, int lanes) {
  ProgramWriter writer(plan, signature, /*shareable=*/true);
  return print_stage(name, plan, kernel, signature, write_epilogue(writer, kernel, stack, lanes));
}

std::string print_addends_and_epilogue(const Plan& plan, const Kernel& kernel, Signature& signature, const Stack& stack,
                                       int lanes) {
  ProgramWriter writer(plan, signature, /*shareable=*/true);
  writer.fold_offsets_into_pointers();
  Program epilogue = write_epilogue(writer, kernel, stack, lanes);
  const auto print = [&](std::string_view name, const Program& program) {
    return print_stage(name, plan, kernel, signature, program, StageLoads::kPartsOfLines);
  };
  std::string parts;
  std::string members = fmt::format("using Result = {};", device_type(sum_type(kernel)));
  if (byte_product_of(*kernel.head)) {
    const CutEpilogue cut = cut_after_scaling(epilogue);
    parts = print("ScalingCode", cut.scaling) + print("RestCode", cut.rest);
    members = fmt::format("using Scaling = ScalingCode;\n  struct Rest : RestCode {{\n    using Result = {};\n  }};",
                          device_type(cut.type));
  }
  const Program addends = extract_addends(epilogue, lanes, kernel.head);
  const bool is_zero = std::ranges::all_of(addends, [](const Instruction& instruction) {
    return instruction.code == Code::kResult || (instruction.code == Code::kConstant && instruction.immediate == 0);
  });
  return print("AddendValues", addends) + print("EpilogueCode", epilogue) + parts +
         fmt::format(
             "struct Addends : AddendValues {{\n  static constexpr bool kIsZero = {};\n}};\n"
             "struct Epilogue : EpilogueCode {{\n  {}\n}};\n",
             is_zero, members) +
         print_length(plan, kernel, signature, epilogue, lanes);
}

}  // namespace steppe::cuda
