#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "cuda/runtime/execution_context.h"
#include "plan/executable.h"

namespace steppe::cuda {

/// Moves the inputs and outputs of one run between the caller's memory and memory that kernels can use.
class RunIo {
 public:
  RunIo(ExecutionContext& context, const std::vector<Destination>& destinations)
      : context_(context), plan_(context.loaded.plan), destinations_(destinations), results_(destinations.size()) {}

  /// Gives the frame the inputs' addresses, and queues the copies of those that kernels cannot use in place.
  void place_inputs(const std::vector<Tensor>& inputs);
  /// Where kernels are to write an output's buffer.
  void* place_output(int buffer, std::size_t bytes);
  /// Whether an output's shape depends on a count, for which `copy_outputs` would wait.
  bool has_counted_output() const { return has_counted_output_; }
  /// After the last launch: queues the copies of the outputs that kernels did not write in place.
  void copy_outputs();
  std::vector<Tensor> take_results() { return std::move(results_); }

  /// Whether the caller may go on while kernels still use `tensors` and the destinations. That needs every tensor that
  /// the GPU touches to have an owner, and the GPU to write to none of the caller's host memory.
  bool can_outlive_call(const std::vector<Tensor>& tensors) const;

 private:
  void* take_io_buffer(std::size_t bytes);
  void make_result(int index);

  ExecutionContext& context_;
  const Plan& plan_;
  const std::vector<Destination>& destinations_;
  const std::vector<Tensor>* inputs_ = nullptr;
  std::vector<Tensor> results_;
  std::size_t io_bytes_ = 0;
  bool has_counted_output_ = false;
};

}  // namespace steppe::cuda
