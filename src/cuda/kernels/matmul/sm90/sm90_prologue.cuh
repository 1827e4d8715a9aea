// The wgmma kernel's prologue: generated maps that each consumer warpgroup applies to its own rows of a stage of A, in
// place, while the products of the step before still run. It serves pointwise convolutions, whose rows are pixels.
#pragma once

#include "sm90_scheduler.cuh"

namespace steppe {

constexpr int kPrologueRegisters = 32;

/// For one tile.
template <class Config, class Arguments, class Prologue>
class Sm90Prologue {
 public:
  template <class Scheduler>
  STEPPE_DEVICE Sm90Prologue(const Arguments& args, const Scheduler& scheduler, int tile, const Sm90Pipeline& pipeline,
                             int warpgroup)
      : args_(args), warpgroup_(warpgroup), last_pixel_(scheduler.m - 1) {
    const int thread = threadIdx.x % kWarpgroupSize;
    const int first_row = warpgroup * Config::kMmasM * kWgmmaM;
    first_pixel_ = scheduler.work_at(tile).m + first_row + thread / kRowVectors;
    position_ = scheduler.first_load * kRowVectors + thread % kRowVectors;
    // The swizzle: bits 7 and up of a byte's address flip bits 4 and up.
    const int vector = thread ^ thread / 8 % kRowVectors;
    offset_ = pipeline.a - pipeline.base + first_row * Config::kTileKBytes + vector * kVectorBytes;
    fetch_for_stage();
  }

  /// Takes the tile's stages in order, each once it has arrived.
  STEPPE_DEVICE void rewrite(int stage) {
    uint4* vectors = reinterpret_cast<uint4*>(shared_memory() + offset_ + stage * args_.problem.stage_bytes_a);
#pragma unroll
    for (int first = 0; first < Config::kMmasM * kBatch; first += kBatch) {
      if (first > 0) fetch_cells(first);
      uint4 loaded[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) loaded[i] = vectors[(first + i) * kWarpgroupSize];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) vectors[(first + i) * kWarpgroupSize] = mapped(loaded[i], first + i);
    }
    if constexpr (Prologue::kOverflow >= 0) {
      if (has_overflowed_) report(args_.control, Prologue::kOverflow);
    }
    fence_async_proxy();
    position_ += kRowVectors;
    fetch_for_stage();
    // A number that is not a constant would cost the block all sixteen barriers.
    if (Config::kConsumerThreads == kWarpgroupSize || warpgroup_ == 0) {
      named_barrier_sync(1, kWarpgroupSize);
    } else {
      named_barrier_sync(2, kWarpgroupSize);
    }
  }

 private:
  using Element = typename ElementOf<Config::kType>::Type;
  static constexpr int kLanes = kVectorBytes / Config::kElementBytes;
  static constexpr int kRowVectors = Config::kTileKBytes / kVectorBytes;
  /// A thread's vectors are this many rows apart, and it has `kBatch` in the rows of each instruction.
  static constexpr int kRowsApart = kWarpgroupSize / kRowVectors;
  static constexpr int kBatch = kWgmmaM / kRowsApart;

  STEPPE_DEVICE bool has_row(int vector) const { return first_pixel_ + vector * kRowsApart <= last_pixel_; }
  STEPPE_DEVICE int pixel(int vector) const { return min(first_pixel_ + vector * kRowsApart, last_pixel_); }

  STEPPE_DEVICE bool has_channels() const { return position_ * kLanes < args_.problem.group_channels; }
  STEPPE_DEVICE int position() const { return has_channels() ? position_ : 0; }

  /// A step ahead, since these come from L2.
  STEPPE_DEVICE void fetch_for_stage() {
    columns_ = Prologue::fetch_columns(args_, 0, position());
    fetch_cells(0);
  }

  STEPPE_DEVICE void fetch_cells(int first) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) cells_[i] = Prologue::fetch(args_, 0, pixel(first + i), position());
  }

  /// Past the last channel a stage keeps its zeros. A branch for that would make each vector wait for the one before.
  STEPPE_DEVICE uint4 mapped(const uint4& words, int vector) {
    const Vector<Element, kLanes> loaded{words.x, words.y, words.z, words.w};
    float values[kLanes];
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) values[lane] = loaded[lane];
    Prologue::finish(args_, 0, pixel(vector), position(), columns_, cells_[vector % kBatch], values);
    has_overflowed_ |= overflows_float16(values) & has_channels() & has_row(vector);
    auto packed = pack<Element>(values);
#pragma unroll
    for (unsigned& word : packed.words)
      word = !has_channels() ? 0 : Config::kType == OperandType::kTf32 ? before_truncation(word) : word;
    return {packed.words[0], packed.words[1], packed.words[2], packed.words[3]};
  }

  const Arguments& args_;
  int warpgroup_;
  int last_pixel_;
  int first_pixel_;
  int position_;
  int offset_;
  bool has_overflowed_ = false;
  typename Prologue::Columns columns_;
  typename Prologue::Cell cells_[kBatch];
};

}  // namespace steppe
