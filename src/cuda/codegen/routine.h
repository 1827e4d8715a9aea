// What the code generators give the executor.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "plan/plan.h"
#include "plan/program.h"
#include "plan/walk.h"

namespace steppe::cuda {

/// The largest parameter of a kernel before CUDA 12.1.
constexpr int kSmallParameterBytes = 4096;

/// A translation unit for NVRTC. It includes files of `kernels/` by their bare names, and defines one `extern "C"`
/// kernel, whose only parameter is a struct. Equal texts are compiled once.
struct KernelSource {
  std::string entry;
  std::string text;
};

/// The first member of every kernel's parameter. It mirrors `Control` in `kernels/prelude.cuh`.
struct Control {
  /// Mapped host memory, zero before a run. A failing kernel stores `failure_base` plus the failure's index there.
  std::uint32_t* failure = nullptr;
  /// Null, or two words of device memory, which get the least start and the greatest end of the kernel's blocks, in
  /// nanoseconds. A block starts when the kernels that it waits for have ended.
  std::uint64_t* stamps = nullptr;
  std::uint32_t failure_base = 0;
  /// The kernel starts without waiting for the one before, and waits for it before it ends. See `step::Launch`.
  std::uint32_t independent = 0;
  /// What the next matrix kernel will read, which this one may fetch into L2. A multiple of 16 bytes.
  const void* next_weights = nullptr;
  std::uint32_t next_weight_bytes = 0;
  /// Of a kernel that takes several launches.
  int phase = 0;
  /// Mapped host memory, which gets a copy of each count, by symbol.
  std::int64_t* counts = nullptr;
  /// For the kernel that chooses a branch: the graph's handle.
  std::uint64_t condition = 0;
};

/// One launch, ready for the driver.
struct Launch {
  int variant = 0;  ///< In `Routine::sources`.
  std::array<unsigned, 3> grid{1, 1, 1};
  std::array<unsigned, 3> block{1, 1, 1};
  unsigned cluster = 1;  ///< Blocks in a cluster, along x.
  unsigned shared_bytes = 0;
  std::vector<std::byte> parameter;
  /// Of an indirect routine: what to put in GPU memory. Its address then goes at the start of `parameter`.
  std::vector<std::byte> arguments;
  /// More about the variant, if a trace file wants it. Writing it takes longer than the rest of a launch.
  std::string note;
  bool wants_note = false;
  /// Other runs are likely to be on the GPU. The routine may leave them room, but must give the same bits.
  bool shares_gpu = false;
};

/// How a GPU runs one kernel of a plan. On sm_90 and later every kernel may be chained to the one before it by
/// programmatic dependent launch, except the first after a copy or after the setup steps.
class Routine {
 public:
  virtual ~Routine() = default;

  /// Fills `launch` for the shapes and addresses in `frame`, or returns false when there is nothing to do. It depends
  /// on nothing else, and several threads may call it at once.
  virtual bool prepare(Frame& frame, const Control& control, Launch& launch) const = 0;

  /// Every variant that `prepare` may choose.
  std::vector<KernelSource> sources;
  /// Every buffer that the kernel touches, and the failures that it may report.
  Signature signature;
  /// `prepare` needs the value of a count, and not just its bound.
  bool needs_counts = false;
  /// No less than the size of the kernel's arguments.
  std::size_t argument_bytes = 0;
  /// The driver takes no parameter of that size, so the kernel reads them from GPU memory.
  bool is_indirect = false;
  /// Such as "conv", "matmul", "attention", "row", "element" or "sort".
  std::string kind;
  /// Which implementation serves it, in a few words.
  std::string detail;
};

/// One routine for each of the plan's kernels. Adds their parameters to `plan.shapes`. Needs no driver.
std::vector<std::unique_ptr<Routine>> make_routines(Plan& plan);

}  // namespace steppe::cuda
