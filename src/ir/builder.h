#pragma once

#include <functional>
#include <memory>
#include <memory_resource>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "ir/graph.h"

namespace steppe {

/// Thrown by `Builder::pin` at the first guard whose value is not known. The graph is then finished, as a partial one.
struct UnknownGuard {};

/// Adds nodes to a graph. It infers shapes, merges identical nodes, folds small tensors, and moves transposes past
/// whatever follows them, so that each operation runs in the order in which its operand is stored.
///
/// Axes are never negative here. A request that provably cannot be met throws `Error`, with a reason that the
/// importer puts after the node's name; one that only may fail adds a check to the run.
class Builder {
 public:
  /// Tensors up to this size keep their elements as expressions.
  static constexpr std::int64_t kMaxKnownElements = 64;
  /// The longest axis of an input. Exporters write this number for "to the end", and the bound lets that simplify.
  static constexpr std::int64_t kMaxExtent = 0x7fffffff;

  /// `guards` are the values that `pin` returns, in order.
  explicit Builder(Graph& graph, std::vector<std::int64_t> guards = {});
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;
  ~Builder() { graph_.builder = nullptr; }

  Graph& graph() const { return graph_; }
  /// The ONNX nodes that the next nodes come from.
  void set_sources(std::vector<int> sources) { sources_ = std::move(sources); }

  // Leaves.

  /// A new symbol for an extent of the input that the next call of `input` adds.
  Dim input_dimension(int axis, std::string name);
  /// An extent that is a constant, or the symbol of another axis, is a condition on the caller's tensor.
  Value input(std::string name, DType dtype, Shape shape);
  Value constant(Tensor tensor);
  /// `elements` has all of them, as `Bits` in row-major order, or one for all.
  Value known(DType dtype, Shape shape, std::vector<Expr> elements);
  /// A rank-0 constant; `value` is converted as by Cast.
  Value scalar(DType dtype, double value);
  /// A rank-0 int64 tensor.
  Value scalar(const Expr& value) { return known(DType::kInt64, {}, {value}); }
  /// A rank-1 int64 tensor.
  Value list(const std::vector<Expr>& values);
  /// The int64 coordinates 0 to `extent` - 1 along `axis` of a tensor of `rank` whose other extents are 1.
  Value iota(const Dim& extent, int axis = 0, int rank = 1);

  // What the host knows.

  /// Fails unless `condition` holds: now if it provably does not, else before each run. The `{}` in `message`
  /// take the values of `arguments`.
  void require(const Expr& condition, std::string message, std::vector<Expr> arguments = {});
  /// Requires `a` == `b`, with the two as the arguments of `message`, and returns the simpler.
  Dim require_equal(const Dim& a, const Dim& b, std::string message);
  /// The elements of a small tensor as `Bits`, in row-major order. Adds a readback unless the host knows them.
  /// `purpose` completes "the host needs ...", as in "the target shape".
  std::vector<Expr> elements(Value value, std::string_view purpose);
  /// The value of what must be static, such as an axis. Unless it is a constant, the plan is specialised to it.
  std::int64_t pin(const Expr& value, std::string_view purpose);
  /// `pin` of each of `elements`.
  std::vector<std::int64_t> pin_elements(Value value, std::string_view purpose);

  // Pointwise maps. Operands broadcast as in NumPy, and have one type.

  Value map(MapOp op, Values operands);
  Value cast(Value x, DType dtype);
  Value select(Value condition, Value if_true, Value if_false);
  Value min(Value a, Value b) { return map(MapOp::kMin, {a, b}); }
  Value max(Value a, Value b) { return map(MapOp::kMax, {a, b}); }
  Value less(Value a, Value b) { return map(MapOp::kLess, {a, b}); }
  Value less_equal(Value a, Value b) { return map(MapOp::kLessEqual, {a, b}); }
  Value equal(Value a, Value b) { return map(MapOp::kEqual, {a, b}); }
  /// The shape that `a` and `b` broadcast to.
  Shape broadcast_shapes(const Shape& a, const Shape& b);

  // Views, which move no data.

  /// `shape` has no placeholders. The sizes must agree, which is checked where it is not proven.
  Value reshape(Value x, const Shape& shape);
  Value transpose(Value x, const Axes& permutation);
  /// `x` with `axis` taken out and put back at `position`.
  Value move_axis(Value x, int axis, int position);
  /// Inserts an axis of extent 1 at each of `axes`, which count in the result.
  Value unsqueeze(Value x, Axes axes);
  /// Removes `axes`, which must have extent 1.
  Value squeeze(Value x, const Axes& axes);
  /// `count` elements along `axis`, from `start`, `step` apart. The caller keeps them in range.
  Value slice(Value x, int axis, const Expr& start, const Dim& count, const Expr& step = 1);
  /// Broadcasts to exactly `shape`; each extent of `x` must be the new one or 1.
  Value expand(Value x, const Shape& shape);
  /// `x` under other expressions for the same extents, whose equality the caller has required.
  Value relabel(Value x, const Shape& shape);
  /// `count` windows along `axis`, `stride` apart, and a new last axis over each window's `taps`.
  Value windows(Value x, int axis, const Dim& count, const Expr& stride, const Dim& taps, const Expr& dilation);
  /// Pads with the rank-0 `fill`. A negative amount crops.
  Value pad(Value x, const std::vector<Dim>& before, const std::vector<Dim>& after, Value fill);
  Value concat(Values parts, int axis);
  /// See `prim::Stored`.
  Value stored(Value x);

  // Gathers and reductions.

  /// result[i...] = data[indices[0][i...], indices[1][i...], ...]. The indices broadcast against each other; `iota`
  /// passes an axis through at no cost. The caller keeps those not marked in `checked` within range.
  Value gather(Value data, Values indices, std::vector<bool> checked);
  /// ONNX's Gather: `axis` is replaced by the axes of `indices`.
  Value take(Value data, int axis, Value indices, bool checked);
  /// By kAdd, kMul, kMin, kMax, kAnd or kOr. The axes stay, with extent 1. Reducing nothing gives the identity.
  Value reduce(MapOp op, Value x, Axes axes, bool windowed = false);
  /// The running totals along `axis`. Halves accumulate in float32.
  Value scan(Value x, int axis, const prim::Scan& how = {});

  // Windows and matrices. Unlike ONNX's, these have the channels last: lowerings transpose, which is free.

  /// The extent of the result along spatial axis `axis` of an input of `extent`; the window must fit at least once.
  Dim window_count(const Dim& extent, const prim::Window& window, int axis);
  /// x [batch, spatial..., channels] as [batch, spatial..., channels, taps...], padded with `fill`.
  Value unfold(Value x, const prim::Window& window, Value fill);
  /// Reduces each window of x [batch, spatial..., channels]; padding counts as the identity of `op`.
  Value pool(MapOp op, Value x, const prim::Window& window);
  /// See `prim::Conv`.
  Value conv(Value x, Value weight, const prim::Window& window, std::int64_t groups);
  /// NumPy's matmul, with its broadcasts and vectors.
  Value matmul(Value a, Value b);

  // Ordering and selecting.

  /// See `prim::Scatter`. The indices broadcast to the shape of `updates`.
  Value scatter(Value data, Values indices, std::vector<bool> checked, Value updates, std::optional<MapOp> op);
  /// The places along `axis` of the first `count` elements in order.
  Value sort(Value x, int axis, const Dim& count, bool descending);
  /// See `prim::Compact`.
  Value compact(Value mask);
  /// See `prim::Suppress`.
  Value suppress(Value order, Value eligible, Value boxes, Value overlap, const Expr& limit);

  // Control flow. A body may be built several times, so it must do nothing but build.

  /// Identifies an If or a Loop from one building of the body round it to the next, or is null. The builder remembers
  /// which form served, without which the work would double with each level of nesting.
  using Site = const void*;

  /// The results of the branch that the rank-0 `condition` picks.
  Values branch(Value condition, const std::function<Values(bool)>& body, Site site = nullptr);
  struct Iteration {
    Value goes_on;  ///< Rank 0; null for always.
    Values carried;
    Values stacked;  ///< Each is joined to those of the other iterations, along a new first axis.
  };
  /// Takes the rank-0 int64 number of the iteration, and the carried values.
  using LoopBody = std::function<Iteration(Value, const Values&)>;
  /// At most `trips` iterations, and none unless `enters`, which may be null, holds. Returns the last carried values
  /// and then the stacks.
  Values loop(const Expr& trips, Value enters, const Values& initial, const LoopBody& body, Site site = nullptr);

  /// Adds a node as it is, or finds its twin. For passes, which know the type and shape already.
  Value add(Primitive primitive, Values inputs, DType dtype, Shape shape, std::vector<Expr> elements = {});
  /// Makes `value` remember the current sources too.
  void credit(Value value);

 private:
  /// Thrown by `pin` in a scope that may not run. Its If or Loop is then pinned instead.
  struct UncertainGuard {};
  struct Scope {
    int marker = 0;
    bool may_pin = false;
    std::size_t twins = 0;
    std::unordered_map<Value, std::vector<Expr>> host_elements;
  };
  /// Thrown by `pin` after a provisional loop, whose results must not become guards.
  struct ProvisionalGuard {};
  struct Checkpoint;
  /// What earlier tries have shown of an If or a Loop.
  struct Form {
    /// It may be unrolled, or its branches both run.
    bool may_flatten = true;
    /// For each axis of each carried value, whether its extent changes.
    std::vector<std::vector<bool>> varies;
    std::vector<DType> stack_types;
    /// The extents of stacked values that may depend on the iteration. The loop hands on the last value of each.
    std::size_t stacked_extents = 0;
  };

  // In builder_control.cpp.
  void cross_marker(const Node& marker);
  Checkpoint checkpoint() const;
  void roll_back(const Checkpoint& to);
  Value yield(Value x) { return add(prim::Yield{}, {x}, x.dtype(), x.shape()); }
  std::optional<Values> try_speculating(const Expr& condition, const std::function<Values(bool)>& body);
  std::optional<Values> try_branching(const Expr& condition, const std::function<Values(bool)>& body);
  std::optional<Values> try_unrolling(std::int64_t trips, Values carried, const LoopBody& body);
  Values add_loop(const Expr& trips, const Expr& enters, const Values& initial, const LoopBody& body, Form& form,
                  bool surely_runs);
  const Scope* innermost_loop() const;
  std::vector<Expr> pick_from_outside_loop(Value value);

  // In builder_selection.cpp.
  Value add_counted(Primitive primitive, Values inputs, const Expr& bound, const Shape& row);
  Value sorted_prefix(Value x, int axis, const Dim& count);

  void remember_twin(const Digest& digest, Value value);
  Expr new_symbol(Origin origin, Range range, std::string name);
  Value view(Value x, prim::View view, Shape shape);
  Value reshape_in_stored_order(Value x, const Shape& shape);
  Value map_aligned(MapOp op, const Values& operands, DType dtype, const Shape& shape);
  Shape align(Values& operands);
  Dim broadcast_dims(const Dim& a, const Dim& b);
  static bool may_broadcast(const Dim& from, const Dim& to);
  std::vector<Expr> host_elements(Value value, int depth);
  Expr new_element(DType dtype, std::string name);

  Graph& graph_;
  std::vector<std::int64_t> guards_;
  std::vector<int> sources_;
  std::pmr::unsynchronized_pool_resource twin_pool_;
  std::pmr::unordered_map<Digest, Value> twins_{&twin_pool_};
  std::vector<Digest> twin_log_;
  std::vector<Scope> scopes_;
  std::unordered_map<Site, Form> forms_;
  /// A loop was built in a form that does not serve. The outermost loop will be built again.
  bool is_provisional_ = false;
  /// How often that has happened to the current outermost loop.
  int rebuilds_ = 0;
  int guard_count_ = 0;
  std::unordered_map<Expr, std::int64_t> pinned_;
  std::unordered_map<Value, std::vector<Expr>> host_elements_;
};

/// The axes `first` to `end` - 1.
Axes axis_range(int first, int end);
Axes inverse(const Axes& permutation);

// Arithmetic through the operands' builder. A plain number takes the tensor's type.
Value operator+(Value a, Value b);
Value operator-(Value a, Value b);
Value operator*(Value a, Value b);
Value operator/(Value a, Value b);
Value operator-(Value a);
Value operator+(Value a, double b);
Value operator-(Value a, double b);
Value operator*(Value a, double b);
Value operator/(Value a, double b);
Value operator-(double a, Value b);
Value operator/(double a, Value b);

}  // namespace steppe
