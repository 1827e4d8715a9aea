#include "cuda/runtime/caller_stream.h"

#include "base/fail.h"

namespace steppe::cuda {

bool is_capturing(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result = driver().cuStreamIsCapturing(stream, &status);
  if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) {
    fail(ErrorKind::kInvalidArgument,
         "the default stream can take no work while a blocking stream is being captured. Give that stream instead");
  }
  check(result, "describe the stream that was given");
  if (status == CU_STREAM_CAPTURE_STATUS_INVALIDATED)
    fail(ErrorKind::kInvalidArgument, "an earlier call has invalidated the stream's capture. End the capture first");
  return status == CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

CallerStream identify(const Gpu& gpu, CUstream stream) {
  CUcontext context = nullptr;
  check(driver().cuStreamGetCtx(stream, &context), "describe the stream that was given");
  if (context != gpu.context) {
    fail(ErrorKind::kInvalidArgument, "the stream is not in the primary context of cuda:{}, where the session runs",
         gpu.index);
  }
  unsigned long long id = 0;
  check(driver().cuStreamGetId(stream, &id), "describe the stream that was given");
  return {stream, id + 1};
}

}  // namespace steppe::cuda
