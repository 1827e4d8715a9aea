#include "capture.h"

#include <thread>
#include <utility>

#include "graph.h"

namespace steppe::host_gpu {
namespace {

struct Capture {
  CUstreamCaptureMode mode;
  std::thread::id thread;
  cuuint64_t id;
  CUgraph graph;
  std::vector<CUgraphNode> dependencies;
  /// The first call that spoiled it.
  const char* spoiler = nullptr;
};
std::map<CUstream, Capture>& captures = *new std::map<CUstream, Capture>;

thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

void spoil_captures(const char* function, const std::function<bool(const Capture&)>& conflicts) {
  bool is_forbidden = false;
  for (auto& [stream, capture] : captures) {
    if (!conflicts(capture)) continue;
    is_forbidden = true;
    if (capture.spoiler == nullptr) capture.spoiler = function;
  }
  if (is_forbidden) refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "{} is not permitted during a capture", function);
}

CUstreamCaptureStatus status_of(CUstream stream) {
  const auto found = captures.find(stream);
  if (found == captures.end()) return CU_STREAM_CAPTURE_STATUS_NONE;
  return found->second.spoiler != nullptr ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

Capture& active_capture(CUstream stream) {
  if (status_of(stream) != CU_STREAM_CAPTURE_STATUS_ACTIVE)
    refuse(CUDA_ERROR_ILLEGAL_STATE, "the stream has no capture that is still valid");
  return captures.at(stream);
}

}  // namespace

void require_capture_allows(const char* function) {
  spoil_captures(function, [](const Capture& capture) {
    if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
    if (capture.thread == std::this_thread::get_id()) return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
  });
}

void require_no_capture(const char* function) {
  spoil_captures(function, [](const Capture& /*capture*/) { return true; });
}

void require_not_captured(CUstream stream, const char* function) {
  if (const auto found = captures.find(stream); found != captures.end())
    spoil_captures(function, [&](const Capture& capture) { return &capture == &found->second; });
}

bool capture_work(CUstream stream, const std::function<void()>& work) {
  if (!captures.contains(stream)) return false;
  Capture& capture = active_capture(stream);
  capture.dependencies = {add_work_node(capture.graph, capture.dependencies, work)};
  return true;
}

}  // namespace steppe::host_gpu

using namespace steppe::host_gpu;

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return call([&] {
    static cuuint64_t last_id = 0;
    require(!captures.contains(stream), "it is being captured already");
    captures.emplace(stream, Capture{mode, std::this_thread::get_id(), ++last_id, create_graph()});
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return call([&] {
    *graph = nullptr;
    const auto ended = captures.extract(stream);
    require(!ended.empty(), "the stream is not being captured");
    const Capture& capture = ended.mapped();
    const bool is_joined = leaves_of(capture.graph) == capture.dependencies;
    if (capture.spoiler != nullptr || !is_joined) destroy_graph(capture.graph);
    if (capture.spoiler != nullptr)
      refuse(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "{} spoiled the capture", capture.spoiler);
    if (!is_joined) refuse(CUDA_ERROR_STREAM_CAPTURE_UNJOINED, "the stream does not follow all the graph's nodes");
    *graph = capture.graph;
  });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return call([&] { *status = status_of(stream); });
}

// The headers of CUDA 13 declare only later forms of these two.
#undef cuStreamUpdateCaptureDependencies
// NOLINTBEGIN(readability-identifier-naming)
extern "C" [[gnu::visibility("default")]] CUresult cuStreamGetCaptureInfo_v2(CUstream stream,
                                                                             CUstreamCaptureStatus* status,
                                                                             cuuint64_t* id, CUgraph* graph,
                                                                             const CUgraphNode** dependencies,
                                                                             std::size_t* count) {
  return call([&] {
    *status = status_of(stream);
    if (*status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
    const Capture& capture = active_capture(stream);
    *id = capture.id;
    *graph = capture.graph;
    *dependencies = capture.dependencies.data();
    *count = capture.dependencies.size();
  });
}

extern "C" [[gnu::visibility("default")]] CUresult cuStreamUpdateCaptureDependencies(CUstream stream,
                                                                                     CUgraphNode* dependencies,
                                                                                     std::size_t count,
                                                                                     unsigned flags) {
  return call([&] {
    require(flags == CU_STREAM_SET_CAPTURE_DEPENDENCIES, "adding dependencies is not emulated");
    active_capture(stream).dependencies.assign(dependencies, dependencies + count);
  });
}
// NOLINTEND(readability-identifier-naming)
