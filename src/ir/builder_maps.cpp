// Pointwise maps, gathers and reductions.
#include <algorithm>

#include "base/fail.h"
#include "ir/builder.h"
#include "ir/plain_views.h"
#include "ir/stored_order.h"

namespace steppe {
namespace {

/// Whether `part` is min(whole, n) for an n over 1, as a table of positions cut to a sequence's length is.
bool is_capped(const Dim& part, const Dim& whole) {
  const ExprNode* node = part.node();
  if (node == nullptr || node->kind != ExprNode::Kind::kMin) return false;
  const auto& operands = node->operands;
  return (operands[0] == whole && operands[1].range().low > 1) || (operands[1] == whole && operands[0].range().low > 1);
}

/// Whether `merged` already is the broadcast of `dim` with something, a few steps back.
bool absorbs(const Dim& merged, const Dim& dim, int steps = 8) {
  const ExprNode* node = merged.node();
  if (node == nullptr || node->kind != ExprNode::Kind::kSelect || steps == 0) return false;
  const auto& operands = node->operands;
  if (operands[0] != equal(operands[2], 1)) return false;
  return operands[1] == dim || operands[2] == dim || absorbs(operands[1], dim, steps - 1) ||
         absorbs(operands[2], dim, steps - 1);
}

/// x for x + 0, x * 1 and their like, where that changes no bit but perhaps a zero's sign.
std::optional<Value> without_effect(MapOp op, const Values& operands) {
  const auto is = [](Value x, double number) { return uniform_constant(x) == to_bits(number, x.dtype()); };
  switch (op) {
    case MapOp::kAdd:
    case MapOp::kMul:
      if (is(operands[0], op == MapOp::kMul ? 1 : 0)) return operands[1];
      [[fallthrough]];
    case MapOp::kSub:
    case MapOp::kDiv:
      if (is(operands[1], op == MapOp::kMul || op == MapOp::kDiv ? 1 : 0)) return operands[0];
      return std::nullopt;
    case MapOp::kSelect:
      if (const auto condition = uniform_constant(operands[0])) return operands[*condition != 0 ? 1 : 2];
      return std::nullopt;
    default:
      return std::nullopt;
  }
}

/// The output axis that an index passes through unchanged, or -1.
int passed_axis(Value index) { return index->is<prim::Iota>() ? index->as<prim::Iota>()->axis : -1; }

/// Whether it is a reduction's result, or a few maps of one.
bool is_statistic(Value x) {
  constexpr int kMostSteps = 16;
  for (int step = 0; step < kMostSteps && x->is<prim::Map>(); ++step) x = main_input(x);
  return x->is<prim::Reduce>() && !x->as<prim::Reduce>()->windowed && x->as<prim::Reduce>()->axes.size() == 1;
}

/// A statistic of a transposed tensor is a Reshape of the stored one, since only its axis of extent 1 has moved. If the
/// operands are such statistics and scalars, this gives the stored shape. A map there can join the reduction's kernel.
std::optional<Shape> shape_of_stored_statistics(const Values& operands, const Shape& shape) {
  std::optional<Shape> stored;
  for (const Value operand : operands) {
    if (operand.size() == 1) continue;
    if (!operand->is<prim::Reshape>() || operand.shape() != shape) return std::nullopt;
    const Value source = operand->inputs[0];
    if (source.rank() != operand.rank() || !is_statistic(source) || (stored && *stored != source.shape()))
      return std::nullopt;
    stored = source.shape();
  }
  return stored;
}

/// Without the Expand that PyTorch's `normalize` and `expand_as` put after a statistic. A map broadcasts by itself, and
/// only a map can join the reduction's kernel.
Value unexpanded(Value x) {
  const auto* view = x->as<prim::View>();
  if (view == nullptr || !is_statistic(base_of(x))) return x;
  Shape shape = x.shape();
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (view->axes[axis].source < 0) shape[axis] = 1;
  }
  return builder_of(x).relabel(x, shape);
}

Value like(Value tensor, double number) { return builder_of(tensor).scalar(tensor.dtype(), number); }

}  // namespace

bool Builder::may_broadcast(const Dim& from, const Dim& to) {
  return !provably_different(from, 1) && !is_capped(from, to) && !is_capped(to, from);
}

Dim Builder::broadcast_dims(const Dim& a, const Dim& b) {
  if (a == b || b == 1 || absorbs(a, b)) return a;
  if (a == 1 || absorbs(b, a)) return b;
  const std::string message = "extents of {} and {} cannot be broadcast: they must be equal, or one must be 1.";
  if (!may_broadcast(a, b) && !may_broadcast(b, a)) return require_equal(a, b, message);
  require(either(steppe::equal(a, b), either(steppe::equal(a, 1), steppe::equal(b, 1))), message, {a, b});
  if (!may_broadcast(a, b)) return a;
  if (!may_broadcast(b, a)) return b;
  return a.digest() < b.digest() ? steppe::select(steppe::equal(a, 1), b, a)
                                 : steppe::select(steppe::equal(b, 1), a, b);
}

Shape Builder::broadcast_shapes(const Shape& a, const Shape& b) {
  Shape result = a.size() < b.size() ? b : a;
  for (std::size_t back = 1; back <= std::min(a.size(), b.size()); ++back) {
    result[result.size() - back] = broadcast_dims(a[a.size() - back], b[b.size() - back]);
  }
  return result;
}

Shape Builder::align(Values& operands) {
  Shape shape;
  for (const Value operand : operands) shape = broadcast_shapes(shape, operand.shape());
  for (Value& operand : operands) {
    operand = unsqueeze(operand, axis_range(0, static_cast<int>(shape.size()) - operand.rank()));
    Shape own = shape;
    for (int axis = 0; axis < operand.rank(); ++axis) {
      if (operand.dim(axis) == 1) own[axis] = 1;
    }
    operand = expand(operand, own);
  }
  return shape;
}

Value Builder::map_aligned(MapOp op, const Values& operands, DType dtype, const Shape& shape) {
  if (const auto same = without_effect(op, operands)) return expand(*same, shape);
  if (const auto stored = shape_of_stored_statistics(operands, shape)) {
    Values sources;
    for (const Value operand : operands) sources.push_back(operand.size() == 1 ? operand : operand->inputs[0]);
    return reshape_in_stored_order(add(prim::Map{op}, std::move(sources), dtype, *stored), shape);
  }
  const auto order = leading_order(operands, shape);
  if (!order) return add(prim::Map{op}, operands, dtype, shape);
  Values in_order;
  for (const Value operand : operands) in_order.push_back(transpose(operand, *order));
  return transpose(add(prim::Map{op}, std::move(in_order), dtype, permuted(shape, *order)), inverse(*order));
}

Value Builder::map(MapOp op, Values operands) {
  expect(op != MapOp::kCast && operands.size() == arity(op), "a map has its operands");
  const DType dtype = operands.back().dtype();
  if (arity(op) > 1 && operands[operands.size() - 2].dtype() != dtype) {
    fail(ErrorKind::kInvalidModel, "the operands are {} and {}, but must have one type.",
         name_of(operands[operands.size() - 2].dtype()), name_of(dtype));
  }
  if (op == MapOp::kSelect && operands[0].dtype() != DType::kBool) {
    fail(ErrorKind::kInvalidModel, "the condition is {}, but must be bool.", name_of(operands[0].dtype()));
  }
  if (is_float(dtype) ? needs_bits(op) : needs_float(op)) {
    fail(ErrorKind::kInvalidModel, "the input is {}, but must be of {} type.", name_of(dtype),
         is_float(dtype) ? "a bool or integer" : "a floating-point");
  }
  const Shape shape = align(operands);
  if (std::ranges::any_of(operands, [&](Value x) { return x.shape() == shape && !is_statistic(base_of(x)); }))
    std::ranges::transform(operands, operands.begin(), unexpanded);
  return map_aligned(op, operands, result_type(op, dtype), shape);
}

Value Builder::cast(Value x, DType dtype) {
  return x.dtype() == dtype ? x : map_aligned(MapOp::kCast, {x}, dtype, x.shape());
}

Value Builder::select(Value condition, Value if_true, Value if_false) {
  return map(MapOp::kSelect, {condition, if_true, if_false});
}

Value Builder::gather(Value data, Values indices, std::vector<bool> checked) {
  expect(indices.size() == data.rank() && checked.size() == data.rank(), "a gather has an index for each axis");
  for (int axis = 0; axis < data.rank(); ++axis) {
    if (!is_integer(indices[axis].dtype())) {
      fail(ErrorKind::kInvalidModel, "the indices are {}, but must be integers.", name_of(indices[axis].dtype()));
    }
    if (passed_axis(indices[axis]) >= 0 && indices[axis].size() == data.dim(axis)) checked[axis] = false;
  }
  const Shape shape = align(indices);
  // With as many axes out as in, as in a Resize, the result keeps the order in which the data are stored.
  Axes order = axis_range(0, static_cast<int>(shape.size()));
  if (const auto data_order = stored_order(data); data_order && shape.size() == data.rank()) {
    order = *data_order;
    // But a batch with places of its own stays outermost, or those would have to be transposed.
    const auto has_batch = [](Value index) { return passed_axis(index) < 0 && index.dim(0) != 1; };
    if (passed_axis(indices[0]) == 0 && std::ranges::any_of(indices, has_batch))
      std::ranges::stable_partition(order, [](int axis) { return axis == 0; });
    data = transpose(data, order);
    indices = permuted(indices, order);
    checked = permuted(checked, order);
  }
  Values inputs{data};
  for (const Value index : indices) inputs.push_back(transpose(index, order));
  return transpose(add(prim::Gather{std::move(checked)}, std::move(inputs), data.dtype(), permuted(shape, order)),
                   inverse(order));
}

Value Builder::take(Value data, int axis, Value indices, bool checked) {
  Shape shape(data.shape().begin(), data.shape().begin() + axis);
  shape.insert(shape.end(), indices.shape().begin(), indices.shape().end());
  shape.insert(shape.end(), data.shape().begin() + axis + 1, data.shape().end());
  const Dim& extent = data.dim(axis);
  if (is_integer(indices.dtype()) && indices.size() == 1 && !indices->elements.empty()) {
    // One index that the host knows is a slice. If it is certain to be bad, the run reports it.
    const Expr& index = indices->elements[0];
    const Expr inside = both(steppe::less_equal(-extent, index), steppe::less(index, extent));
    if (inside != 0) {
      require(inside, "index {} is out of range for an axis of extent {}.", {index, extent});
      return reshape(slice(data, axis, steppe::select(steppe::less(index, 0), index + extent, index), 1), shape);
    }
  }
  const int rank = static_cast<int>(shape.size());
  Values all;
  for (int from = 0; from < data.rank(); ++from) {
    if (from != axis) {
      all.push_back(iota(data.dim(from), from < axis ? from : from + indices.rank() - 1, rank));
    } else {
      Shape own(rank, 1);
      std::copy(indices.shape().begin(), indices.shape().end(), own.begin() + axis);
      all.push_back(reshape(indices, own));
    }
  }
  std::vector<bool> checks(data.rank());
  checks[axis] = checked;
  return gather(data, std::move(all), std::move(checks));
}

Value Builder::reduce(MapOp op, Value x, Axes axes, bool windowed) {
  std::erase_if(axes, [&](int axis) { return x.dim(axis) == 1; });
  if (axes.empty()) return x;
  if (const auto order = stored_order(x); order && !windowed) {
    const Axes back = inverse(*order);
    for (int& axis : axes) axis = back[axis];
    return transpose(reduce(op, transpose(x, *order), axes), back);
  }
  std::sort(axes.begin(), axes.end());
  axes.erase(std::unique(axes.begin(), axes.end()), axes.end());
  Shape shape = x.shape();
  for (const int axis : axes) shape[axis] = 1;
  if (x.size() == 0) return known(x.dtype(), shape, {identity_of(op, x.dtype())});
  return add(prim::Reduce{op, std::move(axes), windowed}, {x}, x.dtype(), std::move(shape));
}

Value operator+(Value a, Value b) { return builder_of(a).map(MapOp::kAdd, {a, b}); }
Value operator-(Value a, Value b) { return builder_of(a).map(MapOp::kSub, {a, b}); }
Value operator*(Value a, Value b) { return builder_of(a).map(MapOp::kMul, {a, b}); }
Value operator/(Value a, Value b) { return builder_of(a).map(MapOp::kDiv, {a, b}); }
Value operator-(Value a) { return builder_of(a).map(MapOp::kNeg, {a}); }
Value operator+(Value a, double b) { return a + like(a, b); }
Value operator-(Value a, double b) { return a - like(a, b); }
Value operator*(Value a, double b) { return a * like(a, b); }
Value operator/(Value a, double b) { return a / like(a, b); }
Value operator-(double a, Value b) { return like(b, a) - b; }
Value operator/(double a, Value b) { return like(b, a) / b; }

}  // namespace steppe
