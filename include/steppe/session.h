#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "steppe/model.h"
#include "steppe/tensor.h"

namespace steppe {

/// How a GPU treats float32 models. The CPU always computes in float32.
enum class Precision : std::uint8_t {
  kTf32,  ///< Matrix kernels round their operands to a 10-bit mantissa.
  kFp32,  ///< Exact float32.
  kFp16,  ///< Tensors that lead to matrix operands are stored as halves; arithmetic stays float32.
  kBf16,  ///< The same with bfloat16, which has float32's range and a 7-bit mantissa.
  kAuto,  ///< As `kFp16`, but a node that overflows float16 stays in float32 from then on, and the run is repeated.
};

/// Parses "tf32", "fp32", "fp16", "bf16" or "auto".
STEPPE_API Precision parse_precision(std::string_view text);
STEPPE_API std::string_view name_of(Precision precision);
/// Parses "cpu", "cuda" or "cuda:N"; "auto" gives no device.
STEPPE_API std::optional<Device> parse_device(std::string_view text);

struct SessionOptions {
  /// With none, the first usable GPU or else the CPU. A GPU named here that is not usable is an error.
  std::optional<Device> device;
  Precision precision = Precision::kTf32;
  /// Threads for the CPU back end; 0 means one for each core.
  int threads = 0;
  /// Where compiled kernels are kept. Empty means $STEPPE_CACHE_DIR, or else steppe/kernels in the user's cache folder.
  std::filesystem::path cache_dir;
  /// The most bytes of GPU memory that the session may hold for weights and for the tensors of its runs; 0 is no limit.
  std::size_t gpu_mem_limit = 0;
  /// Nodes that compute and store in exact float32 whatever the precision. Each entry is a name, or several with commas
  /// between; `*` stands for any text. A name that the model lacks is an error.
  std::vector<std::string> keep_fp32;
};

/// One output that a run should return, and where.
struct OutputRequest {
  std::string name;
  Device device;
  /// Memory to fill instead of a new tensor. It must have the output's type and shape; `device` is then ignored.
  std::optional<Tensor> into;
  /// Without `into`: gives the memory to fill, on `device`, once the run knows the output's type and shape.
  std::function<Tensor(DType, const std::vector<std::int64_t>&)> allocate = nullptr;
};

/// The end of a run that `Session::enqueue` queued. Copies share it, and any thread may use it. It may outlive its
/// session. Dropping it neither waits for the run nor stops it.
class STEPPE_API RunHandle {
 public:
  class State;

  /// That of a run that has ended well.
  RunHandle() = default;
  explicit RunHandle(std::shared_ptr<State> state) : state_(std::move(state)) {}

  /// Whether `wait` would return or throw at once.
  bool is_done() const;
  /// Waits for the run, fills its outputs in host memory, and throws its error if it had one.
  /// For a captured run it does not wait, and throws an error of the replays that have ended since the last call.
  void wait() const;

 private:
  std::shared_ptr<State> state_;
};

struct EnqueuedRun {
  /// Those on the GPU are ready for later work on the run's stream, and those in host memory after `handle.wait()`.
  std::vector<Tensor> outputs;
  RunHandle handle;
};

/// Counts since the session was made.
struct SessionStats {
  std::int64_t plans = 0;             ///< Plans built: one, unless a guard or an unusual input asked for more.
  std::int64_t kernels_compiled = 0;  ///< By NVRTC.
  std::int64_t kernels_from_cache = 0;
  std::int64_t direct_runs = 0;  ///< GPU runs that launched their kernels one by one.
  std::int64_t graph_runs = 0;   ///< GPU runs that replayed a CUDA graph.
  std::int64_t graphs_held = 0;
  std::int64_t weight_bytes = 0;  ///< On the session's device.
  std::int64_t arena_bytes = 0;   ///< On the session's device, over all execution contexts.
};

/// A model made ready for one device. Several threads may run it at once.
class STEPPE_API Session {
 public:
  explicit Session(Model model, const SessionOptions& options = {});
  Session(Session&&) noexcept;
  Session& operator=(Session&&) noexcept;
  ~Session();

  const ModelInfo& info() const;
  Device device() const;
  /// Why the session is on its device, in words.
  const std::string& device_reason() const;
  Precision precision() const;
  SessionStats stats() const;

  /// Runs the model, waits, and returns every output in host memory that the caller owns.
  /// Inputs may be in host memory or on the session's GPU.
  std::vector<Tensor> run(const std::vector<NamedTensor>& inputs) const;
  /// The same, for the requested outputs in their order.
  std::vector<Tensor> run(const std::vector<NamedTensor>& inputs, const std::vector<OutputRequest>& outputs) const;

  /// Queues a run on `stream`, a cudaStream_t or CUstream, and returns every output on the session's device. It waits
  /// only where the model reads a value back. If the stream is being captured, the run joins that CUDA graph.
  ///
  /// Steppe keeps tensors that have an owner until the run ends. The caller keeps the others, and all those of a
  /// captured run. On the CPU the run has ended when this returns.
  EnqueuedRun enqueue(const std::vector<NamedTensor>& inputs, void* stream) const;
  /// The same, for the requested outputs in their order.
  EnqueuedRun enqueue(const std::vector<NamedTensor>& inputs, const std::vector<OutputRequest>& outputs,
                      void* stream) const;

  /// Prepares the plan, memory and CUDA graphs for inputs of these shapes, by running the model on zeros. An input with
  /// a fixed shape need not be named. `examples` are for the inputs that cannot be zeros, such as a target shape.
  void warm_up(const std::map<std::string, std::vector<std::int64_t>>& shapes,
               const std::vector<NamedTensor>& examples = {}) const;
  /// Frees the memory and CUDA graphs that the session keeps between runs. Weights stay, and runs under way go on.
  void release_memory() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace steppe
