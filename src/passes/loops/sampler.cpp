#include "passes/loops/sampler.h"

#include <algorithm>

#include "ir/plain_views.h"
#include "passes/loops/iterations.h"

namespace steppe {
namespace {

/// A node is rebuilt for each index at which it is read, so gathers of gathers multiply the work.
constexpr std::size_t kMaxSamples = 400;

Axes wide_axes(const Shape& shape) {
  Axes axes = axis_range(0, static_cast<int>(shape.size()));
  std::erase_if(axes, [&](int axis) { return shape[axis] == 1; });
  return axes;
}

}  // namespace

Value Sampler::scalar(const Expr& expr, DType dtype) {
  const Value column = body_.tensor_of(body_.settle(expr), dtype);
  Shape shape(rank_, 1);
  shape[0] = column.dim(0);
  return plain_reshape(column, shape);
}

Value Sampler::at(Value old, Values index) {
  Digest key;
  key.add(old->id);
  for (int axis = 0; axis < old.rank(); ++axis) {
    if (old.dim(axis) == 1) index[axis] = scalar(0);
    key.add(index[axis]->id);
  }
  if (const auto found = samples_.find(key); found != samples_.end()) return found->second;
  require_batchable(samples_.size() < kMaxSamples);
  return samples_[key] = compute(old, index);
}

Value Sampler::add_broadcast(Primitive primitive, Values inputs, std::size_t first_broadcast, DType dtype) {
  Shape shape(rank_, 1);
  for (const Value input : std::span(inputs).subspan(first_broadcast))
    shape = b_.broadcast_shapes(shape, input.shape());
  return b_.add(std::move(primitive), std::move(inputs), dtype, shape);
}

Value Sampler::load(Value tensor, Values index) {
  if (tensor.size() == 1) return plain_reshape(tensor, Shape(rank_, 1));
  Shape after(tensor.rank(), 0);
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const Dim& extent = tensor.dim(axis);
    Value& place = index[axis];
    if (base_of(place)->is<prim::Iota>() && place.size() == extent && base_of(place).size() == extent) continue;
    place = b_.max(b_.min(place, scalar(extent - 1)), scalar(0));
    // An empty axis has no element to clamp to.
    after[axis] = less(extent, 1);
  }
  index.insert(index.begin(), plain_pad(tensor, Shape(tensor.rank(), 0), after, b_.scalar(tensor.dtype(), 0)));
  return add_broadcast(prim::Gather{std::vector<bool>(tensor.rank())}, std::move(index), 1, tensor.dtype());
}

Value Sampler::compute(Value old, const Values& index) {
  if (old->is<prim::Known>() && (old->elements.size() == 1 || !old->is_constant)) return compute_known(old, index);
  if (const auto* iota = old->as<prim::Iota>()) return index[iota->axis];
  if (const Value tensor = body_.outside(old)) return load(tensor, index);
  if (old->is<prim::View>()) return compute_view(old, index);
  if (old->is<prim::Reshape>()) return compute_reshape(old, index);
  if (old->is<prim::Pad>()) return compute_pad(old, index);
  if (old->is<prim::Concat>()) return compute_concat(old, index);
  if (old->is<prim::Gather>()) return compute_gather(old, index);
  require_batchable(old->is<prim::Map>());
  Values operands;
  for (const Value input : old->inputs) operands.push_back(at(input, index));
  b_.set_sources(old->sources);
  return add_broadcast(old->primitive, std::move(operands), 0, old.dtype());
}

Value Sampler::offset_of(const Shape& shape, const Values& index) {
  Value offset = scalar(0);
  for (const int axis : wide_axes(shape))
    offset = uniform_constant(offset) == 0 ? index[axis] : offset * scalar(shape[axis]) + index[axis];
  return offset;
}

Value Sampler::compute_known(Value old, const Values& index) {
  Value chosen = scalar(old->elements[0], old.dtype());
  for (std::size_t i = 1; i < old->elements.size(); ++i)
    chosen =
        b_.select(b_.equal(offset_of(old.shape(), index), scalar(i)), scalar(old->elements[i], old.dtype()), chosen);
  return chosen;
}

Value Sampler::compute_view(Value old, const Values& index) {
  const prim::View& view = *old->as<prim::View>();
  Values inner;
  for (const Expr& start : view.starts) inner.push_back(scalar(start));
  for (const int axis : wide_axes(old.shape())) {
    const auto& [source, step] = view.axes[axis];
    if (source >= 0) inner[source] = inner[source] + index[axis] * scalar(step);
  }
  return at(old->inputs[0], inner);
}

Value Sampler::compute_reshape(Value old, const Values& index) {
  const Value x = old->inputs[0];
  Axes outer = wide_axes(old.shape());
  Axes axes = wide_axes(x.shape());
  Values inner(x.rank(), scalar(0));
  Shape rest = old.shape();
  for (; !outer.empty() && !axes.empty() && old.dim(outer.back()) == x.dim(axes.back());
       outer.pop_back(), axes.pop_back()) {
    inner[axes.back()] = index[outer.back()];
    rest[outer.back()] = 1;
  }
  Value offset = offset_of(rest, index);
  for (; axes.size() > 1; axes.pop_back()) {
    const Value extent = scalar(x.dim(axes.back()));
    inner[axes.back()] = b_.map(MapOp::kRem, {offset, extent});
    offset = offset / extent;
  }
  if (!axes.empty()) inner[axes[0]] = offset;
  return at(x, inner);
}

// A constant comes last, and choices between it and anything else join, so that a kernel can branch round the rest.
Value Sampler::choose(Value condition, Value if_true, Value if_false) {
  if (uniform_constant(if_true) && !uniform_constant(if_false))
    return choose(b_.map(MapOp::kNot, {condition}), if_false, if_true);
  if (!if_true->is_map(MapOp::kSelect) || Selection(*if_true).if_false != if_false)
    return b_.select(condition, if_true, if_false);
  const Selection inner(*if_true);
  return b_.select(b_.map(MapOp::kAnd, {condition, inner.condition}), inner.if_true, if_false);
}

Value Sampler::compute_pad(Value old, const Values& index) {
  const prim::Pad& pad = *old->as<prim::Pad>();
  const Value x = old->inputs[prim::Pad::kX];
  Values inner;
  for (int axis = 0; axis < x.rank(); ++axis) inner.push_back(index[axis] - scalar(pad.before[axis]));
  const Value fill = at(old->inputs[prim::Pad::kFill], {});
  Value chosen = at(x, inner);
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (pad.before[axis] != 0) chosen = choose(b_.less_equal(scalar(0), inner[axis]), chosen, fill);
    if (pad.after[axis] != 0) chosen = choose(b_.less(inner[axis], scalar(x.dim(axis))), chosen, fill);
  }
  return chosen;
}

Value Sampler::compute_concat(Value old, const Values& index) {
  const int axis = old->as<prim::Concat>()->axis;
  Value chosen;
  Expr start;
  for (const Value part : old->inputs) {
    Values inner = index;
    if (!uniform_constant(part)) inner[axis] = index[axis] - scalar(start);
    const Value own = at(part, inner);
    chosen = chosen ? choose(b_.less_equal(scalar(start), index[axis]), own, chosen) : own;
    start = start + part.dim(axis);
  }
  return chosen;
}

// The caller has seen to it that checked indices are in range.
Value Sampler::compute_gather(Value old, const Values& index) {
  const Value data = old->inputs[0];
  Values inner;
  for (int axis = 0; axis < data.rank(); ++axis) {
    const Value place = b_.cast(at(old->inputs[axis + 1], index), DType::kInt64);
    const bool may_wrap = old->as<prim::Gather>()->checked[axis];
    inner.push_back(may_wrap ? b_.select(b_.less(place, scalar(0)), place + scalar(data.dim(axis)), place) : place);
  }
  b_.set_sources(old->sources);
  return at(data, inner);
}

}  // namespace steppe
