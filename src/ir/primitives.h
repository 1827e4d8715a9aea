#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "ir/expr.h"
#include "steppe/tensor.h"

namespace steppe {

using Axes = std::vector<int>;

/// How a plan treats a primitive.
enum class Category : std::uint8_t {
  kLeaf,
  kFusible,   ///< Generated code computes it, in the kernel that reads it or in one of its own.
  kAnchor,    ///< It has a written kernel, which takes the maps after it as an epilogue.
  kSpecial,   ///< It has a written kernel, which takes no other work unless it is a Scan or a Fourier.
  kMarker,    ///< It opens or closes a scope.
  kTransfer,  ///< It takes a tensor across a marker.
  kHostStep,
};

/// The primitives. Each comment lists the node's inputs, and where there are several, an enum names their places.
namespace prim {

struct Traits {
  std::string_view name;
  Category category;
};

struct Input {
  static constexpr Traits kTraits{"input", Category::kLeaf};
  int index = 0;
};

struct Constant {
  static constexpr Traits kTraits{"constant", Category::kLeaf};
  Tensor tensor;  ///< In host memory, perhaps unaligned.
};

/// A tensor whose elements the host knows before the run: `Node::elements` in row-major order, or one for all.
struct Known {
  static constexpr Traits kTraits{"known", Category::kLeaf};
};

/// The int64 coordinate along `axis`.
struct Iota {
  static constexpr Traits kTraits{"iota", Category::kLeaf};
  int axis = 0;
};

/// (operands...), all of the node's rank; each of their extents is the node's or the constant 1.
struct Map {
  static constexpr Traits kTraits{"map", Category::kFusible};
  MapOp op = MapOp::kAdd;
};

/// (x). Transposes, slices, broadcasts and sliding windows: the index on x's axis `a` is `starts[a]` plus
/// `step` times the coordinate of each output axis whose `source` is `a`.
struct View {
  static constexpr Traits kTraits{"view", Category::kFusible};
  struct Axis {
    int source = -1;  ///< -1 for a broadcast.
    Expr step;
  };
  std::vector<Axis> axes;
  std::vector<Expr> starts;
  bool permutes = false;  ///< It only reorders the axes, so that each element appears exactly once.
};

/// (x)
struct Reshape {
  static constexpr Traits kTraits{"reshape", Category::kFusible};
};

/// (x, a scalar fill). The amounts are never negative.
struct Pad {
  static constexpr Traits kTraits{"pad", Category::kFusible};
  enum Operand : std::uint8_t { kX, kFill };
  std::vector<Dim> before;
  std::vector<Dim> after;
};

/// (parts...)
struct Concat {
  static constexpr Traits kTraits{"concat", Category::kFusible};
  int axis = 0;
};

/// (data, an integer index for each axis of data). The indices broadcast to the node's shape as a Map's operands do.
struct Gather {
  static constexpr Traits kTraits{"gather", Category::kFusible};
  /// For each axis, whether its index comes from the user: it may then count from the end, or fail the run.
  std::vector<bool> checked;
  /// It spreads a small table over a large result, so it is never stored, even if it is constant.
  bool is_lookup = false;
};

/// (data, an index for each axis of data as in a Gather, updates): data, with each update put where the indices point.
struct Scatter {
  static constexpr Traits kTraits{"scatter", Category::kFusible};
  std::vector<bool> checked;
  /// How an update joins what is there. Without one it replaces it.
  std::optional<MapOp> op;
};

/// (x [rows..., length]) -> int64 [rows..., k]: where each row's first k lie, in order. NaN is the greatest, and of
/// equal elements the earlier comes first.
struct Sort {
  static constexpr Traits kTraits{"sort", Category::kSpecial};
  bool descending = false;
};

/// (bool [length]) -> int64 [count]: the places of the true elements. It defines that count.
struct Compact {
  static constexpr Traits kTraits{"compact", Category::kSpecial};
};

/// (order [images, classes, n], eligible [images, classes, n], boxes [images, n, 4], the most overlap [1]) -> int64
/// [count, 3]: non-maximum suppression, as rows of image, class and box. It defines that count. Boxes are float32 with
/// their lesser corner first, and each class takes them in `order`, up to the first that is not eligible.
struct Suppress {
  static constexpr Traits kTraits{"suppress", Category::kSpecial};
  enum Operand : std::uint8_t { kOrder, kEligible, kBoxes, kOverlap };
  Expr limit;  ///< For each class; at most n.
};

/// (x [batch, height, width, channels], boxes [n, 4], images [n]) -> [n, bins down, bins across, channels], in
/// float32. A box is the left, top, width and height of a region, in pixels of x.
///
/// On a GPU, further inputs like x are the other levels of a pyramid. `images` then holds image * levels + level, or -1
/// for a region of zeros.
struct RoiAlign {
  static constexpr Traits kTraits{"roi_align", Category::kSpecial};
  enum Operand : std::uint8_t { kFeatures, kBoxes, kImages };
  int samples = 0;  ///< Along each side of a bin; 0 for one to a pixel.
  bool takes_max = false;
};

/// (projected [steps, batch, directions * gates * width], weight [directions, width, width * 4], bias [directions,
/// width * 4], initial [states, batch, directions * width], int64 lengths [batch]) -> [steps + states, batch,
/// directions * width]: all steps of an LSTM or GRU (ir/cell_math.h) in float32, and then its last states. The weight
/// and bias have each unit's gates side by side. Past its length, a sequence keeps its states and gives zeros.
struct Recurrence {
  static constexpr Traits kTraits{"recurrence", Category::kSpecial};
  enum Operand : std::uint8_t { kProjected, kWeight, kBias, kInitial, kLengths };
  bool is_lstm = false;
  /// A second direction always runs backwards.
  bool is_reversed = false;
};

/// One step of a Recurrence, on a GPU. It has the same operands, but the weight and the states lie as the kernel reads
/// them (passes/wide_recurrences.cpp). The result is the next states.
struct RecurrenceStep {
  static constexpr Traits kTraits{"recurrence_step", Category::kSpecial};
  /// The weight and the states come in blocks of this many units, and the states in chunks of this many.
  static constexpr int kUnits = 8;
  static constexpr int kChunk = 16;
  /// The width is padded to a multiple of this.
  static constexpr int kWidthMultiple = 128;
  Recurrence layer;
  Expr step;  ///< How many came before it.
};

/// (initial) -> [steps, ...]: a loop's carried value before each step. Never computed by itself: see Iterate.
struct State {
  static constexpr Traits kTraits{"state", Category::kFusible};
  int id = 0;  ///< Tells apart those that start alike.
};

/// (States..., the next value of each..., results...) -> [size]: all steps of a loop, on a GPU. The operands have the
/// steps as their first axis, and are functions of the States that `find_state_layout` accepts. The elements of the
/// results lie one after another, and then those that the `kept` states end with.
struct Iterate {
  static constexpr Traits kTraits{"iterate", Category::kSpecial};
  int states = 0;
  std::vector<int> kept;
};

/// (x [outer, length, channels]) -> [outer, 2, channels], in float32: for each channel, the mean of its group of
/// adjacent channels over the length, and then 1 / sqrt(variance + epsilon).
struct Moments {
  static constexpr Traits kTraits{"moments", Category::kSpecial};
  std::int64_t groups = 1;
  float epsilon = 0;
};

/// (x [outer, length] or [outer, length, inner]): the running totals along the length. The type is no half.
struct Scan {
  static constexpr Traits kTraits{"scan", Category::kSpecial};
  /// See ir/scan_math.h.
  enum class Op : std::uint8_t { kSum, kProduct, kLogSumExp };
  Op op = Op::kSum;
  /// A total leaves out its own element.
  bool is_exclusive = false;
  /// The totals run from the last element to the first.
  bool is_reversed = false;
};

/// (x [rows..., length, parts]) -> [rows..., bins, parts]: the first bins of each row's discrete Fourier transform, in
/// float32 or float64. On either side, two parts are a complex number, and one part is the real part alone.
struct Fourier {
  static constexpr Traits kTraits{"fourier", Category::kSpecial};
  static constexpr std::int64_t kMaxLength = 1 << 28;
  /// The exponent is positive. Neither direction divides by the length.
  bool is_inverse = false;
};

/// (x). The reduced axes stay, with extent 1.
struct Reduce {
  static constexpr Traits kTraits{"reduce", Category::kFusible};
  MapOp op = MapOp::kAdd;
  Axes axes;
  bool windowed = false;  ///< The axes are a sliding window's taps, best unrolled in one thread.
};

/// (x). The same values, but computed once and stored, so that all readers see the same bits.
struct Stored {
  static constexpr Traits kTraits{"stored", Category::kFusible};
};

/// (past, fresh, int64 first): a cache with `fresh` written along `axis`, from `first` on. What would fall outside is
/// dropped, and where `past` is shorter than the result, zeros follow it. `first` broadcasts as a Map's operand does,
/// and varies only along earlier axes. A GPU can do this in the memory of `past`.
struct CacheUpdate {
  static constexpr Traits kTraits{"cache_update", Category::kFusible};
  enum Operand : std::uint8_t { kPast, kFresh, kFirst };
  int axis = 0;
  /// What passes the end goes on from the start. `first` is then inside the cache.
  bool is_circular = false;
  /// If set, zeros follow the fresh elements. An update in place writes those only up to here.
  std::optional<Expr> cleared_end;
};

/// How a kernel slides over the spatial axes; each vector has an entry for each of them.
struct Window {
  std::vector<std::int64_t> taps;
  std::vector<std::int64_t> strides;
  std::vector<std::int64_t> dilations;
  std::vector<Dim> before;
  std::vector<Dim> after;
};

/// (x [batch, spatial..., channels], weight [outputs, taps..., channels / groups]) -> [batch, spatial..., outputs].
struct Conv {
  static constexpr Traits kTraits{"conv", Category::kAnchor};
  enum Operand : std::uint8_t { kX, kWeight };
  Window window;
  std::int64_t groups = 1;
};

/// (a [batch..., m, k], b [batch..., k, n]) with equal batch axes, or (a [rows..., k], b [k, n]).
struct MatMul {
  static constexpr Traits kTraits{"matmul", Category::kAnchor};
  enum Operand : std::uint8_t { kA, kB };
  /// It stands for a convolution, whose windows are the rows of `a`.
  bool is_convolution = false;
  /// `a` is a cheap map, which the kernel should compute as it loads.
  bool computes_a = false;
};

/// (x [batch, height, width, channels], weight): a Conv whose weight a kernel family has laid out for itself.
/// A pointwise one may have a prologue: a chain of maps from x, which its kernel computes and convolves in place of x.
struct PackedConv {
  static constexpr Traits kTraits{"packed_conv", Category::kAnchor};
  enum Operand : std::uint8_t { kX, kWeight, kPrologue };
  Window window;
  std::int64_t groups = 1;
  /// The weight's columns are in the order for a kernel that stores 8-bit codes.
  bool gives_codes = false;
};

/// (x [batch, height, width, channels], filters [taps, channels]): a depthwise convolution or a max pool, on a GPU.
///
/// With `conv`, there are two more inputs: a convolution's weight as the kernel reads it, and a pointwise function of
/// the node's own `Scores`, which stands for that convolution of x. The windows then slide over that function.
struct Depthwise {
  static constexpr Traits kTraits{"depthwise", Category::kAnchor};
  enum Operand : std::uint8_t { kX, kFilters, kWeight, kInner };
  Window window;
  std::optional<Window> conv;
  /// It is a max pool, and its filters are any scalar.
  bool takes_max = false;
  /// What the windows find outside the picture.
  float padding = 0;
  /// The weight lies as the kernel for a stem and its max pool reads it. That kernel writes no `TileSums`.
  bool pools_in_registers = false;
};

/// (x [batch, height, width, channels]) -> float32 [batch, slots, channels]: terms that add up to each channel's sum
/// over the pixels. x ends the epilogue of a Depthwise, whose kernel writes these to its scratch buffer.
struct TileSums {
  static constexpr Traits kTraits{"tile_sums", Category::kFusible};
  static constexpr std::int64_t kSlotSide = 8;
  static Dim slots(const Shape& x) { return ceil_div(x[1], kSlotSide) * ceil_div(x[2], kSlotSide); }
};

/// (x, zeros [2, kSlots, columns]) -> float32 [kSlots]: terms whose greatest is that of zero and all of x, or of -x.
/// The kernel that stores x raises them atomically, in one column of a copy of `zeros` that each run makes first.
struct Peak {
  static constexpr Traits kTraits{"peak", Category::kFusible};
  enum Operand : std::uint8_t { kX, kZeros };
  static constexpr int kSlots = 8;
  bool negates = false;
  std::int64_t column = 0;
};

/// (a [m, k], weight): a MatMul whose weight a kernel family has laid out for itself.
struct PackedMatMul {
  static constexpr Traits kTraits{"packed_matmul", Category::kAnchor};
  enum Operand : std::uint8_t { kA, kWeight };
  bool is_convolution = false;
  /// As in a PackedConv.
  bool gives_codes = false;
};

/// (a [m, k], codes, scales): a MatMul whose weight stays in 4 or 8 bits, laid out by a kernel family. An element of
/// the weight is its code less a zero point, times a scale.
struct QuantizedMatMul {
  static constexpr Traits kTraits{"quantized_matmul", Category::kAnchor};
  enum Operand : std::uint8_t { kA, kCodes, kScales };
  int bits = 4;
  /// The neighbours along k that share a scale and a zero point.
  std::int64_t block = 32;
  /// Of the whole weight. Without it, each scale has its own beside it.
  std::optional<int> zero_point;
  bool has_integer_zero_points = true;
};

/// (q [batch..., m, d], k [batch..., n, d], v [batch..., n, e], scores [batch..., m, n]) -> softmax(scores) v.
/// `scores` is a pointwise function of the node's own `Scores`, which stands for `scale` times q kᵀ.
///
/// An optional int32 input [batch..., m / kBlockSize, n / kBlockSize], rounded up, describes each block of scores.
/// Unless `kIsVisible` is set there, its weights are zero. Unless `kIsMasked` is, the function changes nothing.
///
/// With `has_bias`, a last input [batch..., m, n rounded up to kBiasGroup] is added to `Scores` before the function, in
/// every block. The keys of each group lie in the order 0 1 8 9 16 17 24 25 2 3 10 11 ..., so that the scores which a
/// thread holds have their biases side by side.
struct Attention {
  static constexpr Traits kTraits{"attention", Category::kAnchor};
  enum Operand : std::uint8_t { kQueries, kKeys, kValues, kScores, kBlocks };
  static constexpr int kBlockSize = 64;
  static constexpr int kIsVisible = 1;
  static constexpr int kIsMasked = 2;
  static constexpr int kBiasGroup = 32;

  float scale = 1;  ///< Positive.
  /// A row whose softmax is NaN has weights of zero.
  bool zeroes_nans = false;
  /// The blocks differ from query to query, as a causal mask's do.
  bool masks_by_query = false;
  /// The mask is large and few blocks are likely to need it, so a cheap one is better computed there than stored.
  bool computes_mask = false;
  bool has_bias = false;
};

/// (q, k), or (x, weight). Never computed by itself: see Attention and Depthwise.
struct Scores {
  static constexpr Traits kTraits{"scores", Category::kFusible};
};

/// (x). The host waits for x; its elements become the symbols in `Node::elements`.
struct Readback {
  static constexpr Traits kTraits{"readback", Category::kHostStep};
  std::string reason;
  /// The row-major places of the elements wanted, if not all. The host then keeps its copy of x for the next time.
  std::vector<Expr> places;
};

// Control flow. The graph stays one list, in which markers open and close scopes. Nothing that a scope computes in a
// run is used outside it, except through a Yield.

/// Opens the scope that runs if `condition` holds. An Else follows, and then an EndIf.
struct If {
  static constexpr Traits kTraits{"if", Category::kMarker};
  Expr condition;
};
struct Else {
  static constexpr Traits kTraits{"else", Category::kMarker};
};
struct EndIf {
  static constexpr Traits kTraits{"end_if", Category::kMarker};
};

/// (x). Hands x to a Merge, a Loop or a Repeat.
struct Yield {
  static constexpr Traits kTraits{"yield", Category::kTransfer};
};

/// (a Yield from each branch). The one that ran.
struct Merge {
  static constexpr Traits kTraits{"merge", Category::kTransfer};
};

/// (a Yield of each carried value's start). Gives `symbols` their first `values`, and opens a scope that runs if
/// `condition` holds. The first symbol counts the iterations, and the others are extents of carried values.
struct Loop {
  static constexpr Traits kTraits{"loop", Category::kMarker};
  Expr condition;
  std::vector<Expr> symbols;
  std::vector<Expr> values;
};

/// (the Loop, a Yield of each carried value). Gives the Loop's symbols their next `values` and closes its scope, which
/// runs again if `condition` held.
struct Repeat {
  static constexpr Traits kTraits{"repeat", Category::kMarker};
  Expr condition;
  std::vector<Expr> values;
  Expr remaining;  ///< The iterations from this one on, if that is known, or else 1.
};

/// (a Loop or a Repeat). A carried value as that leaves it.
struct Carried {
  static constexpr Traits kTraits{"carried", Category::kTransfer};
  int index = 0;
};

/// Fails the run unless `condition` holds. The `{}` in `message` take the values of `arguments`.
struct Check {
  static constexpr Traits kTraits{"check", Category::kHostStep};
  Expr condition;
  std::string message;
  std::vector<Expr> arguments;
  /// The condition is one of this graph's, not of the model's: where it fails, another graph serves the run.
  bool is_assumption = false;
};

/// What follows was built for `value` == `expected`. With nothing expected, the graph ends here.
struct Guard {
  static constexpr Traits kTraits{"guard", Category::kHostStep};
  Expr value;
  std::optional<std::int64_t> expected;
  int ordinal = 0;
  std::string reason;
};

}  // namespace prim

using Primitive =
    std::variant<prim::Input, prim::Constant, prim::Known, prim::Iota, prim::Map, prim::View, prim::Reshape, prim::Pad,
                 prim::Concat, prim::Gather, prim::Reduce, prim::Stored, prim::Conv, prim::PackedConv, prim::MatMul,
                 prim::PackedMatMul, prim::Attention, prim::Scores, prim::Readback, prim::Check, prim::Guard,
                 prim::Scatter, prim::Sort, prim::Compact, prim::Suppress, prim::RoiAlign, prim::If, prim::Else,
                 prim::EndIf, prim::Yield, prim::Merge, prim::Loop, prim::Repeat, prim::Carried, prim::Recurrence,
                 prim::RecurrenceStep, prim::State, prim::Iterate, prim::Moments, prim::Scan, prim::Fourier,
                 prim::QuantizedMatMul, prim::CacheUpdate, prim::Depthwise, prim::TileSums, prim::Peak>;

/// For the handlers of `Node::dispatch`.
template <class P, class... Primitives>
concept OneOf = (std::same_as<P, Primitives> || ...);
template <class P, Category... kCategories>
concept In = ((P::kTraits.category == kCategories) || ...);
template <class P>
concept NeverFused = !In<P, Category::kLeaf, Category::kFusible>;

}  // namespace steppe
