#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "plan/plan.h"
#include "plan/program.h"
#include "plan/replan.h"

namespace steppe {

/// A tensor whose bound is larger is not given that much: the host waits for its counts instead.
constexpr std::int64_t kMaxBoundedBytes = std::int64_t{1} << 29;

/// What a back end does for each step of a plan.
class Machine {
 public:
  virtual ~Machine() = default;

  /// The address of `offset` in the arena, which must now reach to `end`. Earlier addresses stay valid.
  virtual void* arena(std::size_t offset, std::size_t end) = 0;
  /// Memory for a buffer whose home is kOutput or kWeights.
  virtual void* allocate(int buffer, std::size_t bytes) = 0;
  /// Whether the plan's indices are wide enough for the kernel in this run. See `doubtful_index_ranges`.
  virtual bool can_index(int /*kernel*/) { return true; }
  virtual void launch(const step::Launch& launch) = 0;
  virtual void upload(const Tensor& tensor, void* to) = 0;
  /// Waits for the launches so far, raises their failure if there is one, and copies to the host.
  virtual void read_back(const void* from, void* to, std::size_t bytes) = 0;
  /// Within the arena, after the launches so far.
  virtual void copy(const void* from, void* to, std::size_t bytes) = 0;

  /// For a condition that the host does not know: true to be given both branches in turn, each closed by `end_branch`.
  virtual bool takes_both_branches(const step::If& /*branch*/) { return false; }
  virtual void end_branch() {}
};

/// The state of one run: the values of the shape program and the address of each buffer.
struct Frame {
  /// Make it after the back end has added its parameters to `plan.shapes`.
  explicit Frame(const Plan& plan);

  ShapeValues values;
  std::vector<void*> addresses;
};

/// What `inputs` make of one symbol.
std::int64_t value_of(const InputSymbol& symbol, const std::vector<Tensor>& inputs);

/// Sets the symbols that the inputs give. Those whose elements the plan needs (`InputSymbol::is_element`) must be
/// in host memory. Addresses are left to the back end.
[[nodiscard]] std::optional<Replan> bind_inputs(const Plan& plan, const std::vector<Tensor>& inputs, Frame& frame);

/// Takes `steps` in order: places buffers in the arena, makes the checks, and hands the rest to `machine`.
/// It stops at the first step that needs another plan.
[[nodiscard]] std::optional<Replan> walk(const Plan& plan, const std::vector<Step>& steps, Frame& frame,
                                         Machine& machine);

/// Why a dry walk stopped early, if it did. At most one of the two is set.
struct DryWalk {
  bool needs_data = false;
  std::optional<Replan> replan;
};

/// Takes the steps of a run for a machine that runs no kernels, up to the first step that needs a readback or the value
/// of a count. Afterwards `frame` can fetch no counts.
DryWalk dry_walk(const Plan& plan, Frame& frame, Machine& machine);

/// A last line for a message.
std::string describe_inputs(const Plan& plan, Frame& frame);

/// Throws the error for a failure that a kernel reported; `extent` is the value of `failure.extent`.
[[noreturn]] void raise(const Plan& plan, const Failure& failure, std::int64_t extent);

}  // namespace steppe
