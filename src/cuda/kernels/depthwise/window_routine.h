// What the two kernels of `prim::Depthwise` share: their extents and their generated stages.
#pragma once

#include <array>
#include <string>

#include "cuda/codegen/generated_routine.h"
#include "cuda/kernels/depthwise/depthwise_layout.cuh"

namespace steppe::cuda::depthwise {

class WindowRoutine : public GeneratedRoutine {
 protected:
  WindowRoutine(const Plan& plan, const Kernel& kernel);

  /// The struct `Input`, which loads `lanes` channels of x.
  std::string print_x(const Plan& plan, const Kernel& kernel, int lanes);
  /// The struct `Inner`, which takes the convolution's results through the maps before the windows.
  std::string print_inner(const Plan& plan, const Kernel& kernel, int lanes);
  /// The struct `Epilogue`. Where the kernel has sums, its `values` become those that it stores.
  std::string print_results(const Plan& plan, const Kernel& kernel, int lanes);

  /// All but the schedule.
  DepthwiseProblem problem_in(Frame& frame) const;
  std::int64_t batch_in(Frame& frame) const { return get(frame, batch_); }
  /// Fails if a grid cannot have this many.
  void check_tiles(std::int64_t count, Frame& frame) const;

  /// Of the convolution, or null without one.
  const OperandTraits* operand_ = nullptr;
  int channels_;
  int x_channels_;

 private:
  struct Axis {
    Wanted extent = 0;
    Wanted inner_extent = 0;
    Wanted pad = 0;
    Wanted x_extent = 0;
    Wanted x_pad = 0;
  };

  Operand weights_;
  Wanted batch_;
  std::array<Axis, 2> axes_;
};

}  // namespace steppe::cuda::depthwise
