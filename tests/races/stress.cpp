// Eight threads use sessions in every way at once, for ThreadSanitizer to watch. See run.py.
#include <dlfcn.h>
#include <fmt/core.h>

#include <array>
#include <atomic>
#include <filesystem>
#include <map>
#include <mutex>
#include <random>
#include <thread>

#include "cuda/runtime/stream.h"
#include "steppe/device.h"
#include "steppe/session.h"
#include "steppe/tensor_files.h"

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>

// libgomp is not instrumented. This stands before it, and tells the sanitizer what OpenMP promises: a region's work
// comes after its start and before its end.
extern "C" [[gnu::visibility("default"), gnu::no_sanitize_thread]] void GOMP_parallel(void (*work)(void*), void* data,
                                                                                      unsigned threads,
                                                                                      unsigned flags) {
  struct Region {
    void (*work)(void*);
    void* data;

    [[gnu::no_sanitize_thread]] static void enter(void* address) {
      auto& region = *static_cast<Region*>(address);
      __tsan_acquire(&region.work);
      region.work(region.data);
      __tsan_release(&region.data);
    }
  } region{work, data};
  static auto* const next = reinterpret_cast<decltype(&GOMP_parallel)>(dlsym(RTLD_NEXT, "GOMP_parallel"));
  __tsan_release(&region.work);
  next(Region::enter, &region, threads, flags);
  __tsan_acquire(&region.data);
}
#endif

namespace steppe {
namespace {

namespace fs = std::filesystem;
using Inputs = std::vector<NamedTensor>;

constexpr int kThreads = 8;
/// Room for two execution contexts, so that the others fail and free the idle ones.
constexpr std::size_t kTightLimit = 9 << 20;

std::string bytes_of(const std::vector<Tensor>& tensors) {
  std::string bytes;
  for (const Tensor& tensor : tensors) {
    if (tensor.size() > 0) bytes.append(copy_to(tensor, Device::cpu()).data_as<char>(), tensor.bytes());
  }
  return bytes;
}

/// One model on one device, and what a lone thread got from it.
class Trial {
 public:
  Trial(const fs::path& folder, Device device)
      : model_(Model::open(folder / "model.onnx")),
        options_{.device = device, .threads = 2},
        shared_(model_, options_),
        limited_(model_, {.device = device, .threads = 1, .gpu_mem_limit = kTightLimit}) {
    for (auto& stream : streams_) stream = make_stream();
    const Session alone(model_, options_);
    for (const auto& file : fs::directory_iterator(folder)) {
      if (file.path().extension() != ".npz") continue;
      const Inputs inputs = read_tensors(file.path());
      cases_.emplace_back(inputs, outcome_of([&] { return alone.run(inputs); }));
    }
  }

  /// Returns whether the outcome was the lone thread's.
  bool take_a_turn(std::minstd_rand& random) {
    const auto& [inputs, expected] = cases_.at(random() % cases_.size());
    const auto use = random() % 16;
    const std::string outcome = outcome_of([&, &inputs = inputs] {
      if (use == 0) return Session(model_, options_).run(inputs);
      if (use < 4) return limited_.run(inputs);
      if (use > 11) return run_on_a_stream(inputs, random);
      return pass_on(use < 8 ? run_on_the_device(inputs) : shared_.run(inputs));
    });
    return (outcome == expected || outcome.find("gpu_mem_limit") != std::string::npos) && stats().plans > 0;
  }

  SessionStats stats() const { return shared_.stats(); }

 private:
  template <class Run>
  static std::string outcome_of(const Run& run) {
    try {
      return bytes_of(run());
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kRunFailed && error.kind() != ErrorKind::kOutOfMemory) throw;
      return error.what();
    }
  }

  std::vector<Tensor> run_on_the_device(Inputs inputs) const {
    for (auto& [name, tensor] : inputs) {
      if (tensor.dtype() == DType::kFloat32) tensor = copy_to(tensor, shared_.device());
    }
    std::vector<OutputRequest> outputs;
    for (const ValueInfo& output : model_.info().outputs) outputs.push_back({output.name, shared_.device()});
    return shared_.run(inputs, outputs);
  }

  static cuda::Owned<CUstream> make_stream() {
    const cuda::Gpu& gpu = cuda::open_gpu(0);
    const cuda::UsingGpu scope(gpu);
    return cuda::create_stream(gpu, CU_STREAM_NON_BLOCKING);
  }

  /// On a stream that other threads use too. It leaves a second run in flight, for another thread to wait for or drop.
  std::vector<Tensor> run_on_a_stream(const Inputs& inputs, std::minstd_rand& random) {
    void* stream = streams_.at(random() % streams_.size()).get();
    const auto [outputs, handle] = shared_.enqueue(inputs, stream);
    RunHandle other = shared_.enqueue(inputs, {{model_.info().outputs.front().name, Device::cpu()}}, stream).handle;
    {
      const std::lock_guard lock(mutex_);
      std::swap(other, in_flight_);
    }
    if (random() % 2 == 0) {
      outcome_of([&] {
        other.wait();
        return std::vector<Tensor>();
      });
    }
    if (random() % 8 == 0) shared_.release_memory();
    handle.wait();
    return outputs;
  }

  /// Leaves the results for another thread to free.
  std::vector<Tensor> pass_on(std::vector<Tensor> results) {
    std::vector<Tensor> earlier = results;
    const std::lock_guard lock(mutex_);
    earlier.swap(latest_);
    return results;
  }

  Model model_;
  SessionOptions options_;
  Session shared_;
  Session limited_;
  std::vector<std::pair<Inputs, std::string>> cases_;
  std::mutex mutex_;
  std::vector<Tensor> latest_;
  std::array<cuda::Owned<CUstream>, 3> streams_;
  RunHandle in_flight_;
};

int count_wrong_outcomes(const fs::path& models, Device device, int turns) {
  std::map<std::string, Trial> trials;
  for (const auto& folder : fs::directory_iterator(models))
    trials.try_emplace(folder.path().filename(), folder, device);
  std::atomic<int> wrong = 0;
  const auto work = [&](int seed) {
    std::minstd_rand random(seed);
    // The threads start on one model, and drift apart.
    for (auto& [name, trial] : trials) {
      for (int turn = 0; turn < turns; ++turn) wrong.fetch_add(!trial.take_a_turn(random), std::memory_order_relaxed);
    }
  };
  std::vector<std::jthread> threads;
  for (int seed = 1; seed <= kThreads; ++seed) threads.emplace_back(work, seed);
  threads.clear();
  for (const auto& [name, trial] : trials) {
    const SessionStats stats = trial.stats();
    fmt::print("{} on {}: {} plans, {} direct runs, {} replays\n", name, name_of(device), stats.plans,
               stats.direct_runs, stats.graph_runs);
  }
  return wrong;
}

}  // namespace
}  // namespace steppe

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: stress_threads MODELS TURNS");
  int wrong = 0;
  for (const auto device : {steppe::Device::cpu(), steppe::Device::cuda()})
    wrong += steppe::count_wrong_outcomes(argv[1], device, std::stoi(argv[2]));
  fmt::print("{} outcomes differ from a lone thread's\n", wrong);
  return wrong == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
