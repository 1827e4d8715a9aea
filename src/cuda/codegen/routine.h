// What the code generators give the executor.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "cuda/kernels/launch.cuh"
#include "plan/plan.h"
#include "plan/program.h"
#include "plan/walk.h"

namespace steppe::cuda {

/// A translation unit for NVRTC. It includes files of `kernels/` by their bare names, and defines one `extern "C"`
/// kernel, whose only parameter is a struct. Equal texts are compiled once.
struct KernelSource {
  std::string entry;
  std::string text;
  /// Roughly what it adds to a compilation. It decides only which kernels are compiled together, and in what order.
  int compile_ms = 0;
};

/// One launch, ready for the driver.
struct Launch {
  int variant = 0;  ///< In `Routine::sources`.
  std::array<unsigned, 3> grid{1, 1, 1};
  std::array<unsigned, 3> block{1, 1, 1};
  unsigned cluster = 1;  ///< Blocks in a cluster, along x.
  unsigned shared_bytes = 0;
  /// The kernel gains more from a large L1 cache than from overlapping with its neighbours, which need shared memory.
  bool prefers_l1 = false;
  std::vector<std::byte> parameter;
  /// Of an indirect routine: what to put in GPU memory. Its address then goes at the start of `parameter`.
  std::vector<std::byte> arguments;
  /// More about the variant, if a trace file wants it. Writing it takes longer than the rest of a launch.
  std::string note;
  bool wants_note = false;
  /// Other runs are likely to be on the GPU. The routine may leave them room, but must give the same bits.
  bool shares_gpu = false;
};

/// How a GPU runs one kernel of a plan. Where the chip has programmatic dependent launch, every kernel may start before
/// the one ahead of it has ended, except the first after a copy or after the setup steps.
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
  /// The buffer of packed weights that the routine before it may fetch into L2, or -1. See `Control::next_weights`.
  int packed_weights = -1;
  /// The buffer of its main input, if it obeys `Control::runs_backward`. It then starts at the end of that input which
  /// was written last, and may still be in L2.
  int reversible_input = -1;
  /// Whether to use `Control::triggers_early`. After a transformer's products and attention, that lost time on an H200.
  bool triggers_early = true;
  /// An input's buffer and an output's, for each cache that it updates in place if those two have one address.
  std::vector<std::pair<int, int>> in_place_buffers;
  /// Such as "conv", "matmul", "attention", "row", "element" or "sort".
  std::string kind;
  /// Which implementation serves it, in a few words.
  std::string detail;
};

/// One routine for each of the plan's kernels. Adds their parameters to `plan.shapes`. Needs no driver.
std::vector<std::unique_ptr<Routine>> make_routines(Plan& plan);

}  // namespace steppe::cuda
