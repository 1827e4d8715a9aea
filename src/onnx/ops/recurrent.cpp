// RNN, GRU and LSTM. One product projects every step's input. What depends on the state is then a Recurrence for the
// usual LSTM and GRU, and a loop for any other.
#include <functional>

#include "onnx/ops/common.h"

namespace steppe::onnx {
namespace {

using Activation = std::function<Value(Value)>;

/// Hands out the entries of activation_alpha or activation_beta, to those activations that take one.
class Parameters {
 public:
  Parameters(OnnxNode& node, std::string_view name)
      : values_(node.has(name) ? node.reals(name) : std::vector<float>()) {}
  double next(double fallback) { return taken_ < values_.size() ? values_[taken_++] : fallback; }

 private:
  std::vector<float> values_;
  std::size_t taken_ = 0;
};

Activation activation_named(Builder& b, std::string name, Parameters& alphas, Parameters& betas) {
  for (char& letter : name) letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  const auto rectify = [&b](Value x) { return b.max(x, like(b, x, 0)); };
  const auto above = [&b](Value x, double edge, Value otherwise) {
    return b.select(b.less(like(b, x, edge), x), x, otherwise);
  };
  if (name == "sigmoid") return [&b](Value x) { return unary(b, MapOp::kSigmoid, x); };
  if (name == "tanh") return [&b](Value x) { return unary(b, MapOp::kTanh, x); };
  if (name == "relu") return rectify;
  if (name == "softsign") return [&b](Value x) { return x / (unary(b, MapOp::kAbs, x) + 1); };
  if (name == "softplus") {
    return [&b, rectify](Value x) {
      return rectify(x) + unary(b, MapOp::kLog1p, unary(b, MapOp::kExp, -unary(b, MapOp::kAbs, x)));
    };
  }
  const double alpha = alphas.next(name == "leakyrelu" ? 0.01 : name == "hardsigmoid" ? 0.2 : 1);
  if (name == "leakyrelu") return [=](Value x) { return above(x, 0, x * alpha); };
  if (name == "thresholdedrelu") return [=, &b](Value x) { return above(x, alpha, like(b, x, 0)); };
  if (name == "elu") return [=, &b](Value x) { return above(x, 0, unary(b, MapOp::kExpm1, x) * alpha); };
  const double beta = betas.next(name == "hardsigmoid" ? 0.5 : name == "scaledtanh" ? 1 : 0);
  if (name == "affine") return [=](Value x) { return x * alpha + beta; };
  if (name == "scaledtanh") return [=, &b](Value x) { return unary(b, MapOp::kTanh, x * beta) * alpha; };
  if (name == "hardsigmoid") return [=, &b](Value x) { return b.min(rectify(x * alpha + beta), like(b, x, 1)); };
  unsupported("the activation {} is not supported.", quote(name));
}

/// One direction of a layer. Its tensors have their gates side by side on the last axis.
struct Cell {
  Value gates(Value x, int first, int count = 1) const {
    return b->slice(x, x.rank() - 1, width * first, width * count);
  }
  Value activate(int which, Value x) const {
    return activations[which](limit ? clamp(*b, x, like(*b, x, -*limit), like(*b, x, *limit)) : x);
  }

  Builder* b = nullptr;
  Dim width;
  std::optional<double> limit;
  bool is_reversed = false;
  std::vector<Activation> activations;
  Value projected;  ///< [time, batch, gates], with the input's bias.
  Value weight;     ///< [width, gates].
  Value bias;       ///< [gates], of the product with the state.
  Value peepholes;  ///< Null without them.
};

/// From a step's projected input and the states, the next states. The first is the output.
using Step = std::function<Values(const Cell&, Value, const Values&)>;

struct Kind {
  int gates = 1;
  int states = 1;
  std::vector<std::string> activations;
  Step step;
  /// With its own activations, the step is one of ir/cell_math.h.
  bool is_usual = false;
};

/// Input `index` at exactly `shape`, or zeros if it is left out.
Value shaped_input(Builder& b, OnnxNode& node, int index, const Shape& shape) {
  const DType dtype = node.input(0).dtype();
  if (!node.optional_input(index)) return b.known(arithmetic_type(dtype), shape, {0});
  const int rank = static_cast<int>(shape.size());
  const Value x = node.input(index, rank, rank);
  if (x.dtype() != dtype) invalid("input {} is {}, but must be {}.", index, name_of(x.dtype()), name_of(dtype));
  for (int axis = 0; axis < rank; ++axis) {
    b.require(equal(x.dim(axis), shape[axis]), "input {} has extent {} on axis {}, but needs {}.",
              {index, x.dim(axis), axis, shape[axis]});
  }
  return widened(b, b.relabel(x, shape));
}

Value row(Builder& b, Value x, const Expr& index) { return b.squeeze(b.slice(x, 0, index, 1), {0}); }

/// A node's operands, checked and with time outermost.
struct Layer {
  Value x;  ///< [time, batch, features].
  int directions = 1;
  bool is_reversed = false;
  Dim width;
  Value input_weights;  ///< [directions, gates, features].
  Value state_weights;  ///< [directions, gates, width].
  Value biases;         ///< [directions, 2 * gates].
  Values initial;       ///< Each state, as [directions, batch, width].
  Value lengths;        ///< [batch, 1]; null if every sequence is whole.
};

/// Every step's output as [time, batch, directions, width], and the last states in the form of `Layer::initial`.
struct LayerResults {
  Value sequence;
  Values states;
};

std::vector<Cell> cells_of(Builder& b, OnnxNode& node, const Kind& kind, const Layer& layer) {
  const int count = layer.directions;
  const Dim& width = layer.width;
  const bool has_peepholes = kind.states == 2 && node.optional_input(7);

  const std::vector<std::string> names = node.texts("activations");
  const std::size_t each = kind.activations.size();
  // RNN's default lists two, whatever the direction.
  if (!names.empty() && names.size() != 2 * each) require_length(names.size(), count * each, "activations");
  Parameters alphas(node, "activation_alpha");
  Parameters betas(node, "activation_beta");
  std::vector<Cell> cells;
  for (int index = 0; index < count; ++index) {
    Cell& cell = cells.emplace_back(Cell{&b, width, {}, index == 1 || layer.is_reversed});
    if (node.has("clip")) cell.limit = node.real("clip");
    for (std::size_t which = 0; which < each; ++which) {
      const std::string& name = names.empty() ? kind.activations[which] : names[index * each + which];
      cell.activations.push_back(activation_named(b, name, alphas, betas));
    }
    const Value bias = row(b, layer.biases, index);
    cell.projected = b.stored(b.matmul(layer.x, b.transpose(row(b, layer.input_weights, index), {1, 0})) +
                              cell.gates(bias, 0, kind.gates));
    cell.weight = b.transpose(row(b, layer.state_weights, index), {1, 0});
    cell.bias = cell.gates(bias, kind.gates, kind.gates);
    if (has_peepholes) cell.peepholes = row(b, shaped_input(b, node, 7, {count, width * 3}), index);
  }
  return cells;
}

/// A length beyond the steps fails the run.
Value sequence_lengths(Builder& b, OnnxNode& node, const Dim& steps, const Dim& batch) {
  if (!node.optional_input(4)) return {};
  const Value given = b.cast(require_integer(node.input(4), "sequence_lens"), DType::kInt64);
  const Value lengths = b.max(along(b, given, 0, 2, batch, "sequence_lens"), b.scalar(0));
  return b.stored(b.take(b.iota(steps + 1), 0, lengths, /*checked=*/true));
}

Layer layer_of(Builder& b, OnnxNode& node, const Kind& kind, bool batch_first) {
  const auto swapped = [&](Value x) { return batch_first ? b.move_axis(x, 0, 1) : x; };
  const Value x = swapped(widened(b, node.input(0)));
  const std::string_view direction = node.choice("direction", {"forward", "reverse", "bidirectional"});
  const int count = direction == "bidirectional" ? 2 : 1;
  const Dim width = node.has("hidden_size") ? Dim(node.integer("hidden_size")) : node.input(2, 3, 3).dim(2);
  b.require(both(less(0, width), less_equal(width, Builder::kMaxExtent)),
            "hidden_size is {}, but must be a positive extent.", {width});
  const Dim gates = width * kind.gates;
  node.input(1);
  node.input(2);
  Layer layer{x,
              count,
              direction == "reverse",
              width,
              shaped_input(b, node, 1, {count, gates, x.dim(2)}),
              shaped_input(b, node, 2, {count, gates, width}),
              shaped_input(b, node, 3, {count, gates * 2})};
  layer.lengths = sequence_lengths(b, node, x.dim(0), x.dim(1));
  const Shape state_shape = batch_first ? Shape{x.dim(1), count, width} : Shape{count, x.dim(1), width};
  for (int state = 0; state < kind.states; ++state)
    layer.initial.push_back(swapped(shaped_input(b, node, 5 + state, state_shape)));
  return layer;
}

bool fits_recurrence(OnnxNode& node, const Kind& kind, const Layer& layer) {
  std::vector<std::string> usual;
  for (int i = 0; i < layer.directions; ++i)
    usual.insert(usual.end(), kind.activations.begin(), kind.activations.end());
  const bool is_plain = (!node.has("activations") || node.texts("activations") == usual) && !node.has("clip") &&
                        !node.has("activation_alpha") && !node.has("activation_beta") && !node.optional_input(7);
  return kind.is_usual && is_plain && layer.x.dtype() == DType::kFloat32 && layer.width.is_constant();
}

LayerResults run_as_recurrence(Builder& b, const Kind& kind, const Layer& layer) {
  const Dim& steps = layer.x.dim(0);
  const Dim& batch = layer.x.dim(1);
  const Dim& width = layer.width;
  const int count = layer.directions;
  const Dim gates = width * kind.gates;
  const Value projected =
      b.matmul(layer.x, b.transpose(b.reshape(layer.input_weights, {gates * count, layer.x.dim(2)}), {1, 0})) +
      b.reshape(b.slice(layer.biases, 1, 0, gates), {gates * count});
  const auto by_unit = [&](Value x, const Dim& lines) {
    const Value gates_last = b.transpose(b.reshape(x, {count, kind.gates, width, lines}), {0, 3, 2, 1});
    const Value padded = b.pad(gates_last, {0, 0, 0, 0}, {0, 0, 0, 4 - kind.gates}, like(b, x, 0));
    return b.add(prim::Stored{}, {b.reshape(padded, {count, lines, width * 4})}, x.dtype(), {count, lines, width * 4});
  };
  Values initial;
  for (const Value state : layer.initial)
    initial.push_back(b.reshape(b.move_axis(state, 0, 1), {1, batch, width * count}));
  const Value lengths = layer.lengths ? b.reshape(layer.lengths, {batch}) : b.known(DType::kInt64, {batch}, {steps});
  const Shape shape{steps + kind.states, batch, width * count};
  const Value all = b.reshape(
      b.add(prim::Recurrence{kind.states == 2, layer.is_reversed},
            {projected, by_unit(layer.state_weights, width),
             b.squeeze(by_unit(b.slice(layer.biases, 1, gates, gates), 1), {1}), b.concat(initial, 0), lengths},
            DType::kFloat32, shape),
      {shape[0], batch, count, width});
  LayerResults results{b.slice(all, 0, 0, steps)};
  for (int state = 0; state < kind.states; ++state)
    results.states.push_back(b.move_axis(row(b, all, steps + state), 0, 1));
  return results;
}

LayerResults run_as_loop(Builder& b, OnnxNode& node, const Kind& kind, const Layer& layer) {
  const Dim& steps = layer.x.dim(0);
  const std::vector<Cell> cells = cells_of(b, node, kind, layer);
  const int count = layer.directions;
  const Value lengths = layer.lengths;
  const Value zero = like(b, layer.x, 0);

  // The directions share one loop, which carries the states of the first and then those of the second.
  Values initial;
  for (int i = 0; i < count * kind.states; ++i)
    initial.push_back(row(b, layer.initial[i % kind.states], i / kind.states));
  const Values results = b.loop(steps, {}, initial, [&](Value iteration, const Values& carried) {
    Builder::Iteration next;
    const Expr done = host_integer(b, iteration, "the step");
    for (const Cell& cell : cells) {
      const Expr time = cell.is_reversed ? steps - 1 - done : done;
      const Value is_inside = lengths ? b.less(b.scalar(time), lengths) : b.scalar(DType::kBool, 1);
      const auto first = carried.begin() + std::ssize(next.carried);
      const Values after = kind.step(cell, row(b, cell.projected, time), {first, first + kind.states});
      for (int i = 0; i < kind.states; ++i) next.carried.push_back(b.select(is_inside, after[i], first[i]));
      if (node.wants(0)) next.stacked.push_back(b.select(is_inside, after[0], zero));
    }
    return next;
  });

  LayerResults ends;
  if (node.wants(0)) {
    Values parts;
    for (int i = 0; i < count; ++i) {
      const Value stack = b.relabel(results[initial.size() + i], {steps, layer.x.dim(1), layer.width});
      parts.push_back(b.unsqueeze(cells[i].is_reversed ? reversed(b, stack, 0) : stack, {2}));
    }
    ends.sequence = b.concat(parts, 2);
  }
  for (int state = 0; state < kind.states; ++state) {
    Values parts;
    for (int i = 0; i < count; ++i) parts.push_back(b.unsqueeze(results[i * kind.states + state], {0}));
    ends.states.push_back(b.concat(parts, 0));
  }
  return ends;
}

Values lower_recurrent(Builder& b, OnnxNode& node, const Kind& kind) {
  node.ignore("output_sequence");
  const bool batch_first = node.flag("layout");
  const DType dtype = require_float(node.input(0, 3, 3)).dtype();
  const Layer layer = layer_of(b, node, kind, batch_first);
  const LayerResults results =
      fits_recurrence(node, kind, layer) ? run_as_recurrence(b, kind, layer) : run_as_loop(b, node, kind, layer);
  Values outputs(1);
  // Models nearly always go on to put the directions beside the features, which then moves nothing.
  if (node.wants(0))
    outputs[0] = b.cast(b.transpose(results.sequence, batch_first ? Axes{1, 0, 2, 3} : Axes{0, 2, 1, 3}), dtype);
  for (Value last : results.states) {
    // As in ONNX Runtime, a sequence of length 0 ends in zeros.
    if (layer.lengths) last = b.select(b.less(b.scalar(0), layer.lengths), last, like(b, last, 0));
    outputs.push_back(b.cast(batch_first ? b.move_axis(last, 0, 1) : last, dtype));
  }
  return outputs;
}

Values lower_rnn(Builder& b, OnnxNode& node) {
  const auto step = [&](const Cell& cell, Value x, const Values& states) {
    return Values{cell.activate(0, b.matmul(states[0], cell.weight) + cell.bias + x)};
  };
  return lower_recurrent(b, node, {1, 1, {"Tanh"}, step});
}

// The gates are update, reset and hidden.
Values lower_gru(Builder& b, OnnxNode& node) {
  const bool resets_last = node.flag("linear_before_reset");
  const auto step = [&](const Cell& cell, Value x, const Values& states) {
    const auto product = [&](Value state, int first, int count) {
      return b.matmul(state, cell.gates(cell.weight, first, count)) + cell.gates(cell.bias, first, count);
    };
    const Value hidden = states[0];
    const Value recurrent = product(hidden, 0, resets_last ? 3 : 2);
    const Value update = cell.activate(0, cell.gates(x, 0) + cell.gates(recurrent, 0));
    const Value reset = cell.activate(0, cell.gates(x, 1) + cell.gates(recurrent, 1));
    const Value recalled = resets_last ? reset * cell.gates(recurrent, 2) : product(reset * hidden, 2, 1);
    return Values{(1 - update) * cell.activate(1, cell.gates(x, 2) + recalled) + update * hidden};
  };
  return lower_recurrent(b, node, {3, 1, {"Sigmoid", "Tanh"}, step, resets_last});
}

// The gates are input, output, forget and cell; the first three have peepholes.
Values lower_lstm(Builder& b, OnnxNode& node) {
  const bool is_coupled = node.flag("input_forget");
  const auto step = [&](const Cell& cell, Value x, const Values& states) {
    const Value sums = b.matmul(states[0], cell.weight) + cell.bias + x;
    const auto gate = [&](int which, Value memory) {
      const Value own = cell.gates(sums, which);
      return cell.activate(0, cell.peepholes ? own + cell.gates(cell.peepholes, which) * memory : own);
    };
    const Value admitted = gate(0, states[1]);
    const Value kept = is_coupled ? 1 - admitted : gate(2, states[1]);
    const Value memory = kept * states[1] + admitted * cell.activate(1, cell.gates(sums, 3));
    return Values{gate(1, memory) * cell.activations[2](memory), memory};
  };
  return lower_recurrent(b, node, {4, 2, {"Sigmoid", "Tanh", "Tanh"}, step, !is_coupled});
}

}  // namespace

Operators recurrent_operators() { return {{"GRU", 1, lower_gru}, {"LSTM", 1, lower_lstm}, {"RNN", 1, lower_rnn}}; }

}  // namespace steppe::onnx
