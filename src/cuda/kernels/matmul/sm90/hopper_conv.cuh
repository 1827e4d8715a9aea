// Convolutions and products with constant weights on sm_90a, as an implicit matrix product: rows are pixels, columns
// are output channels, and a step is one tap of one chunk of input channels.
//
// Blocks are persistent. One warp streams the input through a ring of stages, another the weights, and the warpgroups
// multiply and then run the epilogue from their registers. A small problem has a cluster for each tile instead, whose
// blocks share the steps.
#pragma once

#include "hopper_intrinsics.cuh"
#include "prelude.cuh"

namespace steppe {

/// The value, which all lanes share. ptxas would rather compute it anew at each use, and in a loop as short as the
/// kernel's main one that takes longer than the products do.
STEPPE_DEVICE int once(int value) { return __shfl_sync(~0U, value, 0); }

/// A place in a ring of stages.
struct Cursor {
  int stage = 0;
  int phase = 0;

  /// With `flip` 0 the stages are filled once, and stay full on every lap.
  STEPPE_DEVICE void advance(int stages, int flip = 1) {
    const bool wraps = ++stage == stages;
    stage = wraps ? 0 : stage;
    phase ^= wraps ? flip : 0;
  }
};

/// Each of `kGroups` warpgroups has `kSlabs` slabs of 64 rows. With `kSpareRegisters`, the loading warps give theirs
/// to those.
template <int kElementBytes, int kRowBytes, int kGroups, int kSlabs, int kColumns, int kRegisters, bool kSpareRegisters,
          class Arguments, class Extents, class Seed, class Epilogue>
class HopperConv {
 public:
  /// `map` lies in the kernel's parameter, where it needs no fence, even if `args` lies in global memory.
  STEPPE_DEVICE HopperConv(const Arguments& args, const TensorMap& map)
      : args_(args),
        map_(map),
        p_(args.problem),
        barriers_(once(shared_address(shared_memory()))),
        inputs_((barriers_ + kHopperSharedOverhead - 1) & ~1023U),
        weights_(inputs_ + p_.input_stages * p_.input_stage_bytes),
        log_splits_(kMaySplit ? p_.log_splits : 0),
        split_(blockIdx.x & ((1 << log_splits_) - 1)),
        first_item_(p_.items * split_ >> log_splits_),
        items_(once((p_.items * (split_ + 1) >> log_splits_) - first_item_)) {}

  STEPPE_DEVICE void run() {
    if (threadIdx.x == kMultipliers) prefetch_map(map_);
    if (threadIdx.x <= kUnheeded + 1) {
      const bool counts_warps = threadIdx.x >= kInputEmpty && threadIdx.x != kInbox;
      init_barrier(barrier(threadIdx.x), counts_warps ? kMultipliers / 32 : 1);
      publish_barriers();
    }
    __syncthreads();
    if (log_splits_ > 0) cluster_arrive();
    if constexpr (Extents::kIsCounted) {
      begin_kernel(args_.control);
      rows_ = once(measure<Extents, 1>(args_).values[0]);
      tiles_ = divide_natural(rows_ + p_.unit_rows.value - 1, p_.unit_rows) * p_.tiles_per_unit;
    }
    // The shuffle proves the branch uniform. Without that proof, ptxas waits for each wgmma before the next.
    const int warp = once(threadIdx.x / 32);
    if (warp >= kMultipliers / 32) {
      if constexpr (kSpareRegisters) shrink_registers<40>();
      // Under racecheck, a cluster's barrier opens only once each thread has waited for it or ended. A loader that
      // refills its ring cannot end before the multipliers have passed it.
      if (log_splits_ > 0 && (items_ > p_.input_stages || !p_.keeps_weights)) cluster_wait();
      if (threadIdx.x == kMultipliers) load_inputs();
      if (threadIdx.x == kMultipliers + 32) load_weights();
    } else {
      if constexpr (kSpareRegisters) grow_registers<kRegisters>();
      multiply(warp);
    }
  }

 private:
  using Index = typename Arguments::Index;
  using Sums = float[kSlabs][kColumns / 2];
  static constexpr int kMultipliers = 128 * kGroups;
  static constexpr int kRows = 64 * kGroups * kSlabs;
  static constexpr int kWeightStepBytes = kColumns * kRowBytes;
  static constexpr bool kMaySplit = kRows == 64;
  /// The packing gives a thread this many adjacent channels in each unit of columns.
  static constexpr int kLanes = 16 / kElementBytes;
  static constexpr int kUnits = kColumns / (4 * kLanes);

  static constexpr int kInputFull = 0;
  static constexpr int kWeightFull = kInputFull + kMaxInputStages;
  static constexpr int kInputEmpty = kWeightFull + kMaxWeightStages;
  static constexpr int kWeightEmpty = kInputEmpty + kMaxInputStages;
  static constexpr int kInbox = kWeightEmpty + kMaxWeightStages;
  /// Two that nothing waits for, so that giving back no stage needs no branch.
  static constexpr int kUnheeded = kInbox + 1;

  /// What the epilogue of one unit reads from memory.
  struct Fetched {
    typename Epilogue::Columns columns;
    typename Epilogue::Cell cells[2 * kSlabs];
  };
  /// A residual that the registers can hold beside the sums arrives while the products run, and is added after them.
  /// Any other is waited for, and the sums start from it.
  static constexpr int kFree = kRegisters - kSlabs * kColumns / 2 - 32;
  static constexpr int kCellWords = sizeof(typename Seed::Cell) / 4 * kUnits * 2 * kSlabs;
  static constexpr int kColumnWords = sizeof(typename Seed::Columns) / 4 * kUnits;
  static constexpr bool kSeedsLate = kCellWords > 0 && kCellWords <= kFree;
  static constexpr bool kFetchesColumnsEarly = !kSeedsLate || kCellWords + kColumnWords <= kFree;
  /// The units that are fetched ahead: as many as the other registers hold.
  static constexpr int kRoom =
      (kFree - (kSeedsLate ? kCellWords + kColumnWords : 0) - 12) * 4 / static_cast<int>(sizeof(Fetched));
  static constexpr int kAhead = kRoom < 1 ? 1 : kRoom < kUnits ? kRoom : kUnits;

  struct Tile {
    int column;
    int row;  ///< Unless boxed.
    int image;
    int y;
    int x;
  };

  STEPPE_DEVICE unsigned barrier(int index) const { return barriers_ + 8 * index; }
  STEPPE_DEVICE int first_tile() const { return blockIdx.x >> log_splits_; }
  STEPPE_DEVICE int tile_stride() const { return gridDim.x >> log_splits_; }

  STEPPE_DEVICE Tile locate(int index) const {
    Tile tile;
    tile.column = take_remainder(index, p_.column_tiles) * kColumns;
    tile.row = index * kRows;
    tile.image = p_.is_boxed ? index : tile.row;
    tile.x = take_remainder(tile.image, p_.places[1]) * p_.tile_extents[1];
    tile.y = take_remainder(tile.image, p_.places[0]) * p_.tile_extents[0];
    return tile;
  }

  /// The pixel of the result that a row of the tile gives, or -1.
  STEPPE_DEVICE int pixel_of(const Tile& tile, int row) const {
    if (!p_.is_boxed) return row < rows_ - tile.row ? tile.row + row : -1;
    const int across = take_remainder(row, p_.pitch);
    const int y = tile.y + row;
    const int x = tile.x + across;
    const bool inside =
        row < p_.tile_extents[0] && across < p_.tile_extents[1] && y < p_.extents[0] && x < p_.extents[1];
    const int pixel = (tile.image * p_.extents[0] + y) * p_.extents[1] + x;
    return inside && (!Extents::kIsCounted || pixel < rows_) ? pixel : -1;
  }

  STEPPE_DEVICE void load_inputs() const {
    int first_chunk = first_item_;
    int first_tap_down = p_.is_boxed ? 0 : take_remainder(first_chunk, p_.taps);
    const int first_tap_across = take_remainder(first_tap_down, p_.taps_across);
    Cursor ring;
    int has_lapped = 0;
    for (int index = first_tile(); index < tiles_; index += tile_stride()) {
      const Tile tile = locate(index);
      const int y = tile.y * p_.strides[0] - p_.pads[0];
      const int x = tile.x * p_.strides[1] - p_.pads[1];
      int channel =
          divide_natural(tile.column, p_.group_columns) * p_.group_channels + first_chunk * (kRowBytes / kElementBytes);
      const auto fill_stage = [&](auto load) {
        const unsigned full = barrier(kInputFull + ring.stage);
        if (has_lapped) await(barrier(kInputEmpty + ring.stage), ring.phase ^ 1);
        arrive_expecting(full, p_.item_bytes);
        load(inputs_ + ring.stage * p_.input_stage_bytes, full);
        ring.advance(p_.input_stages);
        has_lapped |= ring.phase;
      };
      if (index == first_tile()) begin_kernel(args_.control);
      if (p_.is_boxed) {
#pragma unroll 1
        for (int item = 0; item < items_; ++item, channel += kRowBytes / kElementBytes)
          fill_stage([&](unsigned to, unsigned full) { load_box(to, map_, channel, x, y, tile.image, full); });
        continue;
      }
      int down = first_tap_down * p_.dilations[0];
      int across = first_tap_across * p_.dilations[1];
#pragma unroll 1
      for (int item = 0; item < items_; ++item) {
        fill_stage(
            [&](unsigned to, unsigned full) { load_pixels(to, map_, channel, x, y, tile.image, across, down, full); });
        const bool ends_line = across == p_.spans[1];
        const bool ends_chunk = ends_line && down == p_.spans[0];
        across = ends_line ? 0 : across + p_.dilations[1];
        down = ends_chunk ? 0 : ends_line ? down + p_.dilations[0] : down;
        channel += ends_chunk ? kRowBytes / kElementBytes : 0;
      }
    }
  }

  /// Weights depend on no other kernel, so the first ones load while the kernel before this one still runs.
  STEPPE_DEVICE void load_weights() const {
    const long long step_bytes = static_cast<long long>(p_.padded_columns) * kRowBytes;
    const int steps = items_ * p_.steps_per_item;
    Cursor ring;
    int has_lapped = 0;
    for (int index = first_tile(); index < tiles_; index += tile_stride()) {
      int row_tile = index;
      const int column = take_remainder(row_tile, p_.column_tiles) * kColumns;
      const int bytes = min(kColumns, p_.padded_columns - column) * kRowBytes;
      const char* from =
          p_.weights + first_item_ * p_.steps_per_item * step_bytes + static_cast<long long>(column) * kRowBytes;
      if (p_.keeps_weights) {
        keep_weights(from, step_bytes, bytes);
        break;
      }
#pragma unroll 1
      for (int step = 0; step < steps; ++step, from += step_bytes) {
        if (step == p_.weight_stages && row_tile == 0) {
#pragma unroll 1
          for (int later = 0; later < min(steps - step, kMaxWeightStages); ++later)
            prefetch_bytes(from + later * step_bytes, bytes);
        }
        const unsigned full = barrier(kWeightFull + ring.stage);
        if (has_lapped) await(barrier(kWeightEmpty + ring.stage), ring.phase ^ 1);
        arrive_expecting(full, bytes);
        load_bytes(weights_ + ring.stage * kWeightStepBytes, from, bytes, full);
        ring.advance(p_.weight_stages);
        has_lapped |= ring.phase;
      }
    }
    prefetch_next_weights();
  }

  /// The next kernel's blocks may find no room until this one has ended. Its weights can still be on their way.
  STEPPE_DEVICE void prefetch_next_weights() const {
    const Control& control = args_.control;
    const int share = (control.next_weight_bytes / gridDim.x + 127) & ~127U;
    const int bytes = min(share, static_cast<int>(control.next_weight_bytes - blockIdx.x * share));
    if (bytes > 0) prefetch_bytes(control.next_weights + blockIdx.x * share, bytes);
  }

  STEPPE_DEVICE void keep_weights(const char* from, long long step_bytes, int bytes) const {
    unsigned to = weights_;
#pragma unroll 1
    for (int item = 0; item < items_; ++item) {
      arrive_expecting(barrier(kWeightFull + item), bytes * p_.steps_per_item);
#pragma unroll 1
      for (int tap = 0; tap < p_.steps_per_item; ++tap, from += step_bytes, to += kWeightStepBytes)
        load_bytes(to, from, bytes, barrier(kWeightFull + item));
    }
  }

  /// The low word of a matrix descriptor, to which offsets in sixteens of bytes may be added.
  static STEPPE_DEVICE unsigned start_of(unsigned address) { return 1U << 16 | (address & 0x3ffff) >> 4; }

  static STEPPE_DEVICE unsigned long long descriptor(unsigned start, unsigned octet_bytes) {
    constexpr unsigned kSwizzle = kRowBytes == 128 ? 1 : kRowBytes == 64 ? 2 : 3;
    return static_cast<unsigned long long>(kSwizzle << 30 | octet_bytes >> 4) << 32 | start;
  }

  STEPPE_DEVICE void multiply_step(Sums& sums, unsigned a, unsigned b) const {
    begin_products();
#pragma unroll
    for (int part = 0; part < kRowBytes / 32; ++part) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        multiply_async<kElementBytes, kColumns>(sums[slab],
                                                descriptor(a + slab * (p_.octet_bytes >> 1) + 2 * part, p_.octet_bytes),
                                                descriptor(b + 2 * part, 8 * kRowBytes));
      }
    }
    commit_products();
  }

  /// A tap reads the box from a later pixel on. The swizzle follows the address, so any row may be the first.
  template <class Visit>
  STEPPE_DEVICE void for_each_tap(unsigned a, Visit visit) const {
    int down = p_.taps_down;
#pragma unroll 1
    do {
      int across = p_.taps_across.value;
#pragma unroll 1
      do {
        visit(a);
        a += p_.tap_shifts[1];
      } while (--across > 0);
      a += p_.tap_shifts[0];
    } while (--down > 0);
  }

  /// The tensor cores idle while a lone warpgroup does anything else, so each kind of problem has its own short loop.
  STEPPE_DEVICE void accumulate(Sums& sums, int group, Cursor& input, Cursor& weight) const {
    const auto pin_all = [&] {
#pragma unroll
      for (int i = 0; i < kSlabs * kColumns / 2; ++i) pin(sums[i / (kColumns / 2)][i % (kColumns / 2)]);
    };
    // A stage is free once the products after its own have been issued, and its own have ended. Lane 0 of each warp
    // gives back the input's stages, and lane 1 the weights'.
    const int lane = threadIdx.x % 32;
    unsigned spent = barrier(kUnheeded + lane);
    const auto release = [&](unsigned next) {
      wait_for_products<1>();
      if (lane < 2) arrive(spent);
      spent = next;
    };
    const unsigned first_rows = start_of(inputs_ + group * kSlabs * 8 * p_.octet_bytes);
    const auto rows = [&] { return first_rows + input.stage * (p_.input_stage_bytes >> 4); };
    const auto empty = [&] { return barrier(lane == 0 ? kInputEmpty + input.stage : kWeightEmpty + weight.stage); };
    const auto await_stages = [&] {
      await_both(barrier(kInputFull + input.stage), input.phase, barrier(kWeightFull + weight.stage), weight.phase);
    };
    const unsigned first_columns = start_of(weights_);
    int items = items_;
    pin_all();
    if (p_.steps_per_item == 1) {
#pragma unroll 1
      do {
        const unsigned a = rows();
        const unsigned b = first_columns + weight.stage * (kWeightStepBytes >> 4);
        const unsigned next = empty();
        await_stages();
        input.advance(p_.input_stages);
        weight.advance(p_.weight_stages, 1 - p_.keeps_weights);
        multiply_step(sums, a, b);
        release(next);
      } while (--items > 0);
    } else if (p_.keeps_weights) {
      unsigned b = first_columns;
#pragma unroll 1
      do {
        await_stages();
        for_each_tap(rows(), [&](unsigned a) {
          multiply_step(sums, a, b);
          b += kWeightStepBytes >> 4;
        });
        release(empty());
        input.advance(p_.input_stages);
        weight.advance(p_.weight_stages, 0);
      } while (--items > 0);
    } else {
#pragma unroll 1
      do {
        await(barrier(kInputFull + input.stage), input.phase);
        for_each_tap(rows(), [&](unsigned a) {
          const unsigned b = first_columns + weight.stage * (kWeightStepBytes >> 4);
          const unsigned next = barrier(lane == 0 ? kUnheeded : kWeightEmpty + weight.stage);
          await(barrier(kWeightFull + weight.stage), weight.phase);
          weight.advance(p_.weight_stages);
          multiply_step(sums, a, b);
          release(next);
        });
        if (lane == 0) spent = barrier(kInputEmpty + input.stage);
        input.advance(p_.input_stages);
      } while (--items > 0);
    }
    wait_for_products<0>();
    pin_all();
    if (lane < 2) arrive(spent);
  }

  /// In a cluster, each warp's part of each unit is finished by one block.
  STEPPE_DEVICE int owner_of(int unit, int warp) const { return (4 * unit + warp) & ((1 << log_splits_) - 1); }

  /// Sends each part to its owner, which adds the parts in a fixed order.
  STEPPE_DEVICE void exchange(float (&sums)[kColumns / 2], int warp) const {
    constexpr int kQuads = kLanes / 2;
    const int splits = 1 << log_splits_;
    const unsigned inbox =
        weights_ + p_.weight_stages * p_.steps_per_weight_stage * kWeightStepBytes + threadIdx.x % 32 * 16;
    const auto place = [&](int unit, int sender) {
      return inbox + (((4 * unit + warp) & -splits) + sender) * kQuads * 512;
    };
    bool owns_any = false;
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      const int owner = owner_of(unit, warp);
      owns_any |= owner == split_;
      if (owner == split_) continue;
      const unsigned to = address_in_peer(place(unit, split_), owner);
      const unsigned counter = address_in_peer(barrier(kInbox), owner);
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        const float* part = sums + 4 * (unit * kQuads + quad);
        send(to + quad * 512, part[0], part[1], part[2], part[3], counter);
      }
    }
    if (owns_any) await(barrier(kInbox), 0);
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      if (owner_of(unit, warp) != split_) continue;
#pragma unroll 1
      for (int other = 1; other < splits; ++other) {
        const char* from = shared_memory() + (place(unit, split_ ^ other) - barriers_);
#pragma unroll
        for (int quad = 0; quad < kQuads; ++quad) {
          const float4 part = *reinterpret_cast<const float4*>(from + quad * 512);
          float* total = sums + 4 * (unit * kQuads + quad);
          total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
        }
      }
    }
  }

  static STEPPE_DEVICE float& sum_at(Sums& sums, int unit, int row, int lane) {
    return sums[row / 2][unit * 2 * kLanes + lane / 2 * 4 + row % 2 * 2 + lane % 2];
  }

  STEPPE_DEVICE void multiply(int warp) const {
    const int lane = threadIdx.x % 32;
    if (log_splits_ > 0 && threadIdx.x == 0 && first_tile() < tiles_) {
      const int splits = 1 << log_splits_;
      arrive_expecting(barrier(kInbox),
                       ((4 * kUnits - split_ + splits - 1) >> log_splits_) * (splits - 1) * kLanes * 256);
    }
    if (log_splits_ > 0) cluster_wait();
    Cursor input;
    Cursor weight;
#pragma unroll 1
    for (int index = first_tile(); index < tiles_; index += tile_stride()) {
      const Tile tile = locate(index);
      int pixels[2 * kSlabs];
#pragma unroll
      for (int i = 0; i < 2 * kSlabs; ++i) {
        pixels[i] = pixel_of(tile, (warp / 4 * kSlabs + i / 2) * 64 + warp % 4 * 16 + i % 2 * 8 + lane / 4);
      }
      const int first_vector = tile.column / kLanes + lane % 4;
      const auto is_mine = [&](int unit) {
        return (first_vector + 4 * unit) * kLanes < p_.columns && owner_of(unit, warp) == split_;
      };
      const auto vector_of = [&](int unit) -> Index { return is_mine(unit) ? first_vector + 4 * unit : 0; };
      Fetched fetched[kAhead];
      const auto fetch = [&](int unit) {
        const Index vector = vector_of(unit);
        fetched[unit % kAhead].columns = Epilogue::fetch_columns(args_, 0, vector);
#pragma unroll
        for (int i = 0; i < 2 * kSlabs; ++i)
          fetched[unit % kAhead].cells[i] = Epilogue::fetch(args_, 0, max(pixels[i], 0), vector);
      };
      typename Seed::Columns seed_columns[kUnits];
      typename Seed::Cell seed_cells[kUnits][2 * kSlabs];
      const auto fetch_seed_columns = [&] {
#pragma unroll
        for (int unit = 0; unit < kUnits; ++unit) seed_columns[unit] = Seed::fetch_columns(args_, 0, vector_of(unit));
      };
      const auto for_each_vector = [&](auto visit) {
#pragma unroll
        for (int n = 0; n < kUnits * 2 * kSlabs; ++n) visit(n / (2 * kSlabs), n % (2 * kSlabs));
      };
      Sums sums = {};
      const auto add_seed = [&](int unit, int i) {
        float values[kLanes];
        Seed::finish(args_, 0, max(pixels[i], 0), vector_of(unit), seed_columns[unit], seed_cells[unit][i], values);
#pragma unroll
        for (int j = 0; j < kLanes; ++j) {
          float& sum = sum_at(sums, unit, i, j);
          sum = kSeedsLate ? sum + values[j] : owner_of(unit, warp) == split_ ? values[j] : 0.F;
        }
      };
      if (!Seed::kColumnsAreWeights && index == first_tile()) begin_kernel(args_.control);
      if constexpr (kFetchesColumnsEarly) fetch_seed_columns();
      if (Seed::kColumnsAreWeights && index == first_tile()) begin_kernel(args_.control);
      for_each_vector(
          [&](int unit, int i) { seed_cells[unit][i] = Seed::fetch(args_, 0, max(pixels[i], 0), vector_of(unit)); });
      if constexpr (!kSeedsLate) for_each_vector(add_seed);
#pragma unroll
      for (int unit = 0; unit < kAhead; ++unit) fetch(unit);

      accumulate(sums, warp / 4, input, weight);
      if constexpr (kMaySplit) {
        if (log_splits_ > 0) exchange(sums[0], warp);
      }
      if constexpr (!kFetchesColumnsEarly) fetch_seed_columns();
      if constexpr (kSeedsLate) for_each_vector(add_seed);

#pragma unroll
      for (int unit = 0; unit < kUnits; ++unit) {
#pragma unroll
        for (int i = 0; i < 2 * kSlabs; ++i) {
          if (kMaySplit && kUnits > 2 && owner_of(unit, warp) != split_) break;
          float values[kLanes];
#pragma unroll
          for (int j = 0; j < kLanes; ++j) values[j] = sum_at(sums, unit, i, j);
          const Fetched& own = fetched[unit % kAhead];
          Epilogue::finish(args_, 0, max(pixels[i], 0), vector_of(unit), own.columns, own.cells[i], values,
                           (pixels[i] >= 0) & is_mine(unit));
        }
        if (unit + kAhead < kUnits) fetch(unit + kAhead);
      }
    }
    end_kernel(args_.control);
  }

  const Arguments& args_;
  const TensorMap& map_;
  const HopperProblem& p_;
  unsigned barriers_;
  unsigned inputs_;
  unsigned weights_;
  int log_splits_;
  int split_;
  int first_item_;
  int items_;
  int rows_ = p_.rows;
  int tiles_ = p_.tiles;
};

}  // namespace steppe
