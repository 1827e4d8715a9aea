// Loops whose states stay in registers, by iterate.cuh.
#include "base/fail.h"
#include "cuda/codegen/printer.h"
#include "cuda/codegen/special_routine.h"
#include "cuda/kernels/families.h"
#include "ir/state_layout.h"

namespace steppe::cuda {
namespace {

/// Small blocks spread a few thousand threads over all multiprocessors.
constexpr int kThreads = 64;
/// What bounds the steps that are loaded ahead: the registers for their operands, and the length of their code.
constexpr std::int64_t kMaxAhead = 16;
constexpr std::int64_t kWordsAhead = 64;
constexpr std::int64_t kMaxUnrolledInstructions = 1500;

/// The operands of a `prim::Iterate`.
struct Operands {
  explicit Operands(Value head) {
    const prim::Iterate& loop = *head->as<prim::Iterate>();
    const auto next = head->inputs.begin() + loop.states;
    states = {head->inputs.begin(), next};
    nexts = {next, next + loop.states};
    results = {next + loop.states, head->inputs.end()};
    for (const int state : loop.kept) kept.push_back(states[state]);
    Values stored = results;
    stored.insert(stored.end(), kept.begin(), kept.end());
    const auto found = find_state_layout(states, nexts, stored);
    expect(found.has_value(), "a fused loop's states fit in registers");
    layout = found.value();
  }

  Values states;
  Values nexts;
  Values results;
  Values kept;
  StateLayout layout;
};

/// Writes one stage. Its `values` are a thread's elements of all the states.
class StageWriter {
 public:
  StageWriter(const Plan& plan, const Kernel& kernel, Signature& signature, const Operands& operands)
      : head_(kernel.head),
        operands_(operands),
        layout_(operands.layout),
        writer_(plan, signature),
        code_(plan, kernel, writer_),
        item_(unflatten(writer_.coordinate(kBatchArgument, product(layout_.grid)), layout_.grid)),
        step_(writer_.coordinate(kLineArgument, operands.states[0].dim(0))),
        lane_(writer_.coordinate(kPositionArgument, layout_.lanes)) {
    for (const Value state : operands.states) {
      code_.provide(
          state, [this, state, first = elements_](const Points& points) { return read_state(state, first, points); });
      elements_ += static_cast<int>(points_of(state).size());
    }
    for (const auto& [node, roles] : layout_.roles) {
      if (node->is<prim::Reduce>())
        code_.provide(node, [this, node](const Points& points) { return reduce(node, points); });
    }
  }

  int elements() const { return elements_; }

  Program start() {
    int position = 0;
    for (const Value state : operands_.states) {
      Points points = points_of(state);
      for (Point& point : points) point.index.erase(point.index.begin());
      for (const Register value : code_.evaluate(state->inputs[0], points)) writer_.result(position++, value);
    }
    return writer_.finish();
  }

  Program step() {
    int position = 0;
    for (std::size_t i = 0; i < operands_.states.size(); ++i) {
      const Value state = operands_.states[i];
      // Halves are rounded, as they would be in memory.
      for (const Register value : code_.evaluate(operands_.nexts[i], points_of(state)))
        writer_.result(position++, writer_.cast(value, state.dtype()));
    }
    Expr start;
    for (const Value result : operands_.results) store(result, std::exchange(start, start + result.size()), step_);
    return writer_.finish();
  }

  Program finish() {
    Expr start;
    for (const Value result : operands_.results) start = start + result.size();
    for (const Value state : operands_.kept) store(state, std::exchange(start, start + state->inputs[0].size()), 0);
    return writer_.finish();
  }

 private:
  int role_of(Value node, int axis) const { return layout_.roles.at(node)[axis]; }
  /// A thread's elements along an axis that is not the grid's.
  std::int64_t share_of(Value node, int axis) const {
    return node.dim(axis).offset() / (role_of(node, axis) == StateLayout::kSplit ? layout_.lanes : 1);
  }

  /// Each of `points` at every coordinate that the thread has along `axis`.
  Points along(const Points& points, Value node, int axis) const {
    const int role = role_of(node, axis);
    const std::int64_t share = role >= 0 ? 1 : share_of(node, axis);
    const Expr first = role >= 0 ? item_[role] : role == StateLayout::kSplit ? lane_ * share : 0;
    Points all;
    for (const Point& point : points) {
      for (std::int64_t i = 0; i < share; ++i) all.emplace_back(point).index[axis] = first + i;
    }
    return all;
  }

  Points points_of(Value node) const {
    Points points{{Index(node.rank(), step_)}};
    for (int axis = 1; axis < node.rank(); ++axis) points = along(points, node, axis);
    return points;
  }

  Registers read_state(Value state, int first, const Points& points) {
    const DType type = arithmetic_type(state.dtype());
    Registers registers;
    for (const Point& point : points) {
      std::int64_t position = 0;
      bool is_inside = true;
      for (int axis = 1; axis < state.rank(); ++axis) {
        if (role_of(state, axis) >= 0) continue;
        const std::int64_t coordinate = point.index[axis].offset();
        is_inside = is_inside && coordinate >= 0 && coordinate < share_of(state, axis);
        position = position * share_of(state, axis) + coordinate;
      }
      // A Pad asks for points outside, and then drops them.
      registers.push_back(is_inside ? writer_.argument(type, kFirstValue + first + static_cast<int>(position))
                                    : writer_.constant(type, 0));
    }
    return registers;
  }

  Registers reduce(Value node, const Points& points) {
    const prim::Reduce& how = *node->as<prim::Reduce>();
    const Value x = node->inputs[0];
    Registers totals;
    for (const Point& point : points) {
      Points taps{point};
      for (const int axis : how.axes) taps = along(taps, x, axis);
      const Registers terms = code_.evaluate(x, taps);
      Register total = terms[0];
      for (const Register term : std::span(terms).subspan(1)) total = writer_.apply(how.op, {total, term});
      if (std::ranges::any_of(how.axes, [&](int axis) { return role_of(x, axis) == StateLayout::kSplit; })) {
        total = writer_.add({.code = Instruction::Code::kGroupReduce,
                             .type = writer_.type_of(total),
                             .op = how.op,
                             .operands = {total}});
      }
      totals.push_back(total);
    }
    return totals;
  }

  /// Of the threads that have an element, the first stores it.
  void store(Value node, const Expr& start, const Expr& step) {
    const auto lacks = [&](int role) { return std::ranges::count(layout_.roles.at(node), role) == 0; };
    Register guard = lacks(StateLayout::kSplit) ? writer_.narrow(kAlways, equal(lane_, 0)) : kAlways;
    for (int place = 0; place < item_.size(); ++place) {
      if (lacks(place)) guard = writer_.narrow(guard, equal(item_[place], 0));
    }
    Points points = points_of(node);
    const Registers values = code_.evaluate(node, points);
    for (Point& point : points) {
      point.index[0] = step;
      point = {{start + offset_of(row_major_placement(0, node.shape()), point.index)}, guard};
    }
    code_.bind(head_, points, values);
    code_.store_root(points);
  }

  Value head_;
  const Operands& operands_;
  const StateLayout& layout_;
  ProgramWriter writer_;
  FusedCode code_;
  Index item_;
  Expr step_;
  Expr lane_;
  int elements_ = 0;
};

std::int64_t steps_ahead(const Program& step, const Signature& signature) {
  const std::vector<bool> varies = depends_on(step, [](const Instruction& instruction) {
    return instruction.code == Instruction::Code::kArgument && instruction.immediate == kLineArgument;
  });
  std::int64_t words = 0;
  for (std::size_t at = 0; at < step.size(); ++at) {
    if (varies[at] && step[at].code == Instruction::Code::kLoad)
      words += divide_up(
          step[at].width * static_cast<std::int64_t>(size_of(signature.buffers[step[at].immediate].dtype)), 4);
  }
  return std::clamp<std::int64_t>(
      std::min(kWordsAhead / std::max<std::int64_t>(words, 1), kMaxUnrolledInstructions / std::ssize(step)), 1,
      kMaxAhead);
}

class IterateRoutine final : public SpecialRoutine {
 public:
  IterateRoutine(const Plan& plan, const Kernel& kernel, const Operands& operands)
      : SpecialRoutine(plan, kernel, {operands.states[0].dim(0), product(operands.layout.grid)}, kThreads, 0),
        lanes_(operands.layout.lanes) {
    const auto writer = [&] { return StageWriter(plan, kernel, signature, operands); };
    const Program start = writer().start();
    const Program step = writer().step();
    const Program finish = writer().finish();
    kind = "iterate";
    detail = "states in registers";
    add_support(fmt::format("\nconstexpr LaneTeam<{}> team;\n", lanes_));
    add_support(print_stage("Start", plan, kernel, signature, start));
    add_support(print_stage("Step", plan, kernel, signature, step));
    add_support(print_stage("Finish", plan, kernel, signature, finish));
    add_kernel("iterate.cuh", fmt::format("take_steps<{}, {}, {}, {}, Extents, Start, Step, Finish>(args)", kThreads,
                                          lanes_, writer().elements(), steps_ahead(step, signature)));
  }

 private:
  std::int64_t blocks_for(const std::vector<std::int64_t>& bounds, int /*phase*/) const override {
    return divide_up(bounds[1], kThreads / lanes_);
  }

  int lanes_;
};

class IterateFamily final : public KernelFamily {
  std::unique_ptr<GeneratedRoutine> make_routine(const Plan& plan, const Kernel& kernel) const override {
    return std::make_unique<IterateRoutine>(plan, kernel, Operands(kernel.head));
  }
};

}  // namespace

const KernelFamily& iterate_family() {
  static const IterateFamily kFamily;
  return kFamily;
}

}  // namespace steppe::cuda
