// An epilogue that runs under the next tile's products, for a block that is alone on its multiprocessor.
//
// When a tile's sums are complete, they get their bias and move to spare registers, in the result's own type. The
// next tile starts at once, and after each of its first steps one held unit is finished and stored.
//
//     tensor cores | tile 0             | tile 1             | tile 2             |
//     epilogue     |                    | tile 0   |         | tile 1   |         | tile 2   |
//
// A product of bytes gets its scales too before it waits. Those of a whole tile take too many registers, so the units
// that are not held go first, and the others' scales are fetched into the accumulators that they leave.
#pragma once

#include "sm90_fragment.cuh"
#include "sm90_split_k.cuh"

namespace steppe {

/// `Addends` and `Epilogue` are generated. `Epilogue::Result` is the type of the product in the model. For a product of
/// bytes, `Addends` turns sums into values of that type.
template <class Config, class Arguments, class Addends, class Epilogue>
class Sm90DeferredEpilogue {
  using Fragment = Sm90Fragment<Config>;
  using Accumulators = typename Config::Accumulators;
  static constexpr int kLanes = Config::kLanes, kUnits = Fragment::kUnits, kRows = Fragment::kRows;
  using Held = Vector<typename Epilogue::Result, kLanes>;
  using Value = decltype(Held{}[0]);
  static constexpr bool kScales = Config::kElementBytes == 1;

  static constexpr int kSpareRegisters = Config::kConsumerRegisters - Config::kMmasM * Config::kTileN / 2 - 40;
  static constexpr int kRoom = kSpareRegisters * 4 / static_cast<int>(kRows * sizeof(Held));
  static constexpr int kColumnWords = sizeof(typename Addends::Columns) / 4 * kUnits;
  /// The units whose columns are fetched under the last products.
  static constexpr int kAhead =
      !kScales || kColumnWords <= kSpareRegisters ? kUnits : kSpareRegisters * kUnits / kColumnWords;
  /// An empty struct has a size of 1.
  static constexpr bool kLoadsOnlyBias =
      sizeof(typename Addends::Cell) + sizeof(typename Epilogue::Columns) + sizeof(typename Epilogue::Cell) == 3;

 public:
  /// The other units are finished at the end of their own tile.
  static constexpr int kHeldUnits = kRoom < 1 ? 1 : kRoom < kUnits ? kRoom : kUnits;
  /// Other loads need the spare registers to wait in. With a residual, deferring is slower.
  static constexpr bool kIsPossible = kLoadsOnlyBias && (kScales ? kAhead > 0 : kColumnWords <= kSpareRegisters);

  STEPPE_DEVICE Sm90DeferredEpilogue(const Arguments& args, const Fragment& any, const Sm90SplitK<Config>& split_k)
      : args_(args), split_k_(split_k), held_fragment_(any) {}

  /// Finishes a unit of the tile that is held.
  STEPPE_DEVICE void store_held(int unit) const {
    if (!split_k_.owns(unit)) return;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      Value values[kLanes];
#pragma unroll
      for (int j = 0; j < kLanes; ++j) values[j] = held_[unit][i][j];
      finish(held_fragment_, unit, i, values);
    }
  }

  /// While the last products run.
  STEPPE_DEVICE void fetch_columns(const Fragment& fragment) {
#pragma unroll
    for (int turn = 0; turn < kAhead; ++turn) fetch(fragment, unit_at(turn));
  }

  STEPPE_DEVICE void hold(const Fragment& fragment, Accumulators& sums) {
#pragma unroll
    for (int n = 0; n < kUnits * kRows; ++n) {
      const int unit = unit_at(n / kRows);
      const int i = n % kRows;
      Value values[kLanes];
      apply_columns(fragment, sums, unit, i, values);
      if (unit < kHeldUnits) {
        held_[unit][i] = pack<typename Epilogue::Result>(values);
      } else {
        finish(fragment, unit, i, values);
      }
      if (i == kRows - 1 && n / kRows + kAhead < kUnits) fetch(fragment, unit_at(n / kRows + kAhead));
    }
    held_fragment_ = fragment;
  }

 private:
  /// Generated code reads a sum from it, and writes a value of another type.
  struct Lane {
    typename Config::Sum sum;
    Value value;

    STEPPE_DEVICE operator typename Config::Sum() const { return sum; }
    STEPPE_DEVICE void operator=(Value result) { value = result; }
  };

  static STEPPE_DEVICE int unit_at(int turn) { return kScales ? kUnits - 1 - turn : turn; }

  STEPPE_DEVICE void fetch(const Fragment& fragment, int unit) {
    columns_[unit] = Addends::fetch_columns(args_, 0, vector_of(fragment, unit));
  }

  STEPPE_DEVICE void apply_columns(const Fragment& fragment, Accumulators& sums, int unit, int row,
                                   Value (&values)[kLanes]) const {
    if constexpr (kScales) {
      Lane lanes[kLanes] = {};
#pragma unroll
      for (int j = 0; j < kLanes; ++j) lanes[j].sum = Fragment::sum_at(sums, unit, row, j);
      Addends::finish(args_, 0, fragment.pixel(row), vector_of(fragment, unit), columns_[unit], {}, lanes);
#pragma unroll
      for (int j = 0; j < kLanes; ++j) values[j] = lanes[j].value;
    } else {
      Addends::finish(args_, 0, fragment.pixel(row), vector_of(fragment, unit), columns_[unit], {}, values);
#pragma unroll
      for (int j = 0; j < kLanes; ++j) {
        const float sum = Fragment::sum_at(sums, unit, row, j);
        values[j] = Addends::kIsZero ? sum : sum + values[j];
      }
    }
  }

  STEPPE_DEVICE bool is_mine(const Fragment& fragment, int unit) const {
    return fragment.has_unit(unit, args_.problem.n) && split_k_.owns(unit);
  }
  STEPPE_DEVICE int vector_of(const Fragment& fragment, int unit) const {
    return fragment.vector(unit, is_mine(fragment, unit));
  }

  STEPPE_DEVICE void finish(const Fragment& fragment, int unit, int row, Value (&values)[kLanes]) const {
    Epilogue::finish(args_, 0, fragment.pixel(row), vector_of(fragment, unit), {}, {}, values,
                     fragment.has_row(row) & is_mine(fragment, unit));
  }

  const Arguments& args_;
  const Sm90SplitK<Config>& split_k_;
  Fragment held_fragment_;
  Held held_[kHeldUnits][kRows];
  typename Addends::Columns columns_[kUnits];
};

template <class Config, class Arguments, class Addends, class Epilogue, bool kScales = Config::kElementBytes == 1>
struct Sm90Deferring {
  using Type = Sm90DeferredEpilogue<Config, Arguments, Addends, Epilogue>;
};
template <class Config, class Arguments, class Addends, class Epilogue>
struct Sm90Deferring<Config, Arguments, Addends, Epilogue, true> {
  using Type = Sm90DeferredEpilogue<Config, Arguments, typename Epilogue::Scaling, typename Epilogue::Rest>;
};

}  // namespace steppe
