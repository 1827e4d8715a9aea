#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cuda/jit/modules.h"
#include "cuda/runtime/kernel_call.h"

namespace steppe::cuda {

/// The switches that bear on a run, as they stood when the session was made.
struct RunSettings {
  bool programmatic_dependent_launch = false;
  bool uses_graphs = false;
  /// A readback or a loop keeps every run from being one graph.
  bool runs_in_pieces = false;
  bool uses_launch_thread = false;
  bool synchronizes_each_launch = false;
  bool poisons_memory = false;
  bool forces_tile = false;
  /// Whether `Launch::prefers_l1` counts.
  bool sets_carveouts = false;
  /// Whether runs leave shared memory for concurrent runs, unless `ConcurrencyTracker` is to decide.
  std::optional<bool> shares_gpu;
  std::filesystem::path trace_file;
  std::filesystem::path cache_dir;
};

/// A plan with its kernels on a GPU: what all its execution contexts share, and none changes.
class LoadedPlan : public std::enable_shared_from_this<LoadedPlan> {
 public:
  struct LoadedKernel {
    std::unique_ptr<Routine> routine;
    std::vector<CUfunction> variants;
    std::uint32_t failure_base = 0;
    std::vector<Slot> failure_extents;
    /// See `doubtful_index_ranges`.
    std::vector<Slot> index_ranges;
    /// The buffer of the next packed weight that a run reads, or -1.
    int next_weights = -1;
    /// See `Control`.
    bool triggers_early = false;
    bool runs_backward = false;
    std::vector<Slot> root_shape;  ///< Only for a trace.
  };

  LoadedPlan(Plan made, int device, const std::filesystem::path& cache_dir);

  /// Fills in `call.launch` and `call.function` from the rest of `call`, or returns false if there is nothing to do.
  bool prepare(Frame& frame, KernelCall& call) const;
  /// Throws the error that a kernel reported with `code`.
  [[noreturn]] void raise_failure(std::uint32_t code, Frame& frame) const;
  /// The kernel's number, kind and first ONNX node, for messages.
  std::string describe_kernel(int kernel) const;
  /// Lets go of the host's copies of the weights, once the setup steps have run.
  void forget_constants();

  Plan plan;
  const Gpu* gpu = nullptr;
  RunSettings settings;
  std::shared_ptr<const Modules> modules;
  std::vector<LoadedKernel> kernels;
  /// For each input, whether the GPU reads it. The host alone reads one that only gives shapes.
  std::vector<bool> input_is_read;
  /// For each output, the input that it may be computed over, as a cache is updated in place.
  std::vector<std::optional<int>> overwritable_inputs;
  /// The buffers of the outputs, in the order in which a run allocates them.
  std::vector<int> output_order;
  std::size_t launches_per_run = 0;
  /// An If depends on what the GPU computes.
  bool has_device_conditions = false;
  /// Some kernel may report a failure.
  bool can_fail = false;
  /// The symbols of the counts that kernels find.
  std::vector<int> counts;
  std::int64_t kernels_compiled = 0;
  std::int64_t kernels_from_cache = 0;

 private:
  void load_kernels(int device, const std::filesystem::path& cache_dir);
  void analyze_steps();
  void link_launches();
};

}  // namespace steppe::cuda
