#include "steppe/session.h"

#include <tuple>

#include "base/fail.h"
#include "base/system.h"
#include "cpu/executable.h"
#include "cuda/backend.h"
#include "session/interface.h"
#include "session/plan_cache.h"
#include "session/warm_up_inputs.h"
#include "steppe/device.h"

namespace steppe {
namespace {

constexpr int kMostThreads = 4096;

struct DeviceChoice {
  Device device;
  std::string reason;
};

DeviceChoice choose_device(const std::optional<Device>& asked) {
  if (asked) {
    if (asked->is_cuda()) cuda::require_usable(asked->index);
    return {asked->is_cuda() ? *asked : Device::cpu(), "it was asked for"};
  }
  if (const std::optional<int> gpu = first_usable_gpu()) return {Device::cuda(*gpu), "it is the first usable GPU"};
  return {Device::cpu(), "no GPU is usable: " + system_info().problem};
}

Target target_for(Device device, const SessionOptions& options) {
  Target target = device.is_cuda() ? cuda::target_of_device(device.index, options.precision) : Target{};
  target.keep_fp32 = options.keep_fp32;
  if (device.is_cuda()) cuda::use_calibration(target, device.index, options.cache_dir);
  return target;
}

PlanCache::Loader loader_for(Device device, const SessionOptions& options) {
  if (options.threads < 0 || options.threads > kMostThreads) {
    fail(ErrorKind::kInvalidArgument, "the number of threads is {}, but must be from 0 to {}", options.threads,
         kMostThreads);
  }
  if (device.is_cuda()) return cuda::make_loader(device.index, options);
  const int threads = options.threads > 0 ? options.threads : core_count();
  return [threads](Plan plan) { return cpu::make_executable(std::move(plan), threads); };
}

}  // namespace

class Session::State {
 public:
  State(Model loaded, const SessionOptions& options)
      : model(std::move(loaded)),
        choice(choose_device(options.device)),
        opening(choice.device.is_cuda() ? cuda::open_ahead(choice.device.index) : std::future<void>()),
        target(target_for(choice.device, options)),
        interface(model, choice.device),
        plans(model.parsed(), target, loader_for(choice.device, options)) {}

  const Model model;
  const DeviceChoice choice;
  const std::future<void> opening;
  const Target target;
  const Interface interface;
  PlanCache plans;
};

Session::Session(Model model, const SessionOptions& options)
    : state_(std::make_unique<State>(std::move(model), options)) {}
Session::Session(Session&&) noexcept = default;

Session& Session::operator=(Session&& other) noexcept {
  Session taken(std::move(other));
  state_.swap(taken.state_);
  return *this;
}

Session::~Session() {
  // The GPU's handles are the parent's, and the threads that might hold their locks are gone.
  if (state_ && device().is_cuda() && cuda::is_forked()) std::ignore = state_.release();
}

const ModelInfo& Session::info() const { return state_->model.info(); }
Device Session::device() const { return state_->choice.device; }
const std::string& Session::device_reason() const { return state_->choice.reason; }
Precision Session::precision() const { return state_->target.asked_precision(); }
SessionStats Session::stats() const { return state_->plans.stats(); }

std::vector<Tensor> Session::run(const std::vector<NamedTensor>& inputs) const {
  if (device().is_cuda()) cuda::require_not_forked();
  Feed feed = state_->interface.arrange(inputs);
  return state_->plans.run(feed.assumptions, std::move(feed.tensors), state_->interface.all_to_host());
}

std::vector<Tensor> Session::run(const std::vector<NamedTensor>& inputs,
                                 const std::vector<OutputRequest>& outputs) const {
  if (device().is_cuda()) cuda::require_not_forked();
  Feed feed = state_->interface.arrange(inputs);
  const Routes routes = state_->interface.route(outputs, feed);
  return deliver(outputs, routes, state_->plans.run(feed.assumptions, std::move(feed.tensors), routes.destinations));
}

EnqueuedRun Session::enqueue(const std::vector<NamedTensor>& inputs, void* stream) const {
  std::vector<OutputRequest> outputs;
  for (const ValueInfo& output : info().outputs) outputs.push_back({output.name, device(), std::nullopt});
  return enqueue(inputs, outputs, stream);
}

EnqueuedRun Session::enqueue(const std::vector<NamedTensor>& inputs, const std::vector<OutputRequest>& outputs,
                             void* stream) const {
  if (!device().is_cuda()) return {run(inputs, outputs), {}};
  cuda::require_not_forked();
  Feed feed = state_->interface.arrange(inputs);
  const Routes routes = state_->interface.route_through_gpu(outputs, feed);
  const auto answer = [&](std::vector<Tensor> results, const Transfer& transfer) {
    return deliver(outputs, routes, std::move(results), transfer);
  };
  return state_->plans.enqueue(feed.assumptions, std::move(feed.tensors), routes.destinations, {stream, answer});
}

bool RunHandle::is_done() const { return state_ == nullptr || state_->is_done(); }

void RunHandle::wait() const {
  if (state_ != nullptr) state_->wait();
}

void Session::warm_up(const std::map<std::string, std::vector<std::int64_t>>& shapes,
                      const std::vector<NamedTensor>& examples) const {
  // It may take two runs to learn that the shapes cannot have one graph, and three more to record their pieces.
  constexpr int kGpuRuns = 5;
  const std::vector<NamedTensor> inputs = warm_up_inputs(info(), state_->interface, shapes, examples);
  for (int i = 0; i < (device().is_cuda() ? kGpuRuns : 1); ++i) run(inputs);
  if (device().is_cuda()) cuda::wait_for_graphs();
}

void Session::release_memory() const {
  if (device().is_cuda()) cuda::require_not_forked();
  state_->plans.release_idle_memory();
}

}  // namespace steppe
