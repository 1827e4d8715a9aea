// Modules, functions and launches.
#include "launch.h"

#include <algorithm>
#include <atomic>
#include <thread>

#include "capture.h"
#include "program.h"
#include "stream.h"

namespace steppe::host_gpu {
namespace {

unsigned most_parameter_bytes() { return emulated_driver_version() < 12010 ? 4096 : 32764; }

/// Of blocks that each need a multiprocessor to themselves. Smaller blocks are held to it too.
unsigned largest_cluster(const Chip& chip) { return std::min<unsigned>(kMostBlocksInCluster, chip.multiprocessors); }

std::atomic<std::int64_t> launches_before_refusal = -1;
/// The first launch from any other thread fails, unless this is no thread.
std::atomic<std::thread::id> spared_thread;
std::atomic<bool> next_launch_times_out = false;
std::atomic<int> launches_in_batch = 0;
std::atomic<int> longest_batch = 0;

struct Module {
  Program program;
  const Chip* chip = nullptr;
  std::map<std::string, CUfunction> functions;
};
using Modules = Handles<CUmodule, Module>;

struct Function {
  const Module* module = nullptr;
  KernelText text;
  int most_shared_bytes = 48 << 10;
  /// Null until the first launch.
  const Entry* entry = nullptr;
};
using Functions = Handles<CUfunction, Function>;

}  // namespace

Grid make_grid(const CUDA_KERNEL_NODE_PARAMS& launch) {
  Function& function = *Functions::find(launch.func);
  require(function.module->chip == &current_chip(), "{} was loaded in another context", function.text.name);
  if (!function.entry) function.entry = &load_kernel(function.module->program, function.text);
  Grid grid{.name = function.text.name,
            .entry = function.entry,
            .chip = function.module->chip,
            .blocks = {launch.gridDimX, launch.gridDimY, launch.gridDimZ},
            .threads = {launch.blockDimX, launch.blockDimY, launch.blockDimZ},
            .shared_bytes = launch.sharedMemBytes};
  const Index3 blocks = grid.blocks;
  require(blocks.x - 1 < 0x7fffffff && blocks.y - 1 < 0xffff && blocks.z - 1 < 0xffff, "{} has a grid of {}x{}x{}",
          grid.name, blocks.x, blocks.y, blocks.z);
  const std::uint64_t threads = std::uint64_t{grid.threads.x} * grid.threads.y * grid.threads.z;
  require(threads >= 1 && threads <= std::min(grid.entry->most_threads, 1024U) && grid.threads.z <= 64,
          "{} has {} threads in a block, and is compiled for {}", grid.name, threads, grid.entry->most_threads);
  require(grid.shared_bytes <= function.most_shared_bytes, "{} wants {} bytes of shared memory, and is allowed {}",
          grid.name, grid.shared_bytes, function.most_shared_bytes);
  require(grid.entry->parameter_bytes <= most_parameter_bytes(), "the parameter of {} is too large", grid.name);
  require(launch.kernelParams && !launch.extra, "only kernelParams is emulated");
  const auto* parameter = static_cast<const std::byte*>(launch.kernelParams[0]);
  grid.parameter.assign(parameter, parameter + grid.entry->parameter_bytes);
  return grid;
}

void end_batch() { longest_batch = std::max(longest_batch.load(), launches_in_batch.exchange(0)); }

void set_cluster(Grid& grid, Index3 extents) {
  const unsigned size = extents.x * extents.y * extents.z;
  if (grid.chip->capability < 90 || size == 0 || size > largest_cluster(*grid.chip) || grid.blocks.x % extents.x != 0 ||
      grid.blocks.y % extents.y != 0 || grid.blocks.z % extents.z != 0) {
    refuse(CUDA_ERROR_INVALID_CLUSTER_SIZE, "{} cannot split a grid of {}x{}x{} into clusters of {}x{}x{}",
           grid.chip->name, grid.blocks.x, grid.blocks.y, grid.blocks.z, extents.x, extents.y, extents.z);
  }
  grid.cluster = extents;
}

}  // namespace steppe::host_gpu

using namespace steppe::host_gpu;

CUresult cuModuleLoadData(CUmodule* handle, const void* image) {
  return call([&] {
    require_capture_allows("cuModuleLoadData");
    auto module = std::make_shared<Module>(Module{unpack(image), &current_chip()});
    const int built_for = module->program.capability;
    if (built_for / 10 != module->chip->capability / 10 || built_for > module->chip->capability) {
      refuse(CUDA_ERROR_NO_BINARY_FOR_GPU, "an image for sm_{} does not run on {}", built_for, module->chip->name);
    }
    *handle = Modules::add(std::move(module));
  });
}

CUresult cuModuleUnload(CUmodule handle) {
  return call([&] {
    require_capture_allows("cuModuleUnload");
    for (const auto& [name, function] : Modules::find(handle)->functions) Functions::remove(function);
    Modules::remove(handle);
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
  return call([&] {
    Module& module = *Modules::find(handle);
    KernelText text = find_kernel(module.program, name);
    CUfunction& known = module.functions[name];
    if (!known) known = Functions::add(std::make_shared<Function>(Function{&module, std::move(text)}));
    *function = known;
  });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction handle) {
  return call([&] {
    Functions::find(handle);
    require(attribute == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, "only the size of static shared memory is emulated");
    *value = 0;
  });
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
  return call([&] {
    Function& function = *Functions::find(handle);
    if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) return;
    require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, "the attribute is not emulated");
    require(value <= function.module->chip->shared_per_block(), "no block gets {} bytes of shared memory", value);
    function.most_shared_bytes = value;
  });
}

CUresult cuOccupancyMaxPotentialClusterSize(int* blocks, CUfunction handle, const CUlaunchConfig* config) {
  return call([&] {
    const Function& function = *Functions::find(handle);
    require(current_chip().capability >= 90, "{} has no clusters", current_chip().name);
    require(config->sharedMemBytes <= function.most_shared_bytes, "{} is allowed less shared memory",
            function.text.name);
    *blocks = static_cast<int>(largest_cluster(current_chip()));
  });
}

/// For tests: the next launch on a stream by any thread but the caller fails. Without `wanted`, none does.
extern "C" [[gnu::visibility("default")]] void refuse_launch_on_another_thread(bool wanted) {
  spared_thread = wanted ? std::this_thread::get_id() : std::thread::id();
}

/// For tests: of the launches on streams from now on, the one after this many fails.
extern "C" [[gnu::visibility("default")]] void refuse_launch_after(int launches) { launches_before_refusal = launches; }

/// For tests: the next launch fails as it does after the system's watchdog has reset the GPU.
extern "C" [[gnu::visibility("default")]] void time_out_next_launch() { next_launch_times_out = true; }

/// For tests: the most launches between two queries or waits since the last call.
extern "C" [[gnu::visibility("default")]] int take_longest_batch() { return longest_batch.exchange(0); }

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void** extra) {
  return call([&] {
    ++launches_in_batch;
    if (next_launch_times_out.exchange(false)) refuse(CUDA_ERROR_LAUNCH_TIMEOUT, "the launch timed out");
    if (launches_before_refusal-- == 0) refuse(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, "a test asked for a refusal");
    if (const std::thread::id spared = spared_thread;
        spared != std::thread::id() && spared != std::this_thread::get_id()) {
      spared_thread = std::thread::id();
      refuse(CUDA_ERROR_LAUNCH_TIMEOUT, "a test asked for a refusal on another thread");
    }
    Grid grid = make_grid({function, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                           config->blockDimY, config->blockDimZ, config->sharedMemBytes, parameters, extra});
    bool overlaps = false;
    for (unsigned i = 0; i < config->numAttrs; ++i) {
      const CUlaunchAttribute& attribute = config->attrs[i];
      if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
        set_cluster(grid, {attribute.value.clusterDim.x, attribute.value.clusterDim.y, attribute.value.clusterDim.z});
      } else if (attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
        overlaps = attribute.value.programmaticStreamSerializationAllowed != 0 && grid.chip->capability >= 90;
      } else if (attribute.id == CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) {
        require_launch_carveouts();
      } else {
        require(attribute.id == CU_LAUNCH_ATTRIBUTE_IGNORE, "the launch attribute is not emulated");
      }
    }
    enqueue_kernel(config->hStream, std::move(grid), overlaps);
  });
}
