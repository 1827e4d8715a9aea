// A plan on a GPU, with an execution context for each caller that runs it at the same time.
#include <list>
#include <mutex>

#include "cuda/backend.h"
#include "cuda/runtime/execution_context.h"

namespace steppe::cuda {
namespace {

/// The host reads the small inputs whose values decide shapes. Returns nothing if none of those is on the GPU.
std::vector<Tensor> with_shapes_on_host(const Plan& plan, const std::vector<Tensor>& inputs) {
  std::vector<Tensor> fetched;
  for (const InputSymbol& symbol : plan.graph->input_symbols) {
    if (!symbol.is_element || !inputs[symbol.input].device().is_cuda()) continue;
    if (fetched.empty()) fetched = inputs;
    if (Tensor& input = fetched[symbol.input]; input.device().is_cuda()) input = copy_to(input, Device::cpu());
  }
  return fetched;
}

class GpuExecutable final : public Executable {
 public:
  GpuExecutable(Plan plan, int device, const SessionOptions& options, std::shared_ptr<Budget> budget)
      : budget_(std::move(budget)), loaded_(std::move(plan), device, options.cache_dir) {
    const UsingGpu scope(*loaded_.gpu);
    weights_.emplace(*loaded_.gpu, loaded_.plan, *budget_);
    Seat& first = seats_.emplace_back(loaded_, Frame(loaded_.plan), *budget_);
    frame_.emplace(first.context.set_up(*weights_));
    idle_.push_back(&first);
    loaded_.forget_constants();
  }

  ~GpuExecutable() override {
    const UsingGpu scope(*loaded_.gpu);
    seats_.clear();
    PendingWork::on(loaded_.gpu->index).drop_ended_runs();
    TensorPools& pools = per_gpu<TensorPools>(*loaded_.gpu);
    pools.device.trim();
    pools.pinned.trim();
  }

  const Plan& plan() const override { return loaded_.plan; }

  std::vector<Tensor> run(const std::vector<Tensor>& inputs, const std::vector<Destination>& outputs) override {
    const UsingGpu scope(*loaded_.gpu);
    const auto leave = [this](Seat* seat) {
      const std::lock_guard lock(mutex_);
      seat->stats = seat->context.stats();
      idle_.push_back(seat);
    };
    const std::unique_ptr<Seat, decltype(leave)> seat(take_seat(), leave);
    const std::vector<Tensor> fetched = with_shapes_on_host(loaded_.plan, inputs);
    return seat->context.run(fetched.empty() ? inputs : fetched, outputs);
  }

  void release_idle_memory() override {
    const UsingGpu scope(*loaded_.gpu);
    const std::lock_guard lock(mutex_);
    for (const Seat* seat : idle_) {
      past_.direct_runs += seat->stats.direct_runs;
      past_.graph_runs += seat->stats.graph_runs;
      seats_.remove_if([seat](const Seat& other) { return &other == seat; });
    }
    idle_.clear();
  }

  void count(SessionStats& stats) const override {
    stats.kernels_compiled += loaded_.kernels_compiled;
    stats.kernels_from_cache += loaded_.kernels_from_cache;
    stats.weight_bytes += static_cast<std::int64_t>(weights_->bytes());
    const std::lock_guard lock(mutex_);
    stats.direct_runs += past_.direct_runs;
    stats.graph_runs += past_.graph_runs;
    for (const Seat& seat : seats_) {
      stats.direct_runs += seat.stats.direct_runs;
      stats.graph_runs += seat.stats.graph_runs;
      stats.graphs_held += seat.stats.graphs_held;
      stats.arena_bytes += seat.stats.arena_bytes;
    }
  }

 private:
  struct Seat {
    Seat(const LoadedPlan& loaded, Frame frame, Budget& budget) : context(loaded, std::move(frame), budget) {}

    ExecutionContext context;
    SessionStats stats;  ///< As of its last run, so that they can be read during the next.
  };

  /// The one that was used last, whose memory and graphs are the likeliest to serve, or else a new one.
  Seat* take_seat() {
    const std::lock_guard lock(mutex_);
    if (idle_.empty()) {
      idle_.reserve(seats_.size() + 1);
      return &seats_.emplace_back(loaded_, *frame_, *budget_);
    }
    Seat* seat = idle_.back();
    idle_.pop_back();
    return seat;
  }

  std::shared_ptr<Budget> budget_;
  LoadedPlan loaded_;
  std::optional<Weights> weights_;
  std::optional<Frame> frame_;  ///< As the setup left it.
  mutable std::mutex mutex_;
  std::list<Seat> seats_;
  std::vector<Seat*> idle_;
  SessionStats past_;  ///< Of the seats that were released.
};

}  // namespace

std::unique_ptr<Executable> make_executable(Plan plan, int device, const SessionOptions& options,
                                            std::shared_ptr<Budget> budget) {
  return std::make_unique<GpuExecutable>(std::move(plan), device, options, std::move(budget));
}

KernelListing list_kernels(Plan& plan, bool compile, const std::filesystem::path& cache_dir) {
  const std::vector<std::unique_ptr<Routine>> routines = make_routines(plan);
  const std::vector<const KernelSource*> sources = distinct_sources(routines);
  if (compile) KernelCache(plan.target.compute_capability, cache_dir).fetch(sources);
  KernelListing listing;
  listing.compilations = static_cast<std::int64_t>(sources.size());
  for (const auto& routine : routines)
    listing.kernels.push_back({routine->kind, routine->detail, routine->needs_counts, routine->is_indirect});
  return listing;
}

}  // namespace steppe::cuda
