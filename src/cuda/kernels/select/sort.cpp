// Sorts and top-k, by sort.cuh, rank_sort.cuh and radix_select.cuh.
#include <bit>

#include "base/fail.h"
#include "cuda/codegen/printer.h"
#include "cuda/codegen/special_routine.h"
#include "cuda/kernels/families.h"
#include "cuda/kernels/select/select_layout.cuh"
#include "ir/builder.h"
#include "ir/stored_order.h"

namespace steppe::cuda {
namespace {

/// The largest k that a top-k keeps in registers, and the most elements that a thread reads on a chip with idle
/// threads.
constexpr std::int64_t kMostPicked = 16;
constexpr std::int64_t kShortScan = 64;
/// A smaller sort takes few waves of blocks, and is bound by latency as a selection would be.
constexpr std::int64_t kLeastSelectedFrom = 1 << 21;
/// From this many rows, a warp for each fills a GPU, and a selection pays on a quarter of that size.
constexpr std::int64_t kManyRows = 1024;
/// The shortest row that keeps a warp busy.
constexpr std::int64_t kShortestSelectedRow = 64;

constexpr int kSievePhases = 3;

/// A count may become known between two phases, which must agree on the method.
bool is_counted(const Node& sort) {
  return sort.shape.back().has(Origin::kCount) || sort.inputs[0].size().has(Origin::kCount);
}

Dim count_rows(const Node& sort) { return product(rows_of(sort.shape).lines); }

bool may_sieve(const Node& sort) {
  const Dim& length = sort.inputs[0].dim(-1);
  return sort.shape.back() != length && !is_counted(sort) &&
         ranks_survivors(std::max<std::int64_t>(count_rows(sort).range().low, 1), length.range().high,
                         sort.shape.back().range().low);
}

enum class Method : std::uint8_t { kSort, kPick, kSelect };

class SortRoutine final : public SpecialRoutine {
 public:
  SortRoutine(const Plan& plan, const Kernel& kernel) : SortRoutine(plan, kernel, kernel.head->inputs[0]) {}

  SortRoutine(const Plan& plan, const Kernel& kernel, Value x)
      : SpecialRoutine(plan, kernel, {product(rows_of(x.shape()).lines), x.dim(-1), kernel.head.dim(-1)}, kSortThreads,
                       kSortSharedBytes),
        word_bytes_(size_of(x.dtype()) == 8 ? 8 : 4),
        is_counted_(is_counted(*kernel.head)) {
    kind = "sort";
    detail = x.dim(-1) == kernel.head.dim(-1) ? "whole" : "top k";
    add_rows("Keys", 0);
    add_result();
    const std::string keys = fmt::format("{}, {}", device_type(x.dtype()), kernel.head->as<prim::Sort>()->descending);
    const auto add_method = [&](Method method, std::string_view header, std::string_view name, std::string_view call,
                                const std::string& options) {
      methods_.push_back(method);
      add_kernel(header, fmt::format("{}<{}{}, Arguments, Extents, Keys, Epilogue>{}", name, keys, options, call));
    };
    const Range rows = count_rows(*kernel.head).range();
    may_sieve_ = may_sieve(*kernel.head);
    may_rank_ = may_sieve_ || ranks_all(rows.low, x.dim(-1).range().low);
    add_method(Method::kSort, "sort.cuh", "Sort", "::run(args)",
               fmt::format(", {}, {}, {}", may_rank_, may_sieve_, !ranks_all(rows.high, x.dim(-1).range().high)));
    // Neighbouring threads read neighbouring memory: along a row, or across rows that are interleaved.
    const auto order = stored_order(x);
    const bool is_strided = order && order->back() != x.rank() - 1;
    const Dim& k = kernel.head.dim(-1);
    if (k.is_constant() && k.offset() <= kMostPicked) {
      const auto share = static_cast<std::uint64_t>(std::clamp<std::int64_t>(x.dim(-1).range().high / 8, 1, 32));
      group_ = is_strided ? 1 : static_cast<int>(std::bit_floor(share));
      add_method(Method::kPick, "sort.cuh", "pick_first", "(args)", fmt::format(", {}, {}", k.offset(), group_));
    }
    if (k != x.dim(-1) && !is_counted_ && pays_to_select(x.size().range().high, x.dim(-1).range().high, k.range().low))
      add_method(Method::kSelect, "radix_select.cuh", "RadixSelect", "::run(args)", fmt::format(", {}", is_strided));
  }

 private:
  static bool pays_to_select(std::int64_t size, std::int64_t length, std::int64_t k) {
    return length >= kShortestSelectedRow && size >= kLeastSelectedFrom / (size / length >= kManyRows ? 4 : 1) &&
           k <= std::min<std::int64_t>(kMostSelected, length / 2);
  }

  Method method_for(const std::vector<std::int64_t>& bounds) const {
    const std::int64_t rows = bounds[0];
    const std::int64_t length = bounds[1];
    if (forced_tile() >= 0) {
      const Method forced = methods_[forced_tile() % methods_.size()];
      return forced == Method::kSelect && bounds[2] > kMostSelected ? Method::kSort : forced;
    }
    const bool selects = methods_.back() == Method::kSelect && pays_to_select(rows * length, length, bounds[2]);
    const std::int64_t enough_threads = (selects ? 512 : 128) * card_.multiprocessors;
    if (group_ > 0 && (length <= kShortScan * group_ || rows * group_ >= enough_threads)) return Method::kPick;
    return selects ? Method::kSelect : Method::kSort;
  }

  int variant_for(const std::vector<std::int64_t>& bounds) const override {
    return static_cast<int>(std::ranges::find(methods_, method_for(bounds)) - methods_.begin());
  }

  void finish_launch(Frame& frame, const Control& control, const std::vector<std::int64_t>& bounds,
                     const SpecialProblem& problem, Launch& launch) const override {
    if (method_for(bounds) == Method::kSelect) launch.shared_bytes = select_shared_bytes(word_bytes_);
    write_arguments(frame, control, launch, problem);
  }

  std::int64_t selection_blocks(std::int64_t rows, std::int64_t length, std::int64_t k, int phase) const {
    const int warps = select_warps_for(k);
    const std::int64_t run = std::int64_t{warps} * kSortRun;
    for (int i = 0; i < phase; ++i) {
      if (length <= run) return 0;
      length = length / run * k + std::min(length % run, k);
    }
    return capped(divide_up(rows * divide_up(length, run) * warps, kSelectWarps), 16);
  }

  std::int64_t blocks_for(const std::vector<std::int64_t>& bounds, int phase) const override {
    const std::int64_t rows = bounds[0];
    const std::int64_t length = bounds[1];
    const std::int64_t k = bounds[2];
    if (k == 0) return 0;
    if (length > Builder::kMaxExtent) {
      fail(ErrorKind::kInvalidArgument, "a row of {} elements is to be sorted, but on a GPU it may have at most {}",
           length, Builder::kMaxExtent);
    }
    const Method method = method_for(bounds);
    if (method == Method::kSelect) return selection_blocks(rows, length, k, phase);
    if (method == Method::kPick) return phase > 0 ? 0 : capped(divide_up(rows * group_, kSortThreads), 4);
    const std::int64_t ranking = capped(rows * divide_up(length, kLeastRankedShare), 1);
    if (may_rank_ && ranks_all(rows, length)) return phase > 0 ? 0 : ranking;
    if (may_sieve_ && ranks_survivors(rows, length, k)) {
      if (phase == 0) return capped(rows * kSieveGroups / kWarpSize, 4);
      if (phase == 1) return capped(rows * divide_up(length, kSieveGroups), 4);
      return phase < kSievePhases ? ranking : 0;
    }
    // A count under its bound may yet be ranked.
    return std::max(merge_blocks(rows, length, k, phase), phase == 0 && is_counted_ ? ranking : 0);
  }

  std::int64_t merge_blocks(std::int64_t rows, std::int64_t length, std::int64_t k, int phase) const {
    std::int64_t run = kSortRun;
    if (phase == 0)
      return capped(divide_up(rows * static_cast<std::int64_t>(length > run ? divide_up(length, run) * run
                                                                            : std::bit_ceil<std::uint64_t>(length)),
                              run),
                    4);
    for (int i = 1; i < phase; ++i) run *= kSortFanIn;
    return run >= length ? 0 : capped(divide_up(rows * divide_up(length, run) * std::min(run, k), kSortThreads), 4);
  }

  int word_bytes_;
  bool is_counted_;
  bool may_rank_ = false;
  bool may_sieve_ = false;
  /// Of each variant.
  std::vector<Method> methods_;
  /// The threads that pick from one row; 0 if k is too large for that.
  int group_ = 0;
};

class SortFamily final : public FamilyOf<SortRoutine> {
  int launches_of(const Node& sort) const override {
    int phases = 1;
    const std::int64_t longest = std::min(sort.inputs[0].dim(-1).range().high, Builder::kMaxExtent);
    for (std::int64_t run = kSortRun; run < longest; run *= kSortFanIn) ++phases;
    return may_sieve(sort) ? std::max(phases, kSievePhases) : phases;
  }

  Expr scratch_bytes(const Node& sort) const override {
    const Value x = sort.inputs[0];
    const std::size_t entry_bytes = size_of(x.dtype()) == 8 ? sizeof(SortEntry<Uint64>) : sizeof(SortEntry<unsigned>);
    // Runs are over half full on average.
    const Expr bytes = x.size() * entry_bytes + ceil_div(x.size(), kSortRun / 2) * sizeof(int);
    return select(less(kSortRun, x.dim(-1)), bytes * 2, 0);
  }
};

}  // namespace

const KernelFamily& sort_family() {
  static const SortFamily kFamily;
  return kFamily;
}

}  // namespace steppe::cuda
