#include "plan/walk.h"

#include <string>

#include "base/dtype.h"
#include "base/fail.h"
#include "ir/builder.h"
#include "plan/buffer_keeper.h"
#include "plan/half_overflow.h"
#include "plan/named_range.h"
#include "steppe/interrupt.h"

namespace steppe {
namespace {

/// `Conv "stem": `, or nothing for what no ONNX node accounts for.
std::string blame(const Plan& plan, int source) {
  return source < 0 ? "" : describe(plan.graph->sources[source]) + ": ";
}

/// A power of two.
constexpr std::size_t kGpuStepsBetweenPolls = 32;

class Walker {
 public:
  Walker(const Plan& plan, const std::vector<Step>& steps, Frame& frame, Machine& machine)
      : plan_(plan), steps_(steps), frame_(frame), machine_(machine), buffers_(plan, frame, machine) {}

  /// From now on, a step that needs what a kernel computes ends the walk.
  void go_without_data() {
    is_dry_ = true;
    // The step in hand finishes with counts of 0, which any run may find, and its outcome is dropped.
    frame_.values.fetch_counts_with([this, zeros = std::vector<std::int64_t>(plan_.graph->symbol_count)] {
      needs_data_ = true;
      return zeros.data();
    });
  }
  bool needs_data() const { return needs_data_; }

  std::optional<Replan> run() {
    frame_.values.forget_counts();
    forget_scoped_symbols();
    // Reading the clock takes as long as a GPU's step. A CPU's step runs a kernel.
    const std::size_t poll_mask = plan_.target.is_gpu() ? kGpuStepsBetweenPolls - 1 : 0;
    std::size_t steps_taken = 0;
    for (std::size_t at = 0; at < steps_.size(); at = next_) {
      next_ = at + 1;
      if ((++steps_taken & poll_mask) == 0) InterruptCheck::poll();
      const Step& step = steps_[at];
      if (waits_for_earlier_steps(step)) buffers_.collect();
      for (const int buffer : step.allocates) {
        if (!buffers_.allocate(buffer)) replan_ = Replan{Replan::Reason::kWideIndices};
        if (has_stopped()) return outcome();
      }
      std::visit([this](const auto& action) { act(action); }, step.action);
      if (has_stopped()) return outcome();
      // Steps that are skipped still end their buffers' lives, and a loop's last one does so only on the way out.
      for (std::size_t passed = at; passed < next_; ++passed) {
        for (const int buffer : steps_[passed].releases) buffers_.release(buffer);
      }
    }
    return std::nullopt;
  }

 private:
  bool has_stopped() const { return needs_data_ || replan_.has_value(); }
  std::optional<Replan> outcome() const { return needs_data_ ? std::nullopt : replan_; }

  /// What a scope that does not run would have set must not depend on the run before.
  void forget_scoped_symbols() {
    const auto forget = [&](const std::vector<int>& symbols) {
      for (const int symbol : symbols) frame_.values.set_symbol(symbol, 0);
    };
    for (const Step& step : steps_) {
      const auto* readback = std::get_if<step::Readback>(&step.action);
      if (readback != nullptr && readback->node->scope >= 0) forget(readback->symbols);
      if (const auto* turn = std::get_if<step::Turn>(&step.action)) forget(turn->symbols);
    }
  }

  /// The first launch of a loop's body may run beside the iteration before it, but not beside what precedes the loop.
  bool is_independent(const step::Launch& launch) const { return launch.independent && !is_entering_loop_; }

  bool waits_for_earlier_steps(const Step& step) const {
    if (const auto* launch = std::get_if<step::Launch>(&step.action)) return !is_independent(*launch);
    return std::holds_alternative<step::Upload>(step.action) || std::holds_alternative<step::Readback>(step.action);
  }

  void act(const step::Launch& launch) {
    const Kernel& kernel = plan_.kernels[launch.kernel];
    const int count = kernel.copies ? -1 : kernel.head->defined_count();
    // The CPU's kernel gives its count at once. A GPU's is on its way after the last phase.
    if (count >= 0 && !plan_.target.is_gpu()) frame_.values.await_count(count);
    const NamedRange range(plan_, kernel);
    if (!machine_.can_index(launch.kernel)) replan_ = Replan{Replan::Reason::kWideIndices};
    if (has_stopped()) return;
    machine_.launch({launch.kernel, is_independent(launch), launch.phase});
    is_entering_loop_ = false;
    if (count >= 0 && plan_.target.is_gpu() && launch.phase + 1 == kernel.phases) frame_.values.await_count(count);
  }

  void act(const step::Upload& upload) { machine_.upload(upload.tensor, frame_.addresses[upload.buffer]); }

  void act(const step::Readback& readback) {
    if (is_dry_) {
      needs_data_ = true;
      return;
    }
    const DType dtype = plan_.buffers[readback.buffer].dtype;
    const std::vector<std::byte>& elements = buffers_.mirror(readback.buffer);
    for (std::size_t i = 0; i < readback.symbols.size(); ++i) {
      const std::size_t place = readback.places.empty() ? i : frame_.values[readback.places[i]];
      expect(place < elements.size() / size_of(dtype), "a readback lies inside its tensor");
      frame_.values.set_symbol(readback.symbols[i],
                               read_element(elements.data(), dtype, static_cast<std::int64_t>(place)));
    }
  }

  void act(const step::If& branch) {
    const bool is_settled = frame_.values.is_settled(branch.condition);
    takes_both_.push_back(!is_settled && machine_.takes_both_branches(branch));
    if (takes_both_.back()) return;
    if ((is_settled ? frame_.values.most(branch.condition) : frame_.values.peek(branch.condition)) == 0)
      next_ = branch.otherwise + 1;
  }

  void act(const step::Else& otherwise) {
    if (takes_both_.back()) machine_.end_branch();
    if (!takes_both_.back()) next_ = otherwise.end;
  }

  void act(const step::EndIf& /*end*/) {
    if (takes_both_.back()) machine_.end_branch();
    takes_both_.pop_back();
  }

  void act(const step::Turn& turn) {
    if (next_ == turn.first + 1) is_entering_loop_ = true;
    next_ = (frame_.values[turn.condition] != 0 ? turn.first : turn.last) + 1;
    turn_values_.clear();
    for (const Slot value : turn.values) turn_values_.push_back(frame_.values[value]);
    for (std::size_t i = 0; i < turn_values_.size(); ++i) frame_.values.set_symbol(turn.symbols[i], turn_values_[i]);
    for (const int count : turn.counts) frame_.values.forget_count(count);
    for (std::size_t i = 0; i < turn.yields.size(); ++i) buffers_.move(turn.yields[i], turn.states[i]);
  }

  void act(const step::Check& check) {
    if (frame_.values.range(check.condition).low > 0 || frame_.values[check.condition] != 0 || needs_data_) return;
    const prim::Check& failed = *check.node->as<prim::Check>();
    if (failed.is_assumption) {
      replan_ = Replan{Replan::Reason::kIrregularShapes};
      return;
    }
    std::vector<std::string> arguments;
    arguments.reserve(check.arguments.size());
    for (const Slot argument : check.arguments) arguments.push_back(std::to_string(frame_.values[argument]));
    if (needs_data_) return;
    fail(failed.condition.has(Origin::kData) || failed.condition.has(Origin::kCount) ? ErrorKind::kRunFailed
                                                                                     : ErrorKind::kInvalidArgument,
         "{}{}{}", blame(plan_, check.node->sources.empty() ? -1 : check.node->sources.front()),
         fill_placeholders(failed.message, arguments), describe_inputs(plan_, frame_));
  }

  void act(const step::Guard& guard) {
    const prim::Guard& pinned = *guard.node->as<prim::Guard>();
    const std::int64_t value = frame_.values[guard.value];
    if (pinned.expected != value) replan_ = Replan{Replan::Reason::kGuardMiss, pinned.ordinal, value};
  }

  const Plan& plan_;
  const std::vector<Step>& steps_;
  Frame& frame_;
  Machine& machine_;
  BufferKeeper buffers_;
  std::size_t next_ = 0;
  /// For each open If.
  std::vector<bool> takes_both_;
  /// A member, so that an iteration allocates nothing.
  std::vector<std::int64_t> turn_values_;
  bool is_entering_loop_ = false;
  std::optional<Replan> replan_;
  bool is_dry_ = false;
  bool needs_data_ = false;
};

}  // namespace

Frame::Frame(const Plan& plan) : values(plan.shapes, plan.graph->symbol_count), addresses(plan.buffers.size()) {}

std::int64_t value_of(const InputSymbol& symbol, const std::vector<Tensor>& inputs) {
  const Tensor& input = inputs[symbol.input];
  if (!symbol.is_element) return input.shape()[symbol.position];
  expect(!input.device().is_cuda(), "an input whose elements the host needs is in host memory");
  return read_element(input.data(), input.dtype(), symbol.position);
}

std::optional<Replan> bind_inputs(const Plan& plan, const std::vector<Tensor>& inputs, Frame& frame) {
  for (const Tensor& input : inputs) {
    if (!is_indexable(plan, static_cast<std::int64_t>(input.bytes()), input.dtype()))
      return Replan{Replan::Reason::kWideIndices};
  }
  for (const InputSymbol& symbol : plan.graph->input_symbols) {
    // The back end has brought to the host each input whose elements the plan reads.
    if (symbol.is_element && inputs[symbol.input].device().is_cuda()) continue;
    const std::int64_t value = value_of(symbol, inputs);
    if (!symbol.is_element && value > Builder::kMaxExtent) {
      fail(ErrorKind::kInvalidArgument, "input {} has extent {} on axis {}, but no extent may pass {}",
           quote(plan.graph->input_names[symbol.input]), value, symbol.position, Builder::kMaxExtent);
    }
    frame.values.set_symbol(symbol.symbol, value);
  }
  return std::nullopt;
}

std::optional<Replan> walk(const Plan& plan, const std::vector<Step>& steps, Frame& frame, Machine& machine) {
  return Walker(plan, steps, frame, machine).run();
}

DryWalk dry_walk(const Plan& plan, Frame& frame, Machine& machine) {
  Walker walker(plan, plan.steps, frame, machine);
  walker.go_without_data();
  const std::optional<Replan> replan = walker.run();
  frame.values.fetch_counts_with(nullptr);
  return {walker.needs_data(), replan};
}

std::string describe_inputs(const Plan& plan, Frame& frame) {
  std::string text;
  for (std::size_t i = 0; i < plan.input_shapes.size(); ++i) {
    text += fmt::format("{} {} {}", i == 0 ? "\n  the model's inputs:" : ",", printable(plan.graph->input_names[i]),
                        describe(plan.graph->inputs[i].dtype(), frame.values.all(plan.input_shapes[i])));
  }
  return text;
}

void raise(const Plan& plan, const Failure& failure, std::int64_t extent) {
  const std::string node = blame(plan, failure.source);
  if (failure.kind == Failure::Kind::kHalfOverflow) {
    throw HalfOverflow(
        node +
            "a value overflowed float16, whose largest is 65504. Keep this node in float32 (--keep-fp32, or the option "
            "keep_fp32), or run the model with precision auto, tf32 or fp32.",
        failure.source >= 0 ? std::optional(plan.graph->sources[failure.source]) : std::nullopt);
  }
  if (extent == 0) fail(ErrorKind::kRunFailed, "{}an index is out of range: the axis has extent 0", node);
  fail(ErrorKind::kRunFailed, "{}an index is out of range: the axis has extent {}, so indices must lie in [{}, {}]",
       node, extent, -extent, extent - 1);
}

}  // namespace steppe
