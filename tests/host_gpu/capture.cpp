#include "capture.h"

#include <thread>
#include <utility>

#include "api.h"

namespace steppe::host_gpu {
namespace {

struct Capture {
  CUstreamCaptureMode mode;
  std::thread::id thread;
  /// The first call that spoiled it.
  const char* spoiler = nullptr;
};
std::map<CUstream, Capture>& captures = *new std::map<CUstream, Capture>;

thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

void spoil_captures(const char* function, bool (*conflicts)(const Capture&)) {
  bool is_forbidden = false;
  for (auto& [stream, capture] : captures) {
    if (!conflicts(capture)) continue;
    is_forbidden = true;
    if (capture.spoiler == nullptr) capture.spoiler = function;
  }
  if (is_forbidden) refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "{} is not permitted during a capture", function);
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

}  // namespace steppe::host_gpu

using namespace steppe::host_gpu;

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return call([&] {
    require(captures.emplace(stream, Capture{mode, std::this_thread::get_id()}).second, "it is being captured already");
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return call([&] {
    *graph = nullptr;
    const auto ended = captures.extract(stream);
    require(!ended.empty(), "the stream is not being captured");
    if (const char* spoiler = ended.mapped().spoiler)
      refuse(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "{} spoiled the capture", spoiler);
  });
}
