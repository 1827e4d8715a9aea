#include <algorithm>

#include "ir/stored_order.h"
#include "passes/dynamic_ranges.h"
#include "passes/rewriter.h"

namespace steppe {
namespace {

/// What one block takes in the first stage: of a row, and of columns that it reduces side by side.
constexpr std::int64_t kRowChunk = 4096;
constexpr std::int64_t kColumnChunk = 256;
/// Up to this many chunks, one block does better alone than two kernels do.
constexpr std::int64_t kChunksAlone = 8;
/// With this many results, there are blocks enough without splitting.
constexpr std::int64_t kManyResults = 1 << 15;
/// Up to these results for each item of a batch, whole reductions leave most of a GPU idle.
constexpr std::int64_t kFewResults = 640;
/// A sequence that is repeated or padded a few times over is still one.
constexpr std::int64_t kMostRepeats = 4;

/// Whether this may be a signal's samples. Masks and a product's scores have short rows. A mask starts as integers, or
/// has attention's four axes.
bool may_be_samples(Value x) {
  if (x.rank() > 3) return false;
  while (is_float(x.dtype()) && x->is<prim::Map, prim::Reshape, prim::View>()) x = main_input(x);
  return is_float(x.dtype()) && !x->is<prim::MatMul, prim::PackedMatMul>();
}

/// The length of the chunks to cut the reduction into, or 0 to leave it whole.
std::int64_t chunk_length(Value value) {
  const prim::Reduce& reduce = *value->as<prim::Reduce>();
  if (reduce.windowed && !product(permuted(value->inputs[0].shape(), reduce.axes)).is_constant()) return 0;
  const Value x = value->inputs[0];
  // The sums of tiles are the second stage already.
  if (base_of(x->is<prim::Map>() ? x->inputs[0] : x)->is<prim::TileSums>()) return 0;
  const bool along_rows = product(Shape(x.shape().begin() + reduce.axes.back() + 1, x.shape().end())) == 1;
  const std::int64_t chunk = along_rows ? kRowChunk : kColumnChunk;
  const Dim length = product(permuted(x.shape(), reduce.axes));
  if (length.range().high <= chunk * kChunksAlone || value.size().range().low >= kManyResults) return 0;
  if (length.is_constant()) return chunk;
  // An open length is most likely long when it is an image's area or all of a tensor, and short when it is a
  // sequence's length, or a sum of those. Nor is it worth cutting if the rows are as many as they are long.
  const auto is_one_extent = [](const Term& term) {
    return std::abs(term.coefficient) <= kMostRepeats && term.factors.size() == 1;
  };
  const bool is_square = std::ranges::count(value.shape(), length) != 0;
  if (reduce.axes.size() > 1 || value.size() == 1 ||
      (!is_square && !std::ranges::all_of(length.terms(), is_one_extent)))
    return chunk;
  // A sequence may still be a signal of a million samples, which a few blocks would take milliseconds over.
  const auto open_axes = std::ranges::count_if(value.shape(), [](const Dim& extent) { return !extent.is_constant(); });
  const std::int64_t channels = value.size().known_factor();
  const bool is_mono = value.size() == value.dim(0) && may_be_samples(x);
  const bool has_few_results = open_axes <= 1 && (channels > 1 || is_mono) && channels <= kFewResults;
  return has_few_results && !is_square && !length.has(Origin::kCount) ? chunk : 0;
}

Value split(Rewriter& r, Value value, std::int64_t chunk) {
  Builder& b = r.builder();
  const prim::Reduce& reduce = *value->as<prim::Reduce>();
  const Value x = r[value->inputs[0]];
  Axes outer;
  Axes inner;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (std::find(reduce.axes.begin(), reduce.axes.end(), axis) != reduce.axes.end()) continue;
    (axis < reduce.axes.back() ? outer : inner).push_back(axis);
  }
  Axes order = outer;
  order.insert(order.end(), reduce.axes.begin(), reduce.axes.end());
  order.insert(order.end(), inner.begin(), inner.end());
  const Dim rows = product(permuted(x.shape(), outer));
  const Dim columns = product(permuted(x.shape(), inner));
  const Dim length = product(permuted(x.shape(), reduce.axes));
  const Dim chunks = ceil_div(length, chunk);

  const Value identity = b.known(x.dtype(), {}, {identity_of(reduce.op, x.dtype())});
  const Value flat = plain_reshape(b.transpose(x, order), {rows, length, columns});
  const Value padded = plain_pad(flat, {0, 0, 0}, {0, chunks * chunk - length, 0}, identity);
  const Value terms = b.cast(plain_reshape(padded, {rows, chunks, chunk, columns}), arithmetic_type(x.dtype()));
  const Value total = b.reduce(reduce.op, b.reduce(reduce.op, terms, {2}), {1});
  return plain_reshape(b.cast(total, x.dtype()), value.shape());
}

}  // namespace

std::unique_ptr<Graph> split_reductions(const Graph& graph, const Target& target) {
  Rewriter rewriter(graph, target);
  return rewriter.apply([&](Value value) {
    if (const Value scale = reduce_range_in_chunks(rewriter, value, kRowChunk)) return scale;
    const std::int64_t chunk = value->is<prim::Reduce>() ? chunk_length(value) : 0;
    return chunk == 0 ? Value() : split(rewriter, value, chunk);
  });
}

}  // namespace steppe
