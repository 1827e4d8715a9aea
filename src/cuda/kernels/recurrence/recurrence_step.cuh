// One step of a wide LSTM or GRU: the product with the hidden state, and the gates. Every block needs the whole state
// of the step before, so a kernel boundary lies between steps, and no block waits for another. With programmatic
// dependent launch, a block copies its weights to shared memory while that step still runs.
#pragma once

#include "cell_math.h"
#include "prelude.cuh"
#include "recurrence_step_layout.cuh"

namespace steppe {

template <bool kLstm, bool kReversed, int kDirectionCount, int kHidden, int kRoundCount, int kKept, int kTileCount,
          OperandType kOperands, bool kConstantWeight>
struct RecurrenceStepConfig {
  static constexpr bool kIsLstm = kLstm;
  static constexpr bool kIsReversed = kReversed;
  static constexpr int kDirections = kDirectionCount;
  static constexpr int kWidth = kHidden;
  static constexpr int kRounds = kRoundCount;
  /// Those whose weights go through shared memory.
  static constexpr int kKeptRounds = kKept;
  static constexpr int kTiles = kTileCount;
  static constexpr OperandType kType = kOperands;
  /// Otherwise it multiplies in float32, and has one tile.
  static constexpr bool kUsesTf32 = kType == OperandType::kTf32;
  static constexpr bool kIsWeightConstant = kConstantWeight;
};

/// `Extents` gives the steps and the batch, which are no counts.
template <class Config, class Arguments, class Extents, class Projected, class Bias, class Lengths, class Result>
class RecurrenceStep {
 public:
  STEPPE_DEVICE explicit RecurrenceStep(const Arguments& args) : args_(args) {}

  STEPPE_DEVICE void run() {
    if constexpr (!Config::kIsWeightConstant) begin_kernel(args_.control);
#pragma unroll
    for (int i = 0; i < kKeptRounds * kGates; ++i)
      cp_async(kept(i / kGates, i % kGates), weight(i / kGates, i % kGates), true);
    const auto extents = measure<Extents, 2>(args_);
    batch_ = extents.values[1];
    const auto step = static_cast<Index>(args_.step.step);
    time_ = Config::kIsReversed || direction_ == 1 ? extents.values[0] - 1 - step : step;
    if constexpr (Config::kIsWeightConstant) begin_kernel(args_.control);

    Cell cells[kCells];
#pragma unroll
    for (int i = 0; i < kCells; ++i) cells[i] = read_cell(2 * i + threadIdx.x / kTileCells);

    take_rounds<true, 0, kKeptRounds>();
    take_rounds<false, kKeptRounds, Config::kRounds>();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if (tile > 0) __syncthreads();
      share_sums(tile);
      __syncthreads();
      if (threadIdx.x / kTileCells == tile % 2) finish_cell(tile, cells[tile / 2]);
    }
    end_kernel(args_.control);
  }

 private:
  using Index = typename Arguments::Index;
  using Layout = RecurrenceStepLayout;
  using Words = Vector<float, 4>;
  static constexpr int kGates = Config::kIsLstm ? 4 : 3;
  static constexpr int kSumBytes = Layout{kGates}.sum_bytes;
  static constexpr int kKeptRounds = Config::kKeptRounds;
  static constexpr int kTiles = Config::kTiles;
  static constexpr int kUnits = Layout::kUnits;
  static constexpr int kChunk = Layout::kChunk;
  static constexpr int kTileRows = Layout::kTileRows;
  static constexpr int kTileCells = Layout::kTileCells;
  static constexpr int kChunks = Config::kRounds * Layout::kWarps;
  static constexpr int kUnitBlocks = kChunks * kChunk / kUnits;
  /// A cell is one unit of one sequence. Each half of the block finishes those of every other tile.
  static constexpr int kCells = (kTiles + 1) / 2;

  /// The rounds whose operands fit the registers beside the tensor cores' sums.
  static constexpr int kKeptAtOnce = kTiles == 1 ? 8 : kTiles == 2 ? 3 : 1;
  static constexpr int kStreamedAtOnce = kTiles == 1 ? 3 : 1;

  struct Cell {
    float inputs[kGates] = {};
    float biases[4] = {};
    math::CellState state;
    long long length[1] = {};
  };

  // A lane multiplies four neighbours of a chunk, by the weights of one unit. It loads those
  // neighbours for two rows of each tile, the first of which has that unit's number.
  static STEPPE_DEVICE int warp() { return threadIdx.x / kWarpSize; }
  static STEPPE_DEVICE int quad() { return threadIdx.x % kWarpSize / 4; }
  static STEPPE_DEVICE int in_quad() { return threadIdx.x % 4; }

  static STEPPE_DEVICE float* sums(int from_warp, int gate) {
    return reinterpret_cast<float*>(shared_memory()) + (from_warp * kGates + gate) * kTileCells;
  }
  /// Only the thread that copies a vector reads it.
  static STEPPE_DEVICE float* kept(int round, int gate) {
    return reinterpret_cast<float*>(shared_memory() + kSumBytes) +
           ((round * kGates + gate) * Layout::kThreads + threadIdx.x) * 4;
  }
  STEPPE_DEVICE const float* weight(int round, int gate) const {
    const Index first =
        (static_cast<Index>(column_block_) * kChunks + warp()) * kGates * kWarpSize + threadIdx.x % kWarpSize;
    return args_.step.weight + first * 4 + (round * Layout::kWarps * kGates + gate) * (kWarpSize * 4);
  }
  STEPPE_DEVICE Index matrix_of(int state, int chunk) const {
    return (state * Config::kDirections + direction_) * kChunks + chunk;
  }
  STEPPE_DEVICE const float* states(int state, int chunk, Index row) const {
    return args_.step.states + (matrix_of(state, chunk) * batch_ + row) * kChunk;
  }
  /// Rows past the batch repeat its last, and their sums are dropped.
  STEPPE_DEVICE Words read_hidden(int round, int own_row) const {
    const float* first = states(0, warp(), min(first_row_ + own_row, batch_ - 1)) + 4 * in_quad();
    return load<4, false>(first + static_cast<long long>(batch_) * (round * Layout::kWarps * kChunk));
  }

  STEPPE_DEVICE int cell_unit() const { return column_block_ % kUnitBlocks * kUnits + threadIdx.x % kUnits; }
  STEPPE_DEVICE Index cell_row(int tile) const {
    return first_row_ + tile * kTileRows + threadIdx.x % kTileCells / kUnits;
  }

  /// A cell that does not exist reads one that does, with no branch to hold up the loads that follow.
  STEPPE_DEVICE Cell read_cell(int tile) const {
    Cell cell;
    const int unit = min(cell_unit(), Config::kWidth - 1);
    const Index row = min(cell_row(tile), batch_ - 1);
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      float input[1];
      evaluate<Projected>(args_, time_, row, (direction_ * kGates + gate) * Config::kWidth + unit, input);
      cell.inputs[gate] = input[0];
    }
    evaluate<Bias>(args_, 0, direction_, unit, cell.biases);
    evaluate<Lengths>(args_, 0, 0, row, cell.length);
    cell.state.hidden = states(0, unit / kChunk, row)[unit % kChunk];
    if constexpr (Config::kIsLstm) cell.state.memory = states(1, unit / kChunk, row)[unit % kChunk];
    return cell;
  }

  template <bool kIsKept, int kFirst, int kEnd>
  STEPPE_DEVICE void take_rounds() {
    constexpr int kMost = !Config::kUsesTf32 ? (kIsKept ? 2 : 1) : kIsKept ? kKeptAtOnce : kStreamedAtOnce;
    constexpr int kRest = (kEnd - kFirst) % kMost;
#pragma unroll 1
    for (int round = kFirst; round < kEnd - kRest; round += kMost) multiply<kIsKept, kMost>(round);
    if constexpr (kRest > 0) multiply<kIsKept, kRest>(kEnd - kRest);
  }

  template <bool kIsKept>
  STEPPE_DEVICE void read_weights(int round, Words (&weights)[kGates]) const {
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate)
      weights[gate] = load < 4,
      !kIsKept && Config::kIsWeightConstant > (kIsKept ? kept(round, gate) : weight(round, gate));
  }

  template <bool kIsKept, int kCount>
  STEPPE_DEVICE void multiply(int first) {
    Words hidden[kCount][2 * kTiles];
    Words weights[kIsKept ? 1 : kCount][kGates];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int half = 0; half < 2 * kTiles; ++half) hidden[i][half] = read_hidden(first + i, 8 * half + quad());
      if constexpr (!kIsKept) read_weights<false>(first + i, weights[i]);
    }
    // Otherwise the assembler puts off some of the loads until the first have arrived.
    __syncwarp();
    if constexpr (kIsKept) cp_async_wait_all();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kIsKept) read_weights<true>(first + i, weights[0]);
      if constexpr (Config::kUsesTf32) {
#pragma unroll
        for (int gate = 0; gate < kGates; ++gate) add_by_mma(hidden[i], gate, weights[kIsKept ? 0 : i][gate]);
      } else {
        add_by_fma(hidden[i], weights[kIsKept ? 0 : i]);
      }
    }
  }

  /// Each lane needs every row, so they pass through the memory that the warp's sums will have.
  STEPPE_DEVICE void add_by_fma(const Words (&hidden)[2], const Words (&weights)[kGates]) {
    float* rows = sums(warp(), 0) + 4 * in_quad();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float neighbours[] = {hidden[half][0], hidden[half][1], hidden[half][2], hidden[half][3]};
      store(rows + (8 * half + quad()) * kChunk, neighbours);
    }
    __syncwarp();
#pragma unroll
    for (int row = 0; row < kTileRows; ++row) {
      const Words own = load<4, false>(rows + row * kChunk);
#pragma unroll
      for (int n = 0; n < 4 * kGates; ++n)
        totals_[n % kGates][row] = fmaf(own[n / kGates], weights[n % kGates][n / kGates], totals_[n % kGates][row]);
    }
    __syncwarp();
  }

  /// The order of a sum's terms is free, so a lane's neighbours serve as its elements of two instructions.
  STEPPE_DEVICE void add_by_mma(const Words (&hidden)[2 * kTiles], int gate, const Words& weights) {
#pragma unroll
    for (int n = 0; n < 2 * kTiles; ++n) {
      const int k = n / kTiles * 2;
      const Words& upper = hidden[n % kTiles * 2];
      const Words& lower = hidden[n % kTiles * 2 + 1];
      const unsigned a[] = {before_truncation(upper.words[k]), before_truncation(lower.words[k]),
                            before_truncation(upper.words[k + 1]), before_truncation(lower.words[k + 1])};
      mma_sync<Config::kType>(totals_[gate] + n % kTiles * 4, a, weights.words[k], weights.words[k + 1]);
    }
  }

  STEPPE_DEVICE void share_sums(int tile) const {
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      float* to = sums(warp(), gate);
      if constexpr (Config::kUsesTf32) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float pair[] = {totals_[gate][4 * tile + 2 * half], totals_[gate][4 * tile + 2 * half + 1]};
          store(to + (8 * half + quad()) * kUnits + 2 * in_quad(), pair);
        }
      } else {
#pragma unroll
        for (int row = 0; row < kTileRows; ++row) {
          float total = totals_[gate][row];
          total += __shfl_xor_sync(~0U, total, 1);
          total += __shfl_xor_sync(~0U, total, 2);
          if (row % 4 == in_quad()) to[row * kUnits + quad()] = total;
        }
      }
    }
  }

  STEPPE_DEVICE void finish_cell(int tile, Cell cell) const {
    const Index row = cell_row(tile);
    if (row >= batch_) return;
#pragma unroll
    for (int n = 0; n < Layout::kWarps * kGates; ++n)
      cell.biases[n % kGates] += sums(n / kGates, n % kGates)[threadIdx.x % kTileCells];
    if (time_ < cell.length[0]) cell.state = math::next_state<Config::kIsLstm>(cell.inputs, cell.biases, cell.state);
#pragma unroll
    for (int state = 0; state < (Config::kIsLstm ? 2 : 1); ++state) {
      float value[] = {cell_unit() >= Config::kWidth ? 0 : state == 0 ? cell.state.hidden : cell.state.memory};
      evaluate<Result>(args_, matrix_of(state, cell_unit() / kChunk), row, cell_unit() % kChunk, value);
    }
  }

  const Arguments& args_;
  int column_block_ = blockIdx.x % (Config::kDirections * kUnitBlocks);
  int direction_ = column_block_ / kUnitBlocks;
  Index first_row_ = static_cast<Index>(blockIdx.x / (Config::kDirections * kUnitBlocks)) * (kTiles * kTileRows);
  Index batch_ = 0;
  Index time_ = 0;
  float totals_[kGates][Config::kUsesTf32 ? 4 * kTiles : kTileRows] = {};
};

}  // namespace steppe
