#include "cpu/parallel_program.h"

#include <algorithm>

#include "cpu/team.h"

namespace steppe::cpu {
namespace {

/// Steps times lanes. A thread does this many in about the time it takes to wake one.
constexpr std::int64_t kWorkPerThread = 1 << 15;

}  // namespace

ParallelProgram::ParallelProgram(Plan& plan, const Program& program, Signature signature)
    : program_(arrange(program, std::move(signature))) {
  for (const auto& parameter : program_.signature.parameters) parameters_.push_back(plan.shapes.add(parameter.value));
  for (const Failure& failure : program_.signature.failures)
    failure_extents_.push_back(plan.shapes.add(failure.extent));
}

void ParallelProgram::run(const RunState& state, std::int64_t items, std::int64_t points, const Work& work) const {
  Bindings bindings{{}, state.frame.values.all(parameters_)};
  for (const Signature::BufferUse& use : program_.signature.buffers) {
    bindings.buffers.push_back(static_cast<std::byte*>(state.frame.addresses[use.buffer]));
  }
  const auto steps = static_cast<std::int64_t>(program_.steps.size()) - program_.index_end + 1;
  const std::int64_t worthwhile = std::min(items, points / (kWorkPerThread / steps + 1));
  const int parts = static_cast<int>(std::clamp<std::int64_t>(worthwhile, 1, state.threads));
  const std::size_t scratch_bytes = Interpreter::scratch_bytes(program_);
  std::byte* scratch = state.scratch.reserve(parts * scratch_bytes);

  const int no_failure = static_cast<int>(failure_extents_.size());
  const auto start_of = [&](int part) { return items / parts * part + std::min<std::int64_t>(part, items % parts); };
  const auto run_part = [&](int part) {
    Interpreter interpreter(program_, bindings, scratch + part * scratch_bytes);
    work(interpreter, start_of(part), start_of(part + 1));
    return interpreter.failure() < 0 ? no_failure : interpreter.failure();
  };
  int failure = no_failure;
  if (parts == 1) {
    failure = run_part(0);
  } else {
    std::vector<int> failures(parts);
    for_each_on_team(parts, state.threads,
                     [&](std::int64_t part) { failures[part] = run_part(static_cast<int>(part)); });
    failure = std::ranges::min(failures);
  }
  if (failure != no_failure) {
    raise(state.plan, program_.signature.failures[failure], state.frame.values[failure_extents_[failure]]);
  }
}

}  // namespace steppe::cpu
