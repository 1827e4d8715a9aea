#include "cuda/runtime/capturer.h"

#include <algorithm>
#include <span>
#include <tuple>
#include <utility>

#include "base/fail.h"
#include "cuda/runtime/background.h"
#include "cuda/runtime/capture_recording.h"

namespace steppe::cuda {
namespace {

struct CaptureState {
  cuuint64_t id = 0;
  CUgraph graph = nullptr;
  /// What the stream's next work follows.
  std::vector<CUgraphNode> dependencies;
};

CaptureState capture_state(CUstream stream) {
  CaptureState state;
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUgraphNode* nodes = nullptr;
  std::size_t count = 0;
  check(driver().get_capture_info(stream, &status, &state.id, &state.graph, &nodes, &count), "describe a capture");
  if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE)
    fail(ErrorKind::kInvalidArgument, "the stream's capture was ended or invalidated while a run was joining it");
  state.dependencies.assign(nodes, nodes + count);
  return state;
}

/// All of Steppe's that a captured run uses. None of the caller's tensors is here, so any thread can free it.
struct GraphResources {
  std::shared_ptr<Budget> budget;
  std::shared_ptr<const Modules> modules;
  std::shared_ptr<const Weights> weights;
  std::shared_ptr<Arenas> arenas;
  std::shared_ptr<void> reports;
  std::vector<Tensor> allocated;
};

/// The driver calls this once the graph, its copies and its instances are destroyed and their launches have ended. It
/// must make no call to the driver.
void free_resources(void* resources) {
  run_in_background([resources] { delete static_cast<GraphResources*>(resources); });
}

void give_to_graph(CUgraph graph, GraphResources resources) {
  const Driver& api = driver();
  run_in_background([] {});  // That thread must not start in the driver's callback, which may come at exit.
  auto owned = std::make_unique<GraphResources>(std::move(resources));
  CUuserObject object = nullptr;
  check(api.cuUserObjectCreate(&object, owned.get(), free_resources, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
        "tie memory to a graph");
  std::ignore = owned.release();
  const CUresult result = api.cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
  if (result != CUDA_SUCCESS) api.cuUserObjectRelease(object, 1);
  check(result, "tie memory to a graph");
}

/// Kernels are added as nodes, as in Steppe's own graphs. Launching them could not give a conditional node.
void append_calls(const Gpu& gpu, CUstream stream, std::span<KernelCall> calls) {
  if (calls.empty()) return;
  const CaptureState state = capture_state(stream);
  std::vector<CUgraphNode> nodes;
  CUgraphNode last = add_calls(gpu, state.graph, state.dependencies, calls, nodes);
  check(driver().update_capture_dependencies(stream, &last, 1, CU_STREAM_SET_CAPTURE_DEPENDENCIES), "extend a capture");
}

void append(const Gpu& gpu, CUstream stream, CaptureRecording& recording) {
  const std::span calls(recording.calls);
  std::size_t done = 0;
  for (const CaptureRecording::Copy& copy : recording.copies) {
    append_calls(gpu, stream, calls.subspan(done, copy.calls_before - done));
    done = copy.calls_before;
    check(driver().cuMemcpyAsync(device_pointer(copy.to), device_pointer(copy.from), copy.bytes, stream),
          "capture a copy");
  }
  append_calls(gpu, stream, calls.subspan(done));
}

class CapturedRun final : public RunHandle::State {
 public:
  explicit CapturedRun(FailureReport report) : report_(std::move(report)) {}

  bool is_done() override { return true; }
  void wait() override { report_.raise(/*clears=*/true); }

 private:
  FailureReport report_;
};

}  // namespace

std::shared_ptr<Arenas> Capturer::arenas_for(CUstream stream, cuuint64_t capture) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Arenas> arenas = stream == last_stream_ && capture == last_capture_ ? last_arenas_.lock() : nullptr;
  if (!arenas) arenas = std::make_shared<Arenas>(*loaded_.gpu, *budget_);
  last_stream_ = stream;
  last_capture_ = capture;
  last_arenas_ = arenas;
  return arenas;
}

OrReplan<EnqueuedRun> Capturer::capture(const std::vector<Tensor>& inputs, const std::vector<Destination>& outputs,
                                        const Submission& submission) {
  auto* const stream = static_cast<CUstream>(submission.stream);
  const CaptureState state = capture_state(stream);
  ExecutionContext context(loaded_, initial_, arenas_for(stream, state.id));
  context.clear_failure();
  OrReplan<CaptureRecording> recorded = record_for_capture(context, inputs, outputs, submission);
  if (const auto* replan = std::get_if<Replan>(&recorded)) return *replan;
  auto& recording = std::get<CaptureRecording>(recorded);
  give_to_graph(state.graph,
                {budget_, loaded_.modules, weights_, context.arenas, context.reports, std::move(recording.allocated)});
  append(*loaded_.gpu, stream, recording);
  FailureReport report;
  if (loaded_.can_fail) report = {loaded_.shared_from_this(), context.frame.values.symbols(), context.reports};
  return EnqueuedRun{std::move(recording.outputs), RunHandle(std::make_shared<CapturedRun>(std::move(report)))};
}

}  // namespace steppe::cuda
