#include "passes/loops/batching.h"

#include <algorithm>

#include "ir/plain_views.h"

namespace steppe {
namespace {

template <class T>
std::vector<T> inserted(std::vector<T> items, std::ptrdiff_t position, const std::type_identity_t<T>& item) {
  items.insert(items.begin() + position, item);
  return items;
}

/// `x` [n] as [n, 1, ...] of `rank`.
Value along_first_axis(Value x, std::size_t rank) {
  return plain_reshape(x, inserted(Shape(rank - 1, 1), 0, x.dim(0)));
}

}  // namespace

Shape Batcher::batched(Shape shape) const { return inserted(std::move(shape), 0, iterations_.count()); }

Value Batcher::lifted(const Tensor& x) {
  return x.is_batched ? x.value : plain_reshape(x.value, inserted(x.value.shape(), 0, 1));
}

Value Batcher::spread(const Tensor& x) { return x.is_batched ? x.value : b_.expand(x.value, batched(x.value.shape())); }

Value Batcher::batch(const Node& node, const std::vector<Tensor>& inputs, bool in_registers) {
  const Shape shape = batched(node.shape);
  const auto with = [&](Primitive primitive, Values operands) {
    return b_.add(std::move(primitive), std::move(operands), node.dtype, shape);
  };
  if (node.is<prim::Known>()) return batch_known(node);
  if (node.is<prim::View>()) return batch_view(node, inputs[0]);
  if (node.is<prim::Reshape>()) return plain_reshape(spread(inputs[0]), shape);
  if (node.is<prim::Stored>()) return in_registers ? inputs[0].value : with(prim::Stored{}, {spread(inputs[0])});
  if (node.is<prim::MatMul>()) return multiply(node, inputs[0], inputs[1], in_registers);
  Values operands;
  for (const Tensor& input : inputs) operands.push_back(node.is<prim::Concat>() ? spread(input) : lifted(input));
  if (node.is<prim::Map>()) return with(node.primitive, operands);
  if (const auto* concat = node.as<prim::Concat>()) return with(prim::Concat{concat->axis + 1}, operands);
  if (const auto* picks = node.as<prim::Gather>())
    return gather(inputs[0], {operands.begin() + 1, operands.end()}, picks->checked, shape);
  if (const auto* reduce = node.as<prim::Reduce>()) {
    prim::Reduce later = *reduce;
    for (int& axis : later.axes) ++axis;
    return with(later, {spread(inputs[0])});
  }
  const auto* pad = node.as<prim::Pad>();
  if (pad == nullptr || inputs[prim::Pad::kFill].is_batched) throw NotBatchable{};
  const auto varies = [&](const Expr& amount) { return iterations_.varies(amount); };
  if (std::ranges::any_of(pad->before, varies)) throw NotBatchable{};
  return with(prim::Pad{inserted(pad->before, 0, 0), inserted(pad->after, 0, 0)},
              {spread(inputs[0]), inputs[prim::Pad::kFill].value});
}

Value Batcher::batch_known(const Node& node) {
  Values columns;
  for (const Expr& element : node.elements) {
    const Value column = along_first_axis(iterations_.tensor_of(b_, element, node.dtype), 2);
    columns.push_back(b_.expand(column, batched({1})));
  }
  if (columns.size() > 1) return plain_reshape(b_.concat(columns, 1), batched(node.shape));
  return b_.expand(along_first_axis(columns[0], node.shape.size() + 1), batched(node.shape));
}

Value Batcher::batch_view(const Node& node, const Tensor& x) {
  prim::View view = *node.as<prim::View>();
  if (std::ranges::any_of(view.axes, [&](const auto& axis) { return iterations_.varies(axis.step); }))
    throw NotBatchable{};
  prim::View::Axis first = x.is_batched ? prim::View::Axis{0, 1} : prim::View::Axis{};
  for (int axis = 0; axis < view.starts.size(); ++axis) {
    if (!iterations_.varies(view.starts[axis])) continue;
    const auto line = iterations_.line_of(view.starts[axis]);
    if (!line || first.source >= 0) return gather_view(node, x);
    first = {axis, line->slope};
    view.starts[axis] = line->start;
  }
  if (x.is_batched) {
    for (prim::View::Axis& axis : view.axes) axis.source += axis.source < 0 ? 0 : 1;
    view.starts = inserted(view.starts, 0, 0);
  }
  view.axes = inserted(view.axes, 0, first);
  view.permutes = view.permutes && x.is_batched;
  return b_.add(view, {x.value}, node.dtype, batched(node.shape));
}

Value Batcher::gather_view(const Node& node, const Tensor& x) {
  const prim::View& view = *node.as<prim::View>();
  const Shape shape = batched(node.shape);
  const auto rank = static_cast<int>(shape.size());
  Values indices;
  for (const Expr& start : view.starts)
    indices.push_back(along_first_axis(iterations_.tensor_of(b_, start, DType::kInt64), rank));
  for (int axis = 1; axis < rank; ++axis) {
    const auto& [source, step] = view.axes[axis - 1];
    if (source >= 0) indices[source] = indices[source] + b_.iota(shape[axis], axis, rank) * b_.scalar(step);
  }
  return gather(x, indices, std::vector<bool>(indices.size()), shape);
}

Value Batcher::gather(const Tensor& data, Values indices, std::vector<bool> checked, const Shape& shape) {
  if (data.is_batched) {
    indices = inserted(indices, 0, b_.iota(shape[0], 0, static_cast<int>(shape.size())));
    checked = inserted(checked, 0, false);
  }
  return b_.add(prim::Gather{std::move(checked)}, inserted(indices, 0, data.value), data.value.dtype(), shape);
}

Value Batcher::multiply(const Node& node, const Tensor& a, const Tensor& b, bool in_registers) {
  const Shape shape = batched(node.shape);
  const Value left = spread(a);
  const int rank = left.rank();
  Value right = lifted(b);
  if (!in_registers && !b.is_batched && right.rank() == 3)
    return b_.add(node.primitive, {left, b.value}, node.dtype, shape);
  while (right.rank() < rank) right = plain_reshape(right, inserted(right.shape(), 1, 1));
  if (!in_registers) return b_.matmul(left, right);
  const DType wide = arithmetic_type(node.dtype);
  const auto factor = [&](Value x, int new_axis) {
    if (x.dtype() != wide) x = b_.add(prim::Map{MapOp::kCast}, {x}, wide, x.shape());
    return plain_reshape(x, inserted(x.shape(), new_axis, 1));
  };
  const Value terms = b_.add(prim::Map{MapOp::kMul}, {factor(left, rank), factor(right, rank - 2)}, wide,
                             inserted(shape, rank - 1, left.dim(-1)));
  return b_.cast(plain_reshape(b_.reduce(MapOp::kAdd, terms, {rank - 1}), shape), node.dtype);
}

}  // namespace steppe
