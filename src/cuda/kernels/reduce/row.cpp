// Row kernels: a group of threads shares each row. A row of constant length stays in registers through all the
// kernel's reductions; any other is read again for each.
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <limits>

#include "cuda/codegen/printer.h"
#include "cuda/codegen/stage.h"
#include "cuda/kernels/families.h"
#include "cuda/kernels/reduce/row_problem.cuh"
#include "ir/plain_views.h"

namespace steppe::cuda {
namespace {

constexpr int kMinBlock = 128;
constexpr int kMaxBlock = 1024;
constexpr int kMaxLoopingBlock = 512;
constexpr std::int64_t kMaxHeldElements = 32;
constexpr int kEarlyWords = 32;
constexpr int kLoadsInFlight = 4;
constexpr std::int64_t kManyRows = 8192;
/// A block costs 2 ns to start, so many rows get at most this many threads for each multiprocessor, which then loop.
constexpr std::int64_t kMaxThreads = 4096;
/// The same on every card, so that kernels compiled ahead serve them all.
constexpr std::int64_t kBusyThreads = 1 << 17;
constexpr std::int64_t kAnyItems = std::numeric_limits<std::int64_t>::max();

int power_of_two_above(std::int64_t count) {
  return static_cast<int>(std::bit_ceil<std::uint64_t>(std::clamp<std::int64_t>(count, 1, kMaxBlock)));
}

int widest_lanes(const Dim& extent, int lanes) {
  while (extent.known_factor() % lanes != 0) lanes /= 2;
  return lanes;
}

/// How threads cover the reduced tensor. Vectors lie along its innermost axis, whether that is reduced or kept.
struct Arrangement {
  Shape kept;
  Shape reduced;
  int row_lanes = 1;
  int item_lanes = 1;
  int inner = 1;
  Expr group = 1;
  /// The vectors of a row for each thread, or 0 for a loop.
  std::int64_t held = 0;
  /// The vectors that one iteration of a loop takes.
  int batch = 1;

  Dim items() const { return floor_div(product(kept), item_lanes); }
  Dim vectors() const { return floor_div(product(reduced), row_lanes); }
};

/// Whether it adds up the few results of a kernel that has read the tensor.
bool is_second_stage(Value reduce) {
  const Value x = reduce->inputs[0];
  return base_of(x->is<prim::Map>() ? x->inputs[0] : x)->is<prim::Reduce, prim::TileSums>();
}

Arrangement arrange(const Kernel& kernel, int most_row_lanes, bool is_busy) {
  const Value reduce = kernel.head;
  const Shape& shape = reduce->inputs[0].shape();
  Arrangement a{reduce.shape(), Shape(shape.size(), 1)};
  for (const int axis : reduce->as<prim::Reduce>()->axes) a.reduced[axis] = shape[axis];
  auto last = shape.size() - 1;
  while (last > 0 && shape[last] == 1) --last;
  const bool along_rows = a.kept[last] == 1;
  (along_rows ? a.row_lanes : a.item_lanes) = widest_lanes(shape[last], along_rows ? most_row_lanes : 4);
  if (!along_rows) {
    // Neighbouring threads cover a line of 32 elements, unless the totals of many reductions would fill shared memory.
    const int most = kernel.reductions.size() <= 4 ? 32 / a.item_lanes : 8;
    a.inner = std::min(most, power_of_two_above(floor_div(shape[last], a.item_lanes).range().high));
  }

  const Dim vectors = a.vectors();
  if (!vectors.is_constant()) {
    const int least = 32 / a.inner;
    const Dim most = vectors.has(Origin::kCount) ? vectors.range().high : vectors;
    a.group = select(less_equal(most, 8 * least), least,
                     select(less_equal(most, 64 * least), 4 * least, kMaxLoopingBlock / a.inner));
    if (along_rows && !a.items().has(Origin::kCount)) {
      // With rows enough to fill the GPU, small groups need no barriers, and keep more loads in flight.
      const Expr small = select(less_equal(most, 128), 8, select(less_equal(most, 2048), 32, a.group));
      a.group = select(less_equal(kManyRows, a.items()), small, a.group);
    }
    // Few columns are the work of few blocks, whose threads must each have many loads in flight. Many columns would
    // only pay for the empty part of the last batch.
    if (!along_rows && !is_busy && !is_second_stage(reduce)) a.batch = a.item_lanes == 1 ? 16 : 8;
    return a;
  }
  const std::int64_t count = vectors.offset();
  const std::int64_t lanes = std::int64_t{a.row_lanes} * a.item_lanes;
  int group = count <= (along_rows ? 2 : 8) ? 1 : std::min(32 / a.inner, power_of_two_above(count));
  while (divide_up(count, group) > 4 && group > 1 && group * a.inner < 256) group *= 2;
  while (divide_up(count, group) * lanes > kMaxHeldElements && group * a.inner < kMaxBlock) group *= 2;
  // Among many short rows, a thread with one element would spend its time on shuffles.
  constexpr int kLeastBusyGroup = 4;
  while (is_busy && along_rows && divide_up(count, group) * lanes < kLoadsInFlight && group > kLeastBusyGroup)
    group /= 2;
  a.group = group;
  if (divide_up(count, group) * lanes <= kMaxHeldElements) a.held = divide_up(count, group);
  return a;
}

/// The most items that suit an arrangement for an idle GPU.
std::int64_t most_idle_items(const Arrangement& idle) {
  if (idle.held > 0) return kBusyThreads / idle.group.offset();
  return idle.batch > 1 ? kBusyThreads * idle.inner / kMinBlock : kAnyItems;
}

class RowWriter {
 public:
  RowWriter(const Plan& plan, const Kernel& kernel, const Arrangement& arrangement, Signature& signature)
      : kernel_(kernel), a_(arrangement), writer_(plan, signature), code_(plan, kernel, writer_) {
    const Expr item = writer_.coordinate(0, a_.items());
    for (int lane = 0; lane < a_.item_lanes; ++lane) kept_.push_back(unflatten(item * a_.item_lanes + lane, a_.kept));
    member_ = writer_.coordinate(1, a_.group);
    exists_ = writer_.argument(DType::kBool, 2);
  }

  Program write() {
    for (const Value reduction : kernel_.reductions) reduce(reduction);
    const Value result = kernel_.views.empty() ? kernel_.root : kernel_.views.front()->inputs[0];
    if (result.shape() == a_.kept) {
      Points points;
      for (const Index& index : kept_) points.push_back({index, writer_.narrow(exists_, equal(member_, 0))});
      code_.store_root(points);
    } else {
      // The compiler moves no load above a store, so an iteration without vectors takes several elements itself.
      const int batch = std::max(a_.batch, a_.row_lanes * a_.item_lanes == 1 ? kLoadsInFlight : 1);
      over_row([&](const Points& points) { code_.store_root(points); }, batch);
    }
    return writer_.finish();
  }

  int slots() const { return slots_; }

 private:
  /// The points come item lane by item lane in turn. An iteration of a loop takes `batch` vectors.
  template <class Visit>
  void over_row(Visit visit, int batch = 1) {
    Points points;
    const auto add_vector = [&](const Expr& vector, Register guard) {
      for (int lane = 0; lane < a_.row_lanes; ++lane) {
        const Index position = unflatten(vector * a_.row_lanes + lane, a_.reduced);
        for (Index index : kept_) {
          for (std::size_t axis = 0; axis < index.size(); ++axis) index[axis] = index[axis] + position[axis];
          points.push_back({std::move(index), guard});
        }
      }
    };
    for (std::int64_t i = 0; i < a_.held; ++i) {
      const Expr vector = member_ + a_.group * i;
      add_vector(vector, writer_.narrow(exists_, less(vector, a_.vectors())));
    }
    if (a_.held == 0) {
      const Expr first =
          writer_.begin_loop(member_, a_.vectors(), a_.group * batch, std::max(kLoadsInFlight / batch, 1));
      add_vector(first, exists_);
      for (int i = 1; i < batch; ++i) {
        const Expr vector = first + a_.group * i;
        const Register guard = writer_.narrow(exists_, less(vector, a_.vectors()));
        add_vector(writer_.symbol_for(writer_.index(vector), a_.vectors()), guard);
      }
    }
    visit(points);
    if (a_.held == 0) writer_.end_loop();
  }

  Register instruction(Instruction::Code code, Registers operands, MapOp op = MapOp::kAdd, int immediate = 0) {
    Instruction added{code, writer_.type_of(operands[0]), op};
    added.immediate = immediate;
    added.operands = std::move(operands);
    return writer_.add(std::move(added));
  }

  void reduce(Value reduction) {
    const MapOp op = reduction->as<prim::Reduce>()->op;
    const Register identity = writer_.constant(reduction.dtype(), identity_of(op, reduction.dtype()));
    Registers totals(kept_.size(), identity);
    for (Register& total : totals) {
      if (a_.held == 0) total = instruction(Instruction::Code::kVariable, {identity});
    }
    over_row(
        [&](const Points& points) {
          const Registers terms = code_.evaluate(reduction->inputs[0], points);
          for (std::size_t i = 0; i < points.size(); ++i) {
            const Register guard = points[i].guard == exists_ ? kAlways : points[i].guard;
            const Register term = writer_.apply(MapOp::kSelect, {guard, terms[i], identity});
            Register& total = totals[i % totals.size()];
            if (a_.held == 0) {
              instruction(Instruction::Code::kAssign, {total, writer_.apply(op, {total, term})});
            } else {
              total = i < totals.size() ? term : writer_.apply(op, {total, term});
            }
          }
        },
        a_.batch);
    for (Register& total : totals) {
      if (a_.group != 1) total = instruction(Instruction::Code::kGroupReduce, {total}, op, slots_++);
    }
    code_.provide(reduction, [this, totals](const Points& points) {
      Registers registers;
      for (const Point& point : points)
        registers.push_back(totals.at(std::find(kept_.begin(), kept_.end(), point.index) - kept_.begin()));
      return registers;
    });
  }

  const Kernel& kernel_;
  const Arrangement& a_;
  ProgramWriter writer_;
  FusedCode code_;
  std::vector<Index> kept_;
  Expr member_;
  Register exists_ = kAlways;
  int slots_ = 0;
};

/// Few rows are done soonest by many threads with narrow vectors. Many rows get wide vectors, and blocks that loop.
class RowRoutine final : public GeneratedRoutine {
 public:
  RowRoutine(const Plan& plan, const Kernel& kernel) : GeneratedRoutine(plan) {
    const Arrangement idle = arrange(kernel, 4, /*is_busy=*/false);
    kind = "row";
    detail = idle.held > 0 ? "in registers" : "looping";
    items_ = want_bound(idle.items());
    inner_ = idle.inner;
    const bool is_counted = idle.items().has(Origin::kCount);
    const std::string support = is_counted ? print_extents(plan, kernel, signature, {idle.items()}) : "";
    busy_items_ = kernel.is_setup || is_counted ? kAnyItems : most_idle_items(idle);
    const Range items = idle.items().range();
    if (items.low <= busy_items_) add_variant(plan, kernel, idle, support, false);
    if (items.high > busy_items_)
      add_variant(plan, kernel, arrange(kernel, stores_only_halves(plan, kernel) ? 8 : 4, /*is_busy=*/true), support,
                  /*loops=*/idle.held > 0);
  }

  bool prepare(Frame& frame, const Control& control, Launch& launch) const override {
    const std::int64_t items = most(frame, items_);
    if (items == 0) return false;
    const bool is_busy = is_forced_ ? forced_tile() % 2 == 1 : items > busy_items_;
    launch.variant = is_busy ? static_cast<int>(variants_.size()) - 1 : 0;
    const Variant& variant = variants_[launch.variant];
    const RowProblem problem{items, static_cast<int>(get(frame, variant.group))};
    const unsigned block = block_for(problem.group);
    const std::int64_t parts = divide_up(items, block / problem.group);
    const std::int64_t trips = variant.loops ? divide_up(parts * block, kMaxThreads * card_.multiprocessors) : 1;
    launch.grid = {static_cast<unsigned>(divide_up(parts, trips)), 1, 1};
    launch.block = {block, 1, 1};
    launch.cluster = 1;
    launch.shared_bytes = variant.slots * row_slot_bytes(static_cast<int>(block), inner_);
    write_arguments(frame, control, launch, problem);
    return true;
  }

 private:
  struct Variant {
    Wanted group = 0;
    int slots = 0;
    bool loops = false;
  };

  void add_variant(const Plan& plan, const Kernel& kernel, const Arrangement& a, const std::string& support,
                   bool loops) {
    RowWriter writer(plan, kernel, a, signature);
    const Program program = writer.write();
    variants_.push_back({want(a.group), writer.slots(), loops});
    const std::int64_t block = a.group.is_constant() ? block_for(a.group.offset()) : kMaxLoopingBlock;
    const bool is_counted = a.items().has(Origin::kCount);
    const std::string body = fmt::format(
        "{}  for_each_row<Index, {}>(args.control, {{{}, {}}}, {}, [&](Team team, Index a0, bool a2, Begin begin) {{\n"
        "  const Index a1 = team.member();\n{}  }});\n",
        is_counted ? "  begin_kernel(args.control);\n" : "", loops, a.inner,
        a.group.is_constant() ? to_string(a.group) : "args.problem.group",
        is_counted ? "measure<Extents, 1>(args).values[0], true" : "args.problem.items, false",
        Printer(plan, kernel, signature, program).kernel_body(block <= 256 ? kEarlyWords : 0));
    add_source({"rows.cuh", "RowProblem problem;", support, fmt::to_string(block), body, /*compile_ms=*/30});
  }

  unsigned block_for(std::int64_t group) const { return std::max<unsigned>(kMinBlock, group * inner_); }

  Wanted items_ = 0;
  std::int64_t busy_items_ = 0;
  int inner_ = 1;
  std::vector<Variant> variants_;
};

}  // namespace

const KernelFamily& row_family() {
  static const FamilyOf<RowRoutine> kFamily;
  return kFamily;
}

}  // namespace steppe::cuda
