// The builder's core: adding nodes, leaves, and what the host knows.
#include "ir/builder.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "base/fail.h"
#include "ir/fold.h"
#include "steppe/interrupt.h"

namespace steppe {
namespace {

constexpr std::int64_t kMaxReadbackElements = 1 << 16;
constexpr int kMaxFoldDepth = 200;

/// Takes in all that tells two nodes apart, and notes whether any of it is symbolic.
class Fingerprint {
 public:
  Digest digest;
  bool is_static = true;
  std::vector<Expr> counted;

  template <class... Parts>
  void take(const Parts&... parts) {
    (one(parts), ...);
  }

  void operator()(const prim::Input& input) { take(input.index); }
  void operator()(const prim::Constant& constant) { take(reinterpret_cast<std::uintptr_t>(constant.tensor.data())); }
  void operator()(const prim::Iota& iota) { take(iota.axis); }
  void operator()(const prim::Map& map) { take(static_cast<int>(map.op)); }
  void operator()(const prim::View& view) {
    for (const auto& axis : view.axes) take(axis.source, axis.step);
    take(view.starts, view.permutes);
  }
  void operator()(const prim::Pad& pad) { take(pad.before, pad.after); }
  void operator()(const prim::Concat& concat) { take(concat.axis); }
  void operator()(const prim::Gather& gather) {
    for (const bool checked : gather.checked) take(checked);
  }
  void operator()(const prim::Reduce& reduce) { take(static_cast<int>(reduce.op), reduce.axes, reduce.windowed); }
  void operator()(const prim::Conv& conv) { take(conv.window, conv.groups); }
  void operator()(const prim::PackedConv& conv) { take(conv.window, conv.groups, conv.gives_codes); }
  void operator()(const prim::MatMul& product) { take(product.is_convolution, product.computes_a); }
  void operator()(const prim::PackedMatMul& product) { take(product.is_convolution, product.gives_codes); }
  void operator()(const prim::QuantizedMatMul& product) {
    take(product.bits, product.block, product.zero_point.value_or(0), product.has_integer_zero_points);
  }
  void operator()(const prim::Depthwise& layer) {
    take(layer.window, layer.conv.value_or(prim::Window()), layer.takes_max, std::bit_cast<int>(layer.padding),
         layer.pools_in_registers);
  }
  void operator()(const prim::Peak& peak) { take(peak.negates, peak.column); }
  void operator()(const prim::CacheUpdate& update) {
    take(update.axis, update.is_circular, update.cleared_end.value_or(-1));
  }
  void operator()(const prim::Attention& attention) {
    take(std::bit_cast<int>(attention.scale), attention.zeroes_nans, attention.masks_by_query, attention.computes_mask,
         attention.has_bias);
  }
  void operator()(const prim::Check& check) {
    take(check.condition);
    for (const Expr& argument : check.arguments) note(argument);
  }
  void operator()(const prim::Guard& guard) { take(guard.ordinal, guard.value); }
  void operator()(const prim::Readback& readback) { take(readback.places); }
  void operator()(const prim::Scatter& scatter) {
    (*this)(prim::Gather{scatter.checked});
    take(scatter.op ? static_cast<int>(*scatter.op) : -1);
  }
  void operator()(const prim::Sort& sort) { take(sort.descending); }
  void operator()(const prim::Suppress& suppress) { take(suppress.limit); }
  void operator()(const prim::RoiAlign& align) { take(align.samples, align.takes_max); }
  void operator()(const prim::Recurrence& layer) { take(layer.is_lstm, layer.is_reversed); }
  void operator()(const prim::RecurrenceStep& step) { take(step.layer.is_lstm, step.layer.is_reversed, step.step); }
  void operator()(const prim::State& state) { take(state.id); }
  void operator()(const prim::Iterate& loop) { take(loop.states, loop.kept); }
  void operator()(const prim::Moments& moments) { take(moments.groups, std::bit_cast<int>(moments.epsilon)); }
  void operator()(const prim::Scan& scan) { take(static_cast<int>(scan.op), scan.is_exclusive, scan.is_reversed); }
  void operator()(const prim::Fourier& fourier) { take(fourier.is_inverse); }
  void operator()(const prim::If& branch) { take(branch.condition); }
  void operator()(const prim::Loop& loop) { take(loop.condition, loop.values); }
  void operator()(const prim::Repeat& repeat) { take(repeat.condition, repeat.values, repeat.remaining); }
  void operator()(const prim::Carried& carried) { take(carried.index); }
  template <class P>
  void operator()(const P& /*primitive*/) requires std::is_empty_v<P> {}

 private:
  void note(const Expr& expr) {
    if (expr.has(Origin::kCount) && std::find(counted.begin(), counted.end(), expr) == counted.end())
      counted.push_back(expr);
  }
  void one(const Expr& expr) {
    note(expr);
    digest.add(expr.digest());
    is_static = is_static && expr.is_constant();
  }
  void one(const prim::Window& window) {
    take(window.taps, window.strides, window.dilations, window.before, window.after);
  }
  template <class T>
  void one(const std::vector<T>& list) {
    digest.add(list.size());
    for (const T& item : list) one(item);
  }
};

/// What is certain of a message's arguments, for a check that fails before any run.
std::string format_message(const std::string& message, const std::vector<Expr>& arguments) {
  std::vector<std::string> texts;
  texts.reserve(arguments.size());
  for (const Expr& argument : arguments) texts.push_back(to_string(argument));
  return fill_placeholders(message, texts);
}

}  // namespace

Axes axis_range(int first, int end) {
  Axes axes(std::max(end - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

Axes inverse(const Axes& permutation) {
  Axes result(permutation.size());
  for (int i = 0; i < permutation.size(); ++i) result[permutation[i]] = i;
  return result;
}

Builder::Builder(Graph& graph, std::vector<std::int64_t> guards) : graph_(graph), guards_(std::move(guards)) {
  graph.builder = this;
}

Value Builder::add(Primitive primitive, Values inputs, DType dtype, Shape shape, std::vector<Expr> elements) {
  InterruptCheck::poll();
  for (Dim& dim : shape) dim = assume_at_least(dim, 0);
  Node node{std::move(primitive), std::move(inputs), dtype, std::move(shape), std::move(elements), sources_};
  const bool is_control = node.is_marker() || node.is_in(Category::kTransfer);
  const bool needs_run = is_control || node.is_effect() || node.is<prim::Input, prim::State>();
  if (!needs_run && !node.is<prim::Known>()) {
    std::vector<std::vector<Expr>> known_inputs;
    for (const Value input : node.inputs) known_inputs.push_back(input->elements);
    if (product(node.shape) == 0) return known(dtype, node.shape, {0});
    // An Iota stays one, so that a Gather can see it pass an axis through.
    auto folded = node.is<prim::Iota>() ? std::vector<Expr>() : fold_elements(node, known_inputs);
    if (!folded.empty()) return known(dtype, node.shape, std::move(folded));
  }

  Fingerprint print;
  print.take(node.primitive.index(), static_cast<int>(dtype), node.shape, node.elements);
  std::visit(print, node.primitive);
  node.is_constant = print.is_static && !needs_run;
  for (const Value input : node.inputs) {
    print.take(input->id);
    node.is_constant = node.is_constant && input->is_constant;
  }
  if (const auto twin = twins_.find(print.digest); twin != twins_.end()) {
    credit(twin->second);
    return twin->second;
  }
  node.id = static_cast<int>(graph_.nodes.size());
  node.graph = &graph_;
  node.scope = scopes_.empty() ? -1 : scopes_.back().marker;
  node.counted = std::move(print.counted);
  const Value added(&graph_.nodes.emplace_back(std::move(node)));
  if (added->is_marker()) cross_marker(*added);
  if (!is_control) remember_twin(print.digest, added);
  return added;
}

void Builder::remember_twin(const Digest& digest, Value value) {
  twins_[digest] = value;
  twin_log_.push_back(digest);
}

void Builder::credit(Value value) {
  if (value->is<prim::Known, prim::Constant, prim::Iota, prim::Input, prim::Check>()) return;
  std::vector<int>& sources = graph_.nodes[value->id].sources;
  // The index arithmetic that packs a weight is shared by all of its shape, and each of their kernels would list them
  // all.
  constexpr std::size_t kMostForAConstant = 16;
  if (value->is_constant && sources.size() >= kMostForAConstant) return;
  for (const int source : sources_) {
    if (std::find(sources.begin(), sources.end(), source) == sources.end()) sources.push_back(source);
  }
}

Expr Builder::new_symbol(Origin origin, Range range, std::string name) {
  return Expr::symbol(origin, graph_.symbol_count++, range, std::move(name));
}

Dim Builder::input_dimension(int axis, std::string name) {
  graph_.input_symbols.push_back({graph_.symbol_count, static_cast<int>(graph_.inputs.size()), false, axis});
  return new_symbol(Origin::kDimension, {0, kMaxExtent}, std::move(name));
}

Value Builder::input(std::string name, DType dtype, Shape shape) {
  const Value value = add(prim::Input{static_cast<int>(graph_.inputs.size())}, {}, dtype, std::move(shape));
  graph_.inputs.push_back(value);
  graph_.input_names.push_back(std::move(name));
  return value;
}

Value Builder::constant(Tensor tensor) {
  const Shape shape(tensor.shape().begin(), tensor.shape().end());
  const DType dtype = tensor.dtype();
  if (tensor.size() > kMaxKnownElements) return add(prim::Constant{std::move(tensor)}, {}, dtype, shape);
  std::vector<Expr> elements;
  for (std::int64_t i = 0; i < tensor.size(); ++i) elements.emplace_back(read_element(tensor.data(), dtype, i));
  return known(dtype, shape, std::move(elements));
}

Value Builder::known(DType dtype, Shape shape, std::vector<Expr> elements) {
  if (std::adjacent_find(elements.begin(), elements.end(), std::not_equal_to<>()) == elements.end()) elements.resize(1);
  return add(prim::Known{}, {}, dtype, std::move(shape), std::move(elements));
}

Value Builder::scalar(DType dtype, double value) { return known(dtype, {}, {to_bits(value, dtype)}); }
Value Builder::list(const std::vector<Expr>& values) { return known(DType::kInt64, {values.size()}, values); }

Value Builder::iota(const Dim& extent, int axis, int rank) {
  Shape shape(rank, 1);
  shape.at(axis) = extent;
  return extent == 1 ? known(DType::kInt64, shape, {0}) : add(prim::Iota{axis}, {}, DType::kInt64, shape);
}

void Builder::require(const Expr& condition, std::string message, std::vector<Expr> arguments) {
  if (condition == 0) throw Error(ErrorKind::kInvalidModel, format_message(message, arguments));
  if (!condition.is_constant())
    add(prim::Check{condition, std::move(message), std::move(arguments)}, {}, DType::kBool, {});
}

Dim Builder::require_equal(const Dim& a, const Dim& b, std::string message) {
  require(steppe::equal(a, b), std::move(message), {a, b});
  const auto depth = [](const Dim& dim) { return dim.is_constant() ? -1 : dim.node()->depth; };
  return depth(b) < depth(a) ? b : a;
}

std::vector<Expr> Builder::host_elements(Value value, int depth) {
  if (!value->elements.empty()) return value->elements;
  if (const auto found = host_elements_.find(value); found != host_elements_.end()) return found->second;
  const auto size = value.size().constant();
  if (!size || *size > kMaxReadbackElements || depth > kMaxFoldDepth) return {};
  std::vector<Expr> elements;
  if (const auto* constant = value->as<prim::Constant>()) {
    for (std::int64_t i = 0; i < *size; ++i)
      elements.emplace_back(read_element(constant->tensor.data(), value.dtype(), i));
  } else if (*size > kMaxKnownElements) {
    return {};
  } else if (const auto* input = value->as<prim::Input>()) {
    for (int i = 0; i < *size; ++i) {
      graph_.input_symbols.push_back({graph_.symbol_count, input->index, true, i});
      elements.push_back(new_element(value.dtype(), fmt::format("{}[{}]", graph_.input_names[input->index], i)));
    }
  } else {
    std::vector<std::vector<Expr>> inputs;
    for (const Value operand : value->inputs) {
      inputs.push_back(host_elements(operand, depth + 1));
      if (inputs.back().empty()) break;
    }
    elements = fold_elements(*value, inputs);
    if (elements.empty()) elements = pick_from_outside_loop(value);
  }
  return host_elements_[value] = elements;
}

Expr Builder::new_element(DType dtype, std::string name) {
  const bool narrow = !is_float(dtype) && size_of(dtype) < 8;
  return new_symbol(Origin::kData, narrow ? Range{lowest(dtype), highest(dtype)} : Range{}, std::move(name));
}

std::vector<Expr> Builder::elements(Value value, std::string_view purpose) {
  Shape shape;
  for (const Dim& dim : value.shape()) shape.emplace_back(pin(dim, fmt::format("the length of {}", purpose)));
  const std::int64_t size = product(shape).offset();
  if (size < 0 || size > kMaxReadbackElements) {
    fail(ErrorKind::kInvalidModel, "{} has {} elements; at most {} can be used", purpose, size, kMaxReadbackElements);
  }
  if (size == 0) return {};
  std::vector<Expr> elements = host_elements(relabel(value, shape), 0);
  if (elements.empty()) {
    for (std::int64_t i = 0; i < size; ++i) elements.push_back(new_element(value.dtype(), {}));
    add(prim::Readback{fmt::format("the host needs {}", purpose)}, {value}, value.dtype(), shape, elements);
    host_elements_[relabel(value, shape)] = elements;
  }
  elements.resize(size, Expr(elements.front()));
  return elements;
}

std::int64_t Builder::pin(const Expr& value, std::string_view purpose) {
  if (value.is_constant()) return value.offset();
  if (const auto found = pinned_.find(value); found != pinned_.end()) return found->second;
  if (is_provisional_) throw ProvisionalGuard{};
  if (!std::ranges::all_of(scopes_, &Scope::may_pin)) throw UncertainGuard{};
  const std::size_t ordinal = guard_count_++;
  const auto expected = ordinal < guards_.size() ? std::optional(guards_[ordinal]) : std::nullopt;
  add(prim::Guard{value, expected, static_cast<int>(ordinal), std::string(purpose)}, {}, DType::kBool, {});
  if (expected && scopes_.empty()) pinned_[value] = *expected;
  if (expected) return *expected;
  graph_.is_partial = true;
  throw UnknownGuard{};
}

std::vector<std::int64_t> Builder::pin_elements(Value value, std::string_view purpose) {
  std::vector<std::int64_t> values;
  for (const Expr& element : elements(value, purpose)) values.push_back(pin(element, purpose));
  return values;
}

}  // namespace steppe
