// Sorts, compactions, suppressions, RoiAlign and recurrences, and the kernel that chooses a graph's branch. Generated
// code loads their operands, stores their results and computes their extents.
#include "plan/special.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "base/fail.h"
#include "cuda/codegen/generated_routine.h"
#include "cuda/codegen/printer.h"
#include "cuda/codegen/stage.h"
#include "ir/builder.h"
#include "ir/stored_order.h"

namespace steppe::cuda {
namespace {

constexpr int kSelectionBlock = 1024;
constexpr int kSelectionSharedBytes = 20 * 1024;
/// What a block compacts in one step. Up to two steps, one block beats two launches.
constexpr std::int64_t kCompactStep = 5 * kSelectionBlock;
constexpr int kRoiBlock = 256;
/// The largest k that a top-k keeps in registers, and the most elements that a thread reads on a chip with idle
/// threads.
constexpr std::int64_t kMostPicked = 16;
constexpr std::int64_t kShortScan = 64;
/// A recurrence is spread over more blocks until each has at most this much of the weight, or a cluster is full.
constexpr std::int64_t kRecurrenceShareBytes = 64 * 1024;

Stack rows_of(const Shape& shape) { return Stack::of(shape, static_cast<int>(shape.size()) - 1); }

class SpecialRoutine : public GeneratedRoutine {
 public:
  bool prepare(Frame& frame, const Control& control, Launch& launch) const final {
    std::vector<std::int64_t> bounds;
    for (const Wanted extent : extents_) bounds.push_back(most(frame, extent));
    const std::int64_t blocks = blocks_for(bounds, control.phase);
    if (blocks == 0) return false;
    SpecialProblem problem{scratch_ < 0 ? nullptr : static_cast<char*>(frame.addresses[scratch_])};
    if (symbol_ >= 0)
      problem = {problem.scratch, static_cast<long long*>(frame.addresses[count_buffer_]) + symbol_, symbol_};
    launch.grid = {static_cast<unsigned>(blocks), 1, 1};
    launch.block = {block_, 1, 1};
    launch.shared_bytes = shared_bytes_;
    launch.variant = variant_for(bounds);
    launch.cluster = cluster_;
    write_arguments(frame, control, launch, problem);
    return true;
  }

 protected:
  SpecialRoutine(const Plan& plan, const Kernel& kernel, const Shape& extents, unsigned block, unsigned shared_bytes)
      : GeneratedRoutine(plan),
        plan_(plan),
        kernel_(kernel),
        support_(print_extents(plan, kernel, signature, extents)),
        block_(block),
        shared_bytes_(shared_bytes),
        scratch_(kernel.scratch),
        count_buffer_(plan.count_buffer),
        symbol_(kernel.head->defined_count()) {
    for (const Expr& extent : extents) extents_.push_back(want_bound(extent));
  }

  /// `bounds` are those of the extents.
  virtual std::int64_t blocks_for(const std::vector<std::int64_t>& bounds, int phase) const = 0;
  virtual int variant_for(const std::vector<std::int64_t>& /*bounds*/) const { return 0; }
  /// At most what fills the chip `times` over.
  std::int64_t capped(std::int64_t blocks, int times) const {
    return std::min<std::int64_t>(blocks, times * target_.multiprocessors);
  }

  // Only for constructors:
  void add_input(std::string_view name, int input, const Stack& stack, int lanes = 1) {
    support_ += print_input(name, plan_, kernel_, signature, kernel_.head->inputs[input], stack, lanes);
  }
  void add_rows(std::string_view name, int input) {
    add_input(name, input, rows_of(kernel_.head->inputs[input].shape()));
  }
  void add_result(int lanes = 1) {
    support_ += print_epilogue(plan_, kernel_, signature, rows_of(kernel_.head.shape()), lanes);
  }
  void add_kernel(std::string_view header, const std::string& call) {
    add_source({header, "SpecialProblem problem;", support_, fmt::to_string(block_), fmt::format("  {};\n", call)});
  }

  unsigned cluster_ = 1;

 private:
  const Plan& plan_;
  const Kernel& kernel_;
  std::string support_;
  std::vector<Wanted> extents_;
  unsigned block_;
  unsigned shared_bytes_;
  int scratch_;
  int count_buffer_;
  int symbol_;
};

class SortRoutine final : public SpecialRoutine {
 public:
  SortRoutine(const Plan& plan, const Kernel& kernel, Value x)
      : SpecialRoutine(plan, kernel, {product(rows_of(x.shape()).lines), x.dim(-1), kernel.head.dim(-1)}, kSortRun / 2,
                       32 * sizeof(int) + kSortRun * 16) {
    kind = "sort";
    detail = x.dim(-1) == kernel.head.dim(-1) ? "whole" : "top k";
    add_rows("Keys", 0);
    add_result();
    add_kernel("sort.cuh",
               fmt::format("Sort<{}, {}, {}, {}, Arguments, Extents, Keys, Epilogue>::run(args)",
                           device_type(x.dtype()), kernel.head->as<prim::Sort>()->descending, kSortRun, kSortFanIn));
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
    return static_cast<int>(bounds[1] <= kShortScan * group_ || bounds[0] * group_ >= 128 * target_.multiprocessors);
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
    if (variant_for(bounds) == 1) return phase > 0 ? 0 : capped(divide_up(rows * group_, kSortRun / 2), 4);
    std::int64_t run = kSortRun;
    if (phase == 0)
      return capped(divide_up(rows * static_cast<std::int64_t>(length > run ? divide_up(length, run) * run
                                                                            : std::bit_ceil<std::uint64_t>(length)),
                              run),
                    4);
    for (int i = 1; i < phase; ++i) run *= kSortFanIn;
    return run >= length ? 0 : capped(divide_up(rows * divide_up(length, run) * std::min(run, k), kSortRun / 2), 4);
  }

  /// The threads that pick from one row; 0 if k is too large for that.
  int group_ = 0;
};

class CompactRoutine final : public SpecialRoutine {
 public:
  CompactRoutine(const Plan& plan, const Kernel& kernel)
      : SpecialRoutine(plan, kernel, kernel.head->inputs[0].shape(), kSelectionBlock, 32 * sizeof(std::int64_t)) {
    kind = "compact";
    detail = "counts on the GPU";
    add_rows("Mask", 0);
    add_result();
    add_kernel("selection.cuh", "compact_mask<Arguments, Extents, Mask, Epilogue>(args)");
  }

 private:
  std::int64_t blocks_for(const std::vector<std::int64_t>& bounds, int phase) const override {
    if (bounds[0] <= 2 * kCompactStep) return phase;
    return std::min<std::int64_t>(divide_up(bounds[0], kCompactStep), kMaxCompactBlocks);
  }
};

class SuppressRoutine final : public SpecialRoutine {
 public:
  SuppressRoutine(const Plan& plan, const Kernel& kernel, Value order)
      : SpecialRoutine(plan, kernel,
                       {order.dim(0), order.dim(1), order.dim(2), kernel.head->as<prim::Suppress>()->limit,
                        tabled_boxes(kernel.head)},
                       kSelectionBlock, kSelectionSharedBytes) {
    kind = "suppress";
    const std::int64_t most = kernel.head->as<prim::Suppress>()->limit.range().high;
    detail = most < order.dim(2).range().high ? fmt::format("stops at {} boxes", most) : "all boxes";
    add_rows("Order", 0);
    add_rows("Eligible", 1);
    add_input("Boxes", 2, Stack::of(kernel.head->inputs[2].shape(), 1), 4);
    add_rows("Overlap", 3);
    add_result();
    add_kernel("suppress.cuh", "Suppress<Arguments, Extents, Order, Eligible, Boxes, Overlap, Epilogue>(args).run()");
  }

 private:
  std::int64_t blocks_for(const std::vector<std::int64_t>& bounds, int phase) const override {
    const std::int64_t rows = bounds[0] * bounds[1];
    return phase == 0 ? capped(rows * bounds[4] / 16, 1) : std::max<std::int64_t>(capped(rows, 8), 1);
  }
};

class RoiAlignRoutine final : public SpecialRoutine {
 public:
  RoiAlignRoutine(const Plan& plan, const Kernel& kernel, Value x, int lanes)
      : SpecialRoutine(plan, kernel, {kernel.head.dim(0), ceil_div(x.dim(3), lanes), x.dim(1), x.dim(2)}, kRoiBlock, 0),
        bins_((kernel.head.dim(1) * kernel.head.dim(2)).offset()) {
    const prim::RoiAlign& align = *kernel.head->as<prim::RoiAlign>();
    kind = "roi_align";
    detail = align.takes_max ? "max" : "average";
    add_input("Features", 0, Stack::of(x.shape(), 2), lanes);
    add_input("Boxes", 1, rows_of(kernel.head->inputs[1].shape()), 4);
    add_rows("Images", 2);
    add_result(lanes);
    add_kernel(
        "roi_align.cuh",
        fmt::format("align_regions<{}, {}, {}, {}, {}, Arguments, Extents, Features, Boxes, Images, Epilogue>(args)",
                    lanes, kernel.head.dim(1), kernel.head.dim(2), align.samples, align.takes_max));
  }

 private:
  std::int64_t blocks_for(const std::vector<std::int64_t>& bounds, int /*phase*/) const override {
    return capped(divide_up(bounds[0] * bins_ * bounds[1], kRoiBlock), 8);
  }

  std::int64_t bins_;
};

class RecurrenceRoutine final : public SpecialRoutine {
 public:
  static std::unique_ptr<GeneratedRoutine> make(const Plan& plan, const Kernel& kernel) {
    const auto width = static_cast<int>(kernel.head->inputs[1].dim(1).offset());
    int blocks = 1;
    while (plan.target.has_hopper_kernels && blocks < plan.target.max_cluster_blocks &&
           std::int64_t{16} * width * width > blocks * kRecurrenceShareBytes)
      blocks *= 2;
    const RecurrenceLayout layout{width, blocks};
    const int room = plan.target.shared_bytes_per_block / 16 - layout.fixed_vectors;
    return std::make_unique<RecurrenceRoutine>(plan, kernel, layout, std::min(width, room / layout.units));
  }

  RecurrenceRoutine(const Plan& plan, const Kernel& kernel, const RecurrenceLayout& layout, int kept_lines)
      : SpecialRoutine(plan, kernel, {kernel.head->inputs[0].dim(0), kernel.head.dim(1)}, RecurrenceLayout::kThreads,
                       16 * (layout.fixed_vectors + kept_lines * layout.units)),
        directions_(kernel.head->inputs[1].dim(0).offset()) {
    const prim::Recurrence& layer = *kernel.head->as<prim::Recurrence>();
    const auto matrices_of = [&](int input) { return Stack::of(kernel.head->inputs[input].shape(), 1); };
    kind = "recurrence";
    detail = layer.is_lstm ? "LSTM" : "GRU";
    cluster_ = layout.blocks;
    add_input("Projected", 0, matrices_of(0));
    add_input("Weight", 1, matrices_of(1), 4);
    add_input("Bias", 2, matrices_of(2), 4);
    add_input("Initial", 3, matrices_of(3));
    add_rows("Lengths", 4);
    add_result();
    add_kernel("recurrence.cuh",
               fmt::format("Recurrence<{}, {}, {}, {}, {}, {}, Arguments, Extents, Projected, Weight, Bias, Initial, "
                           "Lengths, Epilogue>(args).run()",
                           layer.is_lstm, layer.is_reversed, directions_, layout.width, layout.blocks, kept_lines));
  }

 private:
  std::int64_t blocks_for(const std::vector<std::int64_t>& bounds, int /*phase*/) const override {
    return divide_up(bounds[1], RecurrenceLayout::kRows) * directions_ * cluster_;
  }

  std::int64_t directions_;
};

class BranchRoutine final : public SpecialRoutine {
 public:
  BranchRoutine(const Plan& plan, const Kernel& kernel)
      : SpecialRoutine(plan, kernel, {kernel.head->as<prim::If>()->condition}, 1, 0) {
    kind = "branch";
    detail = "conditional node";
    add_kernel("prelude.cuh",
               "begin_kernel(args.control);\n  set_condition(args.control.condition, measure<Extents, "
               "1>(args).values[0] != 0);\n  end_kernel(args.control)");
  }

 private:
  std::int64_t blocks_for(const std::vector<std::int64_t>& /*bounds*/, int /*phase*/) const override { return 1; }
};

}  // namespace

std::unique_ptr<GeneratedRoutine> make_special_routine(const Plan& plan, const Kernel& kernel) {
  const Value head = kernel.head;
  if (head->is<prim::If>()) return std::make_unique<BranchRoutine>(plan, kernel);
  if (head->is<prim::Sort>()) return std::make_unique<SortRoutine>(plan, kernel, head->inputs[0]);
  if (head->is<prim::Compact>()) return std::make_unique<CompactRoutine>(plan, kernel);
  if (head->is<prim::Suppress>()) return std::make_unique<SuppressRoutine>(plan, kernel, head->inputs[0]);
  if (head->is<prim::Recurrence>()) return RecurrenceRoutine::make(plan, kernel);
  return std::make_unique<RoiAlignRoutine>(plan, kernel, head->inputs[0], 8);
}

}  // namespace steppe::cuda
