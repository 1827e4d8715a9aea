#include "cuda/runtime/execution_context.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "base/interrupt.h"
#include "base/switches.h"

namespace steppe::cuda {
namespace {

/// Ends a recording that cannot go on without the GPU.
struct Unrecordable {};

bool kernels_can_use(const Tensor& tensor) {
  return tensor.device().is_cuda() && tensor.size() > 0 && device_pointer(tensor.data()) % kBufferAlignment == 0;
}

std::vector<int> callers_buffers(const LoadedPlan& loaded) {
  std::vector<int> buffers = loaded.output_order;
  buffers.insert(buffers.end(), loaded.plan.input_buffers.begin(), loaded.plan.input_buffers.end());
  return buffers;
}

}  // namespace

ExecutionContext::ExecutionContext(const LoadedPlan& loaded, Frame frame, Budget& budget)
    : loaded_(loaded),
      plan_(loaded.plan),
      pools_(per_gpu<TensorPools>(*loaded.gpu)),
      pending_(PendingWork::on(loaded.gpu->index)),
      tracker_(*loaded.gpu),
      frame_(std::move(frame)),
      stream_(*loaded.gpu),
      arena_(*loaded.gpu, budget),
      io_buffers_(*loaded.gpu, budget),
      launcher_(loaded, frame_, stream_),
      graphs_(*loaded.gpu, loaded.modules, loaded.launches_per_run, callers_buffers(loaded)) {
  frame_.values.fetch_counts_with([this] { return fetch_counts(); });
}

// The kernels of an interrupted run may still be using its memory.
ExecutionContext::~ExecutionContext() {
  const UsingGpu scope(*loaded_.gpu);
  stream_.abandon();
}

Frame ExecutionContext::set_up(Weights& weights) {
  weights_ = &weights;
  try {
    launcher_.begin(nullptr, nullptr);
    walk(plan_, plan_.setup, frame_, *this);
    stream_.wait();
    launcher_.raise_any_failure();
  } catch (...) {
    stream_.abandon();
    throw;
  }
  weights_ = nullptr;
  arena_.release();
  return frame_;
}

std::vector<Tensor> ExecutionContext::run(const std::vector<Tensor>& inputs,
                                          const std::vector<Destination>& destinations) {
  pending_.wait();
  std::vector<Tensor> results;
  with_wrapped_interrupts([&] { results = run_steps(inputs, destinations); });
  return results;
}

std::vector<Tensor> ExecutionContext::run_steps(const std::vector<Tensor>& inputs,
                                                const std::vector<Destination>& destinations) {
  launched_ = nullptr;
  bind_inputs(plan_, inputs, frame_);
  key_.clear();
  for (const InputSymbol& symbol : plan_.graph->input_symbols) key_.push_back(value_of(symbol, inputs));
  if (loaded_.settings.forces_tile) key_.push_back(switches::kTile.number(-1));
  const ConcurrencyTracker::Run in_flight(tracker_);
  const bool shares_gpu = loaded_.settings.shares_gpu.value_or(in_flight.is_shared());
  launcher_.share_gpu(shares_gpu);
  key_.push_back(shares_gpu ? 1 : 0);
  RunLog* log = RunLog::current();
  const bool writes_trace = !loaded_.settings.trace_file.empty();
  const bool stamps = log != nullptr || writes_trace;
  if (stamps && !trace_) trace_.emplace(loaded_, stream_);
  stamping_ = stamps ? &*trace_ : nullptr;
  // Kernels that stamp have other parameters, and so another graph.
  key_.push_back(stamps ? 1 : 0);
  if (log != nullptr) attach(*log);
  auto mode = loaded_.settings.uses_graphs ? graphs_.look_up(key_) : GraphCache::LaunchMode::kDirect;
  destinations_ = &destinations;
  results_.resize(destinations.size());
  is_bounded_.assign(destinations.size(), false);
  try {
    if (mode != GraphCache::LaunchMode::kReplay) launcher_.request_launch_thread();
    if (loaded_.settings.poisons_memory) {
      for (const Arena* memory : {&arena_, &io_buffers_}) stream_.poison(memory->start(), memory->size());
    }
    if (stamps) stamping_->begin_run();
    place_inputs(inputs);
    RunLog::note(Activity::kLaunching);
    if (mode == GraphCache::LaunchMode::kReplay && !replay()) mode = GraphCache::LaunchMode::kDirect;
    if (mode != GraphCache::LaunchMode::kReplay) launch_directly(mode == GraphCache::LaunchMode::kDirectAndRecord);
    RunLog::note(Activity::kFinishing);
    send_outputs();
    stream_.wait();
    launcher_.raise_any_failure();
  } catch (const Interrupted&) {
    leave_running(inputs);
    throw;
  } catch (...) {
    stream_.abandon();
    results_.clear();
    launched_ = nullptr;
    throw;
  }
  if (writes_trace && log == nullptr) stamping_->keep(key_, trace_of_last_run());
  ++(mode == GraphCache::LaunchMode::kReplay ? graph_runs_ : direct_runs_);
  return std::exchange(results_, {});
}

// Nothing can stop the kernels that the driver has. The caller need not wait for them if all that they use can be kept
// alive, and none of it is host memory that the caller may go on to use.
void ExecutionContext::leave_running(const std::vector<Tensor>& inputs) {
  launched_ = nullptr;
  std::vector<Tensor> used = std::exchange(results_, {});
  used.insert(used.end(), inputs.begin(), inputs.end());
  const auto is_in_place = [](const Tensor& tensor) {
    return tensor.device().is_cuda() || Stream::copies_in_place(tensor.data(), tensor.bytes());
  };
  const auto may_be_freed = [&](const Tensor& tensor) { return !tensor.has_owner() && is_in_place(tensor); };
  const auto writes_host = [&](const Destination& to) {
    return to.into && !to.into->device().is_cuda() && is_in_place(*to.into);
  };
  if (std::ranges::any_of(used, may_be_freed) || std::ranges::any_of(*destinations_, writes_host))
    return stream_.abandon();
  pending_.add_run(stream_.abandon_running(), std::move(used));
}

void ExecutionContext::launch_directly(bool records) {
  calls_.clear();
  has_waited_ = false;
  launcher_.begin(records || !loaded_.settings.trace_file.empty() ? &calls_ : nullptr, stamping_);
  walk(plan_, plan_.steps, frame_, *this);
  stream_.end_launches();
  launched_ = &calls_;
  if (records && loaded_.has_device_conditions) record_both_branches();
  if (records && !loaded_.has_device_conditions && !has_waited_ && !calls_.empty())
    graphs_.add({calls_, frame_.addresses});
}

// The run took one side of each If. A second walk, which launches nothing, takes both.
void ExecutionContext::record_both_branches() {
  Frame run = frame_;
  std::vector<KernelCall> calls;
  try {
    launcher_.begin_recording(calls, stamping_);
    walk(plan_, plan_.steps, frame_, *this);
    graphs_.add({std::move(calls), frame_.addresses});
  } catch (const Unrecordable&) {      // NOLINT(bugprone-empty-catch): these shapes go on without a graph.
  } catch (const NeedsWideIndices&) {  // NOLINT(bugprone-empty-catch): only the other branch does.
  } catch (const Error& error) {
    // The other branch may be impossible for these shapes.
    if (error.kind() == ErrorKind::kInternal) throw;
  }
  launcher_.end_recording();
  frame_ = std::move(run);
}

bool ExecutionContext::takes_both_branches(const step::If& branch) {
  if (launcher_.only_records()) launcher_.open_branches(branch.kernel);
  return launcher_.only_records();
}

const std::int64_t* ExecutionContext::fetch_counts() {
  if (launcher_.only_records()) throw Unrecordable{};
  has_waited_ = true;
  stream_.wait();
  launcher_.raise_any_failure();
  return launcher_.counts();
}

bool ExecutionContext::replay() {
  launcher_.begin(nullptr, nullptr);
  frame_.values.forget_counts();
  for (const int count : loaded_.counts) frame_.values.await_count(count);
  for (const int buffer : loaded_.output_order) {
    frame_.addresses[buffer] = allocate(buffer, frame_.values.most(plan_.buffers[buffer].bytes));
  }
  LaunchGraph& graph = graphs_.choose(frame_.addresses);
  const bool has_moved = !graphs_.matches(graph, frame_.addresses);
  if (has_moved && !move_buffers(graph)) return false;
  graph.launch(stream_.handle());
  launched_ = &graph.recording().calls;
  if (has_moved) graphs_.note_update(graph);
  return true;
}

bool ExecutionContext::move_buffers(LaunchGraph& graph) {
  Recording& recording = graph.recording();
  for (std::size_t i = 0; i < plan_.buffers.size(); ++i) {
    if (plan_.buffers[i].home == Buffer::Home::kArena) frame_.addresses[i] = recording.addresses[i];
  }
  const auto has_moved = [&](const Signature::BufferUse& use) {
    return frame_.addresses[use.buffer] != recording.addresses[use.buffer];
  };
  try {
    for (std::size_t i = 0; i < recording.calls.size(); ++i) {
      KernelCall& call = recording.calls[i];
      const std::vector<Signature::BufferUse>& uses = loaded_.kernels[call.kernel].routine->signature.buffers;
      if (std::none_of(uses.begin(), uses.end(), has_moved)) continue;
      const unsigned cluster = call.launch.cluster;
      expect(loaded_.prepare(frame_, call) && call.launch.cluster == cluster, "addresses do not shape a launch");
      graph.update(i);
    }
  } catch (const std::exception& error) {
    graph.discard(error.what());
    return false;
  }
  recording.addresses = frame_.addresses;
  return true;
}

std::byte* ExecutionContext::reach(Arena& arena, std::size_t end) {
  if (const std::size_t size = arena.size(); end > size) {
    arena.grow_to(end);
    if (loaded_.settings.poisons_memory) stream_.poison(arena.start() + size, arena.size() - size);
  }
  return arena.start();
}

void* ExecutionContext::stand_in(std::size_t bytes) {
  const std::size_t offset = stand_in_bytes_;
  stand_in_bytes_ += ArenaLayout::padded(bytes);
  return reach(io_buffers_, stand_in_bytes_) + offset;
}

void ExecutionContext::place_inputs(const std::vector<Tensor>& inputs) {
  stand_in_bytes_ = 0;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!loaded_.input_is_read[i]) continue;
    const Tensor& input = inputs[i];
    void*& address = frame_.addresses[plan_.input_buffers[i]];
    address = kernels_can_use(input) ? input.data() : stand_in(input.bytes());
    if (!input.device().is_cuda()) {
      stream_.upload(input.data(), address, input.bytes());
    } else if (address != input.data()) {
      stream_.copy(input.data(), address, input.bytes());
    }
  }
}

void* ExecutionContext::allocate(int buffer, std::size_t bytes) {
  const Buffer& wanted = plan_.buffers[buffer];
  if (launcher_.only_records()) return frame_.addresses[buffer];
  const bool is_output = wanted.home == Buffer::Home::kOutput;
  expect(is_output == (weights_ == nullptr), "the setup makes the weights, and a run the outputs");
  void* address = is_output ? place_output(wanted.index, bytes) : weights_->allocate(bytes);
  if (loaded_.settings.poisons_memory) stream_.poison(address, bytes);
  return address;
}

void* ExecutionContext::place_output(int index, std::size_t bytes) {
  const auto is_settled = [&](Slot extent) { return frame_.values.is_settled(extent); };
  is_bounded_[index] = !std::ranges::all_of(plan_.output_shapes[index], is_settled);
  if (!is_bounded_[index]) make_result(index);
  return !is_bounded_[index] && kernels_can_use(results_[index]) ? results_[index].data() : stand_in(bytes);
}

// One that goes to new host memory is made last, so that the GPU works while the host finds that.
void ExecutionContext::make_result(int index) {
  const Destination& destination = (*destinations_)[index];
  if (!destination.into && !(destination.wanted && destination.device.is_cuda())) return;
  const DType dtype = plan_.buffers[plan_.output_buffers[index]].dtype;
  const std::vector<std::int64_t> shape = frame_.values.all(plan_.output_shapes[index]);
  require_fit(destination, dtype, shape);
  results_[index] = destination.into ? *destination.into : pools_.device_tensor(dtype, shape);
}

void ExecutionContext::send_outputs() {
  for (const int buffer : loaded_.output_order) {
    const Buffer& output = plan_.buffers[buffer];
    const Destination& destination = (*destinations_)[output.index];
    if (is_bounded_[output.index]) make_result(output.index);
    Tensor& result = results_[output.index];
    const void* address = frame_.addresses[buffer];
    if (result.device().is_cuda()) {
      if (address != result.data()) stream_.copy(address, result.data(), result.bytes());
    } else if (destination.wanted || destination.into) {
      if (!destination.into)
        result = pools_.host_tensor(output.dtype, frame_.values.all(plan_.output_shapes[output.index]));
      stream_.download(address, result.data(), result.bytes());
    }
  }
}

void ExecutionContext::upload(const Tensor& tensor, void* to) {
  stream_.upload(tensor.data(), to, tensor.bytes());
  launcher_.serialize_next_launch();
}

void ExecutionContext::copy(const void* from, void* to, std::size_t bytes) {
  stream_.copy(from, to, bytes);
  launcher_.serialize_next_launch();
}

void ExecutionContext::read_back(const void* from, void* to, std::size_t bytes) {
  stream_.download(from, to, bytes);
  stream_.wait();
  launcher_.serialize_next_launch();
  launcher_.raise_any_failure();
}

SessionStats ExecutionContext::stats() const {
  SessionStats stats;
  stats.direct_runs = direct_runs_;
  stats.graph_runs = graph_runs_;
  stats.graphs_held = static_cast<std::int64_t>(graphs_.size());
  stats.arena_bytes = static_cast<std::int64_t>(arena_.size() + io_buffers_.size());
  return stats;
}

std::string ExecutionContext::trace_of_last_run() {
  std::string heading = fmt::format("# {} launches, {}, times in microseconds", launched_->size(),
                                    launched_ == &calls_ ? "one by one" : "in a graph");
  if (const std::string problem = graphs_.problem(); !problem.empty()) heading += "; " + problem;
  return heading + '\n' + stamping_->table(*launched_, frame_);
}

void ExecutionContext::attach(RunLog& log) {
  log.begin(plan_, [this](int kernel) {
    return RunLog::KernelName{loaded_.kernels[kernel].routine->kind, loaded_.kernels[kernel].routine->detail};
  });
  log.collect = [this, &log] {
    const UsingGpu scope(*loaded_.gpu);
    if (launched_ != &calls_) stamping_->note_replay(*launched_, log.note_symbols(frame_.values.symbols()));
    stamping_->fill(log);
    for (std::vector<std::int64_t>& symbols : log.symbols) {
      for (const int count : loaded_.counts) symbols[count] = launcher_.counts()[count];
    }
  };
}

}  // namespace steppe::cuda
