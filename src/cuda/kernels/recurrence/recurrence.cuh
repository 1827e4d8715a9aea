// All steps of an LSTM or GRU in one launch. Sequences do not depend on each other, so a cluster takes a few of them in
// one direction from start to end, with its weights in shared memory. Its blocks share the units, and send each other
// the hidden state after each step.
#pragma once

#include "cell_math.h"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "sm90_intrinsics.cuh"
#endif
#include "prelude.cuh"
#include "recurrence_layout.cuh"

namespace steppe {

/// `Extents` gives the steps and the batch.
template <bool kIsLstm, bool kIsReversed, int kDirections, int kWidth, int kBlocks, int kKeptLines, class Arguments,
          class Extents, class Projected, class Weight, class Bias, class Initial, class Lengths, class Result>
class Recurrence {
 public:
  STEPPE_DEVICE explicit Recurrence(const Arguments& args) : args_(args) {}

  STEPPE_DEVICE void run() {
    begin_kernel(args_.control);
    const auto [steps, batch] = measure<Extents, 2>(args_).values;
    batch_ = batch;
    if (first_row_ < batch) take_steps(steps);
    end_kernel(args_.control);
  }

 private:
  using Index = typename Arguments::Index;
  static constexpr RecurrenceLayout kLayout{kWidth, kBlocks};
  static constexpr int kThreads = RecurrenceLayout::kThreads;
  static constexpr int kRows = RecurrenceLayout::kRows;
  static constexpr int kUnits = kLayout.units;
  static constexpr int kSlices = kLayout.slices;
  static constexpr int kPitch = kLayout.pitch;
  static constexpr int kFixedVectors = kLayout.fixed_vectors;
  static constexpr int kGates = kIsLstm ? 4 : 3;
  /// A cell is one unit of one sequence. Neighbouring threads have a unit's cells.
  static constexpr int kCells = (kUnits * kRows + kThreads - 1) / kThreads;

  // Shared memory, in vectors: two barriers; the hidden states of two steps, with a unit's rows in a vector; each
  // slice's sums, and the first lines of the weight, both with a unit's gates in a vector.
  static STEPPE_DEVICE unsigned barrier(int side) { return shared_address(shared_memory()) + 8 * side; }
  static STEPPE_DEVICE float4* hidden(int side) {
    return reinterpret_cast<float4*>(shared_memory()) + 1 + side * kUnits * kBlocks;
  }
  static STEPPE_DEVICE float4* sums(int slice, int row) { return hidden(2) + (slice * kRows + row) * kPitch; }
  static STEPPE_DEVICE float4* kept(int line) { return hidden(0) - 1 + kFixedVectors + line * kUnits; }

  static STEPPE_DEVICE int own_unit(int cell) { return (cell * kThreads + threadIdx.x) / kRows; }
  STEPPE_DEVICE Index row() const { return first_row_ + threadIdx.x % kRows; }
  STEPPE_DEVICE bool exists(int cell) const {
    return own_unit(cell) < kUnits && first_unit_ + own_unit(cell) < kWidth && row() < batch_;
  }
  STEPPE_DEVICE int column_of(int cell) const { return direction_ * kWidth + first_unit_ + own_unit(cell); }

  template <class Stage>
  STEPPE_DEVICE float read(Index matrix, int position) const {
    float value[1];
    evaluate<Stage>(args_, matrix, row(), position, value);
    return value[0];
  }

  STEPPE_DEVICE void write(Index time, int cell, float value) const {
    float values[] = {value};
    evaluate<Result>(args_, 0, time * batch_ + row(), column_of(cell), values);
  }

  STEPPE_DEVICE float4 weight(int line, int unit) const {
    float gates[4];
    evaluate<Weight>(args_, direction_, line, min(first_unit_ + unit, kWidth - 1), gates);
    return {gates[0], gates[1], gates[2], gates[3]};
  }

  STEPPE_DEVICE void fill_shared_memory() const {
#pragma unroll 8
    for (int i = threadIdx.x; i < kKeptLines * kUnits; i += kThreads) kept(0)[i] = weight(i / kUnits, i % kUnits);
    for (int i = threadIdx.x; i < kWidth * kRows; i += kThreads)
      reinterpret_cast<float*>(hidden(0))[i] = row() < batch_ ? read<Initial>(0, direction_ * kWidth + i / kRows) : 0;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    if constexpr (kBlocks > 1) {
      if (threadIdx.x < 2) mbarrier_init(barrier(threadIdx.x), 1), fence_mbarrier_init();
      __syncthreads();
      cluster_arrive();
      cluster_wait();
    }
#endif
    __syncthreads();
  }

  /// The threads of one unit each take a slice of the lines.
  STEPPE_DEVICE void multiply(int side) const {
    for (int item = threadIdx.x; item < kSlices * kUnits; item += kThreads) {
      const int unit = item % kUnits;
      float4 totals[kRows] = {};
      const auto add = [&](int line, const float4& gates) {
        const float4 vector = hidden(side)[line];
        const float states[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          totals[i] = {fmaf(states[i], gates.x, totals[i].x), fmaf(states[i], gates.y, totals[i].y),
                       fmaf(states[i], gates.z, totals[i].z), fmaf(states[i], gates.w, totals[i].w)};
        }
      };
      int line = item / kUnits;
#pragma unroll 8
      for (; line < kKeptLines; line += kSlices) add(line, kept(line)[unit]);
#pragma unroll 16
      for (; kKeptLines < kWidth && line < kWidth; line += kSlices) add(line, weight(line, unit));
#pragma unroll
      for (int i = 0; i < kRows; ++i) sums(item / kUnits, i)[unit] = totals[i];
    }
    __syncthreads();
  }

  /// Gives every block the hidden states after step `done`. Two sides suffice: a block cannot get two steps ahead of
  /// one whose states it needs.
  STEPPE_DEVICE void exchange(const math::CellState (&states)[kCells], Index done) const {
    const int side = (done + 1) % 2;
    if constexpr (kBlocks == 1) {
#pragma unroll
      for (int cell = 0; cell < kCells; ++cell) {
        if (own_unit(cell) < kUnits)
          reinterpret_cast<float*>(hidden(side))[cell * kThreads + threadIdx.x] = states[cell].hidden;
      }
    } else {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
      if (threadIdx.x == 0) mbarrier_arrive_expect_tx(barrier(side), kUnits * kBlocks * 16);
#pragma unroll
      for (int cell = 0; cell < kCells; ++cell) {
        float rows[kRows];
#pragma unroll
        for (int i = 0; i < kRows; ++i)
          rows[i] = __shfl_sync(~0U, states[cell].hidden, threadIdx.x % 32 / kRows * kRows + i);
        for (int peer = threadIdx.x % kRows; peer < kBlocks && own_unit(cell) < kUnits; peer += kRows) {
          store_to_peer(address_in_peer(shared_address(hidden(side) + first_unit_ + own_unit(cell)), peer), rows[0],
                        rows[1], rows[2], rows[3], address_in_peer(barrier(side), peer));
        }
      }
      mbarrier_wait(barrier(side), done / 2 % 2);
#endif
    }
    __syncthreads();
  }

  STEPPE_DEVICE void take_steps(Index steps) const {
    fill_shared_memory();
    math::CellState states[kCells];
    float biases[kCells][4] = {};
    long long length[1] = {};
    if (row() < batch_) evaluate<Lengths>(args_, 0, 0, row(), length);
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) {
      if (!exists(cell)) continue;
      states[cell] = {read<Initial>(0, column_of(cell)), kIsLstm ? read<Initial>(1, column_of(cell)) : 0};
      evaluate<Bias>(args_, 0, direction_, first_unit_ + own_unit(cell), biases[cell]);
    }
#pragma unroll 1
    for (Index done = 0; done < steps; ++done) {
      const Index time = kIsReversed || direction_ == 1 ? steps - 1 - done : done;
      float inputs[kCells][kGates] = {};
#pragma unroll
      for (int n = 0; n < kCells * kGates; ++n) {
        const int column = (direction_ * kGates + n % kGates) * kWidth + first_unit_ + own_unit(n / kGates);
        if (exists(n / kGates)) inputs[n / kGates][n % kGates] = read<Projected>(time, column);
      }
      multiply(done % 2);
#pragma unroll
      for (int cell = 0; cell < kCells; ++cell) {
        if (!exists(cell)) continue;
        float recalled[] = {biases[cell][0], biases[cell][1], biases[cell][2], biases[cell][3]};
#pragma unroll 16
        for (int slice = 0; slice < kSlices; ++slice) {
          const float4 part = sums(slice, threadIdx.x % kRows)[own_unit(cell)];
          recalled[0] += part.x, recalled[1] += part.y, recalled[2] += part.z, recalled[3] += part.w;
        }
        if (time < length[0]) states[cell] = math::next_state<kIsLstm>(inputs[cell], recalled, states[cell]);
        write(time, cell, time < length[0] ? states[cell].hidden : 0);
      }
      exchange(states, done);
    }
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) {
      if (exists(cell)) write(steps, cell, states[cell].hidden);
      if (exists(cell) && kIsLstm) write(steps + 1, cell, states[cell].memory);
    }
  }

  const Arguments& args_;
  int first_unit_ = blockIdx.x % kBlocks * kUnits;
  int direction_ = blockIdx.x / kBlocks % kDirections;
  Index first_row_ = static_cast<Index>(blockIdx.x / (kBlocks * kDirections)) * kRows;
  Index batch_ = 0;
};

}  // namespace steppe
