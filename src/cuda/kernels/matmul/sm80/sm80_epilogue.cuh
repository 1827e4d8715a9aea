// The mma.sync kernel's epilogue, which hands the accumulators to generated code a vector at a time.
#pragma once

#include "sm80_scheduler.cuh"
#include "sm80_split_k.cuh"

namespace steppe {

/// If `kIsStaged`, the generated code takes one element instead: see `store_through_shared_memory`.
template <class Config, class Arguments, class Epilogue, bool kIsStaged>
class Sm80Epilogue {
 public:
  using Index = typename Arguments::Index;
  using Accumulators = typename Config::Accumulators;

  static STEPPE_DEVICE void run(const Arguments& args, const Sm80Work<Config, Index>& work, Index rows,
                                Accumulators& sums) {
    if constexpr (Config::kWarpsK > 1) reduce_slices(sums, work.slice);
    if constexpr (kIsStaged) __syncthreads();
    if (work.slice != 0) return;
    const int lane = Config::accumulator_lane();
    const Place place{work.batch, rows, work.m + work.warp_m + lane / 4, (work.n + work.warp_n) / kLanes + lane % 4};
    if (args.problem.splits > 1) {
      store_partial_sums(args, sums, place);
    } else if constexpr (kIsStaged) {
      store_through_shared_memory(args, work, rows, sums);
    } else if constexpr (kIsLong<Epilogue>) {
      store_unit_by_unit(args, sums, place);
    } else {
      store_units<kUnits>(args, sums, place);
    }
  }

 private:
  using Sum = typename Config::Sum;
  static constexpr int kLanes = Config::kResultLanes;
  static constexpr int kMmasN = Config::kMmasN;
  static constexpr int kThreadRows = 2 * Config::kMmasM;
  /// A unit is four vectors of columns, one for each thread of a quad.
  static constexpr int kUnits = 2 * kMmasN / kLanes;
  /// What the generated arithmetic and the addresses are assumed to need.
  static constexpr int kWorkingRegisters = 48;
  static constexpr int kSpareBytes =
      4 * (Config::kMostRegisters - kWorkingRegisters) - int{sizeof(Accumulators) + sizeof(typename Epilogue::Columns)};

  /// A thread's first row and vector. Its other rows are 8 apart, and its other vectors 4.
  struct Place {
    int batch;
    Index rows;
    Index row;
    Index vector;
  };

  /// Leaves the total in the warps of the first slice. The stages' memory carries the others' parts.
  static STEPPE_DEVICE void reduce_slices(Accumulators& sums, int slice) {
    constexpr int kSliceThreads = Config::kThreads / Config::kWarpsK;
    constexpr int kParts = Config::kMmasM * kMmasN;
    static_assert((Config::kWarpsK - 1) * kParts * kSliceThreads * kVectorBytes <=
                  Config::kStages * Config::kStageBytes);
    float4* parts = reinterpret_cast<float4*>(shared_memory()) + threadIdx.x % kSliceThreads;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      const Sum* own = sums[i / kMmasN][i % kMmasN];
      if (slice > 0)
        parts[((slice - 1) * kParts + i) * kSliceThreads] =
            float4{as_float(own[0]), as_float(own[1]), as_float(own[2]), as_float(own[3])};
    }
    __syncthreads();
#pragma unroll 1
    for (int other = 0; slice == 0 && other < Config::kWarpsK - 1; ++other) {
#pragma unroll
      for (int i = 0; i < kParts; ++i) {
        const float4 part = parts[(other * kParts + i) * kSliceThreads];
        Sum* own = sums[i / kMmasN][i % kMmasN];
        add_bits(own[0], part.x), add_bits(own[1], part.y), add_bits(own[2], part.z), add_bits(own[3], part.w);
      }
    }
  }

  static STEPPE_DEVICE void gather(const Accumulators& sums, int unit, int i, Sum (&values)[kLanes]) {
#pragma unroll
    for (int j = 0; j < kLanes; ++j) values[j] = sums[i / 2][unit * kLanes / 2 + j / 2][i % 2 * 2 + j % 2];
  }

  static STEPPE_DEVICE void store_partial_sums(const Arguments& args, const Accumulators& sums, const Place& place) {
    // The launch that adds them up has one width of vectors for all tiles.
    constexpr int kPartLanes = result_lanes(sizeof(typename Config::Element), false), kParts = kLanes / kPartLanes;
    const Sm80PartialSums<kPartLanes> partial(args.problem, place.rows);
#pragma unroll
    for (int item = 0; item < kUnits * kThreadRows; ++item) {
      const int unit = item % kUnits, i = item / kUnits;
      Sum values[kLanes];
      gather(sums, unit, i, values);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        partial.write(blockIdx.y, place.batch, place.row + 8 * i, (place.vector + 4 * unit) * kParts + part,
                      values + part * kPartLanes);
      }
    }
  }

  /// For rows that are not aligned to vectors. If each thread stored its own columns one by one, every element would
  /// cost a write of a whole sector of L2. So a warp passes 8 rows at a time through the stages' memory, and
  /// neighbouring lanes store neighbouring columns.
  static STEPPE_DEVICE void store_through_shared_memory(const Arguments& args, const Sm80Work<Config, Index>& work,
                                                        Index rows, const Accumulators& sums) {
    constexpr int kColumns = kMmasN * Sm80Tile::kMmaN, kPitch = kColumns + 4, kPasses = kColumns / kWarpSize;
    static_assert(Config::kWarpsM * Config::kWarpsN * 8 * kPitch * sizeof(Sum) <=
                  Config::kStages * Config::kStageBytes);
    Sum* staged = reinterpret_cast<Sum*>(shared_memory()) + threadIdx.x / kWarpSize * 8 * kPitch;
    const int lane = threadIdx.x % kWarpSize, holder = Config::accumulator_lane();
    const Index first_column = work.n + work.warp_n + lane, last_column = static_cast<Index>(args.problem.n) - 1;
    const auto column_of = [&](int pass) { return min(first_column + pass * kWarpSize, last_column); };
    typename Epilogue::Columns columns[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      columns[pass] = Epilogue::fetch_columns(args, work.batch, column_of(pass));
#pragma unroll 1
    for (int group = 0; group < kThreadRows; ++group) {
      const Index first_row = work.m + work.warp_m + 8 * group;
      if (first_row >= rows) break;
      __syncwarp();
#pragma unroll
      for (int item = 0; item < kThreadRows * kUnits; ++item) {
        Sum values[kLanes];
        gather(sums, item % kUnits, item / kUnits, values);
        Sum* to = staged + holder / 4 * kPitch + (item % kUnits * 4 + holder % 4) * kLanes;
#pragma unroll
        for (int j = 0; j < kLanes && item / kUnits == group; j += 4)
          *reinterpret_cast<float4*>(to + j) = float4{values[j], values[j + 1], values[j + 2], values[j + 3]};
      }
      __syncwarp();
      constexpr int kRowsAtOnce = kIsLong<Epilogue> ? 1 : 4;
#pragma unroll 1
      for (int top = 0; top < 8; top += kRowsAtOnce) {
        const auto row_of = [&](int item) { return min(first_row + top + item / kPasses, rows - 1); };
        typename Epilogue::Cell cells[kRowsAtOnce * kPasses];
#pragma unroll
        for (int item = 0; item < kRowsAtOnce * kPasses; ++item)
          cells[item] = Epilogue::fetch(args, work.batch, row_of(item), column_of(item % kPasses));
#pragma unroll
        for (int item = 0; item < kRowsAtOnce * kPasses; ++item) {
          const int row = top + item / kPasses, pass = item % kPasses;
          Sum value[] = {staged[row * kPitch + pass * kWarpSize + lane]};
          const bool inside = (first_row + row < rows) & (first_column + pass * kWarpSize <= last_column);
          Epilogue::finish(args, work.batch, row_of(item), column_of(pass), columns[pass], cells[item], value, inside);
        }
      }
    }
  }

  /// Registers cannot be indexed, so each trip stores the first unit, and moves the others to the front.
  static STEPPE_DEVICE void store_unit_by_unit(const Arguments& args, Accumulators& sums, Place place) {
#pragma unroll 1
    for (int unit = 0; unit < kUnits; ++unit, place.vector += 4) {
      store_units<1>(args, sums, place);
#pragma unroll
      for (int i = 0; i < (kMmasN - kLanes / 2) * Config::kMmasM * 4; ++i) {
        auto& row = sums[i / 4 % Config::kMmasM];
        const int mma = i / (4 * Config::kMmasM);
        row[mma][i % 4] = row[mma + kLanes / 2][i % 4];
      }
    }
  }

  /// Loads, such as a residual's, run as far ahead of the stores as the registers allow. There are no branches, so the
  /// arithmetic of several vectors interleaves.
  template <int kCount>
  static STEPPE_DEVICE void store_units(const Arguments& args, const Accumulators& sums, const Place& place) {
    constexpr int kItems = kCount * kThreadRows;
    constexpr int kRoom = kSpareBytes / int{sizeof(typename Epilogue::Cell)};
    constexpr int kAhead = kRoom < 1 ? 1 : kRoom < kItems ? kRoom : kItems;
    const Index last_vector = (static_cast<Index>(args.problem.n) - 1) / kLanes;
    if (place.vector > last_vector) return;
    const auto row_of = [&](int item) { return min(place.row + 8 * (item % kThreadRows), place.rows - 1); };
    const auto vector_of = [&](int item) { return min(place.vector + 4 * (item / kThreadRows), last_vector); };
    typename Epilogue::Columns columns = Epilogue::fetch_columns(args, place.batch, place.vector);
    typename Epilogue::Cell cells[kAhead];
#pragma unroll
    for (int item = 0; item < kAhead; ++item)
      cells[item] = Epilogue::fetch(args, place.batch, row_of(item), vector_of(item));
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      const int unit = item / kThreadRows, i = item % kThreadRows;
      if (i == 0 && unit > 0) columns = Epilogue::fetch_columns(args, place.batch, vector_of(item));
      Sum values[kLanes];
      gather(sums, unit, i, values);
      const bool inside = (place.row + 8 * i < place.rows) & (place.vector + 4 * unit <= last_vector);
      Epilogue::finish(args, place.batch, row_of(item), vector_of(item), columns, cells[item % kAhead], values, inside);
      const int later = item + kAhead;
      if (later < kItems) cells[item % kAhead] = Epilogue::fetch(args, place.batch, row_of(later), vector_of(later));
    }
  }
};

}  // namespace steppe
