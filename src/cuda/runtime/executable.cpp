// A plan on a GPU: its kernels, its weights and its execution contexts.
#include <atomic>
#include <optional>
#include <utility>

#include "base/fail.h"
#include "base/interrupt.h"
#include "cuda/backend.h"
#include "cuda/card.h"
#include "cuda/runtime/background.h"
#include "cuda/runtime/capturer.h"
#include "cuda/runtime/gpu_run.h"
#include "cuda/runtime/weights.h"

namespace steppe::cuda {
namespace {

class GpuExecutable final : public Executable {
 public:
  GpuExecutable(Plan plan, int device, const SessionOptions& options, std::shared_ptr<Budget> budget)
      : budget_(std::move(budget)),
        shared_plan_(std::make_shared<LoadedPlan>(std::move(plan), device, options.cache_dir)),
        loaded_(*shared_plan_),
        contexts_(loaded_, *budget_) {}

  ~GpuExecutable() override {
    const UsingGpu scope(*loaded_.gpu);
    contexts_.wait_for_queued_runs();
    release_idle_memory();
  }

  /// Runs the setup steps, which fill the weights. After a failure or a `Replan`, destruction waits for their kernels.
  std::optional<Replan> set_up(WeightRegistry& registry) {
    const UsingGpu scope(*loaded_.gpu);
    weights_ = std::make_shared<Weights>(*loaded_.gpu, loaded_.plan, *budget_);
    const ContextPool::Lease lease(contexts_);
    ExecutionContext& context = lease.context();
    Launcher launcher(context, context.frame, {}, [&](int buffer, std::size_t bytes) {
      expect(loaded_.plan.buffers[buffer].home == Buffer::Home::kWeights, "the setup makes no outputs");
      void* address = weights_->allocate(bytes);
      if (loaded_.settings.poisons_memory) context.stream.poison(address, bytes);
      return address;
    });
    context.clear_failure();
    if (const std::optional<Replan> replan = walk(loaded_.plan, loaded_.plan.setup, context.frame, launcher))
      return replan;
    context.synchronize();
    context.arena.release();
    weights_->deduplicate(registry, context.stream, context.frame.addresses);
    contexts_.start_from(context.frame);
    capturer_.emplace(loaded_, contexts_.initial_frame(), budget_, weights_);
    loaded_.forget_constants();
    return std::nullopt;
  }

  const Plan& plan() const override { return loaded_.plan; }

  OrReplan<std::vector<Tensor>> run(const std::vector<Tensor>& inputs,
                                    const std::vector<Destination>& outputs) override {
    const UsingGpu scope(*loaded_.gpu);
    GpuRun gpu_run(contexts_, inputs, outputs);
    return run_to_end(gpu_run);
  }

  OrReplan<EnqueuedRun> enqueue(const std::vector<Tensor>& inputs, const std::vector<Destination>& outputs,
                                const Submission& submission) override {
    const UsingGpu scope(*loaded_.gpu);
    auto* const stream = static_cast<CUstream>(submission.stream);
    if (is_capturing(stream)) return capturer_->capture(inputs, outputs, submission);
    GpuRun gpu_run(contexts_, inputs, outputs, identify(*loaded_.gpu, stream));
    if (const std::optional<Replan> replan = gpu_run.prepare()) return *replan;
    if (const std::optional<Replan> replan = gpu_run.enqueue()) return *replan;
    return gpu_run.leave_queued(submission);
  }

  void release_idle_memory() override {
    const UsingGpu scope(*loaded_.gpu);
    contexts_.release_idle();
    PendingWork::on(loaded_.gpu->index).drop_ended_runs();
    per_gpu<TensorPools>(*loaded_.gpu).trim();
  }

  void count(SessionStats& stats) const override {
    stats.kernels_compiled += loaded_.kernels_compiled;
    stats.kernels_from_cache += loaded_.kernels_from_cache;
    stats.weight_bytes += static_cast<std::int64_t>(weights_->bytes());
    contexts_.count(stats);
  }

 private:
  std::shared_ptr<Budget> budget_;
  /// A run's handle may keep it, to name the node that failed.
  std::shared_ptr<LoadedPlan> shared_plan_;
  LoadedPlan& loaded_;
  std::shared_ptr<Weights> weights_;
  ContextPool contexts_;
  std::optional<Capturer> capturer_;
};

}  // namespace

PlanLoader make_loader(int device, const SessionOptions& options) {
  return [device, options, budget = std::make_shared<Budget>(options.gpu_mem_limit),
          registry = std::make_shared<WeightRegistry>()](Plan plan) -> OrReplan<std::unique_ptr<Executable>> {
    auto executable = std::make_unique<GpuExecutable>(std::move(plan), device, options, budget);
    if (const std::optional<Replan> replan = executable->set_up(*registry)) return *replan;
    return executable;
  };
}

void wait_for_graphs() {
  const auto is_done = std::make_shared<std::atomic<bool>>(false);
  run_in_background([is_done] { *is_done = true; });
  sleep_until([&] { return is_done->load(); });
}

KernelListing list_kernels(Plan& plan, bool compile, const std::filesystem::path& cache_dir) {
  const std::vector<std::unique_ptr<Routine>> routines = make_routines(plan);
  const std::vector<const KernelSource*> sources = distinct_sources(routines);
  if (compile) KernelCache(card_of(plan.target).compute_capability, cache_dir).fetch(sources);
  KernelListing listing;
  listing.compilations = static_cast<std::int64_t>(sources.size());
  for (const auto& routine : routines)
    listing.kernels.push_back({routine->kind, routine->detail, routine->needs_counts, routine->is_indirect});
  return listing;
}

}  // namespace steppe::cuda
