#include "cuda/kernels/cache/cache_update.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/fail.h"
#include "cuda/codegen/stage.h"
#include "cuda/kernels/cache/cache_problem.cuh"
#include "ir/builder.h"

namespace steppe::cuda {
namespace {

/// The zeros after the fresh places are usually none, and at most a padded sequence's. Threads take so many at a time.
constexpr std::int64_t kMostClearedAtOnce = 32;

const prim::CacheUpdate* update_of(const Kernel& kernel) {
  const auto* update = kernel.root->as<prim::CacheUpdate>();
  return !kernel.copies && update != nullptr && update->axis + 1 < kernel.root.rank() ? update : nullptr;
}

/// Whether each thread can compute a vector of it alone, with loads that are vectors too.
bool is_plain_map(const Kernel& kernel) {
  const auto is_plain = [](Value member) {
    return !member->is<prim::Reduce, prim::Scatter, prim::CacheUpdate>() && !crosses_layouts(member);
  };
  return kernel.kind == Kernel::Kind::kElement && !kernel.copies && std::ranges::all_of(kernel.members, is_plain);
}

/// A view that leaves every index as it is. The importer so renames extents that it has required to be equal.
bool renames_extents(Value value) {
  const auto* view = value->as<prim::View>();
  if (view == nullptr || value.rank() != value->inputs[0].rank()) return false;
  return std::ranges::all_of(axis_range(0, value.rank()), [&](int axis) {
    return view->starts[axis] == 0 &&
           (value.dim(axis) == 1 || (view->axes[axis].source == axis && view->axes[axis].step == 1));
  });
}

class CacheRoutine final : public MergedRoutine {
 public:
  CacheRoutine(const Plan& plan, const std::vector<int>& kernels, const std::vector<bool>& may_be_in_place)
      : MergedRoutine(plan) {
    kind = "cache";
    std::string support;
    std::string body;
    for (std::size_t i = 0; i < kernels.size(); ++i) {
      support += add_part(plan, plan.kernels[kernels[i]], may_be_in_place[i]);
      body.insert(0, fmt::format("  if (blockIdx.x >= args.problem.parts[{0}].first_block)\n"
                                 "    return update_cache<First{0}, Store{0}>(args, args.problem.parts[{0}]);\n",
                                 i));
    }
    add_source({.header = "cache_update.cuh",
                .members = "CacheProblem problem;",
                .support = support,
                .bounds = fmt::to_string(kCacheThreads),
                .body = body});
  }

  bool always_replaces(int /*kernel*/) const override { return true; }
  bool replaces(Frame& /*frame*/, int /*kernel*/) const override { return true; }

  bool prepare(Frame& frame, const Control& control, Launch& launch) const override {
    CacheProblem problem;
    std::int64_t blocks = 0;
    for (std::size_t i = 0; i < parts_.size(); ++i) {
      problem.parts[i] = part_in(frame, parts_[i]);
      problem.parts[i].first_block = static_cast<int>(blocks);
      blocks += divide_up(problem.parts[i].threads, kCacheThreads);
      if (blocks > std::numeric_limits<int>::max())
        fail(ErrorKind::kInvalidArgument, "a cache of {} places is more than a GPU can update at once",
             problem.parts[i].places);
    }
    if (blocks == 0) return false;
    launch.grid = {static_cast<unsigned>(blocks), 1, 1};
    launch.block = {kCacheThreads, 1, 1};
    if (launch.wants_note) {
      launch.note = fmt::format("{} tensors, {} in place", parts_.size(),
                                std::ranges::count(problem.parts, 1, &CachePart::is_in_place));
    }
    write_arguments(frame, control, launch, problem);
    return true;
  }

 private:
  struct Part {
    Wanted outer = 0;
    Wanted places = 0;
    Wanted inner = 0;
    Wanted vectors = 0;
    Wanted fresh = 0;
    Wanted cleared_end = 0;
    bool is_circular = false;
    /// The input's buffer and the output's, if they may be one.
    std::optional<std::pair<int, int>> buffers;
  };

  CachePart part_in(Frame& frame, const Part& part) const {
    const std::int64_t places = get(frame, part.places);
    const std::int64_t fresh = get(frame, part.fresh);
    const std::int64_t cleared_end = get(frame, part.cleared_end);
    const bool is_in_place =
        part.buffers && frame.addresses[part.buffers->first] == frame.addresses[part.buffers->second];
    // With no fresh place the launch stays, so that addresses never decide whether there is one.
    const std::int64_t span =
        is_in_place ? std::min(std::max({fresh, std::min(cleared_end, kMostClearedAtOnce), std::int64_t{1}}), places)
                    : places;
    return {.threads = get(frame, part.outer) * span * get(frame, part.inner) * get(frame, part.vectors),
            .places = static_cast<int>(places),
            .is_in_place = is_in_place ? 1 : 0,
            .is_circular = part.is_circular ? 1 : 0,
            .fresh = static_cast<int>(fresh),
            .cleared_end = static_cast<int>(cleared_end),
            .span = divisor_for(span),
            .inner = divisor_for(get(frame, part.inner)),
            .vectors = divisor_for(get(frame, part.vectors))};
  }

  std::string add_part(const Plan& plan, const Kernel& kernel, bool may_be_in_place) {
    using enum prim::CacheUpdate::Operand;
    const Value root = kernel.root;
    const prim::CacheUpdate* update = update_of(kernel);
    const int axis = update != nullptr ? update->axis : root.rank() - 2;
    const int lanes = static_cast<int>(std::min<std::size_t>(kVectorBytes / size_of(root.dtype()), 8));
    const Stack stack = Stack::of(root.shape(), root.rank() - 1 - axis);
    Part& part = parts_.emplace_back();
    part = {.outer = want(product(stack.batch)),
            .places = want(root.dim(axis)),
            .inner = want(product(Shape(stack.lines.begin() + 1, stack.lines.end()))),
            .vectors = want(ceil_div(stack.length, lanes)),
            .fresh = want(update != nullptr ? root->inputs[kFresh].dim(axis) : 0),
            .cleared_end = want(update != nullptr ? update->cleared_end.value_or(0) : 0),
            .is_circular = update != nullptr && update->is_circular};
    if (may_be_in_place)
      part.buffers = in_place_buffers.emplace_back(overwritable_input(plan, kernel).value(), kernel.stores[0].buffer);

    ProgramWriter first(plan, signature);
    if (may_be_in_place) {
      const Value firsts = root->inputs[kFirst];
      Index index = stack.index(first.coordinate(kBatchArgument, product(stack.batch)), 0, 0);
      for (int i = 0; i < root.rank(); ++i) index[i] = firsts.dim(i) == 1 ? 0 : index[i];
      first.result(0, FusedCode(plan, kernel, first).evaluate(firsts, {{index}})[0]);
    } else {
      first.result(0, first.constant(DType::kInt64, 0));
    }
    std::string text = print_stage(fmt::format("First{}", parts_.size() - 1), plan, kernel, signature, first.finish());
    ProgramWriter store(plan, signature);
    FusedCode(plan, kernel, store).store_root(vector_points(store, stack, lanes));
    return text + print_stage(fmt::format("Store{}", parts_.size() - 1), plan, kernel, signature, store.finish(),
                              StageLoads::kCells);
  }

  std::vector<Part> parts_;
};

}  // namespace

std::vector<int> cache_updates_and_companions(const Plan& plan, const std::vector<int>& kernels) {
  const auto updates = [&](int kernel) { return update_of(plan.kernels[kernel]) != nullptr; };
  const auto first = std::ranges::find_if(kernels, updates);
  if (first == kernels.end()) return {};
  const Value fresh = plan.kernels[*first].root->inputs[prim::CacheUpdate::kFresh];
  auto room = kMostCacheParts - std::ranges::count_if(kernels, updates);
  std::vector<int> chosen;
  for (const int kernel : kernels) {
    const Value root = plan.kernels[kernel].root;
    const bool accompanies =
        is_plain_map(plan.kernels[kernel]) && root.rank() == fresh.rank() && root.dim(-1) == fresh.dim(-1);
    if (chosen.size() < kMostCacheParts && (updates(kernel) || (accompanies && room-- > 0))) chosen.push_back(kernel);
  }
  return chosen;
}

std::optional<int> overwritable_input(const Plan& plan, const Kernel& kernel) {
  if (update_of(kernel) == nullptr || kernel.stores.size() != 1) return std::nullopt;
  const Placement& store = kernel.stores[0];
  const Buffer& output = plan.buffers[store.buffer];
  if (output.home != Buffer::Home::kOutput || plan.graph->outputs[output.index] != kernel.root) return std::nullopt;
  // No other member may read the past, since it would read other places.
  Value past = kernel.root->inputs[prim::CacheUpdate::kPast];
  const auto is_read_once = [&](Value value) {
    std::ptrdiff_t reads = 0;
    for (const Value member : kernel.members) reads += std::ranges::count(member->inputs, value);
    return reads == 1;
  };
  while (renames_extents(past) && is_read_once(past) && !plan.placements.contains(past)) past = past->inputs[0];
  if (!past->is<prim::Input>() || !is_read_once(past)) return std::nullopt;
  return plan.input_buffers[past->as<prim::Input>()->index];
}

std::unique_ptr<MergedRoutine> make_cache_routine(const Plan& plan, const std::vector<int>& kernels,
                                                  const std::vector<bool>& may_be_in_place) {
  return std::make_unique<CacheRoutine>(plan, kernels, may_be_in_place);
}

}  // namespace steppe::cuda
