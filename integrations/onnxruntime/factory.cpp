// The two functions that ONNX Runtime looks for in a plugin, and the factories that they make.
#include <algorithm>
#include <span>
#include <string_view>

#include "gpu_memory.h"
#include "provider.h"
#include "steppe/device.h"

namespace steppe::ort {
namespace {

/// In the metadata of a listing of `kCudaProviderName`.
constexpr const char* kGpuKey = "device_id";

/// ONNX Runtime often finds no GPU in a container or a virtual machine. A listing then hangs on the CPU, which changes
/// nothing about where models run.
const OrtHardwareDevice* listed_device(std::span<const OrtHardwareDevice* const> devices) {
  const OrtHardwareDevice* cpu = nullptr;
  for (const OrtHardwareDevice* device : devices) {
    const OrtHardwareDeviceType type = api().HardwareDevice_Type(device);
    if (type == OrtHardwareDeviceType_GPU && api().HardwareDevice_VendorId(device) == kNvidia) return device;
    if (type == OrtHardwareDeviceType_CPU && cpu == nullptr) cpu = device;
  }
  return cpu;
}

/// The provider whose tensors are in host memory. It is listed once, and its options choose the GPU.
struct Factory : OrtEpFactory {
  Factory() : OrtEpFactory{} {
    ort_version_supported = kApiVersion;
    GetName = [](const OrtEpFactory*) noexcept { return kProviderName; };
    GetVendor = [](const OrtEpFactory*) noexcept { return "Steppe"; };
    GetVendorId = [](const OrtEpFactory*) noexcept { return std::uint32_t{0}; };
    GetVersion = [](const OrtEpFactory* self) noexcept {
      return static_cast<const Factory*>(self)->version_text.c_str();
    };
    GetSupportedDevices = [](OrtEpFactory* self, const OrtHardwareDevice* const* devices, std::size_t count,
                             OrtEpDevice** listed, std::size_t room, std::size_t* listed_count) noexcept {
      const OrtHardwareDevice* device = listed_device({devices, count});
      *listed_count = device != nullptr && room > 0 ? 1 : 0;
      return *listed_count == 0 ? nullptr : api().GetEpApi()->CreateEpDevice(self, device, nullptr, nullptr, listed);
    };
    CreateEp = [](OrtEpFactory*, const OrtHardwareDevice* const*, const OrtKeyValuePairs* const*, std::size_t,
                  const OrtSessionOptions* options, const OrtLogger* logger, OrtEp** provider) noexcept {
      return guarded([&] { *provider = new Provider(options, std::nullopt, logger); });
    };
    ReleaseEp = [](OrtEpFactory*, OrtEp* provider) noexcept { delete static_cast<Provider*>(provider); };

    // ONNX Runtime sees only host memory, so there are no allocators, copies or streams to offer it.
    CreateAllocator = [](OrtEpFactory*, const OrtMemoryInfo*, const OrtKeyValuePairs*,
                         OrtAllocator** allocator) noexcept -> OrtStatus* {
      *allocator = nullptr;
      return nullptr;
    };
    ReleaseAllocator = [](OrtEpFactory*, OrtAllocator*) noexcept {};
    CreateDataTransfer = [](OrtEpFactory*, OrtDataTransferImpl** transfer) noexcept -> OrtStatus* {
      *transfer = nullptr;
      return nullptr;
    };
    IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
  }

  virtual ~Factory() = default;

  std::string version_text = version();
};

/// The provider whose tensors are on the GPU. ONNX Runtime ties memory to a listing, so each usable GPU has one.
class CudaFactory final : public Factory {
 public:
  CudaFactory() {
    GetName = [](const OrtEpFactory*) noexcept { return kCudaProviderName; };
    GetSupportedDevices = [](OrtEpFactory* self, const OrtHardwareDevice* const* devices, std::size_t count,
                             OrtEpDevice** listed, std::size_t room, std::size_t* listed_count) noexcept {
      return guarded([&] {
        *listed_count = static_cast<CudaFactory*>(self)->list(listed_device({devices, count}), {listed, room});
      });
    };
    CreateEp = [](OrtEpFactory*, const OrtHardwareDevice* const*, const OrtKeyValuePairs* const* metadata, std::size_t,
                  const OrtSessionOptions* options, const OrtLogger* logger, OrtEp** provider) noexcept {
      return guarded(
          [&] { *provider = new Provider(options, std::stoi(api().GetKeyValue(metadata[0], kGpuKey)), logger); });
    };
    CreateAllocator = [](OrtEpFactory*, const OrtMemoryInfo* info, const OrtKeyValuePairs*,
                         OrtAllocator** allocator) noexcept {
      return guarded([&] { *allocator = new GpuAllocator(info); });
    };
    ReleaseAllocator = [](OrtEpFactory*, OrtAllocator* allocator) noexcept {
      delete static_cast<GpuAllocator*>(allocator);
    };
    CreateDataTransfer = [](OrtEpFactory*, OrtDataTransferImpl** transfer) noexcept {
      return guarded([&] { *transfer = new DataTransfer; });
    };
  }

 private:
  std::size_t list(const OrtHardwareDevice* device, std::span<OrtEpDevice*> listings) {
    std::size_t count = 0;
    for (const GpuInfo& gpu : system_info().gpus) {
      if (device == nullptr || !gpu.problem.empty() || count == listings.size()) continue;
      OrtKeyValuePairs* made = nullptr;
      api().CreateKeyValuePairs(&made);
      const KeyValuePairs metadata(made, api().ReleaseKeyValuePairs);
      api().AddKeyValuePair(made, kGpuKey, std::to_string(gpu.index).c_str());
      OrtEpDevice*& listing = listings[count++];
      check(api().GetEpApi()->CreateEpDevice(this, device, made, nullptr, &listing));
      for (const OrtAllocatorType type : {OrtDeviceAllocator, OrtReadOnlyAllocator}) {
        const MemoryInfo& info = memories_.emplace_back(describe_gpu_memory(gpu.index, type));
        check(api().GetEpApi()->EpDevice_AddAllocatorInfo(listing, info.get()));
      }
    }
    return count;
  }

  std::vector<MemoryInfo> memories_;
};

}  // namespace
}  // namespace steppe::ort

#ifdef _WIN32
#define STEPPE_PLUGIN_API __declspec(dllexport)
#else
#define STEPPE_PLUGIN_API STEPPE_API
#endif

// NOLINTBEGIN(readability-identifier-naming): the names are ONNX Runtime's.
extern "C" STEPPE_PLUGIN_API OrtStatus* CreateEpFactories(const char* registered_name, const OrtApiBase* base,
                                                          const OrtLogger* /*logger*/, OrtEpFactory** factories,
                                                          std::size_t room, std::size_t* count) {
  using namespace steppe::ort;
  if (!connect(*base))
    return base->GetApi(1)->CreateStatus(ORT_FAIL, "Steppe's plugin needs ONNX Runtime 1.23 or later");
  return guarded([&] {
    *count = std::min<std::size_t>(room, 1);
    if (*count > 0)
      factories[0] = std::string_view(registered_name) == kCudaProviderName ? new CudaFactory : new Factory;
  });
}

extern "C" STEPPE_PLUGIN_API OrtStatus* ReleaseEpFactory(OrtEpFactory* factory) {
  delete static_cast<steppe::ort::Factory*>(factory);
  return nullptr;
}
// NOLINTEND(readability-identifier-naming)
