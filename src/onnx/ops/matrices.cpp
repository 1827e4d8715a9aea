// Matrix products.
#include "onnx/ops/common.h"

namespace steppe::onnx {
namespace {

Value lower_matmul(Builder& b, OnnxNode& node) { return b.matmul(node.input(0), node.input(1)); }

Value lower_gemm(Builder& b, OnnxNode& node) {
  node.ignore("broadcast");
  const auto operand = [&](int index, std::string_view transposed) {
    // Since opset 29, the first may be a vector or a stack of matrices.
    const Value x = index == 0 && node.opset() >= 29 ? node.input(0, 1) : node.input(index, 2, 2);
    return node.flag(transposed) && x.rank() > 1 ? b.move_axis(x, x.rank() - 1, x.rank() - 2) : x;
  };
  const auto scaled = [&](Value x, double factor) {
    return factor == 1 ? x : b.cast(as_real(b, x) * factor, x.dtype());
  };
  const Value left = operand(0, "transA");
  const Value y = scaled(b.matmul(left, operand(1, "transB")), node.real("alpha", 1));
  const Value addend = node.optional_input(2);
  const double beta = node.real("beta", 1);
  return addend && beta != 0 ? y + fit(b, scaled(addend, beta), y.shape()) : y;
}

Value lower_grouped_matmul(Builder& b, OnnxNode& node) {
  const Value x = require_float(node.input(0, 2, 2));
  const Value given = node.input(1, 3, 3);
  const Value weights = node.flag("transB") ? given : b.move_axis(given, 1, 2);  // [groups, columns, depth].
  const Value indices = require_integer(node.input(2, 2, 2), "the group indices");
  const Dim rows = b.require_equal(x.dim(0), indices.dim(0), "the input has {} rows, but the group indices {}.");
  const Dim depth = b.require_equal(x.dim(1), weights.dim(2), "the input has {} columns, but the weights need {}.");
  const Value groups = b.relabel(indices, {rows, indices.dim(1)});
  const Value tokens = b.relabel(x, {rows, depth});
  const Value matrices = b.relabel(weights, {weights.dim(0), weights.dim(1), depth});
  Value y;
  if (less_equal(groups.size(), weights.dim(0)) == 1) {
    // So few rows share no weights, and read only those that they chose.
    const Value chosen = widened(b, b.take(matrices, 0, groups, /*checked=*/true));
    y = b.squeeze(sum(b, b.unsqueeze(widened(b, tokens), {1, 2}) * chosen, {3}), {3});
  } else {
    const Value all = b.matmul(tokens, b.move_axis(merge_axes(b, matrices, 0, 2), 0, 1));
    const Values at = coordinates(b, joined(groups.shape(), {weights.dim(1)}));
    const Value by_group = split_axis(b, all, 1, extents(weights, 0, 2));
    y = widened(b, gather_checking(b, by_group, {at[0], b.unsqueeze(groups, {2}), at[2]}, 1));
  }
  if (node.optional_input(3)) {
    y = y + fit(b, widened(b, b.take(node.input(3, 2, 2), 0, groups, /*checked=*/true)), y.shape());
  }
  return b.cast(y, x.dtype());
}

/// The node's stack of square matrices, whose size the plan is specialised to.
Value small_square_matrices(Builder& b, OnnxNode& node) {
  constexpr std::int64_t kLargest = 64;
  const Value a = widened(b, require_float(node.input(0, 2)));
  const std::int64_t size =
      b.pin(b.require_equal(a.dim(-2), a.dim(-1), "a matrix of {} by {} is not square."), "the size of the matrices");
  if (size > kLargest) unsupported("the matrices have {} rows, but at most {} are supported.", size, kLargest);
  return b.relabel(a, joined(extents(a, 0, a.rank() - 2), {size, size}));
}

/// Gaussian elimination with row exchanges, a step for each row.
Value lower_det(Builder& b, OnnxNode& node) {
  Value a = small_square_matrices(b, node);
  const int rows = a.rank() - 2;
  const int columns = rows + 1;
  const std::int64_t size = a.dim(rows).offset();
  const Shape batch = extents(a, 0, rows);
  Value result = b.expand(like(b, a, 1), joined(batch, {1, 1}));
  for (std::int64_t left = size - 1; left >= 0; --left) {
    const auto head = [&](Value x) { return b.slice(x, columns, 0, 1); };
    const auto tail = [&](Value x) { return b.slice(x, columns, 1, left); };
    const auto take_rows = [&](Value which) {
      Values at = coordinates(b, a.shape());
      at[rows] = which;
      return gather_inside(b, a, at);
    };
    const Value best = place_of_extreme(b, MapOp::kMax, unary(b, MapOp::kAbs, head(a)), rows, /*last=*/false);
    const Value pivot_row = take_rows(best);
    const Value pivot = head(pivot_row);
    result = result * b.select(b.equal(best, b.scalar(0)), pivot, -pivot);
    const Value below = b.iota(left, rows, a.rank()) + 1;
    const Value others = take_rows(b.select(b.equal(below, best), b.scalar(0), below));
    const Value divisor = b.select(b.equal(pivot, like(b, a, 0)), like(b, a, 1), pivot);
    a = b.stored(tail(others) - head(others) / divisor * tail(pivot_row));
  }
  return b.cast(b.reshape(result, batch), node.input(0).dtype());
}

/// Gauss-Jordan elimination with row exchanges, on the matrix with the identity beside it.
Value lower_inverse(Builder& b, OnnxNode& node) {
  Value a = small_square_matrices(b, node);
  const int rows = a.rank() - 2;
  const int columns = rows + 1;
  const std::int64_t size = a.dim(rows).offset();
  const Value row = b.iota(size, rows, a.rank());
  a = b.concat({a, b.expand(b.cast(b.equal(row, b.iota(size, columns, a.rank())), a.dtype()), a.shape())}, columns);
  for (std::int64_t step = 0; step < size; ++step) {
    const auto head = [&](Value x) { return b.slice(x, columns, 0, 1); };
    const auto tail = [&](Value x) { return b.slice(x, columns, 1, x.dim(columns) - 1); };
    const auto take_rows = [&](Value which) {
      Values at = coordinates(b, a.shape());
      at[rows] = which;
      return gather_inside(b, a, at);
    };
    const Value candidates = unary(b, MapOp::kAbs, b.slice(head(a), rows, step, size - step));
    const Value best = place_of_extreme(b, MapOp::kMax, candidates, rows, /*last=*/false) + b.scalar(step);
    const Value pivot_row = take_rows(best);
    const Value unit_row = tail(pivot_row) / head(pivot_row);
    const Value others = take_rows(b.select(b.equal(row, best), b.scalar(step), row));
    a = b.stored(b.select(b.equal(row, b.scalar(step)), unit_row, tail(others) - head(others) * unit_row));
  }
  return b.cast(a, node.input(0).dtype());
}

}  // namespace

Operators matrix_operators() {
  return {
      {"Det", 11, lower_det, "Up to 64 rows; their number is a guard."},
      {"Gemm", 1, lower_gemm},
      {"GroupedMatMul", 29, lower_grouped_matmul, "Multiplies by every group, unless the rows are fixed and few."},
      {"MatMul", 1, lower_matmul},
      {"com.microsoft.Inverse", 1, lower_inverse, "Up to 64 rows; their number is a guard."},
  };
}

}  // namespace steppe::onnx
