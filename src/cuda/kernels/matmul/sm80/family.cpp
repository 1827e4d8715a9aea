// The family that takes any matrix product on any chip: sm80_matmul.cuh.
#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "base/fail.h"
#include "cuda/codegen/printer.h"
#include "cuda/kernels/families.h"
#include "cuda/kernels/matmul/promotion.h"
#include "cuda/kernels/matmul/sm80/cost.h"
#include "cuda/kernels/matmul/sm80/loaders.h"
#include "ir/plain_views.h"
#include "ir/stored_order.h"
#include "plan/indexing.h"

namespace steppe::cuda {
namespace sm80 {
namespace {

/// A product's extents, and the room that it has for split-K.
struct Extents {
  explicit Extents(const Node& head)
      : line_axes(head.inputs[prim::MatMul::kB].rank() == 2 ? static_cast<int>(head.shape.size()) - 1 : 1),
        result(Stack::of(head.shape, line_axes)),
        batch(product(result.batch)),
        m(product(result.lines)),
        k(head.inputs[prim::MatMul::kA].dim(-1)) {
    // A larger result fills any GPU as it is, and a shallower split does not repay the second launch.
    constexpr std::int64_t kMostPartialSums = 1 << 22;
    constexpr std::int64_t kLeastSplitDepth = 256;
    // The second launch adds the splits one after another, so more than a few must each be deeper.
    constexpr std::int64_t kFewSplits = 16;
    constexpr std::int64_t kLeastDepthOfManySplits = 1024;
    const Expr sums = batch * m * round_up(result.length, kVectorBytes);
    if (sums.has(Origin::kCount) || k.has(Origin::kCount) || k.range().high < 2 * kLeastSplitDepth ||
        sums.range().low > kMostPartialSums / 2)
      return;
    const Expr room = floor_div(kMostPartialSums, max(sums, 1));
    const Expr repaid = max(min(floor_div(k, kLeastSplitDepth), kFewSplits), floor_div(k, kLeastDepthOfManySplits));
    most_splits = max(min(min(repaid, room), kMostSplits), 1);
    scratch_bytes = less(1, most_splits) * most_splits * sums * size_of(DType::kFloat32);
  }

  bool may_split() const { return most_splits != 1; }

  int line_axes;
  Stack result;
  Dim batch;
  Dim m;
  Dim k;
  Expr most_splits = 1;
  Expr scratch_bytes = 0;
};

/// Whether the kernel stores long rows that are not aligned even to 8 bytes, as where N is open.
bool stores_unaligned_rows(const Plan& plan, const Kernel& kernel) {
  constexpr std::int64_t kLeastColumns = 64;
  constexpr std::int64_t kLeastAlignment = 8;
  const Dim& n = kernel.head.dim(-1);
  const auto is_unaligned = [&](const Placement& store) {
    return !store.padded && n.known_factor() * size_of(plan.buffers[store.buffer].dtype) % kLeastAlignment != 0;
  };
  const auto keeps_order = [](Value view) { return view->is<prim::Reshape>(); };
  return n.range().high >= kLeastColumns && kernel.root.size() == kernel.head.size() &&
         std::ranges::all_of(kernel.views, keeps_order) && std::ranges::all_of(kernel.stores, is_unaligned);
}

/// The first launch multiplies. If that splits K, a second adds up the splits.
class MatmulRoutine final : public GeneratedRoutine {
 public:
  MatmulRoutine(const Plan& plan, const Kernel& kernel) : MatmulRoutine(plan, kernel, Extents(*kernel.head)) {}

  bool prepare(Frame& frame, const Control& control, Launch& launch) const override {
    const ProblemShape shape{.batch = get(frame, batch_),
                             .m = most(frame, m_),
                             .n = get(frame, n_),
                             .k = get(frame, k_),
                             .most_splits = get(frame, most_splits_),
                             .is_ragged = is_ragged_};
    if (shape.batch == 0 || shape.m == 0 || shape.n == 0 || (control.phase > 0 && shape.most_splits == 1)) return false;
    const Schedule schedule = fixed_       ? *fixed_
                              : is_forced_ ? model_->numbered(shape, std::max<std::int64_t>(forced_tile(), 0))
                                           : model_->choose(shape);
    if (control.phase > 0 && schedule.splits == 1) return false;
    const Sm80Tile& tile = model_->tiles()[schedule.tile];
    if (shape.tiles(tile) > std::numeric_limits<int>::max()) {
      fail(ErrorKind::kInvalidArgument, "{} products of {} by {} are more than a GPU can launch at once", shape.batch,
           shape.m, shape.n);
    }
    launch.cluster = 1;
    if (control.phase == 0) {
      launch.variant = variants_[schedule.tile];
      launch.grid = {static_cast<unsigned>(shape.tiles(tile)), static_cast<unsigned>(schedule.splits), 1};
      launch.block = {static_cast<unsigned>(tile.threads()), 1, 1};
      launch.shared_bytes = model_->shared_bytes(shape, schedule);
    } else {
      const std::int64_t vectors = shape.batch * shape.m * divide_up(shape.n, lanes_);
      launch.variant = static_cast<int>(sources.size()) - 1;
      launch.grid = {static_cast<unsigned>(divide_up(vectors, kSplitSumThreads)), 1, 1};
      launch.block = {kSplitSumThreads, 1, 1};
      launch.shared_bytes = 0;
    }
    if (launch.wants_note) {
      launch.note = fmt::format("{}x{}x{}x{}: {}, split-K {}", shape.batch, shape.m, shape.n, shape.k, name_of(tile),
                                schedule.splits);
    }
    write_arguments(frame, control, launch, problem_of(frame, shape, schedule));
    return true;
  }

 private:
  MatmulRoutine(const Plan& plan, const Kernel& kernel, const Extents& extents)
      : GeneratedRoutine(plan),
        operand_(card_.operand(kernel.head->inputs[0], kernel.head->inputs[1],
                               plan.target.precision_of(kernel.head->sources))),
        lanes_(result_lanes(operand_.bytes(), false)),
        is_staged_(!operand_.byte_product && stores_unaligned_rows(plan, kernel)),
        scratch_(kernel.scratch),
        batch_(want(extents.batch)),
        m_(want_bound(extents.m)),
        n_(want(extents.result.length)),
        k_(want(extents.k)),
        most_splits_(want(extents.most_splits)) {
    using enum prim::MatMul::Operand;
    kind = kernel.head->as<prim::MatMul>()->is_convolution ? "conv" : "matmul";
    detail = fmt::format("{} {}", operand_.name, operand_.uses_tensor_cores() ? "mma.sync" : "FMA");

    const Values& inputs = kernel.head->inputs;
    const Dim& n = extents.result.length;
    Stack columns = Stack::of(inputs[kB].shape(), 1);
    std::swap(columns.lines[0], columns.length);
    const Loader a =
        print_loader(plan, kernel, signature, operand_, kA, Stack::of(inputs[kA].shape(), extents.line_axes));
    const bool is_convolution = kernel.head->as<prim::MatMul>()->is_convolution;
    if (is_convolution) reversible_input = first_input();
    triggers_early = is_convolution;
    const Value pixels = base_of(inputs[kA]);
    is_ragged_ = is_convolution && pixels.rank() > 0 && pixels.dim(-1) != extents.k &&
                 pixels.dim(-1).known_factor() * operand_.bytes() % Sm80Tile::kWideSlice != 0;
    const Loader b = print_loader(plan, kernel, signature, operand_, kB, columns);
    std::string results = print_epilogue(plan, kernel, signature, extents.result, lanes_);
    const std::string rows = print_extents(plan, kernel, signature, {extents.m});
    results += rows;
    const bool gives_codes = operand_.byte_product && stores_only_bytes(plan, kernel);
    const std::string codes =
        gives_codes ? print_epilogue(plan, kernel, signature, extents.result, result_lanes(1, true)) + rows : "";
    const std::string of_tiles =
        is_staged_ ? print_epilogue(plan, kernel, signature, extents.result, 1) + rows : results;

    model_.emplace(tiles_for(n.range().high, operand_, a.cost, b.cost, card_), operand_, card_);
    if (!is_forced_ && std::ranges::all_of(Shape{extents.batch, extents.m, n, extents.k}, &Expr::is_constant))
      fixed_ = schedule_at_load({extents.batch.offset(), extents.m.offset(), n.offset(), extents.k.offset(),
                                 extents.most_splits.offset(), is_ragged_});
    // Trials compile all variants at once, and so on all cores.
    const bool needs_all = !fixed_ || card_.trial;
    for (int tile = 0; tile < model_->tiles().size(); ++tile) {
      variants_.push_back(static_cast<int>(sources.size()));
      if (!needs_all && tile != fixed_->tile) continue;
      Sm80Tile variant = model_->tiles()[tile];
      // A warp's columns must be whole units of four vectors.
      variant.gives_codes = gives_codes && variant.mmas_n * Sm80Tile::kMmaN % (4 * result_lanes(1, true)) == 0 ? 1 : 0;
      variant.promotes = needs_promotion(operand_, extents.k.range().high) ? 1 : 0;
      add_variant(variant, a.source + b.source + (variant.gives_codes != 0 ? codes : of_tiles));
    }
    if (extents.may_split() && (needs_all || fixed_->splits > 1)) {
      add_source({.header = "sm80_split_k.cuh",
                  .members = "Sm80Problem problem;",
                  .support = results,
                  .bounds = fmt::to_string(kSplitSumThreads),
                  .body = fmt::format("  sm80_sum_splits<{}, Extents, Epilogue{}>(args);\n", lanes_,
                                      operand_.sum_dtype() == DType::kInt32 ? ", int" : "")});
    }
  }

  Schedule schedule_at_load(const ProblemShape& shape) const {
    if (shape.batch == 0 || shape.m == 0 || shape.n == 0) return {};
    if (!card_.trial) return model_->choose(shape);
    const std::vector<Schedule> candidates = model_->candidates(shape);
    card_.trial->candidates.clear();
    for (const Schedule& candidate : candidates) card_.trial->candidates.push_back(model_->estimate(shape, candidate));
    return candidates.at(card_.trial->chosen);
  }

  void add_variant(const Sm80Tile& tile, std::string_view support) {
    const std::string config =
        fmt::format("Sm80Config<{}, {}, {}, {}, {}, {}, {}, {}, {}{}>", operand_.device_name, tile.warps_m,
                    tile.warps_n, tile.warps_k, tile.mmas_m, tile.mmas_n, tile.blocks_per_sm, tile.slice_k_bytes,
                    tile.stages, operand_.byte_product ? fmt::format(", {}, {}", tile.gives_codes, tile.promotes) : "");
    add_source({.header = "sm80_matmul.cuh",
                .members = "Sm80Problem problem;",
                .support = support,
                .bounds = fmt::format("{}, {}", tile.threads(), tile.blocks_per_sm),
                .body = fmt::format("  sm80_matmul<{}, Extents, LoaderA, LoaderB, Epilogue{}>(args);\n", config,
                                    is_staged_ ? ", true" : "")});
  }

  Sm80Problem problem_of(const Frame& frame, const ProblemShape& shape, const Schedule& schedule) const {
    constexpr int kBandTiles = Sm80Problem::kBandTiles;
    const Sm80Tile& tile = model_->tiles()[schedule.tile];
    const std::int64_t tiles_m = divide_up(shape.m, tile.tile_m());
    const std::int64_t tiles_n = divide_up(shape.n, tile.tile_n());
    return {.n = shape.n,
            .k = shape.k,
            .split_k = schedule.split_k,
            .splits = schedule.splits,
            .batch = static_cast<int>(shape.batch),
            .tiles_of_matrix = divisor_for(tiles_m * tiles_n),
            .tiles_of_band = divisor_for(kBandTiles * tiles_n),
            .whole_bands = static_cast<int>(tiles_m / kBandTiles),
            .last_band_tiles = divisor_for(tiles_m % kBandTiles),
            .partial_sums = schedule.splits > 1 ? static_cast<float*>(frame.addresses[scratch_]) : nullptr};
  }

  const OperandTraits& operand_;
  /// The results in a vector, except in the tiles that give codes.
  int lanes_;
  /// See `Sm80Epilogue`.
  bool is_staged_;
  bool is_ragged_ = false;
  int scratch_;
  Wanted batch_;
  Wanted m_;
  Wanted n_;
  Wanted k_;
  Wanted most_splits_;
  std::optional<CostModel> model_;
  /// With constant extents, the choice is made at load, and only its kernels are compiled.
  std::optional<Schedule> fixed_;
  /// For each tile, its place in `sources`. The kernel that adds up splits comes last there.
  std::vector<int> variants_;
};

bool lies_along(Value x, int axis) {
  const auto order = stored_order(x);
  return (order ? order->back() : x.rank() - 1) == axis;
}

/// Whether the kernel can copy a stack of matrices as it lies in memory, in vectors along either axis.
bool has_vectors_either_way(Value x, const OperandTraits& operand) {
  const auto runs_along = [&](int axis) {
    return lies_along(x, axis) && x.dim(axis).known_factor() % operand.lanes() == 0;
  };
  for (Value part = x; part->is<prim::View, prim::Reshape>(); part = part->inputs[0]) {
    if (crosses_layouts(part->inputs[0])) return false;
  }
  return takes_mn_major(operand) && x.dtype() == operand.dtype &&
         (runs_along(x.rank() - 1) || runs_along(x.rank() - 2));
}

/// `x` as a view of a stored tensor. The loader then computes nothing, and the kernel before does not transpose.
Value from_memory(Value x) {
  if (!x->is<prim::View, prim::Reshape>()) return builder_of(x).stored(x);
  return builder_of(x).add(x->primitive, {from_memory(x->inputs[0])}, x.dtype(), x.shape());
}

/// Whether a run computes both operands, one of them has no whole vectors along K, and each is read for several tiles
/// of the other, as in xᵀ x. Computing it or loading it element by element would then be repeated for each tile.
bool repays_storing(const MatrixWork& work, const OperandTraits& operand) {
  constexpr std::int64_t kLeastLines = 128;
  const bool are_k_major = lies_along(work.x, work.x.rank() - 1) && lies_along(work.weight, work.weight.rank() - 2);
  const Dim rows = work.weight.rank() == 2 ? product(Shape(work.shape.begin(), work.shape.end() - 1)) : work.x.dim(-2);
  const bool has_vectors = are_k_major && work.x.dim(-1).known_factor() % operand.lanes() == 0;
  return !has_vectors && !work.weight->is_constant && !work.x.dim(-1).has(Origin::kCount) &&
         std::min({rows.range().high, work.weight.dim(-1).range().high, work.x.dim(-1).range().high}) >= kLeastLines;
}

/// `x` with its last axis innermost, and padded to whole vectors.
Value in_whole_vectors(Value x, const OperandTraits& operand) {
  const Value padded = pad_rows_to_multiple(x, operand.lanes());
  if (padded == x && lies_along(x, x.rank() - 1)) return x;
  return builder_of(x).add(prim::Stored{}, {padded}, x.dtype(), padded.shape());
}

class Family final : public FamilyOf<MatmulRoutine, MatrixFamily> {
  int launches_of(const Node& head) const override { return Extents(head).may_split() ? 2 : 1; }
  Expr scratch_bytes(const Node& head) const override { return Extents(head).scratch_bytes; }

  Value lower_matmul(const MatrixWork& work, const prim::MatMul& product, const OperandTraits& operand,
                     bool may_store_x) const override {
    Builder& b = builder_of(work.x);
    if (may_store_x && operand.uses_tensor_cores() && repays_storing(work, operand)) {
      if (has_vectors_either_way(work.x, operand) && has_vectors_either_way(work.weight, operand))
        return b.add(product, {from_memory(work.x), from_memory(work.weight)}, sum_type(work.x, work.weight),
                     work.shape);
      const Value columns = b.move_axis(work.weight, work.weight.rank() - 1, work.weight.rank() - 2);
      const Value weight = b.move_axis(in_whole_vectors(columns, operand), columns.rank() - 1, columns.rank() - 2);
      return b.add(product, {in_whole_vectors(work.x, operand), weight}, sum_type(work.x, work.weight), work.shape);
    }
    Value weight = work.weight;
    if (weight->is_constant) {
      // Tensor cores take vectors along K, and plain multiply-adds along N, if those are whole.
      Axes order = axis_range(0, weight.rank());
      if (operand.uses_tensor_cores() || round_up(weight.dim(-1), operand.lanes()) != weight.dim(-1))
        std::swap(order.rbegin()[0], order.rbegin()[1]);
      weight = stored_in_order(operand.rounding ? b.map(*operand.rounding, {weight}) : weight, order);
    }
    return b.add(product, {work.x, weight}, sum_type(work.x, work.weight), work.shape);
  }
};

}  // namespace
}  // namespace sm80

const MatrixFamily& sm80_matrix_family() {
  static const sm80::Family kFamily;
  return kFamily;
}

}  // namespace steppe::cuda
