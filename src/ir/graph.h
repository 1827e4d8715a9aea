#pragma once

#include <deque>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ir/expr.h"
#include "steppe/tensor.h"

namespace steppe {

class Builder;
struct Graph;
struct Node;

/// A node's result. Every node has one.
class Value {
 public:
  Value() = default;
  explicit Value(const Node* node) : node_(node) {}

  explicit operator bool() const { return node_ != nullptr; }
  const Node* operator->() const { return node_; }
  const Node& operator*() const { return *node_; }
  bool operator==(const Value&) const = default;

  DType dtype() const;
  const Shape& shape() const;
  int rank() const { return static_cast<int>(shape().size()); }
  /// A negative `axis` counts from the end.
  const Dim& dim(int axis) const { return shape().at(axis < 0 ? axis + rank() : axis); }
  Dim size() const { return product(shape()); }

 private:
  const Node* node_ = nullptr;
};

using Values = std::vector<Value>;
using Axes = std::vector<int>;

/// The primitives. Each comment names the node's inputs.
namespace prim {

struct Input {
  int index = 0;
};

struct Constant {
  Tensor tensor;  ///< In host memory, perhaps unaligned.
};

/// A tensor whose elements the host knows before the run: `Node::elements` in row-major order, or one for all.
struct Known {};

/// The int64 coordinate along `axis`.
struct Iota {
  int axis = 0;
};

/// (operands...), all of the node's rank; each of their extents is the node's or the constant 1.
struct Map {
  MapOp op = MapOp::kAdd;
};

/// (x). Transposes, slices, broadcasts and sliding windows: the index on x's axis `a` is `starts[a]` plus
/// `step` times the coordinate of each output axis whose `source` is `a`.
struct View {
  struct Axis {
    int source = -1;  ///< -1 for a broadcast.
    Expr step;
  };
  std::vector<Axis> axes;
  std::vector<Expr> starts;
  bool permutes = false;  ///< It only reorders the axes, so that each element appears exactly once.
};

/// (x)
struct Reshape {};

/// (x, a scalar fill). The amounts are never negative.
struct Pad {
  std::vector<Dim> before;
  std::vector<Dim> after;
};

/// (parts...)
struct Concat {
  int axis = 0;
};

/// (data, an integer index for each axis of data). The indices broadcast to the node's shape as a Map's operands do.
struct Gather {
  /// For each axis, whether its index comes from the user: it may then count from the end, or fail the run.
  std::vector<bool> checked;
};

/// (data, an index for each axis of data as in a Gather, updates): data, with each update put where the indices point.
struct Scatter {
  std::vector<bool> checked;
  /// How an update joins what is there. Without one it replaces it.
  std::optional<MapOp> op;
};

/// (x [rows..., length]) -> int64 [rows..., k]: where each row's first k lie, in order. NaN is the greatest, and of
/// equal elements the earlier comes first.
struct Sort {
  bool descending = false;
};

/// (bool [length]) -> int64 [count]: the places of the true elements. It defines that count.
struct Compact {};

/// (order [images, classes, n], eligible [images, classes, n], boxes [images, n, 4], the most overlap [1]) -> int64
/// [count, 3]: non-maximum suppression, as rows of image, class and box. It defines that count. Boxes are float32 with
/// their lesser corner first, and each class takes them in `order`, up to the first that is not eligible.
struct Suppress {
  Expr limit;  ///< For each class; at most n.
};

/// (x [batch, height, width, channels], boxes [n, 4], images [n]) -> [n, bins down, bins across, channels], in
/// float32. A box is the left, top, width and height of a region, in pixels of x.
struct RoiAlign {
  int samples = 0;  ///< Along each side of a bin; 0 for one to a pixel.
  bool takes_max = false;
};

/// (projected [steps, batch, directions * gates * width], weight [directions, width, width * 4], bias [directions,
/// width * 4], initial [states, batch, directions * width], int64 lengths [batch]) -> [steps + states, batch,
/// directions * width]: all steps of an LSTM or GRU (ir/cell_math.h) in float32, and then its last states. The weight
/// and bias have each unit's gates side by side. Past its length, a sequence keeps its states and gives zeros.
struct Recurrence {
  bool is_lstm = false;
  /// A second direction always runs backwards.
  bool is_reversed = false;
};

/// (x). The reduced axes stay, with extent 1.
struct Reduce {
  MapOp op = MapOp::kAdd;
  Axes axes;
  bool windowed = false;  ///< The axes are a sliding window's taps, best unrolled in one thread.
};

/// (x). The same values, but computed once and stored, so that all readers see the same bits.
struct Stored {};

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
  Window window;
  std::int64_t groups = 1;
};

/// (x [batch, height, width, channels], packed weight): a Conv whose weight is laid out for Hopper's tensor cores.
struct PackedConv {
  Window window;
  std::int64_t groups = 1;
  int row_bytes = 0;  ///< Of the reduction axis in one step.
};

/// (a [batch..., m, k], b [batch..., k, n]) with equal batch axes, or (a [rows..., k], b [k, n]).
struct MatMul {};

/// (q [batch..., m, d], k [batch..., n, d], v [batch..., n, e], scores [batch..., m, n]) -> softmax(scores) v.
/// `scores` is a pointwise function of the node's own `Scores`, which stands for q kᵀ. An optional fifth input, a
/// scalar zero, replaces the weights that are NaN.
struct Attention {};

/// (q, k). Never computed by itself: see Attention.
struct Scores {};

/// (x). The host waits for x; its elements become the symbols in `Node::elements`.
struct Readback {
  std::string reason;
  /// The row-major places of the elements wanted, if not all. The host then keeps its copy of x for the next time.
  std::vector<Expr> places;
};

// Control flow. The graph stays one list, in which markers open and close scopes. Nothing that a scope computes in a
// run is used outside it, except through a Yield.

/// Opens the scope that runs if `condition` holds. An Else follows, and then an EndIf.
struct If {
  Expr condition;
};
struct Else {};
struct EndIf {};

/// (x). Hands x to a Merge, a Loop or a Repeat.
struct Yield {};

/// (a Yield from each branch). The one that ran.
struct Merge {};

/// (a Yield of each carried value's start). Gives `symbols` their first `values`, and opens a scope that runs if
/// `condition` holds. The first symbol counts the iterations, and the others are extents of carried values.
struct Loop {
  Expr condition;
  std::vector<Expr> symbols;
  std::vector<Expr> values;
};

/// (the Loop, a Yield of each carried value). Gives the Loop's symbols their next `values` and closes its scope, which
/// runs again if `condition` held.
struct Repeat {
  Expr condition;
  std::vector<Expr> values;
  Expr remaining;  ///< The iterations from this one on, if that is known, or else 1.
};

/// (a Loop or a Repeat). A carried value as that leaves it.
struct Carried {
  int index = 0;
};

/// Fails the run unless `condition` holds. The `{}` in `message` take the values of `arguments`.
struct Check {
  Expr condition;
  std::string message;
  std::vector<Expr> arguments;
  /// The condition is one of this graph's, not of the model's: where it fails, another graph serves the run.
  bool is_assumption = false;
};

/// What follows was built for `value` == `expected`. With nothing expected, the graph ends here.
struct Guard {
  Expr value;
  std::optional<std::int64_t> expected;
  int ordinal = 0;
  std::string reason;
};

}  // namespace prim

using Primitive =
    std::variant<prim::Input, prim::Constant, prim::Known, prim::Iota, prim::Map, prim::View, prim::Reshape, prim::Pad,
                 prim::Concat, prim::Gather, prim::Reduce, prim::Stored, prim::Conv, prim::PackedConv, prim::MatMul,
                 prim::Attention, prim::Scores, prim::Readback, prim::Check, prim::Guard, prim::Scatter, prim::Sort,
                 prim::Compact, prim::Suppress, prim::RoiAlign, prim::If, prim::Else, prim::EndIf, prim::Yield,
                 prim::Merge, prim::Loop, prim::Repeat, prim::Carried, prim::Recurrence>;

struct Node {
  Primitive primitive;
  Values inputs;
  DType dtype = DType::kFloat32;
  Shape shape;
  /// What the host knows of the elements: all of them, in row-major order, or one for all, or none.
  std::vector<Expr> elements;
  /// The ONNX nodes that it came from, as indices into `Graph::sources`.
  std::vector<int> sources;
  /// Its place in `Graph::nodes`, after all its inputs.
  int id = 0;
  /// It depends on no input, so it can be computed when the model loads.
  bool is_constant = false;
  Graph* graph = nullptr;
  /// The id of the marker that opened its scope, or -1.
  int scope = -1;
  /// Its expressions that depend on counts.
  std::vector<Expr> counted;

  template <class P>
  const P* as() const {
    return std::get_if<P>(&primitive);
  }
  template <class... P>
  bool is() const {
    return (std::holds_alternative<P>(primitive) || ...);
  }
  bool is_marker() const { return is<prim::If, prim::Else, prim::EndIf, prim::Loop, prim::Repeat>(); }
  /// It is a step of a run rather than a tensor.
  bool is_effect() const { return is_marker() || is<prim::Check, prim::Guard, prim::Readback>(); }
  /// The symbol of the count that it defines, or -1.
  int defined_count() const { return is<prim::Compact, prim::Suppress>() ? shape[0].node()->id : -1; }
  bool is_map(MapOp op) const { return is<prim::Map>() && as<prim::Map>()->op == op; }
};

inline DType Value::dtype() const { return node_->dtype; }
inline const Shape& Value::shape() const { return node_->shape; }

/// An ONNX node.
struct Source {
  std::string name;
  std::string op_type;
};

/// `Conv "stem/conv"`, safe to print.
std::string describe(const Source& source);

/// A host symbol that the caller's inputs give: an extent of one, or an element.
struct InputSymbol {
  int symbol = 0;
  int input = 0;
  bool is_element = false;
  int position = 0;  ///< The axis, or the row-major index of the element.
};

struct Graph {
  Graph() = default;
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  std::deque<Node> nodes;
  Values inputs;
  Values outputs;
  std::vector<std::string> input_names;
  std::vector<Source> sources;
  std::vector<InputSymbol> input_symbols;
  int symbol_count = 0;
  /// It ends at a Guard whose value is not known yet, and has no outputs.
  bool is_partial = false;
  /// While it is being built; this is what lets lowerings write `a + b`.
  Builder* builder = nullptr;
};

/// Calls `visit` with the symbol of each count in `expr`.
void for_each_count(const Expr& expr, const std::function<void(int)>& visit);

/// For each node, whether an output or an effect needs it, or its count.
std::vector<bool> live_nodes(const Graph& graph);
/// For each node, the live nodes that read it, each once and in order.
std::vector<Values> users_of(const Graph& graph);

/// The value of a tensor whose elements are all one constant.
std::optional<Bits> uniform_constant(Value value);

/// `message` with each `{}` replaced by the next of `texts`. Other braces stay, since messages may quote a model.
std::string fill_placeholders(std::string message, const std::vector<std::string>& texts);

/// "float32[N,3,224,224]".
std::string describe(Value value);
/// One line for each live node.
std::string to_string(const Graph& graph);

}  // namespace steppe

template <>
struct std::hash<steppe::Value> {
  std::size_t operator()(const steppe::Value& value) const { return std::hash<const void*>()(value.operator->()); }
};
