#include "cuda/runtime/launcher.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>

#include "plan/index_range.h"

namespace steppe::cuda {

Launcher::Launcher(const LoadedPlan& loaded, Frame& frame, Stream& stream)
    : loaded_(loaded),
      frame_(frame),
      stream_(stream),
      failure_(pinned_memory(*loaded.gpu, (loaded.plan.graph->symbol_count + 1) * sizeof(std::int64_t))) {
  std::size_t bytes = 0;
  for (const LoadedPlan::LoadedKernel& kernel : loaded.kernels) {
    if (kernel.routine->is_indirect) bytes = std::max(bytes, kernel.routine->argument_bytes);
  }
  if (bytes > 0) arguments_ = device_memory(*loaded.gpu, bytes, "a kernel's arguments");
}

void Launcher::begin(std::vector<KernelCall>* record, Trace* trace) {
  record_ = record;
  only_records_ = false;
  trace_ = trace;
  follows_kernel_ = false;
  std::atomic_ref(*failure_word()).store(0, std::memory_order_release);
}

void Launcher::begin_recording(std::vector<KernelCall>& record, Trace* trace) {
  record_ = &record;
  trace_ = trace;
  only_records_ = true;
  choices_.clear();
  serialize_next_launch();
}

void Launcher::open_branches(int kernel) {
  launch({kernel});
  choices_.emplace_back(record_->size() - 1, 0);
  record_->back().branches = {0, 0};
  serialize_next_launch();
}

void Launcher::end_branch() {
  auto& [chooser, ended] = choices_.back();
  std::array<std::size_t, 2>& sizes = (*record_)[chooser].branches.value();
  sizes.at(ended) = record_->size() - chooser - 1 - sizes[0];
  if (++ended == 2) choices_.pop_back();
  serialize_next_launch();
}

void Launcher::launch(const step::Launch& step) {
  require_narrow(loaded_.kernels[step.kernel].index_ranges, frame_.values);
  must_wait_for_previous_ = must_wait_for_previous_ || !step.independent;
  call_.kernel = step.kernel;
  const bool is_indirect = loaded_.kernels[step.kernel].routine->is_indirect;
  if (is_indirect) serialize_next_launch();
  // Kernels fetch weights before they wait, so none that is still making weights may be overlapped.
  call_.programmatic_dependent_launch =
      loaded_.settings.programmatic_dependent_launch && follows_kernel_ && !loaded_.plan.kernels[step.kernel].is_setup;
  call_.control = {.failure = failure_word(),
                   .stamps = trace_ != nullptr ? trace_->stamps_for(step, frame_) : nullptr,
                   .failure_base = loaded_.kernels[step.kernel].failure_base,
                   .independent = call_.programmatic_dependent_launch && !must_wait_for_previous_ ? 1U : 0U,
                   .phase = step.phase,
                   .counts = counts()};
  if (!loaded_.prepare(frame_, call_)) return;
  if (is_indirect) upload_arguments();

  if (!only_records_) check_launch(stream_.launch(call_), call_);
  if (loaded_.settings.synchronizes_each_launch) check_launch(driver().cuStreamSynchronize(stream_.handle()), call_);
  follows_kernel_ = true;
  must_wait_for_previous_ = false;
  if (record_ != nullptr) record_->push_back(call_);
}

void Launcher::upload_arguments() {
  const std::vector<std::byte>& arguments = call_.launch.arguments;
  const CUdeviceptr address = device_pointer(arguments_.get());
  stream_.upload(arguments.data(), arguments_.get(), arguments.size());
  std::memcpy(call_.launch.parameter.data(), &address, sizeof address);
}

void Launcher::check_launch(CUresult result, const KernelCall& call) const {
  if (result == CUDA_SUCCESS) return;
  const Launch& launch = call.launch;
  check(result, fmt::format("run {}, variant {}, with grid {}, block {}, cluster {} and {} bytes of shared memory",
                            loaded_.describe_kernel(call.kernel), launch.variant, fmt::join(launch.grid, "x"),
                            fmt::join(launch.block, "x"), launch.cluster, launch.shared_bytes)
                    .c_str());
}

void Launcher::request_launch_thread() {
  // Waking a thread costs as much as preparing a few launches, and takes as long as making several.
  constexpr std::size_t kLeastLaunches = 32;
  if (!loaded_.settings.uses_launch_thread || loaded_.launches_per_run < kLeastLaunches) return;
  stream_.use_launch_thread([this](CUresult result, const KernelCall& call) { check_launch(result, call); });
}

void Launcher::raise_any_failure() {
  const std::uint32_t code = std::atomic_ref(*failure_word()).load(std::memory_order_acquire);
  if (code != 0) loaded_.raise_failure(code, frame_);
}

}  // namespace steppe::cuda
