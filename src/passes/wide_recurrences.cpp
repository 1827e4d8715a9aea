// An LSTM or GRU whose step is work for a whole chip becomes a loop.
#include "passes/rewriter.h"

namespace steppe {
namespace {

/// The widest layer that a few blocks, or one thread of the CPU, take through all its steps.
constexpr std::int64_t kWidestRecurrence = 512;
/// Each block of a RecurrenceStep reads the hidden states of all its sequences. For more of them than this, a matrix
/// kernel's tiles read less.
constexpr std::int64_t kMaxSteppedBatch = 64;

class WideRecurrence {
 public:
  WideRecurrence(Rewriter& r, Value old) : r_(r), b_(r.builder()), layer_(*old->as<prim::Recurrence>()) {
    for (const Value input : old->inputs) operands_.push_back(r[input]);
    steps_ = operands_[kProjected].dim(0);
    batch_ = operands_[kProjected].dim(1);
    directions_ = static_cast<int>(operands_[kWeight].dim(0).offset());
    width_ = operands_[kWeight].dim(1);
  }

  Value lower() {
    const bool may_step = r_.target().is_gpu() && !batch_.has(Origin::kCount);
    const Value is_stepped = b_.known(DType::kBool, {}, {may_step ? less_equal(batch_, kMaxSteppedBatch) : 0});
    return b_.branch(is_stepped, [&](bool taken) { return Values{join(taken ? by_step_kernel() : by_products())}; })[0];
  }

 private:
  using enum prim::Recurrence::Operand;

  struct Results {
    /// For each direction, the hidden states [steps, batch, width] in the order in which they were found.
    Values sequences;
    Value last;  ///< [states, batch, directions, width].
  };

  bool runs_backwards(int direction) const { return layer_.is_reversed || direction == 1; }
  Value pick(Value x, int axis, const Expr& index) const { return b_.squeeze(b_.slice(x, axis, index, 1), {axis}); }
  Value initial() const { return b_.reshape(operands_[kInitial], {states_, batch_, directions_, width_}); }
  Value lengths() const { return b_.reshape(operands_[kLengths], {batch_, 1}); }
  /// The weight or the bias as [directions, lines, width, gates].
  Value by_unit(Value x, const Dim& lines) const {
    return b_.slice(b_.reshape(x, {directions_, lines, width_, 4}), 3, 0, gates_);
  }

  Value join(const Results& results) const {
    Values parts;
    for (int i = 0; i < directions_; ++i) {
      const Value found = results.sequences[i];
      parts.push_back(runs_backwards(i) ? b_.slice(found, 0, steps_ - 1, steps_, -1) : found);
    }
    const Value is_inside = b_.less(b_.iota(steps_, 0, 3), lengths());
    return b_.concat({b_.select(is_inside, b_.concat(parts, 2), b_.scalar(DType::kFloat32, 0)),
                      b_.reshape(results.last, {states_, batch_, width_ * directions_})},
                     0);
  }

  // The weight is [directions, blocks of units, chunks of the hidden state, gates, units, chunk]. The states are [1,
  // states, directions, chunks, batch, chunk], so that neighbouring threads read whole lines of both.
  Results by_step_kernel() const {
    using Step = prim::RecurrenceStep;
    const Dim padded = round_up(width_, Step::kWidthMultiple);
    const Dim chunks = floor_div(padded, Step::kChunk);
    const Value zero = b_.scalar(DType::kFloat32, 0);
    Value weight =
        plain_pad(by_unit(operands_[kWeight], width_), Shape(4), {0, padded - width_, padded - width_, 0}, zero);
    if (r_.precision() != Precision::kFp32) weight = b_.map(MapOp::kRoundTf32, {weight});
    weight = plain_reshape(weight,
                           {directions_, chunks, Step::kChunk, floor_div(padded, Step::kUnits), Step::kUnits, gates_});
    weight = b_.transpose(weight, {0, 3, 1, 5, 4, 2});
    Values operands = operands_;
    operands[kWeight] = b_.add(prim::Stored{}, {weight}, weight.dtype(), weight.shape());

    const Value wide = plain_pad(initial(), Shape(4), {0, 0, 0, padded - width_}, zero);
    const Value first =
        b_.transpose(plain_reshape(wide, {1, states_, batch_, directions_, chunks, Step::kChunk}), {0, 1, 3, 4, 2, 5});
    Shape history = first.shape();
    history[0] = 0;
    // A scan output would be flat, and take a copy in each step.
    const Values ends =
        b_.loop(steps_, {}, {first, b_.known(DType::kFloat32, history, {0})}, [&](Value step, const Values& carried) {
          operands[kInitial] = carried[0];
          const Value next = b_.add(Step{layer_, step->elements[0]}, operands, DType::kFloat32, first.shape());
          return Builder::Iteration{{}, {next, b_.concat({carried[1], next}, 0)}};
        });
    history[0] = steps_;

    const auto unpacked = [&](Value x) {
      const Shape shape{x.dim(0), states_, batch_, directions_, padded};
      return b_.slice(plain_reshape(b_.transpose(x, {0, 1, 4, 2, 3, 5}), shape), 4, 0, width_);
    };
    Results results{.last = pick(unpacked(ends[0]), 0, 0)};
    const Value hidden = pick(unpacked(b_.relabel(ends[1], history)), 1, 0);
    for (int i = 0; i < directions_; ++i) results.sequences.push_back(pick(hidden, 2, i));
    return results;
  }

  /// As `math::next_state`, with the gates side by side.
  Values next_states(Value input, Value recalled, const Values& states) const {
    const auto gate = [&](Value x, int which) { return b_.slice(x, 1, width_ * which, width_); };
    const auto sum = [&](MapOp op, int which) { return b_.map(op, {gate(input, which) + gate(recalled, which)}); };
    const Value first = sum(MapOp::kSigmoid, 0);
    const Value second = sum(MapOp::kSigmoid, 1);
    if (!layer_.is_lstm)
      return {(1 - first) * b_.map(MapOp::kTanh, {gate(input, 2) + second * gate(recalled, 2)}) + first * states[0]};
    const Value memory = sum(MapOp::kSigmoid, 2) * states[1] + first * sum(MapOp::kTanh, 3);
    return {second * b_.map(MapOp::kTanh, {memory}), memory};
  }

  Results by_products() const {
    const Dim columns = width_ * gates_;
    const auto by_gate = [&](Value x, const Dim& lines) {
      return b_.stored(b_.reshape(b_.transpose(by_unit(x, lines), {0, 1, 3, 2}), {directions_, lines, columns}));
    };
    const Value weights = by_gate(operands_[kWeight], width_);
    const Value biases = by_gate(operands_[kBias], 1);
    Values starts;
    for (int i = 0; i < directions_ * states_; ++i)
      starts.push_back(pick(pick(initial(), 2, i / states_), 0, i % states_));
    const Values ends = b_.loop(steps_, {}, starts, [&](Value step, const Values& carried) {
      Builder::Iteration next;
      for (int i = 0; i < directions_; ++i) {
        const Expr time = runs_backwards(i) ? steps_ - 1 - step->elements[0] : step->elements[0];
        const auto own = carried.begin() + std::ssize(next.carried);
        const Values after =
            next_states(b_.slice(pick(operands_[kProjected], 0, time), 1, columns * i, columns),
                        b_.matmul(own[0], pick(weights, 0, i)) + pick(biases, 0, i), {own, own + states_});
        for (int state = 0; state < states_; ++state)
          next.carried.push_back(b_.select(b_.less(b_.scalar(time), lengths()), after[state], own[state]));
        next.stacked.push_back(next.carried.end()[-states_]);
      }
      return next;
    });
    Results results;
    Values last;
    for (int i = 0; i < directions_; ++i) {
      results.sequences.push_back(b_.relabel(ends[starts.size() + i], {steps_, batch_, width_}));
      Values own;
      for (int state = 0; state < states_; ++state) own.push_back(b_.unsqueeze(ends[i * states_ + state], {0, 2}));
      last.push_back(b_.concat(own, 0));
    }
    results.last = b_.concat(last, 2);
    return results;
  }

  Rewriter& r_;
  Builder& b_;
  prim::Recurrence layer_;
  int states_ = layer_.is_lstm ? 2 : 1;
  int gates_ = layer_.is_lstm ? 4 : 3;
  Values operands_;
  Dim steps_;
  Dim batch_;
  int directions_ = 1;
  Dim width_;
};

}  // namespace

std::unique_ptr<Graph> step_wide_recurrences(const Graph& graph, const Target& target) {
  Rewriter rewriter(graph, target);
  return rewriter.apply([&](Value value) {
    const bool is_wide =
        value->is<prim::Recurrence>() && value->inputs[prim::Recurrence::kWeight].dim(1).offset() > kWidestRecurrence;
    return is_wide ? WideRecurrence(rewriter, value).lower() : Value();
  });
}

}  // namespace steppe
