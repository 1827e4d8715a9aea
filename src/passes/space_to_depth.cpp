#include "passes/space_to_depth.h"

#include <algorithm>

#include "ir/plain_views.h"

namespace steppe {
namespace {

/// [n, height, width, channels], with zeros round it, as [n, rows, columns, lanes]. Pairs are {height, width}.
Value in_squares(Value x, const Shape& before, const Shape& after, std::int64_t lanes) {
  Builder& b = builder_of(x);
  const Dim rows = ceil_div(before[0] + x.dim(1) + after[0], 2);
  const Dim columns = ceil_div(before[1] + x.dim(2) + after[1], 2);
  const Shape missing{0, rows * 2 - before[0] - x.dim(1), columns * 2 - before[1] - x.dim(2), lanes / 4 - x.dim(3)};
  const Value padded = plain_pad(x, {0, before[0], before[1], 0}, missing, b.scalar(x.dtype(), 0));
  const Value split = plain_reshape(padded, {x.dim(0), rows, 2, columns, 2, lanes / 4});
  return plain_reshape(b.transpose(split, {0, 1, 3, 2, 4, 5}), {x.dim(0), rows, columns, lanes});
}

}  // namespace

std::optional<ConvOfSquares> space_to_depth(Value x, Value weight, const prim::Conv& conv, std::int64_t lanes) {
  using Pair = std::vector<std::int64_t>;
  const prim::Window& window = conv.window;
  if (conv.groups != 1 || window.strides != Pair{2, 2} || window.dilations != Pair{1, 1} ||
      x.dim(3).range().high > lanes / 4 ||
      !std::ranges::all_of(window.taps, [](std::int64_t taps) { return taps > 1 && taps % 2 == 1; }))
    return std::nullopt;
  const Shape none{0, 0};
  const Value squares = in_squares(x, window.before, window.after, lanes);
  const Value filters = in_squares(weight, none, none, lanes);
  return ConvOfSquares{builder_of(x).add(prim::Stored{}, {squares}, x.dtype(), squares.shape()),
                       filters,
                       {.window = {.taps = {filters.dim(1).offset(), filters.dim(2).offset()},
                                   .strides = {1, 1},
                                   .dilations = {1, 1},
                                   .before = none,
                                   .after = none}}};
}

}  // namespace steppe
