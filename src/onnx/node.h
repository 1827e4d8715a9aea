#pragma once

#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/fail.h"
#include "ir/builder.h"
#include "onnx/value.h"

namespace steppe::onnx {

struct AttributeProto;
struct GraphProto;
struct NodeProto;
struct TensorProto;

using Integers = std::vector<std::int64_t>;

/// Fails because the model is wrong. The importer puts the node's name before the reason, and its inputs after it.
template <class... Args>
[[noreturn]] void invalid(fmt::format_string<Args...> format, Args&&... args) {
  fail(ErrorKind::kInvalidModel, format, std::forward<Args>(args)...);
}

/// Fails likewise for valid ONNX that Steppe does not run.
template <class... Args>
[[noreturn]] void unsupported(fmt::format_string<Args...> format, Args&&... args) {
  fail(ErrorKind::kUnsupported, format, std::forward<Args>(args)...);
}

/// A node as its lowering sees it. It notes what is read: an input or attribute that is left over fails the load.
class OnnxNode {
 public:
  struct Attribute {
    std::string_view name;
    const AttributeProto* proto = nullptr;  ///< Inside a function, this may be the caller's, under another name.
    bool was_read = false;
  };
  using GraphImporter = std::function<OnnxValues(const GraphProto&, const OnnxValues&)>;
  /// An attribute that one lowering gives another.
  struct Setting {
    std::string name;
    std::variant<std::int64_t, float, std::string, Integers> value;
  };
  using Settings = std::vector<Setting>;

  OnnxNode(const NodeProto& proto, int opset, bool regular_shapes, OnnxValues inputs, std::vector<Attribute> attributes,
           GraphImporter import_subgraph);

  int opset() const { return opset_; }
  Builder::Site site() const { return &proto_; }
  /// See `Assumptions::regular_shapes`.
  bool assumes_regular_shapes() const { return regular_shapes_; }

  int input_count() const { return static_cast<int>(inputs_.size()); }
  Value input(int index);
  /// The same, and its rank must lie between the two.
  Value input(int index, int least_rank, int most_rank = kAnyRank);
  /// Null when the node leaves it out.
  Value optional_input(int index);
  /// All of them; there is at least one.
  Values inputs();
  /// The three above refuse all but plain tensors. This gives the input whatever it is.
  const OnnxValue& any_input(int index);
  /// A tensor that may be of a narrow type.
  const OnnxValue& narrow_input(int index);
  int output_count() const;
  /// Whether the node names the optional output.
  bool wants(int output) const;

  // Attributes. Those without a fallback are required.

  bool has(std::string_view name) const;
  /// For an attribute that does not bear on the result.
  void ignore(std::string_view name) { find(name); }
  std::int64_t integer(std::string_view name, std::optional<std::int64_t> fallback = {});
  bool flag(std::string_view name, bool fallback = false) { return integer(name, fallback ? 1 : 0) != 0; }
  /// An integer serves too.
  double real(std::string_view name, std::optional<double> fallback = {});
  std::string text(std::string_view name);
  /// Empty if it is missing.
  std::vector<std::string> texts(std::string_view name);
  /// One of `options`, of which the first is the default.
  std::string_view choice(std::string_view name, std::initializer_list<std::string_view> options);
  Integers integers(std::string_view name, const std::optional<Integers>& fallback = {});
  std::vector<float> reals(std::string_view name);
  TensorProto tensor(std::string_view name);
  DType dtype(std::string_view name, std::optional<DType> fallback = {});
  /// An axis of a tensor of `rank`, counted from the front.
  int axis(std::string_view name, int rank, std::optional<std::int64_t> fallback = {});
  /// The rank that the subgraph declares for its input `index`, or for the items of that sequence, if any.
  std::optional<int> subgraph_input_rank(std::string_view name, int index);
  /// The element type that it declares for its output `index`, if any.
  std::optional<DType> subgraph_output_type(std::string_view name, int index);
  /// Lowers the subgraph in place, and returns its outputs.
  Values inline_subgraph(std::string_view name, const Values& inputs = {});
  /// The same, for values of any kind.
  OnnxValues inline_any_subgraph(std::string_view name, const OnnxValues& inputs = {});

  // A vendor's operator is mostly made of standard ones, which these lower at the newest opset.

  /// The outputs of the operator `op_type` with only the attributes `settings`.
  Values call(Builder& b, std::string_view op_type, const Values& inputs, const Settings& settings = {});
  /// The same, but it reads this node's attributes too, where `settings` has none of that name.
  Values delegate(Builder& b, std::string_view op_type, const Values& inputs, const Settings& settings = {});

  /// Fails if the lowering left an input or attribute unread.
  void require_all_read() const;

  static constexpr int kAnyRank = 1 << 20;

 private:
  Values lower_as(Builder& b, std::string_view op_type, const Values& inputs, const Settings& settings, bool inherits);
  const AttributeProto* find(std::string_view name);
  template <class T>
  T get(std::string_view name, std::string_view kind, const std::optional<T>& fallback = {});

  const NodeProto& proto_;
  int opset_;
  bool regular_shapes_;
  OnnxValues inputs_;
  std::vector<bool> input_was_read_;
  std::vector<Attribute> attributes_;
  GraphImporter import_subgraph_;
};

/// `axis`, which may count from the end, counted from the front.
int resolve_axis(std::int64_t axis, int rank);
/// The same for each of `axes`, which must differ.
Axes resolve_axes(const Integers& axes, int rank);

}  // namespace steppe::onnx
