// Tensors on a GPU, outside any run.
#include <mutex>

#include "base/fail.h"
#include "cuda/backend.h"
#include "cuda/runtime/caller_stream.h"
#include "cuda/runtime/pending_work.h"
#include "cuda/runtime/stream.h"
#include "cuda/runtime/tensor_pools.h"
#include "steppe/synchronize.h"

namespace steppe::cuda {
namespace {

struct CopyStream {
  explicit CopyStream(const Gpu& gpu) : stream(gpu) {}

  std::mutex mutex;
  Stream stream;
};

}  // namespace

Tensor allocate(DType dtype, std::vector<std::int64_t> shape, int device) {
  const Gpu& gpu = open_gpu(device);
  const UsingGpu scope(gpu);
  return per_gpu<TensorPools>(gpu).device_tensor(dtype, std::move(shape));
}

void copy(const Tensor& from, const Tensor& to) {
  for (const Device device : {from.device(), to.device()}) {
    if (!device.is_cuda()) continue;
    const UsingGpu scope(open_gpu(device.index));
    PendingWork::on(device.index).wait();
  }
  // On the source's GPU, so that the copy follows the caller's work on that GPU's default stream.
  const Gpu& gpu = open_gpu((from.device().is_cuda() ? from : to).device().index);
  const UsingGpu scope(gpu);
  CopyStream& shared = per_gpu<CopyStream>(gpu);
  const std::lock_guard lock(shared.mutex);
  try {
    if (!from.device().is_cuda()) {
      shared.stream.upload(from.data(), to.data(), from.bytes());
    } else if (!to.device().is_cuda()) {
      shared.stream.download(from.data(), to.data(), from.bytes());
    } else {
      shared.stream.copy(from.data(), to.data(), from.bytes());
    }
    shared.stream.wait();
  } catch (...) {
    shared.stream.abandon();
    throw;
  }
}

}  // namespace steppe::cuda

void steppe::synchronize(Device device) {
  if (!device.is_cuda()) return;
  const cuda::UsingGpu scope(cuda::open_gpu(device.index));
  cuda::check(cuda::driver().cuCtxSynchronize(), "finish its work");
}

void steppe::synchronize_stream(Device device, void* stream) {
  if (!device.is_cuda()) return;
  const cuda::UsingGpu scope(cuda::open_gpu(device.index));
  auto* const handle = static_cast<CUstream>(stream);
  if (cuda::is_capturing(handle))
    fail(ErrorKind::kInvalidArgument, "the stream is being captured, so nothing can wait for it");
  cuda::check(cuda::driver().cuStreamSynchronize(handle), "finish its work");
}

void steppe::synchronize_before_next_use(Device device) {
  if (!device.is_cuda()) return;
  cuda::PendingWork::on(device.index).add_all_streams();
}
