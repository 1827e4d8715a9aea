#pragma once

#include <cstddef>
#include <unordered_map>
#include <utility>
#include <vector>

#include "cuda/runtime/execution_context.h"
#include "plan/executable.h"

namespace steppe::cuda {

/// Whether the GPU reads or writes the tensor's own memory, rather than a staged copy.
bool gpu_touches(const Tensor& tensor);

/// Moves the inputs and outputs of one run between the caller's memory and memory that kernels can use.
class RunIo {
 public:
  /// `stream` is the id of the caller's, or 0 for a blocking run.
  RunIo(ExecutionContext& context, const std::vector<Destination>& destinations, std::uint64_t stream = 0)
      : context_(context),
        plan_(context.loaded.plan),
        destinations_(destinations),
        stream_(stream),
        results_(destinations.size()) {}
  virtual ~RunIo() = default;

  /// Gives the frame the inputs' addresses, and queues the copies of those that kernels cannot use in place.
  /// `inputs` outlive the run.
  void place_inputs(const std::vector<Tensor>& inputs);
  /// Where kernels are to write an output's buffer.
  void* place_output(int buffer, std::size_t bytes);
  /// Whether an output's shape depends on a count, for which `copy_outputs` would wait.
  bool has_counted_output() const { return has_counted_output_; }
  /// After the last launch: queues the copies of the outputs that kernels did not write in place.
  void copy_outputs();
  std::vector<Tensor> take_results() { return std::move(results_); }
  /// All the results' memory that kernels may be writing.
  std::vector<Tensor> take_memory();
  /// Adds to `list` those of `results` whose memory the caller gave.
  void list_callers_memory(const std::vector<Tensor>& results, std::vector<Tensor>& list) const;
  /// A `Transfer` for a request on the GPU.
  Tensor transfer_on_gpu(const Tensor& result, const OutputRequest& request);

  /// Whether the caller may go on while kernels still use `tensors` and the destinations. That needs every tensor that
  /// the GPU touches to have an owner, and the GPU to write to none of the caller's host memory.
  bool can_outlive_call(const std::vector<Tensor>& tensors) const;

 protected:
  virtual Tensor new_gpu_tensor(DType dtype, const std::vector<std::int64_t>& shape);
  virtual void upload(const Tensor& tensor, void* to) { context_.stream.upload(tensor.data(), to, tensor.bytes()); }
  virtual void copy_on_gpu(const void* from, void* to, std::size_t bytes) { context_.stream.copy(from, to, bytes); }

 private:
  bool kernels_can_write(int index) const;
  void* take_io_buffer(std::size_t bytes);
  void* place_counted_output(int index, std::size_t bytes);
  void make_result(int index);

  ExecutionContext& context_;
  const Plan& plan_;
  const std::vector<Destination>& destinations_;
  std::uint64_t stream_;
  const std::vector<Tensor>* inputs_ = nullptr;
  std::vector<Tensor> results_;
  /// For each result that kernels write before its shape is known, memory of the size of its bound.
  std::unordered_map<int, Tensor> bounded_;
  std::size_t io_bytes_ = 0;
  bool has_counted_output_ = false;
};

}  // namespace steppe::cuda
