#include "cuda/codegen/generated_routine.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "base/switches.h"
#include "cuda/codegen/printer.h"

namespace steppe::cuda {

Divisor divisor_for(std::int64_t value) {
  const auto by = static_cast<std::uint64_t>(std::clamp<std::int64_t>(value, 1, std::numeric_limits<int>::max()));
  const int shift = static_cast<int>(std::bit_width(by - 1));
  return {static_cast<int>(by), static_cast<unsigned>((((std::uint64_t{1} << shift) - by) << 32) / by + 1), shift};
}

GeneratedRoutine::GeneratedRoutine(const Plan& plan)
    : card_(card_of(plan.target)),
      is_forced_(switches::kTile.number(-1) >= 0 || card_.multiprocessors == 0),
      wide_indices_(plan.target.wide_indices) {}

std::int64_t GeneratedRoutine::forced_tile() const { return is_forced_ ? switches::kTile.number(-1) : -1; }

void GeneratedRoutine::bind(ShapeProgram& shapes) {
  slots_ = shapes.add_all(wanted_);
  for (std::size_t i = 0; i < signature.buffers.size(); ++i) {
    const Signature::BufferUse& use = signature.buffers[i];
    if (use.start != 0) buffer_starts_.emplace_back(i, shapes.add(use.start * size_of(use.dtype)));
  }
  divisors_ = shapes.add_all(signature.divisors);
  for (const Signature::Parameter& parameter : signature.parameters)
    parameters_.emplace_back(shapes.add(parameter.value), parameter.type);
  signature_room_ = (signature.buffers.size() + parameters_.size()) * 2 * sizeof(std::int64_t) +
                    divisors_.size() * (sizeof(Divisor) + alignof(Divisor));
}

GeneratedRoutine::Wanted GeneratedRoutine::want(const Expr& value) {
  needs_counts = needs_counts || value.has(Origin::kCount);
  return want_bound(value);
}

GeneratedRoutine::Wanted GeneratedRoutine::want_bound(const Expr& value) {
  wanted_.push_back(value);
  return static_cast<Wanted>(wanted_.size()) - 1;
}

GeneratedRoutine::Operand GeneratedRoutine::want_operand(const Plan& plan, const Placement& placement) {
  const Buffer& buffer = plan.buffers[placement.buffer];
  // Listed even if it is there already, so that generated code does not depend on whether it is.
  signature.buffers.push_back({placement.buffer, buffer.dtype, false, buffer.home == Buffer::Home::kWeights});
  return {placement.buffer, want(placement.offset * size_of(buffer.dtype))};
}

std::size_t GeneratedRoutine::most_argument_bytes() const {
  std::size_t bytes = signature.buffers.size() * sizeof(void*) + signature.divisors.size() * sizeof(Divisor);
  for (const Signature::Parameter& parameter : signature.parameters)
    bytes = (divide_up(bytes, size_of(parameter.type)) + 1) * size_of(parameter.type);
  return kMaxHeadBytes + bytes;
}

int GeneratedRoutine::first_input() const {
  const auto found = std::ranges::find(signature.buffers, false, &Signature::BufferUse::is_weight);
  return found != signature.buffers.end() ? found->buffer : -1;
}

void GeneratedRoutine::add_source(const SourceParts& parts) {
  argument_bytes = most_argument_bytes();
  is_indirect = overflows_parameter();
  std::string support(parts.support);
  if (is_indirect)
    support += fmt::format("\nstruct Parameter {{\n  const Arguments* arguments;\n  {}\n}};\n", parts.members);
  std::string members;
  for (std::size_t i = 0; i < signature.buffers.size(); ++i) {
    const Signature::BufferUse& use = signature.buffers[i];
    members += fmt::format("  {}{}* b{};\n", use.written ? "" : "const ", device_type(use.dtype), i);
  }
  for (std::size_t i = 0; i < signature.divisors.size(); ++i) members += fmt::format("  Divisor d{};\n", i);
  for (std::size_t i = 0; i < signature.parameters.size(); ++i) {
    members += fmt::format("  {} p{};\n", device_type(signature.parameters[i].type), i);
  }
  const std::string entry = parts.entry.empty() ? kind : std::string(parts.entry);
  sources.push_back(
      {entry, fmt::format(R"(#include "{}"

namespace steppe {{

using Index = {};

struct Arguments {{
  using Index = steppe::Index;
  Control control;
  {}
{}}};
{}
extern "C" __global__ __launch_bounds__({}) void {}(const __grid_constant__ {} {}) {{
{}{}}}

}}  // namespace steppe
)",
                          parts.header, wide_indices_ ? "long long" : "int", parts.members, members, support,
                          parts.bounds, entry, is_indirect ? "Parameter" : "Arguments", parameter_name(),
                          is_indirect ? "  const Arguments& args = *parameter.arguments;\n" : "", parts.body)});
  constexpr std::size_t kBytesPerMs = 150;
  sources.back().compile_ms = parts.compile_ms + static_cast<int>(sources.back().text.size() / kBytesPerMs);
}

void GeneratedRoutine::write_signature(Frame& frame, ArgumentWriter& to) const {
  auto start = buffer_starts_.begin();
  for (std::size_t i = 0; i < signature.buffers.size(); ++i) {
    auto* address = static_cast<std::byte*>(frame.addresses[signature.buffers[i].buffer]);
    if (start != buffer_starts_.end() && start->first == i) address += frame.values[(start++)->second];
    to.append(address);
  }
  for (const Slot slot : divisors_) to.append(divisor_for(frame.values[slot]));
  for (const auto& [slot, type] : parameters_)
    write_element(to.place(size_of(type), size_of(type)), type, 0, frame.values[slot]);
}

}  // namespace steppe::cuda
