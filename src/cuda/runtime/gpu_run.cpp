#include "cuda/runtime/gpu_run.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "base/interrupt.h"
#include "base/switches.h"
#include "cuda/runtime/branch_recorder.h"
#include "cuda/runtime/piecewise_launcher.h"
#include "steppe/device.h"

namespace steppe::cuda {
namespace {

using LaunchMode = GraphCache::LaunchMode;

}  // namespace

GpuRun::GpuRun(ContextPool& contexts, const std::vector<Tensor>& inputs, const std::vector<Destination>& destinations)
    : lease_(contexts),
      context_(lease_.context()),
      loaded_(context_.loaded),
      given_inputs_(inputs),
      io_(context_, destinations) {}

GpuRun::GpuRun(ContextPool& contexts, const std::vector<Tensor>& inputs, const std::vector<Destination>& destinations,
               const CallerStream& stream)
    : lease_(contexts, stream),
      context_(lease_.context()),
      loaded_(context_.loaded),
      stream_(stream.id),
      given_inputs_(inputs),
      io_(context_, destinations, stream.id) {
  context_.queue.make_room();
}

GpuRun::~GpuRun() {
  if (is_in_flight_) context_.stream.abandon();
}

template <class Work>
void GpuRun::interruptibly(const Work& work) {
  // Two captures fit in a std::function without an allocation.
  with_wrapped_interrupts([this, &work] {
    try {
      work();
    } catch (const Interrupted&) {
      leave_running();
      throw;
    }
  });
}

// Nothing can stop the kernels that the driver has. The caller need not wait for them if all that they use can be kept
// alive.
void GpuRun::leave_running() {
  std::vector<Tensor> used = io_.take_memory();
  used.insert(used.end(), inputs().begin(), inputs().end());
  if (io_.can_outlive_call(used)) {
    context_.pending.add_run(context_.stream.abandon_running(), std::move(used));
  } else {
    context_.stream.abandon();
  }
  is_in_flight_ = false;
}

// The host reads the small inputs whose values decide shapes.
void GpuRun::fetch_shape_inputs() {
  for (const InputSymbol& symbol : context_.key_symbols) {
    if (!symbol.is_element || !given_inputs_[symbol.input].device().is_cuda()) continue;
    if (fetched_inputs_.empty()) fetched_inputs_ = given_inputs_;
    if (Tensor& input = fetched_inputs_[symbol.input]; input.device().is_cuda()) input = copy_to_host(input);
  }
}

Tensor GpuRun::copy_to_host(const Tensor& input) {
  if (stream_ == 0) return copy_to(input, Device::cpu());
  context_.pending.wait();
  Tensor copy(input.dtype(), input.shape());
  is_in_flight_ = true;
  context_.stream.download(input.data(), copy.data(), input.bytes());
  context_.stream.wait();
  is_in_flight_ = false;
  return copy;
}

std::optional<Replan> GpuRun::prepare() {
  fetch_shape_inputs();
  context_.pending.wait();
  if (const std::optional<Replan> replan = bind_inputs(loaded_.plan, inputs(), context_.frame)) return replan;
  active_.emplace(context_.concurrency, stream_);
  options_.shares_gpu = loaded_.settings.shares_gpu.value_or(active_->is_shared());
  context_.stream.set_shared(active_->is_shared());
  RunLog* log = RunLog::current();
  if (log != nullptr || !loaded_.settings.trace_file.empty()) {
    if (!context_.trace) context_.trace.emplace(loaded_, context_.stream);
    options_.trace = &*context_.trace;
  }
  if (log != nullptr) {
    log->begin(loaded_.plan, [&kernels = loaded_.kernels](int kernel) {
      return RunLog::KernelName{kernels[kernel].routine->kind, kernels[kernel].routine->detail};
    });
  }
  choose_launch_mode();
  return std::nullopt;
}

void GpuRun::choose_launch_mode() {
  GraphCache::Key& key = context_.graphs.new_key();
  for (const InputSymbol& symbol : context_.key_symbols) key.push_back(value_of(symbol, inputs()));
  if (loaded_.settings.forces_tile) key.push_back(switches::kTile.number(-1));
  key.push_back(options_.shares_gpu ? 1 : 0);
  // Kernels that write timestamps have other parameters, and so another graph.
  key.push_back(options_.trace != nullptr ? 1 : 0);
  if (!loaded_.settings.uses_graphs) return;
  if (context_.growing_graph.find(key) != nullptr) {
    mode_ = LaunchMode::kReplay;
    return;
  }
  mode_ = loaded_.settings.runs_in_pieces ? LaunchMode::kPiecewise : context_.graphs.look_up();
}

std::optional<Replan> GpuRun::enqueue() {
  is_in_flight_ = true;
  std::optional<Replan> replan;
  interruptibly([&] { replan = enqueue_work(); });
  return replan;
}

std::optional<Replan> GpuRun::enqueue_work() {
  if (mode_ != LaunchMode::kReplay) request_launch_thread(context_);
  if (loaded_.settings.poisons_memory) {
    for (const Arena* memory : {&context_.arena, &context_.io_buffers})
      context_.stream.poison(memory->start(), memory->size());
  }
  if (options_.trace != nullptr) options_.trace->begin_run();
  io_.place_inputs(inputs());
  RunLog::note(Activity::kLaunching);
  context_.clear_failure();
  if (mode_ != LaunchMode::kReplay || !try_to_replay()) {
    const std::optional<Replan> replan = mode_ == LaunchMode::kPiecewise ? launch_in_pieces() : launch_directly();
    if (replan) return replan;
  }
  context_.growing_graph.look_ahead(context_, options_);
  RunLog::note(Activity::kFinishing);
  if (!io_.has_counted_output()) io_.copy_outputs();
  return std::nullopt;
}

Launcher::Allocator GpuRun::output_allocator() {
  return [this](int buffer, std::size_t bytes) { return io_.place_output(buffer, bytes); };
}

std::optional<Replan> GpuRun::launch_directly() {
  const bool records = mode_ == LaunchMode::kDirectAndRecord;
  if (records || !loaded_.settings.trace_file.empty()) {
    calls_.reserve(loaded_.launches_per_run);
    options_.record = &calls_;
  }
  Frame& frame = context_.frame;
  const std::int64_t earlier_readbacks = context_.count_readbacks;
  Launcher launcher(context_, frame, options_, output_allocator());
  if (const std::optional<Replan> replan = walk(loaded_.plan, loaded_.plan.steps, frame, launcher)) return replan;
  context_.stream.end_launches();
  if (!records) return std::nullopt;

  std::optional<Recording> recording;
  if (loaded_.has_device_conditions) {
    recording = record_both_branches(context_, options_);
  } else if (context_.count_readbacks == earlier_readbacks) {
    if (calls_.empty()) return std::nullopt;
    recording = {calls_, frame.addresses};
  }
  if (recording) {
    context_.graphs.add(std::move(*recording));
  } else {
    context_.graphs.note_unrecordable();
  }
  return std::nullopt;
}

std::optional<Replan> GpuRun::launch_in_pieces() {
  if (!loaded_.settings.trace_file.empty()) options_.record = &calls_;
  PiecewiseLauncher launcher(context_, options_, output_allocator());
  if (const std::optional<Replan> replan = walk(loaded_.plan, loaded_.plan.steps, context_.frame, launcher))
    return replan;
  launcher.end_piece();
  context_.stream.end_launches();
  has_replayed_pieces_ = launcher.has_replayed();
  return std::nullopt;
}

bool GpuRun::try_to_replay() {
  Frame& frame = context_.frame;
  frame.values.forget_counts();
  for (const int count : loaded_.counts) frame.values.await_count(count);
  for (const int buffer : loaded_.output_order)
    frame.addresses[buffer] = io_.place_output(buffer, frame.values.most(loaded_.plan.buffers[buffer].bytes));
  LaunchGraph* const growing = context_.growing_graph.find(context_.graphs.key());
  LaunchGraph& graph = growing != nullptr ? *growing : context_.graphs.choose(frame.addresses);
  const bool has_moved = !context_.graphs.matches(graph, frame.addresses);
  if (has_moved && !try_to_update(graph)) return false;
  graph.launch(context_.stream.handle());
  graph_ = &graph;
  if (has_moved && growing == nullptr) context_.graphs.note_update(graph);
  return true;
}

/// Points the graph's kernels at this run's inputs and outputs. If the driver refuses, the graph is discarded.
bool GpuRun::try_to_update(LaunchGraph& graph) {
  Frame& frame = context_.frame;
  Recording& recording = graph.recording();
  for (std::size_t i = 0; i < loaded_.plan.buffers.size(); ++i) {
    if (loaded_.plan.buffers[i].home == Buffer::Home::kArena) frame.addresses[i] = recording.addresses[i];
  }
  const auto has_moved = [&](const Signature::BufferUse& use) {
    return frame.addresses[use.buffer] != recording.addresses[use.buffer];
  };
  try {
    for (std::size_t i = 0; i < recording.calls.size(); ++i) {
      KernelCall& call = recording.calls[i];
      if (std::ranges::none_of(loaded_.kernels[call.kernel].routine->signature.buffers, has_moved)) continue;
      const unsigned cluster = call.launch.cluster;
      expect(loaded_.prepare(frame, call) && call.launch.cluster == cluster, "addresses do not shape a launch");
      graph.update(i);
    }
  } catch (const std::exception& error) {
    graph.discard(error.what());
    return false;
  }
  recording.addresses = frame.addresses;
  return true;
}

std::vector<Tensor> GpuRun::finish() {
  interruptibly([this] {
    if (io_.has_counted_output()) io_.copy_outputs();
    context_.synchronize();
  });
  is_in_flight_ = false;
  if (RunLog* log = RunLog::current(); log != nullptr && options_.trace != nullptr) {
    attach_timestamps(*log);
  } else if (!loaded_.settings.trace_file.empty()) {
    options_.trace->keep(context_.graphs.key(), trace_text());
  }
  count_run();
  return io_.take_results();
}

void GpuRun::count_run() { ++(graph_ != nullptr || has_replayed_pieces_ ? context_.graph_runs : context_.direct_runs); }

EnqueuedRun GpuRun::leave_queued(const Submission& submission) {
  const bool waits = io_.has_counted_output() || options_.trace != nullptr;
  if (!waits) count_run();
  std::vector<Tensor> results = waits ? finish() : io_.take_results();
  is_in_flight_ = true;
  // The results in the stream's own pool need no keeping. Host inputs are staged by now, unless they are pinned.
  for (const Tensor& input : given_inputs_) {
    if (input.has_owner() && gpu_touches(input)) queued_.used.push_back(input);
  }
  io_.list_callers_memory(results, queued_.used);
  std::vector<Tensor> outputs = submission.deliver(
      std::move(results), [this](const Tensor& result, const OutputRequest& to) { return queue_transfer(result, to); });
  queued_.report = context_.queue_report();
  const auto run = std::make_shared<QueuedRun>(*loaded_.gpu, record_event(*loaded_.gpu, context_.stream.handle()),
                                               std::move(queued_), stream_, context_.concurrency.last_stream());
  context_.queue.push(run, stream_);
  is_in_flight_ = false;
  return {std::move(outputs), RunHandle(run)};
}

// The staging buffers cannot serve a download here, since nothing would empty them.
Tensor GpuRun::queue_transfer(const Tensor& result, const OutputRequest& request) {
  if ((request.into ? request.into->device() : request.device).is_cuda()) {
    if (request.into) queued_.used.push_back(*request.into);
    return io_.transfer_on_gpu(result, request);
  }
  const bool is_in_place = request.into && gpu_touches(*request.into);
  const std::optional<Tensor> pinned =
      is_in_place ? request.into : context_.pools.pinned_tensor(result.dtype(), result.shape());
  if (!pinned) {
    Tensor pageable = request.into ? *request.into : Tensor(result.dtype(), result.shape());
    context_.stream.download(result.data(), pageable.data(), result.bytes());
    context_.stream.wait();
    return pageable;
  }
  queued_.used.push_back(*pinned);
  context_.stream.copy(result.data(), pinned->data(), result.bytes());
  if (request.into && !is_in_place && result.size() > 0) queued_.host_copies.push_back({*pinned, *request.into});
  return request.into.value_or(*pinned);
}

std::string GpuRun::trace_text() {
  const std::vector<KernelCall>& calls = graph_ != nullptr ? graph_->recording().calls : calls_;
  const char* manner = has_replayed_pieces_ ? "with graphs for pieces" : "one by one";
  std::string heading =
      fmt::format("# {} launches, {}, times in microseconds", calls.size(), graph_ != nullptr ? "in a graph" : manner);
  if (const std::string problem = context_.graphs.problem(); !problem.empty()) heading += "; " + problem;
  return heading + '\n' + options_.trace->table(calls, context_.frame);
}

// The profiler collects them after this run is gone, and before it starts the next.
void GpuRun::attach_timestamps(RunLog& log) {
  log.collect = [&context = context_, graph = graph_, &log] {
    const UsingGpu scope(*context.loaded.gpu);
    if (graph != nullptr)
      context.trace->note_replay(graph->recording().calls, log.note_symbols(context.frame.values.symbols()));
    context.trace->fill(log);
    for (std::vector<std::int64_t>& symbols : log.symbols) {
      for (const int count : context.loaded.counts) symbols[count] = context.counts()[count];
    }
  };
}

}  // namespace steppe::cuda
