#include "cuda/runtime/launcher.h"

#include <fmt/format.h>

#include <cstring>
#include <utility>

#include "plan/index_range.h"

namespace steppe::cuda {
namespace {

void check_launch(const LoadedPlan& loaded, CUresult result, const KernelCall& call) {
  if (result == CUDA_SUCCESS) return;
  const Launch& launch = call.launch;
  check(result, fmt::format("run {}, variant {}, with grid {}, block {}, cluster {} and {} bytes of shared memory",
                            loaded.describe_kernel(call.kernel), launch.variant, fmt::join(launch.grid, "x"),
                            fmt::join(launch.block, "x"), launch.cluster, launch.shared_bytes)
                    .c_str());
}

}  // namespace

Launcher::Launcher(ExecutionContext& context, Frame& frame, const LaunchOptions& options, Allocator allocator)
    : context_(context), loaded_(context.loaded), frame_(frame), options_(options), allocator_(std::move(allocator)) {
  call_.shares_gpu = options.shares_gpu;
}

bool Launcher::can_index(int kernel) { return fit_narrow_indices(loaded_.kernels[kernel].index_ranges, frame_.values); }

void Launcher::launch(const step::Launch& step) {
  must_wait_for_previous_ = must_wait_for_previous_ || !step.independent;
  call_.kernel = step.kernel;
  const bool is_indirect = loaded_.kernels[step.kernel].routine->is_indirect;
  if (is_indirect) serialize_next_launch();
  // Kernels fetch weights before they wait, so none that is still making weights may be overlapped.
  call_.programmatic_dependent_launch =
      loaded_.settings.programmatic_dependent_launch && follows_kernel_ && !loaded_.plan.kernels[step.kernel].is_setup;
  call_.control = {.failure = context_.failure_word(),
                   .stamps = options_.trace != nullptr ? options_.trace->stamps_for(step, frame_) : nullptr,
                   .failure_base = loaded_.kernels[step.kernel].failure_base,
                   .independent = call_.programmatic_dependent_launch && !must_wait_for_previous_,
                   .phase = step.phase,
                   .counts = context_.counts()};
  if (!loaded_.prepare(frame_, call_)) return;
  if (is_indirect) upload_arguments();

  submit_call(call_);
  follows_kernel_ = true;
  must_wait_for_previous_ = false;
  if (options_.record != nullptr) options_.record->push_back(call_);
}

void Launcher::submit_call(KernelCall& call) {
  check_launch(loaded_, context_.stream.launch(call), call);
  if (loaded_.settings.synchronizes_each_launch)
    check_launch(loaded_, driver().cuStreamSynchronize(context_.stream.handle()), call);
}

void Launcher::upload_arguments() {
  const std::vector<std::byte>& arguments = call_.launch.arguments;
  void* room = room_for_arguments(arguments.size());
  const CUdeviceptr address = device_pointer(room);
  context_.stream.upload(arguments.data(), room, arguments.size());
  std::memcpy(call_.launch.parameter.data(), &address, sizeof address);
}

void Launcher::upload(const Tensor& tensor, void* to) {
  context_.stream.upload(tensor.data(), to, tensor.bytes());
  serialize_next_launch();
}

void Launcher::read_back(const void* from, void* to, std::size_t bytes) {
  context_.stream.download(from, to, bytes);
  context_.synchronize();
  serialize_next_launch();
}

void Launcher::copy(const void* from, void* to, std::size_t bytes) {
  context_.stream.copy(from, to, bytes);
  serialize_next_launch();
}

void request_launch_thread(ExecutionContext& context) {
  // Waking a thread costs as much as preparing a few launches, and takes as long as making several.
  constexpr std::size_t kLeastLaunches = 32;
  const LoadedPlan& loaded = context.loaded;
  if (!loaded.settings.uses_launch_thread || loaded.launches_per_run < kLeastLaunches) return;
  context.stream.use_launch_thread(
      [&loaded](CUresult result, const KernelCall& call) { check_launch(loaded, result, call); });
}

}  // namespace steppe::cuda
