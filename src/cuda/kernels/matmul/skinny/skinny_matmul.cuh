// Products whose time goes into reading the weight: those of a few rows, and those whose weight is quantised. Each warp
// streams panels of its own through shared memory, and asks for the first of them while the kernel before still runs.
#pragma once

#include "skinny_norm.cuh"
#include "skinny_weights.cuh"
#if __CUDA_ARCH__ == 900
#include "weight_prefetch.cuh"
#endif

namespace steppe {

/// What one vector of results needs from memory, for whichever of the launch's products it belongs to.
template <class... Epilogues>
struct SkinnyLoads {};

template <class Epilogue, class... Others>
struct SkinnyLoads<Epilogue, Others...> {
  typename Epilogue::Columns columns;
  typename Epilogue::Cell cell;
  SkinnyLoads<Others...> others;

  template <class Arguments>
  STEPPE_DEVICE void fetch(const Arguments& args, int product, int row, int vector) {
    if constexpr (sizeof...(Others) > 0) {
      if (product > 0) return others.fetch(args, product - 1, row, vector);
    }
    columns = Epilogue::fetch_columns(args, 0, vector);
    cell = Epilogue::fetch(args, 0, row, vector);
  }

  template <class Arguments>
  STEPPE_DEVICE void finish(const Arguments& args, int product, int row, int vector,
                            float (&values)[kSkinnyLanes]) const {
    if constexpr (sizeof...(Others) > 0) {
      if (product > 0) return others.finish(args, product - 1, row, vector, values);
    }
    Epilogue::finish(args, 0, row, vector, columns, cell, values);
  }
};

/// A warp has `kMmasM` times 16 rows, and `kPanels` panels.
template <class Config, int kMmasM, int kPanels, int kStages, class Arguments, class Norm, class... Epilogues>
class SkinnyMatmul {
 public:
  STEPPE_DEVICE explicit SkinnyMatmul(const Arguments& args) : args_(args), p_(args.problem) {
    int tile = blockIdx.x;
    first_row_ = take_remainder(tile, p_.tiles_m) * kMmasM * 16;
    rows_ = min(p_.m - first_row_, kMmasM * 16);
    weight_ = p_.weights[0];
#pragma unroll
    for (int i = 1; i < sizeof...(Epilogues); ++i) {
      if (tile >= p_.weights[i].first_tile) weight_ = p_.weights[product_ = i];
    }
    first_column_ = (tile - weight_.first_tile) * tile_n();
  }

  STEPPE_DEVICE void run() {
#pragma unroll 1
    for (int stage = 0; stage < min(kStages - 1, p_.stages); ++stage) copy_weights(stage);
    Norm norm;
    if constexpr (Norm::kExists) norm.fetch_weights(args_);
#if __CUDA_ARCH__ == 900
    if (threadIdx.x == kSkinnyThreads - 1) prefetch_next_weights(args_.control);
#endif
    begin_kernel(args_.control);
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) {
      if (stage < p_.stages) copy_rows(stage);
      cp_async_commit();
    }
    Loads loads[kAtOnce];
    if constexpr (kMmasM == 1) fetch(loads, 0, threadIdx.x);
    if constexpr (Norm::kExists) {
#pragma unroll 1
      for (int row = 0; normalizes() && row < rows_; ++row) {
        auto* to = reinterpret_cast<Element*>(shared_memory() + p_.rows_offset + row * p_.row_pitch);
        norm.write_row(args_, row, p_.steps * kStepK, to);
      }
    }
#pragma unroll 1
    for (int stage = 0; stage < p_.stages; ++stage) {
      cp_async_wait<kStages - 2>();
      __syncthreads();
      if (const int next = stage + kStages - 1; next < p_.stages) {
        copy_weights(next);
        copy_rows(next);
      }
      cp_async_commit();
      multiply(stage);
    }
#pragma unroll 1
    for (int pass = 0; pass < kMmasM && 16 * pass < rows_; ++pass) {
      __syncthreads();
      share_results();
      __syncthreads();
      store_results(loads, 16 * pass);
    }
    end_kernel(args_.control);
  }

 private:
  using Weights = SkinnyWeights<Config>;
  using Element = typename Weights::Element;
  using Octet = typename Weights::Octet;
  using Loads = SkinnyLoads<Epilogues...>;
  static constexpr int kStepK = Weights::kRounds * 4 * kOctet;
  static constexpr int kStepBytes = kStepK * sizeof(Element);
  /// A lone instruction would wait for its own last sums, so it takes turns among several.
  static constexpr int kChains = kMmasM * kPanels == 1 ? 4 : 1;
  /// Its rounds have registers of their own too, so that their loads overlap.
  static constexpr int kRowSets = kChains > 1 ? Weights::kRounds : 1;
  /// The vectors of results whose loads a thread has in flight.
  static constexpr int kAtOnce = kMmasM == 1 ? 1 : 2;

  static STEPPE_DEVICE unsigned lane() { return threadIdx.x % kWarpSize; }
  static STEPPE_DEVICE int warp() { return threadIdx.x / kWarpSize; }
  STEPPE_DEVICE int warp_k() const { return warp() & ((1 << p_.log_warps_k) - 1); }
  STEPPE_DEVICE int warp_column() const { return (warp() >> p_.log_warps_k) * kPanels * kPanelColumns; }
  STEPPE_DEVICE int tile_n() const { return kSkinnyWarps * kPanels * kPanelColumns >> p_.log_warps_k; }
  STEPPE_DEVICE bool normalizes() const { return Norm::kExists && p_.normalizes; }
  STEPPE_DEVICE int first_step(int stage) const { return ((stage << p_.log_warps_k) + warp_k()) * p_.depth; }

  STEPPE_DEVICE char* panels_of(unsigned stage) const {
    return shared_memory() + kSkinnyHeadBytes + stage % kStages * p_.weight_stage_bytes +
           warp() * kPanels * p_.panel_bytes;
  }

  STEPPE_DEVICE char* rows_of(unsigned stage) const {
    return shared_memory() + p_.rows_offset + (normalizes() ? stage : stage % kStages) * p_.row_stage_bytes;
  }

  STEPPE_DEVICE void copy_weights(int stage) const {
    const int first = first_step(stage);
    const int count = min(p_.steps - first, p_.depth);
    const unsigned column = first_column_ + warp_column();
    if (count > 0) Weights::template copy<kPanels>(p_, weight_, column / kPanelColumns, first, count, panels_of(stage));
  }

  STEPPE_DEVICE void copy_rows(int stage) const {
    if (normalizes()) return;
    char* to = rows_of(stage);
    const char* from = p_.x + first_row_ * p_.x_pitch;
#pragma unroll 1
    for (int i = threadIdx.x; i < rows_ * p_.stage_vectors.value; i += kSkinnyThreads) {
      int row = i;
      const int vector = take_remainder(row, p_.stage_vectors);
      const int at = (stage * p_.stage_vectors.value + vector) * kVectorBytes;
      const bool exists = at < p_.k * static_cast<int>(sizeof(Element));
      cp_async(to + row * p_.row_pitch + vector * kVectorBytes, from + row * p_.x_pitch + (exists ? at : 0), exists);
    }
  }

  /// Leaves `octet` as it is unless `exists`. What a missing row holds reaches no result that is stored.
  static STEPPE_DEVICE void read_row(const char* from, bool exists, Octet& octet) {
#pragma unroll
    for (int done = 0; done < Weights::kOctetWords; done += 4) {
      if (!exists) continue;
      const auto vector = load<4, false>(reinterpret_cast<const unsigned*>(from) + done);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        octet[done + j] = Config::kType == OperandType::kTf32 ? before_truncation(vector.words[j]) : vector.words[j];
    }
  }

  /// Rows and columns have the same order along K, which need not be the instruction's. A tile of many rows has room
  /// for all of them in shared memory.
  STEPPE_DEVICE void multiply(int stage) {
    const char* weights = panels_of(stage);
    const char* scales = weights + p_.depth * Weights::kWeightBytes;
    const char* const end = weights + min(p_.steps - first_step(stage), p_.depth) * Weights::kWeightBytes;
    const char* rows = rows_of(stage) + (warp_k() * p_.depth * kStepBytes + lane() / 4 * p_.row_pitch +
                                         lane() % 4 * static_cast<int>(sizeof(Octet)));
    const bool has_upper = kMmasM > 1 || lane() / 4 < rows_, has_lower = kMmasM > 1 || lane() / 4 + 8 < rows_;
    Octet uppers[kRowSets] = {}, lowers[kRowSets] = {};
#pragma unroll 1
    for (; weights < end; weights += Weights::kWeightBytes, scales += Weights::kScaleBytes, rows += kStepBytes) {
#pragma unroll
      for (int round = 0; round < Weights::kRounds; ++round) {
        Octet columns[kPanels];
#pragma unroll
        for (int j = 0; j < kPanels; ++j)
          Weights::read(weights + j * p_.panel_bytes, scales + j * p_.panel_bytes, round, p_.zero_point, columns[j]);
#pragma unroll
        for (int i = 0; i < kMmasM; ++i) {
          Octet &upper = uppers[round % kRowSets], &lower = lowers[round % kRowSets];
          read_row(rows + 16 * i * p_.row_pitch + round * 4 * sizeof(Octet), has_upper, upper);
          read_row(rows + (16 * i + 8) * p_.row_pitch + round * 4 * sizeof(Octet), has_lower, lower);
#pragma unroll
          for (int word = 0; word < Weights::kOctetWords; word += 2) {
            const unsigned a[] = {upper[word], lower[word], upper[word + 1], lower[word + 1]};
            const int chain = (round * Weights::kOctetWords + word) / 2 % kChains;
#pragma unroll
            for (int j = 0; j < kPanels; ++j)
              mma_sync<Config::kType>(sums_[i + chain][j], a, columns[j][word], columns[j][word + 1]);
          }
        }
      }
    }
  }

  /// Puts the first 16 rows in shared memory. Registers cannot be indexed, so the others move to the front.
  STEPPE_DEVICE void share_results() {
    const int pitch = skinny_result_pitch(tile_n());
    float* own = reinterpret_cast<float*>(shared_memory()) + (16 * warp_k() + lane() / 4) * pitch + warp_column() +
                 lane() % 4 * 2;
#pragma unroll
    for (int j = 0; j < kPanels; ++j) {
      float* sums = sums_[0][j];
#pragma unroll
      for (int n = 4; n < 4 * kChains; ++n) sums[n % 4] += sums_[n / 4][j][n % 4];
      store(own + j * kPanelColumns, {sums[0], sums[1]});
      store(own + j * kPanelColumns + 8 * pitch, {sums[2], sums[3]});
#pragma unroll
      for (int n = 4; n < 4 * kMmasM; ++n) sums_[n / 4 - 1][j][n % 4] = sums_[n / 4][j][n % 4];
    }
  }

  struct Place {
    int row;
    int column;
    bool exists;
  };

  /// Of a vector of results, among the 16 rows from `first_row` of the tile.
  STEPPE_DEVICE Place place_of(int first_row, unsigned vector) const {
    constexpr int kWidest = kSkinnyWarps * kPanels * kPanelColumns;
    const int row = (vector * kSkinnyLanes << p_.log_warps_k) / kWidest;
    const int column = vector * kSkinnyLanes & (tile_n() - 1);
    return {row, column, row < min(rows_ - first_row, 16) && first_column_ + column < weight_.n};
  }

  STEPPE_DEVICE void fetch(Loads (&loads)[kAtOnce], int first_row, int vector) const {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const Place at = place_of(first_row, vector + i * kSkinnyThreads);
      if (at.exists)
        loads[i].fetch(args_, product_, first_row_ + first_row + at.row, (first_column_ + at.column) / kSkinnyLanes);
    }
  }

  /// Sums the warps along K in their order.
  STEPPE_DEVICE void store_results(Loads (&loads)[kAtOnce], int first_row) const {
    const int pitch = skinny_result_pitch(tile_n());
    const int vectors = min(rows_ - first_row, 16) * tile_n() / kSkinnyLanes;
#pragma unroll 1
    for (int vector = threadIdx.x; vector < vectors; vector += kAtOnce * kSkinnyThreads) {
      if (kMmasM > 1 || vector >= kSkinnyThreads) fetch(loads, first_row, vector);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const Place at = place_of(first_row, vector + i * kSkinnyThreads);
        if (!at.exists) continue;
        const float* parts = reinterpret_cast<const float*>(shared_memory()) + at.row * pitch + at.column;
        float values[kSkinnyLanes] = {};
#pragma unroll
        for (int part = 0; part < kSkinnyWarps; ++part) {
          const auto sums = load<kSkinnyLanes, false>(parts + 16 * part * pitch, part >> p_.log_warps_k == 0);
#pragma unroll
          for (int j = 0; j < kSkinnyLanes; ++j) values[j] += sums[j];
        }
        loads[i].finish(args_, product_, first_row_ + first_row + at.row, (first_column_ + at.column) / kSkinnyLanes,
                        values);
      }
    }
  }

  const Arguments& args_;
  const SkinnyProblem& p_;
  SkinnyWeight weight_;
  int product_ = 0;
  int first_row_;
  int rows_;
  int first_column_;
  float sums_[kMmasM * kChains][kPanels][4] = {};
};

}  // namespace steppe
