#include "cuda/kernels/element/branching.h"

#include <algorithm>
#include <unordered_set>

#include "cuda/kernels/launch.cuh"
#include "plan/index_math.h"
#include "plan/indexing.h"

namespace steppe::cuda {
namespace {

/// Fewer nodes cost less than the stores do.
constexpr std::size_t kLeastSkippedNodes = 16;
constexpr int kElementsInRow = 4;

/// The rows, and the threads of each.
Shape threads_of(const Shape& shape) {
  Shape threads = without_trailing_units(shape);
  threads.back() = ceil_div(threads.back(), kElementsInRow);
  return threads;
}

/// The nodes that the kernel computes for `value`.
void add_members_under(Value value, const Kernel& kernel, std::unordered_set<Value>& found) {
  if (std::ranges::count(kernel.members, value) == 0 || !found.insert(value).second) return;
  for (const Value input : value->inputs) add_members_under(input, kernel, found);
}

Registers evaluate_broadcast(Value value, Points points, FusedCode& code) {
  for (Point& point : points) {
    for (int axis = 0; axis < value.rank(); ++axis) {
      if (value.dim(axis) == 1) point.index[axis] = 0;
    }
  }
  return code.evaluate(value, points);
}

// The branch is a loop that runs once or not at all.
Registers choose_in_branch(const Selection& choice, const Points& points, ProgramWriter& writer, FusedCode& code) {
  const Registers conditions = evaluate_broadcast(choice.condition, points, code);
  const Registers constants = evaluate_broadcast(choice.if_false, points, code);
  const auto add = [&](Instruction::Code kind, Registers operands) {
    Instruction instruction{kind, writer.type_of(constants[0])};
    instruction.operands = std::move(operands);
    return writer.add(std::move(instruction));
  };
  Registers variables;
  Register is_needed = conditions[0];
  for (std::size_t i = 0; i < points.size(); ++i) {
    variables.push_back(add(Instruction::Code::kVariable, {constants[i]}));
    if (i > 0) is_needed = writer.apply(MapOp::kOr, {is_needed, conditions[i]});
  }
  writer.begin_loop(0, writer.symbol_for(writer.cast(is_needed, writer.index_type()), 2), 1, /*unrolling=*/1);
  const Registers values = evaluate_broadcast(choice.if_true, points, code);
  for (std::size_t i = 0; i < points.size(); ++i)
    add(Instruction::Code::kAssign,
        {variables[i], writer.apply(MapOp::kSelect, {conditions[i], values[i], constants[i]})});
  writer.end_loop();
  return variables;
}

}  // namespace

Value find_costly_choice(const Kernel& kernel) {
  if (kernel.copies || kernel.is_setup) return {};
  Value choice = kernel.root;
  const auto is_member = [&](Value value) { return std::ranges::count(kernel.members, value) != 0; };
  while (is_member(choice) && (choice->is<prim::Reshape>() || choice->is_map(MapOp::kCast))) choice = choice->inputs[0];
  if (!is_member(choice) || !choice->is_map(MapOp::kSelect) || !uniform_constant(Selection(*choice).if_false))
    return {};
  std::unordered_set<Value> skipped;
  std::unordered_set<Value> needed;
  add_members_under(Selection(*choice).if_true, kernel, skipped);
  add_members_under(Selection(*choice).condition, kernel, needed);
  std::erase_if(skipped, [&](Value value) { return needed.contains(value); });
  bool samples = false;
  for (const Value value : skipped) {
    const auto* gather = value->as<prim::Gather>();
    // A bad index fails the run even where its element is not chosen.
    if (value->is<prim::Reduce>() || (gather != nullptr && std::ranges::count(gather->checked, true) != 0)) return {};
    samples = samples || gather != nullptr;
  }
  return samples && skipped.size() >= kLeastSkippedNodes ? choice : Value();
}

void branch_round_costly_choice(const Kernel& kernel, ProgramWriter& writer, FusedCode& code) {
  const Value choice = find_costly_choice(kernel);
  if (!choice) return;
  code.provide(choice, [choice, &writer, &code](const Points& points) {
    return choose_in_branch(Selection(*choice), points, writer, code);
  });
}

Dim count_row_threads(const Shape& shape) { return product(threads_of(shape)); }

// The points past a row's end repeat its last, since a guard would keep them from sharing loads.
Points row_points(const Shape& shape, const Expr& thread, ProgramWriter& writer) {
  const Shape threads = threads_of(shape);
  const std::size_t axis = threads.size() - 1;
  Index index = unflatten(thread, threads);
  const Expr own = index[axis];
  const Expr first_in_warp = divide_index(own, kWarpSize).quotient * kWarpSize;
  const Expr apart = min(threads[axis] - first_in_warp, kWarpSize);
  index.resize(shape.size());
  Points points;
  for (int i = 0; i < kElementsInRow; ++i) {
    const Expr column = own + first_in_warp * (kElementsInRow - 1) + apart * i;
    index[axis] = writer.symbol_for(writer.index(min(column, shape[axis] - 1)), shape[axis]);
    points.push_back({index});
  }
  return points;
}

}  // namespace steppe::cuda
