#include "cpu/executable.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <list>
#include <mutex>
#include <optional>
#include <utility>

#include "base/fail.h"
#include "base/system.h"
#include "cpu/arena.h"
#include "cpu/routine.h"
#include "plan/run.h"
#include "plan/run_log.h"

namespace steppe::cpu {
namespace {

using Routines = std::vector<std::unique_ptr<Routine>>;

/// The memory of one run at a time.
struct Workspace {
  Arena arena;
  Scratch scratch;
  std::size_t counted_bytes = 0;
};

/// OpenMP's threads do not survive a fork, and a child that asks for them waits for ever.
int usable_threads(int wanted) {
  if (wanted == 1) return 1;
  static const int first_process = process_id();
  return process_id() == first_process ? wanted : 1;
}

std::unique_ptr<Routine> make_routine(Plan& plan, const Kernel& kernel) {
  switch (kernel.kind) {
    case Kernel::Kind::kRow:
      return make_reduce_routine(plan, kernel);
    case Kernel::Kind::kAnchor:
      return make_matrix_routine(plan, kernel);
    case Kernel::Kind::kSpecial:
      return make_special_routine(plan, kernel);
    case Kernel::Kind::kElement:
      break;
  }
  return make_element_routine(plan, kernel);
}

class HostMachine final : public Machine {
 public:
  HostMachine(const RunState& state, const Routines& routines, Arena& arena,
              const std::vector<Destination>& destinations)
      : state_(state), routines_(routines), arena_(arena), destinations_(destinations), tensors_(destinations.size()) {}

  void* arena(std::size_t offset, std::size_t end) override { return arena_.block(offset, end); }

  void* allocate(int buffer, std::size_t bytes) override {
    const Buffer& wanted = state_.plan.buffers[buffer];
    if (wanted.home == Buffer::Home::kWeights) {
      return tensors_.emplace_back(DType::kUint8, std::vector{static_cast<std::int64_t>(bytes)}).data();
    }
    const Destination& destination = destinations_[wanted.index];
    const std::vector<Slot>& extents = state_.plan.output_shapes[wanted.index];
    if (!std::ranges::all_of(extents, [&](Slot extent) { return state_.frame.values.is_settled(extent); })) {
      uncounted_.push_back(buffer);
      return (tensors_[wanted.index] = Tensor(DType::kUint8, {static_cast<std::int64_t>(bytes)})).data();
    }
    const std::vector<std::int64_t> shape = state_.frame.values.all(state_.plan.output_shapes[wanted.index]);
    require_fit(destination, wanted.dtype, shape);
    tensors_[wanted.index] = destination.into ? *destination.into : Tensor(wanted.dtype, shape);
    return tensors_[wanted.index].data();
  }

  void launch(const step::Launch& launch) override {
    RunLog* log = RunLog::current();
    const std::int64_t start = log != nullptr ? RunLog::now() : 0;
    routines_[launch.kernel]->run(state_);
    if (log == nullptr) return;
    log->launches.push_back({launch.kernel, log->note_symbols(state_.frame.values.symbols()), start, RunLog::now()});
  }

  void upload(const Tensor& tensor, void* to) override { read_back(tensor.data(), to, tensor.bytes()); }

  void read_back(const void* from, void* to, std::size_t bytes) override {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }

  void copy(const void* from, void* to, std::size_t bytes) override { read_back(from, to, bytes); }

  /// What was allocated: the outputs of a run, or the weights of the setup.
  std::vector<Tensor> take_tensors() {
    for (const int buffer : std::exchange(uncounted_, {})) {
      const Buffer& output = state_.plan.buffers[buffer];
      const Tensor bounded = tensors_[output.index];
      const std::size_t bytes = state_.frame.values[output.bytes];
      read_back(bounded.data(), allocate(buffer, bytes), bytes);
    }
    return std::move(tensors_);
  }

 private:
  RunState state_;
  const Routines& routines_;
  Arena& arena_;
  const std::vector<Destination>& destinations_;
  std::vector<Tensor> tensors_;
  /// The outputs that got memory before their own count was known.
  std::vector<int> uncounted_;
};

class HostExecutable final : public Executable {
 public:
  HostExecutable(Plan plan, int threads) : plan_(std::move(plan)), threads_(threads) {
    for (const Kernel& kernel : plan_.kernels) routines_.push_back(make_routine(plan_, kernel));
  }

  /// Runs the setup steps, which fill the weights.
  std::optional<Replan> set_up() {
    Frame frame(plan_);
    Workspace workspace;
    const std::vector<Destination> no_outputs;
    HostMachine machine = machine_for(frame, workspace, no_outputs);
    if (const std::optional<Replan> replan = walk(plan_, plan_.setup, frame, machine)) return replan;
    weights_ = machine.take_tensors();
    for (std::size_t i = 0; i < plan_.buffers.size(); ++i) {
      weight_addresses_.push_back(plan_.buffers[i].home == Buffer::Home::kWeights ? frame.addresses[i] : nullptr);
    }
    for (std::size_t i = 0; i < routines_.size(); ++i) {
      if (plan_.kernels[i].is_setup) routines_[i].reset();
    }
    return std::nullopt;
  }

  const Plan& plan() const override { return plan_; }

  OrReplan<std::vector<Tensor>> run(const std::vector<Tensor>& inputs,
                                    const std::vector<Destination>& outputs) override {
    HostRun host_run(*this, inputs, outputs);
    return run_to_end(host_run);
  }

  void release_idle_memory() override {
    const std::lock_guard lock(mutex_);
    for (const Workspace& workspace : idle_) workspace_bytes_ -= workspace.counted_bytes;
    idle_.clear();
  }

  void count(SessionStats& stats) const override {
    for (const Tensor& weight : weights_) stats.weight_bytes += static_cast<std::int64_t>(weight.bytes());
    for (const auto& routine : routines_) {
      if (routine) stats.weight_bytes += static_cast<std::int64_t>(routine->weight_bytes());
    }
    stats.arena_bytes += static_cast<std::int64_t>(workspace_bytes_);
  }

 private:
  /// An idle workspace, or a new one, for as long as a run lasts.
  class Lease {
   public:
    explicit Lease(HostExecutable& owner) : owner_(owner) {
      const std::lock_guard lock(owner_.mutex_);
      if (owner_.idle_.empty()) owner_.idle_.emplace_back();
      held_.splice(held_.begin(), owner_.idle_, owner_.idle_.begin());
    }
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease() {
      workspace().arena.trim();
      const std::size_t bytes = workspace().arena.size() + workspace().scratch.size();
      owner_.workspace_bytes_ += bytes - std::exchange(workspace().counted_bytes, bytes);
      const std::lock_guard lock(owner_.mutex_);
      owner_.idle_.splice(owner_.idle_.begin(), held_);
    }

    Workspace& workspace() { return held_.front(); }

   private:
    HostExecutable& owner_;
    std::list<Workspace> held_;
  };

  /// `inputs` and `outputs` outlive it.
  class HostRun final : public Run {
   public:
    HostRun(HostExecutable& owner, const std::vector<Tensor>& inputs, const std::vector<Destination>& outputs)
        : owner_(owner),
          inputs_(inputs),
          frame_(owner.plan_),
          lease_(owner),
          machine_(owner.machine_for(frame_, lease_.workspace(), outputs)) {}

    std::optional<Replan> prepare() override {
      const Plan& plan = owner_.plan_;
      frame_.addresses = owner_.weight_addresses_;
      if (const std::optional<Replan> replan = bind_inputs(plan, inputs_, frame_)) return replan;
      for (std::size_t i = 0; i < inputs_.size(); ++i) frame_.addresses[plan.input_buffers[i]] = inputs_[i].data();
      if (RunLog* log = RunLog::current()) {
        log->begin(plan, [&plan](int kernel) {
          return RunLog::KernelName{kind_of(plan.kernels[kernel]), "on the CPU"};
        });
      }
      return std::nullopt;
    }

    std::optional<Replan> enqueue() override {
      RunLog::note(Activity::kLaunching);
      return walk(owner_.plan_, owner_.plan_.steps, frame_, machine_);
    }

    std::vector<Tensor> finish() override {
      std::vector<Tensor> results = machine_.take_tensors();
      RunLog::note(Activity::kFinishing);
      return results;
    }

   private:
    HostExecutable& owner_;
    const std::vector<Tensor>& inputs_;
    Frame frame_;
    Lease lease_;
    HostMachine machine_;
  };

  HostMachine machine_for(Frame& frame, Workspace& workspace, const std::vector<Destination>& outputs) const {
    return {{plan_, frame, workspace.scratch, usable_threads(threads_)}, routines_, workspace.arena, outputs};
  }

  Plan plan_;
  int threads_;
  Routines routines_;
  std::vector<Tensor> weights_;
  std::vector<void*> weight_addresses_;

  std::mutex mutex_;
  std::list<Workspace> idle_;
  std::atomic<std::size_t> workspace_bytes_ = 0;
};

}  // namespace

const char* kind_of(const Kernel& kernel) {
  if (kernel.kind == Kernel::Kind::kElement) return "element";
  return kernel.kind == Kernel::Kind::kRow ? "row" : kernel.head->traits().name.data();
}

OrReplan<std::unique_ptr<Executable>> make_executable(Plan plan, int threads) {
  auto executable = std::make_unique<HostExecutable>(std::move(plan), threads);
  if (const std::optional<Replan> replan = executable->set_up()) return *replan;
  return executable;
}

}  // namespace steppe::cpu
