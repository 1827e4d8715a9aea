#include "cuda/jit/modules.h"

#include <algorithm>
#include <bit>
#include <map>
#include <string>

#include "base/switches.h"
#include "steppe/interrupt.h"

namespace steppe::cuda {
namespace {

/// The modules that sessions of this process hold, by GPU and key.
class LiveModules {
 public:
  std::shared_ptr<const Module> find(int device, const std::string& key) {
    const std::lock_guard lock(mutex_);
    const auto found = modules_.find({device, key});
    return found == modules_.end() ? nullptr : found->second.lock();
  }

  void add(int device, const std::vector<std::string>& keys, const Modules& modules) {
    const std::lock_guard lock(mutex_);
    std::erase_if(modules_, [](const auto& entry) { return entry.second.expired(); });
    for (std::size_t i = 0; i < keys.size(); ++i) modules_[{device, keys[i]}] = modules[i];
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<int, std::string>, std::weak_ptr<const Module>> modules_;
};

using Handle = std::shared_ptr<const Owned<CUmodule>>;

Handle load_cubin(const Gpu& gpu, const std::string& cubin) {
  CUmodule handle = nullptr;
  check(driver().cuModuleLoadData(&handle, cubin.data()), "load a kernel");
  return std::make_shared<const Owned<CUmodule>>(own(gpu, handle, driver().cuModuleUnload));
}

std::shared_ptr<const Module> load_kernel(const Gpu& gpu, const Handle& handle, const std::string& entry) {
  const Driver& api = driver();
  auto module = std::make_shared<Module>();
  module->handle = handle;
  // Under lazy loading it is this call that moves the code to the GPU, so the first launch does not.
  check(api.cuModuleGetFunction(&module->function, handle->get(), entry.c_str()), "find a kernel in its module");

  const auto set = [&](CUfunction_attribute attribute, int value) {
    check(api.cuFuncSetAttribute(module->function, attribute, value), "set up a kernel");
  };
  int static_bytes = 0;
  check(api.cuFuncGetAttribute(&static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, module->function), "size a kernel");
  module->max_shared_bytes = gpu.shared_bytes_per_block - static_bytes;
  set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, module->max_shared_bytes);
  // Kernels that split L1 differently cannot share a multiprocessor, and so could not overlap.
  set(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, static_cast<int>(switches::kCarveout.number(100)));
  return module;
}

}  // namespace

Modules load_modules(int device, const std::vector<const KernelSource*>& sources, KernelCache& cache) {
  static auto* const live = new LiveModules;
  Modules modules;
  std::vector<std::string> keys;
  std::vector<const KernelSource*> missing;
  for (const KernelSource* source : sources) {
    keys.push_back(cache.key_of(*source));
    modules.push_back(live->find(device, keys.back()));
    if (!modules.back()) missing.push_back(source);
  }
  const std::vector<Binary> binaries = cache.fetch(missing);

  const Gpu& gpu = open_gpu(device);
  const UsingGpu scope(gpu);
  std::map<std::string, Handle> handles;
  for (std::size_t i = 0, next = 0; i < sources.size(); ++i) {
    InterruptCheck::poll();
    if (modules[i]) continue;
    const Binary& binary = binaries[next++];
    Handle& handle = handles[binary.key];
    if (!handle) handle = load_cubin(gpu, *binary.cubin);
    modules[i] = load_kernel(gpu, handle, binary.entry);
  }
  live->add(device, keys, modules);
  return modules;
}

int largest_cluster(const Gpu& gpu, const Module& module) {
  const UsingGpu scope(gpu);
  // A grid that every size of cluster divides.
  const CUlaunchConfig config{16, 1, 1, 1, 1, 1, static_cast<unsigned>(module.max_shared_bytes), nullptr, nullptr, 0};
  int blocks = 0;
  check(driver().cuOccupancyMaxPotentialClusterSize(&blocks, module.function, &config),
        "give the size of its clusters");
  return static_cast<int>(std::bit_floor(static_cast<unsigned>(std::max(blocks, 1))));
}

}  // namespace steppe::cuda
