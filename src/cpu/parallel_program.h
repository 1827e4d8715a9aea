#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "cpu/interpreter.h"
#include "cpu/routine.h"

namespace steppe::cpu {

/// A kernel's program, tied to the plan's buffers and shape program, and shared out among threads.
class ParallelProgram {
 public:
  /// Does the items from `first` up to `end`.
  using Work = std::function<void(Interpreter&, std::int64_t first, std::int64_t end)>;

  ParallelProgram() = default;
  ParallelProgram(Plan& plan, const Program& program, Signature signature);

  /// Gives each thread a range of `items`, which cover `points` evaluations of the program in all, and raises the
  /// failure that they met, if any.
  void run(const RunState& state, std::int64_t items, std::int64_t points, const Work& work) const;

 private:
  BlockProgram program_;
  std::vector<Slot> parameters_;
  std::vector<Slot> failure_extents_;
};

}  // namespace steppe::cpu
