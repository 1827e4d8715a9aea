#include "gpu_memory.h"

#include <map>
#include <mutex>
#include <utility>

#include "base/fail.h"
#include "steppe/device.h"
#include "stream_order.h"

namespace steppe::ort {
namespace {

struct Block {
  Tensor bytes;
  bool holds_initializers = false;
};

/// What ONNX Runtime has allocated and not freed.
class Blocks {
 public:
  /// Never destroyed, since values may be freed while the process exits.
  static Blocks& all() {
    static auto* const blocks = new Blocks;
    return *blocks;
  }

  void add(Block block) {
    auto made = std::make_shared<Block>(std::move(block));
    const std::lock_guard lock(mutex_);
    by_start_.emplace(made->bytes.data_as<char>(), made);
  }

  void remove(const void* start) {
    const std::lock_guard lock(mutex_);
    by_start_.erase(static_cast<const char*>(start));
  }

  /// The block that holds the address, or null. ONNX Runtime may cut several tensors from one.
  std::shared_ptr<Block> around(const void* address) const {
    const auto* byte = static_cast<const char*>(address);
    const std::lock_guard lock(mutex_);
    const auto after = by_start_.upper_bound(byte);
    if (after == by_start_.begin()) return nullptr;
    const auto& [start, block] = *std::prev(after);
    return std::less<>()(byte, start + block->bytes.bytes()) ? block : nullptr;
  }

 private:
  mutable std::mutex mutex_;
  std::map<const char*, std::shared_ptr<Block>> by_start_;
};

const OrtEpApi& ep_api() { return *api().GetEpApi(); }

bool is_host(const OrtMemoryDevice* device) {
  return ep_api().MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_CPU ||
         ep_api().MemoryDevice_GetMemoryType(device) == OrtDeviceMemoryType_HOST_ACCESSIBLE;
}

bool is_cuda(const OrtMemoryDevice* device) {
  return !is_host(device) && ep_api().MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_GPU &&
         ep_api().MemoryDevice_GetVendorId(device) == kNvidia;
}

}  // namespace

MemoryInfo describe_gpu_memory(int gpu, OrtAllocatorType type) {
  OrtMemoryInfo* info = nullptr;
  // The name, vendor and alignment are those that ONNX Runtime's languages give to "cuda".
  check(api().CreateMemoryInfo_V2("Cuda", OrtMemoryInfoDeviceType_GPU, kNvidia, gpu, OrtDeviceMemoryType_DEFAULT, 0,
                                  type, &info));
  return {info, api().ReleaseMemoryInfo};
}

GpuAllocator::GpuAllocator(const OrtMemoryInfo* info)
    : OrtAllocator{},
      info_(info),
      device_(Device::cuda(get(api().MemoryInfoGetId, info))),
      is_for_initializers_(get(api().MemoryInfoGetType, info) == OrtReadOnlyAllocator) {
  version = kApiVersion;
  Alloc = Reserve = [](OrtAllocator* self, std::size_t bytes) { return static_cast<GpuAllocator*>(self)->take(bytes); };
  Free = [](OrtAllocator*, void* start) { Blocks::all().remove(start); };
  Info = [](const OrtAllocator* self) { return static_cast<const GpuAllocator*>(self)->info_; };
}

// An allocator has no way to report a failure but null, which `tensor_of` then meets.
void* GpuAllocator::take(std::size_t bytes) const noexcept try {
  if (bytes == 0) return nullptr;
  const Tensor memory = allocate(DType::kUint8, {static_cast<std::int64_t>(bytes)}, device_);
  Blocks::all().add({memory, is_for_initializers_});
  return memory.data();
} catch (const std::exception&) {
  return nullptr;
}

DataTransfer::DataTransfer() : OrtDataTransferImpl{} {
  ort_version_supported = kApiVersion;
  Release = [](OrtDataTransferImpl* self) noexcept { delete static_cast<DataTransfer*>(self); };
  CanCopy = [](const OrtDataTransferImpl*, const OrtMemoryDevice* from, const OrtMemoryDevice* to) noexcept {
    return is_cuda(from) ? is_cuda(to) || is_host(to) : is_host(from) && is_cuda(to);
  };
  CopyTensors = [](OrtDataTransferImpl*, const OrtValue** from, OrtValue** to, OrtSyncStream**,
                   std::size_t count) noexcept {
    return guarded([&] {
      StreamOrder::of_thread().wait();
      for (std::size_t i = 0; i < count; ++i) copy(tensor_of(from[i]), tensor_of(to[i]));
    });
  };
}

Tensor tensor_of(const OrtValue* value) {
  Tensor view = view_of(value);
  const OrtMemoryDevice* device = ep_api().Value_GetMemoryDevice(value);
  if (is_host(device)) return view;
  if (view.size() > 0 && view.data() == nullptr)
    fail(ErrorKind::kOutOfMemory, "the GPU gave no memory for a tensor of {}", describe(view.dtype(), view.shape()));
  return {view.dtype(), view.shape(), view.data(), Blocks::all().around(view.data()),
          Device::cuda(static_cast<int>(ep_api().MemoryDevice_GetDeviceId(device)))};
}

bool is_initializer(const OrtValue* value) {
  const std::shared_ptr<Block> block = Blocks::all().around(get(api().GetTensorData, value));
  return block != nullptr && block->holds_initializers;
}

}  // namespace steppe::ort
