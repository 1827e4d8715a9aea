// What the rest of Steppe asks of the CUDA back end.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <future>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "plan/executable.h"
#include "steppe/device.h"

namespace steppe::cuda {

/// The driver, NVRTC and GPUs of this machine. Looks once, makes no CUDA context, and never throws.
const SystemInfo& system_info();

/// Fails, saying why, unless Steppe can run on this GPU.
void require_usable(int device);

/// Whether this process was forked from one that had started the driver. It can then make no call to it.
bool is_forked();
/// Fails, saying what to do, if so.
void require_not_forked();

/// Starts to make the GPU's context, which takes about as long as the rest of a warm load. The result waits for that
/// when it is destroyed. Any failure comes up again when the GPU is used.
std::future<void> open_ahead(int device);

/// The target for a GPU of this machine, with 32-bit indices.
Target target_of_device(int device, Precision precision);
/// The target for a typical GPU with a chip such as "sm_90", with 32-bit indices. Needs no driver.
Target target_of_chip(std::string_view chip, Precision precision);
/// Gives the target of a GPU what `steppe calibrate` has stored for it in that cache, or in the default one. A file
/// that is damaged or is another card's gets a warning, once in a process.
void use_calibration(Target& target, int device, const std::filesystem::path& cache_dir);

/// An uninitialised tensor on a GPU.
Tensor allocate(DType dtype, std::vector<std::int64_t> shape, int device);
/// Copies between tensors of equal size, at least one of them on a GPU, and waits for the copy.
void copy(const Tensor& from, const Tensor& to);

using PlanLoader = std::function<OrReplan<std::unique_ptr<Executable>>(Plan)>;
/// For one session, whose plans share weights and a memory limit. It takes one plan at a time: compiles its kernels,
/// loads them on `device` and runs the setup steps.
PlanLoader make_loader(int device, const SessionOptions& options);

/// Returns when the CUDA graphs that runs have recorded so far are built.
void wait_for_graphs();

struct KernelListing {
  struct Entry {
    std::string kind;           ///< "conv", "matmul", "attention", "row" or "element".
    std::string detail;         ///< Which implementation serves it, in a few words.
    bool needs_counts = false;  ///< The host waits for the counts before it launches this.
    bool is_indirect = false;   ///< See `Routine::is_indirect`.
  };
  std::vector<Entry> kernels;     ///< One for each of `Plan::kernels`.
  std::int64_t compilations = 0;  ///< Distinct sources.
};

/// Generates the plan's kernels, which adds to `plan.shapes`. With `compile`, also passes them through NVRTC and the
/// kernel cache in `cache_dir`, or the default one if that is empty. Needs no driver.
KernelListing list_kernels(Plan& plan, bool compile, const std::filesystem::path& cache_dir = {});

}  // namespace steppe::cuda
