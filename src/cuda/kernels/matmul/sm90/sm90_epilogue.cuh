// The wgmma kernel's epilogue, which runs from the accumulators. Its loads are issued before the main loop, as far as
// registers allow.
#pragma once

#include "sm90_fragment.cuh"
#include "sm90_split_k.cuh"

namespace steppe {

/// For one tile. `Addends`, such as a bias and a residual, and `Epilogue` are generated. The main loop needs
/// `kBusyRegisters` more than usual.
template <class Config, class Arguments, class Addends, class Epilogue, int kBusyRegisters = 0>
class Sm90Epilogue {
 public:
  using Accumulators = typename Config::Accumulators;

  STEPPE_DEVICE Sm90Epilogue(const Arguments& args, const Sm90Fragment<Config>& fragment,
                             const Sm90SplitK<Config>& split_k)
      : args_(args), split_k_(split_k), fragment_(fragment) {}

  /// Before the main loop. `sums` are zero, and may start from the addends.
  STEPPE_DEVICE void prefetch(Accumulators& sums, bool is_first_tile) {
    if (!Addends::kColumnsAreWeights && is_first_tile) begin_kernel(args_.control);
    if constexpr (kFetchesColumnsEarly) fetch_addend_columns();
    if (Addends::kColumnsAreWeights && is_first_tile) begin_kernel(args_.control);
#pragma unroll
    for (int n = 0; n < kUnits * kRows; ++n)
      addend_cells_[n / kRows][n % kRows] = Addends::fetch(args_, 0, pixel(n % kRows), vector_of(n / kRows));
    if constexpr (!kAddsLate) add_addends(sums);
    fetch_due(0);
  }

  STEPPE_DEVICE void store(Accumulators& sums) {
    if constexpr (!kFetchesColumnsEarly) fetch_addend_columns();
    if constexpr (kAddsLate) add_addends(sums);
    if constexpr (kIsLong<Epilogue>) {
      store_in_loop(sums);
    } else {
#pragma unroll
      for (int unit = 0; unit < kUnits; ++unit) {
        finish(sums, unit, unit);
        fetch_due(unit + 1);
      }
    }
  }

 private:
  using Index = typename Arguments::Index;
  using Sum = typename Config::Sum;
  using Fragment = Sm90Fragment<Config>;
  static constexpr int kLanes = Config::kLanes, kUnits = Fragment::kUnits, kRows = Fragment::kRows;

  /// What the epilogue of one unit reads from memory.
  struct Fetched {
    typename Epilogue::Columns columns;
    typename Epilogue::Cell cells[kRows];
  };
  /// A residual that the registers can hold beside the accumulators arrives while the products run, and is added after
  /// them. Any other is waited for, and the accumulators start from it.
  static constexpr int kFreeRegisters = Config::kConsumerRegisters - Config::kSumRegisters - 32 - kBusyRegisters;
  static constexpr int kCellWords = sizeof(typename Addends::Cell) / 4 * kUnits * kRows;
  static constexpr int kColumnWords = sizeof(typename Addends::Columns) / 4 * kUnits;
  static constexpr bool kAddsLate = kCellWords > 0 && kCellWords <= kFreeRegisters;
  static constexpr bool kFetchesColumnsEarly = !kAddsLate || kCellWords + kColumnWords <= kFreeRegisters;
  /// The units that are fetched ahead: as many as the other registers hold.
  static constexpr int kRoom =
      (kFreeRegisters - (kAddsLate ? kCellWords + kColumnWords : 0) - 12) * 4 / static_cast<int>(sizeof(Fetched));
  /// A long epilogue fetches what one trip of its loop finishes: one unit, or two small ones.
  static constexpr int kMostAhead = !kIsLong<Epilogue> ? kUnits : kUnits % 2 == 0 && kRows * kLanes <= 8 ? 2 : 1;
  static constexpr int kAhead = kRoom < 1 ? 1 : kRoom < kMostAhead ? kRoom : kMostAhead;

  /// The units whose columns, and whose cells, have been fetched.
  struct Due {
    int columns;
    int cells;
  };

  /// Once `done` units are finished. The scales of a product of bytes take as many registers as its accumulators, and
  /// come from a cache. So its cells go first, and more is fetched as the accumulators come free.
  static STEPPE_DEVICE constexpr Due due_after(int done) {
    if (done < 0) return {0, 0};
    if (Config::kElementBytes > 1 || kIsLong<Epilogue>) return {done + kAhead, done + kAhead};
    constexpr int kColumnBytes = sizeof(typename Epilogue::Columns), kCellBytes = sizeof(Fetched::cells);
    const auto at_least = [](int least, int count) { return count > least ? count : least; };
    const int room = 4 * (kFreeRegisters + 8 - (kAddsLate ? kCellWords + kColumnWords : 0) + done * kRows * kLanes);
    const int fitting = at_least(1, (room - kColumnBytes) / kCellBytes);
    const int cells = fitting < kUnits - done ? fitting : kUnits - done;
    const int columns = at_least(1, (room - cells * kCellBytes) / kColumnBytes);
    return {done + (columns < 2 ? columns : 2), done + cells};
  }

  STEPPE_DEVICE void fetch_due(int done) {
    const Due before = due_after(done - 1), now = due_after(done);
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      if (unit >= before.columns && unit < now.columns) fetch_columns(unit, unit);
      if (unit >= before.cells && unit < now.cells) fetch_cells(unit, unit);
    }
  }

  STEPPE_DEVICE bool is_mine(int unit) const {
    return fragment_.has_unit(unit, args_.problem.n) && split_k_.owns(unit);
  }
  STEPPE_DEVICE Index vector_of(int unit) const { return fragment_.vector(unit, is_mine(unit)); }
  STEPPE_DEVICE int pixel(int row) const { return fragment_.pixel(row); }

  STEPPE_DEVICE void fetch_columns(int unit, int slot) {
    fetched_[slot].columns = Epilogue::fetch_columns(args_, 0, vector_of(unit));
  }

  STEPPE_DEVICE void fetch_cells(int unit, int slot) {
    const Index vector = vector_of(unit);
#pragma unroll
    for (int i = 0; i < kRows; ++i) fetched_[slot].cells[i] = Epilogue::fetch(args_, 0, pixel(i), vector);
  }

  /// `unit` lies where unit `place` began.
  STEPPE_DEVICE void finish(Accumulators& sums, int unit, int place) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (Config::kAllowsSplitK && !Config::kIsLarge && kUnits > 2 && !split_k_.owns(unit)) break;
      Sum values[kLanes];
#pragma unroll
      for (int j = 0; j < kLanes; ++j) values[j] = Fragment::sum_at(sums, place, i, j);
      const Fetched& own = fetched_[place];
      Epilogue::finish(args_, 0, pixel(i), vector_of(unit), own.columns, own.cells[i], values,
                       fragment_.has_row(i) & is_mine(unit));
    }
  }

  /// Registers cannot be indexed, so each trip finishes the first units, and moves the others to the front.
  STEPPE_DEVICE void store_in_loop(Accumulators& sums) {
#pragma unroll 1
    for (int first = 0; first < kUnits; first += kAhead) {
#pragma unroll
      for (int place = 0; place < kAhead; ++place) {
        finish(sums, first + place, place);
        const int next = first + place + kAhead;
        if (first + kAhead < kUnits) fetch_columns(next, place), fetch_cells(next, place);
      }
#pragma unroll
      for (int n = 0; n < (kUnits - kAhead) * kRows * kLanes; ++n) {
        const int place = n / (kRows * kLanes);
        Fragment::sum_at(sums, place, n / kLanes % kRows, n % kLanes) =
            Fragment::sum_at(sums, place + kAhead, n / kLanes % kRows, n % kLanes);
      }
    }
  }

  STEPPE_DEVICE void fetch_addend_columns() {
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) addend_columns_[unit] = Addends::fetch_columns(args_, 0, vector_of(unit));
  }

  STEPPE_DEVICE void add_addends(Accumulators& sums) const {
#pragma unroll
    for (int n = 0; n < kUnits * kRows; ++n) {
      const int unit = n / kRows;
      const int i = n % kRows;
      Sum values[kLanes];
      Addends::finish(args_, 0, pixel(i), vector_of(unit), addend_columns_[unit], addend_cells_[unit][i], values);
#pragma unroll
      for (int j = 0; j < kLanes; ++j) {
        Sum& sum = Fragment::sum_at(sums, unit, i, j);
        sum = kAddsLate ? math::add(sum, values[j]) : split_k_.owns(unit) ? values[j] : Sum{0};
      }
    }
  }

  const Arguments& args_;
  const Sm90SplitK<Config>& split_k_;
  Fragment fragment_;
  Fetched fetched_[kUnits];
  typename Addends::Columns addend_columns_[kUnits];
  typename Addends::Cell addend_cells_[kUnits][kRows];
};

}  // namespace steppe
