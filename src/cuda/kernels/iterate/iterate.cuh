// All steps of a loop in one launch. A thread keeps its part of the states in registers, and loads the operands of the
// next few steps while it computes these.
#pragma once

#include "prelude.cuh"

namespace steppe {

/// An element of a state, in whichever type generated code assigns. The compiler keeps only that member.
struct StateElement {
  float single = 0;
  double wide = 0;
  long long integer = 0;

  template <class T>
  STEPPE_DEVICE StateElement& operator=(T value) {
    if constexpr (math::kSame<T, float>) {
      single = value;
    } else if constexpr (math::kSame<T, double>) {
      wide = value;
    } else {
      integer = static_cast<long long>(value);
    }
    return *this;
  }

  template <class T>
  STEPPE_DEVICE operator T() const {  // NOLINT(google-explicit-constructor)
    if constexpr (math::kSame<T, float>) {
      return single;
    } else if constexpr (math::kSame<T, double>) {
      return wide;
    } else {
      return static_cast<T>(integer);
    }
  }
};

/// The neighbouring threads that share an item.
template <int kLanes>
struct LaneTeam {
  /// Every lane gets the same bits.
  template <class T, class Combine>
  static STEPPE_DEVICE T reduce(T value, int /*slot*/, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2)
      value = combine(value, static_cast<T>(__shfl_xor_sync(~0U, +value, distance)));
    return value;
  }
};

/// `Extents` gives the steps and the items. The stages take an item, a step and a lane.
template <int kThreads, int kLanes, int kElements, int kAhead, class Extents, class Start, class Step, class Finish,
          class Arguments>
STEPPE_DEVICE void take_steps(const Arguments& args) {
  using Index = typename Arguments::Index;
  begin_kernel(args.control);
  const auto extents = measure<Extents, 2>(args);
  const Index steps = extents.values[0];
  const Index first = static_cast<Index>(blockIdx.x) * (kThreads / kLanes);
  const bool inside = static_cast<Index>(threadIdx.x / kLanes) < extents.values[1] - first;
  const Index item = inside ? first + threadIdx.x / kLanes : first;
  const Index lane = threadIdx.x % kLanes;

  StateElement states[kElements];
  evaluate<Start>(args, item, 0, lane, states);
  if (steps > 0) {
    const auto columns = Step::fetch_columns(args, item, lane);
    typename Step::Cell coming[kAhead];
    const auto fetch_from = [&](Index step) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) coming[i] = Step::fetch(args, item, step + i, lane);
    };
    Index step = 0;
    if (steps >= kAhead) fetch_from(0);
#pragma unroll 1
    for (; steps - step >= kAhead; step += kAhead) {
      typename Step::Cell cells[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) cells[i] = coming[i];
      fetch_from(min(step + kAhead, steps - kAhead));
#pragma unroll
      for (int i = 0; i < kAhead; ++i) Step::finish(args, item, step + i, lane, columns, cells[i], states, inside);
    }
#pragma unroll 1
    for (; kAhead > 1 && step < steps; ++step)
      Step::finish(args, item, step, lane, columns, Step::fetch(args, item, step, lane), states, inside);
  }
  Finish::finish(args, item, 0, lane, Finish::fetch_columns(args, item, lane), Finish::fetch(args, item, 0, lane),
                 states, inside);
  end_kernel(args.control);
}

}  // namespace steppe
