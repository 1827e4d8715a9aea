// Sorts and top-k, by sort.cuh.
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

class SortRoutine final : public SpecialRoutine {
 public:
  SortRoutine(const Plan& plan, const Kernel& kernel) : SortRoutine(plan, kernel, kernel.head->inputs[0]) {}

  SortRoutine(const Plan& plan, const Kernel& kernel, Value x)
      : SpecialRoutine(plan, kernel, {product(rows_of(x.shape()).lines), x.dim(-1), kernel.head.dim(-1)}, kSortThreads,
                       kSortSharedBytes) {
    kind = "sort";
    detail = x.dim(-1) == kernel.head.dim(-1) ? "whole" : "top k";
    add_rows("Keys", 0);
    add_result();
    add_kernel("sort.cuh", fmt::format("Sort<{}, {}, Arguments, Extents, Keys, Epilogue>::run(args)",
                                       device_type(x.dtype()), kernel.head->as<prim::Sort>()->descending));
    const auto k = kernel.head.dim(-1).constant();
    if (!k || *k > kMostPicked) return;
    // Neighbouring threads read neighbouring memory: along a row, or across rows that are interleaved.
    const auto order = stored_order(x);
    const auto share = static_cast<std::uint64_t>(std::clamp<std::int64_t>(x.dim(-1).range().high / 8, 1, 32));
    group_ = order && order->back() != x.rank() - 1 ? 1 : static_cast<int>(std::bit_floor(share));
    add_kernel("sort.cuh", fmt::format("pick_first<{}, {}, {}, {}, Arguments, Extents, Keys, Epilogue>(args)",
                                       device_type(x.dtype()), kernel.head->as<prim::Sort>()->descending, *k, group_));
  }

 private:
  int variant_for(const std::vector<std::int64_t>& bounds) const override {
    if (group_ == 0) return 0;
    if (is_forced_) return static_cast<int>(forced_tile() % 2);
    return static_cast<int>(bounds[1] <= kShortScan * group_ || bounds[0] * group_ >= 128 * card_.multiprocessors);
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
    if (variant_for(bounds) == 1) return phase > 0 ? 0 : capped(divide_up(rows * group_, kSortThreads), 4);
    std::int64_t run = kSortRun;
    if (phase == 0)
      return capped(divide_up(rows * static_cast<std::int64_t>(length > run ? divide_up(length, run) * run
                                                                            : std::bit_ceil<std::uint64_t>(length)),
                              run),
                    4);
    for (int i = 1; i < phase; ++i) run *= kSortFanIn;
    return run >= length ? 0 : capped(divide_up(rows * divide_up(length, run) * std::min(run, k), kSortThreads), 4);
  }

  /// The threads that pick from one row; 0 if k is too large for that.
  int group_ = 0;
};

class SortFamily final : public FamilyOf<SortRoutine> {
  int launches_of(const Node& sort) const override {
    int phases = 1;
    const std::int64_t longest = std::min(sort.inputs[0].dim(-1).range().high, Builder::kMaxExtent);
    for (std::int64_t run = kSortRun; run < longest; run *= kSortFanIn) ++phases;
    return phases;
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
