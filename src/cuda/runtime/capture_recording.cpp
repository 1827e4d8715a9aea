#include "cuda/runtime/capture_recording.h"

#include <algorithm>
#include <memory>
#include <string>
#include <utility>

#include "base/fail.h"
#include "cuda/runtime/branch_recorder.h"
#include "cuda/runtime/run_io.h"

namespace steppe::cuda {
namespace {

[[noreturn]] void refuse_capture(const std::string& reason) {
  fail(ErrorKind::kInvalidArgument, "the run cannot be captured into a CUDA graph: {}", reason);
}

void require_capturable(const ExecutionContext& context, const std::vector<Tensor>& inputs,
                        const Submission& submission) {
  const std::vector<std::string>& names = context.loaded.plan.graph->input_names;
  if (submission.has_random_key && context.loaded.input_is_read.back())
    refuse_capture("the model has a random operator, and every replay would draw the same numbers");
  for (const InputSymbol& symbol : context.key_symbols) {
    if (!symbol.is_element || !inputs[symbol.input].device().is_cuda()) continue;
    refuse_capture(fmt::format("the values of input {} decide shapes, so the host must read them, but it is on the GPU",
                               quote(names[symbol.input])));
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const auto is_fixed = [i](const InputSymbol& symbol) { return symbol.is_element && symbol.input == i; };
    if (!context.loaded.input_is_read[i] || inputs[i].device().is_cuda() || inputs[i].size() == 0 ||
        std::ranges::any_of(context.key_symbols, is_fixed))
      continue;
    refuse_capture(fmt::format("input {} is in host memory, but must be on the GPU", quote(names[i])));
  }
}

/// Records copies in place of queuing them, and takes memory that no other run will get.
class CaptureIo final : public RunIo {
 public:
  CaptureIo(ExecutionContext& context, const std::vector<Destination>& destinations, CaptureRecording& recording)
      : RunIo(context, destinations), context_(context), recording_(recording) {}

  Tensor new_gpu_tensor(DType dtype, const std::vector<std::int64_t>& shape) override {
    return recording_.allocated.emplace_back(tensor_from(*context_.loaded.gpu, pool_, dtype, shape));
  }

  void copy_on_gpu(const void* from, void* to, std::size_t bytes) override {
    if (bytes > 0) recording_.copies.push_back({recording_.calls.size(), from, to, bytes});
  }

  /// The values go to the GPU once, and each replay copies them from there.
  void upload(const Tensor& tensor, void* to) override {
    const Tensor kept = new_gpu_tensor(tensor.dtype(), tensor.shape());
    context_.stream.upload(tensor.data(), kept.data(), tensor.bytes());
    copy_on_gpu(kept.data(), to, tensor.bytes());
  }

 private:
  ExecutionContext& context_;
  CaptureRecording& recording_;
  std::shared_ptr<MemoryPool> pool_ = make_device_pool(*context_.loaded.gpu);
};

class CaptureRecorder final : public BranchRecorder {
 public:
  CaptureRecorder(ExecutionContext& context, const LaunchOptions& options, CaptureIo& io)
      : BranchRecorder(context, context.frame, options,
                       [&io](int buffer, std::size_t bytes) { return io.place_output(buffer, bytes); }),
        loaded_(context.loaded),
        io_(io) {}

  void launch(const step::Launch& step) override {
    const Kernel& kernel = loaded_.plan.kernels[step.kernel];
    BranchRecorder::launch(step);
    if (!kernel.copies && kernel.head->defined_count() >= 0) last_count_ = kernel.head;
  }

  void upload(const Tensor& tensor, void* to) override {
    io_.upload(tensor, to);
    serialize_next_launch();
  }

  void copy(const void* from, void* to, std::size_t bytes) override {
    io_.copy_on_gpu(from, to, bytes);
    serialize_next_launch();
  }

  // As in Steppe's own graphs, a conditional node holds only kernels.
  bool takes_both_branches(const step::If& branch) override {
    return !loaded_.settings.runs_in_pieces && BranchRecorder::takes_both_branches(branch);
  }

  /// The node whose result the host needed, after a walk that stopped for one.
  std::string blame() const {
    const auto reads_back = [](const Step& step) { return std::holds_alternative<step::Readback>(step.action); };
    const auto found = std::ranges::find_if(loaded_.plan.steps, reads_back);
    const Value node = found != loaded_.plan.steps.end() ? std::get<step::Readback>(found->action).node : last_count_;
    return node && !node->sources.empty() ? describe(loaded_.plan.graph->sources[node->sources.front()]) : "a node";
  }

 private:
  void* room_for_arguments(std::size_t bytes) override {
    return io_.new_gpu_tensor(DType::kUint8, {static_cast<std::int64_t>(bytes)}).data();
  }

  const LoadedPlan& loaded_;
  CaptureIo& io_;
  Value last_count_;
};

void require_known_shapes(ExecutionContext& context, const std::vector<Destination>& destinations) {
  const auto is_settled = [&](Slot extent) { return context.frame.values.is_settled(extent); };
  for (std::size_t i = 0; i < destinations.size(); ++i) {
    if (!destinations[i].wanted || std::ranges::all_of(context.loaded.plan.output_shapes[i], is_settled)) continue;
    refuse_capture(fmt::format("the shape of output {} depends on data, so the host must wait for the GPU",
                               quote(destinations[i].name)));
  }
}

}  // namespace

OrReplan<CaptureRecording> record_for_capture(ExecutionContext& context, const std::vector<Tensor>& inputs,
                                              const std::vector<Destination>& destinations,
                                              const Submission& submission) {
  const LoadedPlan& loaded = context.loaded;
  require_capturable(context, inputs, submission);
  if (const std::optional<Replan> replan = bind_inputs(loaded.plan, inputs, context.frame)) return *replan;
  CaptureRecording recording;
  CaptureIo io(context, destinations, recording);
  io.place_inputs(inputs);
  CaptureRecorder recorder(context,
                           {.record = &recording.calls, .shares_gpu = loaded.settings.shares_gpu.value_or(false)}, io);
  const DryWalk walked = dry_walk(loaded.plan, context.frame, recorder);
  if (walked.replan) return *walked.replan;
  if (walked.needs_data) {
    refuse_capture(fmt::format(
        "the host must read a value back from the GPU for {}. `steppe explain` lists the readbacks", recorder.blame()));
  }
  require_known_shapes(context, destinations);
  io.copy_outputs();
  recording.outputs = submission.deliver(io.take_results(), [&](const Tensor& result, const OutputRequest& request) {
    if (!(request.into ? request.into->device() : request.device).is_cuda())
      refuse_capture(fmt::format("output {} is in host memory, but must be on the GPU", quote(request.name)));
    return io.transfer_on_gpu(result, request);
  });
  context.stream.wait();  // For the uploads.
  return recording;
}

}  // namespace steppe::cuda
