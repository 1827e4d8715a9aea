// How coordinates pass through views and reach memory.
#pragma once

#include <optional>
#include <vector>

#include "plan/plan.h"

namespace steppe {

/// A coordinate on each axis of a tensor.
using Index = std::vector<Expr>;

/// The coordinates of row-major position `flat` in `shape`.
Index unflatten(const Expr& flat, const Shape& shape);
/// The element of the input of a Reshape or View that appears at `index` of its result.
Index index_in_input(const Node& view, const Index& index);
/// Where the element at `index` of the input of a rearrangement or a crop appears in its result.
Index index_in_result(const Node& view, const Index& index);
Expr offset_of(const Placement& placement, const Index& index);

/// A permuting View that makes another axis the innermost, where both axes may be long. Elements that are neighbours in
/// memory on one side of it lie far apart on the other.
bool crosses_layouts(Value value);
/// A reduction leaves an axis of 1 for each of a window's.
Shape without_trailing_units(Shape shape);
/// A View that keeps a range of each axis, and the whole of the last.
bool is_crop(Value value);

/// Row-major, at the start of `buffer`. The last axis has room up to a multiple of `row_multiple`, and is padded unless
/// that is 1.
Placement row_major_placement(int buffer, const Shape& shape, int row_multiple = 1);
/// Where the elements of `value` lie, if they lie at plain strides when `base`, which it is a view of, is at
/// `placement`.
std::optional<Placement> viewed_placement(Value value, Value base, const Placement& placement);

}  // namespace steppe
