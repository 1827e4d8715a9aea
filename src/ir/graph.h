#pragma once

#include <deque>
#include <memory_resource>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/overloaded.h"
#include "ir/expr.h"
#include "ir/primitives.h"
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
  /// Calls the handler that takes the node's primitive. There is no default, so a missing case fails to compile.
  template <class Result, class... Handlers>
  Result dispatch(Handlers&&... handlers) const {
    return std::visit<Result>(Overloaded{std::forward<Handlers>(handlers)...}, primitive);
  }
  const prim::Traits& traits() const;
  bool is_in(Category category) const { return traits().category == category; }
  bool is_marker() const { return is_in(Category::kMarker); }
  /// It is a step of a run rather than a tensor.
  bool is_effect() const { return is_marker() || is_in(Category::kHostStep); }
  /// The symbol of the count that it defines, or -1.
  int defined_count() const { return is<prim::Compact, prim::Suppress>() ? shape[0].node()->id : -1; }
  bool is_map(MapOp op) const { return is<prim::Map>() && as<prim::Map>()->op == op; }
};

inline DType Value::dtype() const { return node_->dtype; }
inline const Shape& Value::shape() const { return node_->shape; }

inline bool is_anchor(Value value) { return value->is_in(Category::kAnchor); }
inline bool is_special(Value value) { return value->is_in(Category::kSpecial); }
/// A special whose kernel reads each element once or twice, so that the maps on both sides of it may fuse.
inline bool is_streaming(Value value) { return value->is<prim::Scan, prim::Fourier>(); }

/// The operands of a map by `MapOp::kSelect`.
struct Selection {
  explicit Selection(const Node& map)
      : condition(map.inputs.at(0)), if_true(map.inputs.at(1)), if_false(map.inputs.back()) {}

  Value condition;
  Value if_true;
  Value if_false;
};

/// An ONNX node.
struct Source {
  std::string name;
  std::string op_type;
};

/// `Conv "stem/conv"`, safe to print.
std::string describe(const Source& source);
/// Whether its operator is a convolution or a product of some kind.
bool names_product(const Source& source);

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

  /// Keeps the nodes side by side, so that a pass over a graph too large for the cache still reads memory in order.
  std::pmr::unsynchronized_pool_resource pool;
  std::pmr::deque<Node> nodes{&pool};
  Values inputs;
  Values outputs;
  std::vector<std::string> input_names;
  std::vector<Source> sources;
  /// Softmaxes between products that did not become an Attention: each one's place in `sources`, and the reason.
  std::vector<std::pair<int, std::string>> unfused_attention;
  /// The same for convolutions and products of two quantised operands that do not multiply their codes.
  std::vector<std::pair<int, std::string>> float_layers;
  std::vector<InputSymbol> input_symbols;
  int symbol_count = 0;
  /// A pass has found a product of two quantised operands.
  bool multiplies_codes = false;
  /// It ends at a Guard whose value is not known yet, and has no outputs.
  bool is_partial = false;
  /// While it is being built; this is what lets lowerings write `a + b`.
  Builder* builder = nullptr;
};

/// Calls `visit` with the symbol of each count in `expr`.
void for_each_count(const Expr& expr, const std::function<void(int)>& visit);
/// Whether `expr` depends on `count`, which is a symbol.
bool mentions_count(const Expr& expr, const Expr& count);

/// For each node, whether an output or an effect needs it, or its count.
std::vector<bool> live_nodes(const Graph& graph);
/// For each node, whether it is in the body of a loop.
std::vector<bool> find_loop_bodies(const Graph& graph);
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
