// Loop fission. What the carried states do not depend on becomes work on all iterations at once, before or after a
// `prim::Iterate` that takes the states through them. A loop stays as it is unless all of it can be treated so.
#include <algorithm>
#include <numeric>
#include <set>
#include <unordered_set>
#include <utility>

#include "ir/state_layout.h"
#include "passes/loops/batching.h"
#include "passes/loops/loops.h"

namespace steppe {
namespace {

/// Keeps a step within what the planner fuses into one kernel.
constexpr std::size_t kMaxBodyNodes = 400;
/// What may be stored for each iteration: this many times a row that the loop reads or writes, or a few elements.
constexpr std::int64_t kMaxGrowth = 8;
constexpr std::int64_t kFewElements = 256;

/// The value of all elements of an index, if the host knows it. Exporters join the indices of all axes into one tensor.
std::optional<Expr> uniform_index(Value index) {
  if (index->is<prim::Known>()) return index->elements.size() == 1 ? std::optional(index->elements[0]) : std::nullopt;
  if (!index->is<prim::View, prim::Reshape>()) return std::nullopt;
  const Value x = index->inputs[0];
  const auto* view = index->as<prim::View>();
  const auto* concat = x->as<prim::Concat>();
  if (view == nullptr || concat == nullptr) return uniform_index(x);
  for (int axis = 0; axis < index.rank(); ++axis) {
    if (view->axes[axis].source == concat->axis && index.dim(axis) != 1) return std::nullopt;
  }
  Expr start;
  for (const Value part : x->inputs) {
    if (start == view->starts[concat->axis] && part.dim(concat->axis) == 1) return uniform_index(part);
    start = start + part.dim(concat->axis);
  }
  return std::nullopt;
}

class LoopSplitter {
 public:
  LoopSplitter(Rewriter& r, const CountedLoop& loop)
      : r_(r), b_(r.builder()), loop_(loop), iterations_(loop.symbols()[0], loop.trips(), loop.enters()) {
    for (const Expr& symbol : std::span(loop.symbols()).subspan(1)) growing_.define(symbol, symbol);
  }

  /// Tries first to store no more than the loop's outputs, and then to keep less in registers.
  bool split() {
    for (const bool stores_more : {false, true}) {
      try {
        attempt(stores_more);
        loop_.add_checks(checks_);
        loop_.replace(carries_, final_values_);
        return true;
      } catch (const NotBatchable&) {  // NOLINT(bugprone-empty-catch)
      }
    }
    return false;
  }

 private:
  using Tensor = Batcher::Tensor;
  using Carry = CountedLoop::Carry;
  /// When a node is computed.
  enum class Stage : std::uint8_t { kOnce, kBefore, kInRegisters, kAfter };

  template <class Exprs>
  Exprs settled(const Exprs& exprs) {
    return iterations_.settle()(r_.definitions()(exprs));
  }
  Tensor tensor_of(Value old) const { return tensors_.contains(old) ? tensors_.at(old) : Tensor{r_[old]}; }
  Stage stage_of(Value old) const { return stages_.contains(old) ? stages_.at(old) : Stage::kOnce; }

  void attempt(bool stores_more) {
    tensors_ = {};
    stages_ = {};
    states_of_ = {};
    carries_ = loop_.carries();
    survey_body();
    find_final_values();
    require_batchable(iterations_.are_checked_against_extent() || loop_.has_bounded_trips());
    for (const Carry& carry : carries_) {
      if (carry.kind == Carry::Kind::kAssigned) require_own_places(carry.next);
    }
    choose_stages(stores_more);
    for (const Value old : body_) {
      if (stage_of(old) != Stage::kAfter) rebuild(old);
    }
    iterate();
    for (const Value old : body_) {
      if (stage_of(old) == Stage::kAfter) rebuild(old);
    }
    for (Carry& carry : carries_) {
      if (carry.after && carry.kind != Carry::Kind::kState) carry.last = collect(carry);
    }
  }

  /// Each iteration must have a place of its own along some index. Those that are negative count from the end, so an
  /// index of unknown sign is assumed to be none of them.
  void require_own_places(Value scatter) {
    for (const Value index : std::span(scatter->inputs).subspan(1, scatter.rank())) {
      const auto given = uniform_index(index);
      const Expr place = settled(given.value_or(0));
      const auto line = iterations_.line_of(place);
      if (!line || line->slope.constant().value_or(0) == 0) continue;
      if (iterations_.is_never_negative(place) || iterations_.is_never_negative(-1 - place)) return;
      require_batchable(r_.target().may_assume);
      const prim::Check assumption{
          .condition = less(-1, place), .message = "an index is negative", .is_assumption = true};
      checks_.emplace_back(scatter, iterations_.hoist(assumption));
      return;
    }
    throw NotBatchable{};
  }

  /// Lists the nodes to rebuild, hoists the checks, and finds which nodes depend on the iteration and on the states.
  void survey_body() {
    body_.clear();
    checks_.clear();
    rows_read_.clear();
    rows_written_.clear();
    std::unordered_set<Value> collectors;
    for (int i = 0; i < carries_.size(); ++i) {
      const Carry& carry = carries_[i];
      if (carry.kind == Carry::Kind::kAppended || carry.kind == Carry::Kind::kAssigned) {
        collectors.insert(carry.next);
        rows_written_.push_back(settled(carry.next->inputs.back().size()));
      } else if (carry.current && carry.kind == Carry::Kind::kUnchanged) {
        tensors_[carry.current] = {carry.initial};
      } else if (carry.kind == Carry::Kind::kState) {
        require_batchable(settled(carry.next.shape()) == carry.initial.shape() && carry.initial.size() != 0);
        if (!carry.current) continue;
        tensors_[carry.current] = {state_for(i), true};
        stages_[carry.current] = Stage::kInRegisters;
        states_of_[carry.current] = {i};
      }
    }
    // A loop that never runs must not fail, nor read what a check would have refused.
    const bool may_not_run = iterations_.count().range().low < 1;
    bool follows_check = false;
    for (const Value old : loop_.body()) {
      if (old->is_in(Category::kTransfer) || collectors.contains(old) || (r_.users(old).empty() && !old->is_effect()))
        continue;
      require_batchable(old->counted.empty() && old->defined_count() < 0 &&
                        (!old->is_effect() || old->is<prim::Check>()));
      Node node = settled_node(old);
      bool varies = false;
      const auto note = [&](const Expr& expr) {
        require_batchable(!growing_.affects(expr));
        varies = varies || iterations_.varies(expr);
      };
      std::ranges::for_each(node.shape, note);
      require_batchable(!varies);
      std::ranges::for_each(node.elements, note);
      for_each_expr(node.primitive, note);
      if (const auto* check = node.as<prim::Check>()) {
        follows_check = follows_check || (check->condition != 1 && !iterations_.varies(check->condition));
        checks_.emplace_back(old, iterations_.hoist(*check));
        continue;
      }
      if (varies && node.is<prim::View>()) note_row_read(*node.as<prim::View>(), settled(old->inputs[0].shape()));
      const bool may_fail =
          node.is<prim::Gather, prim::Scatter>() || (follows_check && !old->is_constant && !old->inputs.empty());
      Stage stage = varies || (may_not_run && may_fail) ? Stage::kBefore : Stage::kOnce;
      for (const Value input : old->inputs) {
        stage = std::max(stage, stage_of(input));
        if (states_of_.contains(input)) states_of_[old].merge(std::set(states_of_.at(input)));
      }
      stages_[old] = stage;
      body_.push_back(old);
    }
    require_batchable(body_.size() <= kMaxBodyNodes);
  }

  Node settled_node(Value old) {
    return {settled(old->primitive), {}, old.dtype(), settled(old.shape()), settled(old->elements)};
  }

  Value state_for(int index) {
    const Value initial = carries_[index].initial;
    b_.set_sources(loop_.opening()->sources);
    return b_.add(prim::State{loop_.opening()->inputs[index]->id}, {initial}, initial.dtype(),
                  batcher_.batched(initial.shape()));
  }

  void note_row_read(const prim::View& view, Shape table) {
    for (std::size_t axis = 0; axis < table.size(); ++axis) {
      if (!iterations_.varies(view.starts[axis])) continue;
      const auto line = iterations_.line_of(view.starts[axis]);
      table[axis] = line ? max(line->slope, -line->slope) : 0;
    }
    rows_read_.push_back(product(table));
  }

  /// Each extent that the loop hands on either grows evenly or is the same after every iteration.
  void find_final_values() {
    const Expr& count = iterations_.count();
    final_values_ = {count};
    for (std::size_t i = 1; i < loop_.symbols().size(); ++i) {
      const Expr first = loop_.first_value(i);
      const Expr next = iterations_.settle()(loop_.next_value(i));
      const bool grows = growing_.affects(next);
      const Expr fixed = grows ? next - loop_.symbols()[i] : next;
      require_batchable(!growing_.affects(fixed) && !iterations_.varies(fixed));
      final_values_.push_back(grows ? first + count * fixed : select(less(0, count), fixed, first));
    }
  }

  bool is_within(Value old, const Shape& rows, std::int64_t times) {
    const Dim size = settled(old.size());
    return std::ranges::any_of(rows, [&](const Dim& row) { return less_equal(size, row * times) == 1; });
  }

  /// Whether memory stays linear in the loop's inputs and outputs with this node stored for every iteration.
  bool may_store(Value old) {
    return is_within(old, {kFewElements}, 1) || is_within(old, rows_read_, kMaxGrowth) ||
           is_within(old, rows_written_, kMaxGrowth);
  }

  /// What the next states need stays in registers. The rest leaves them as soon as it is small enough, unless it is
  /// pointwise.
  void choose_stages(bool stores_more) {
    std::unordered_set<Value> recurs;
    for (const Carry& carry : carries_) {
      if (carry.kind == Carry::Kind::kState) recurs.insert(carry.next);
    }
    for (auto old = body_.rbegin(); old != body_.rend(); ++old) {
      if (recurs.contains(*old)) recurs.insert((*old)->inputs.begin(), (*old)->inputs.end());
    }
    for (const Value old : body_) {
      if (stage_of(old) != Stage::kInRegisters || recurs.contains(old)) continue;
      const auto is_after = [&](Value input) { return stage_of(input) == Stage::kAfter; };
      const auto is_small = [&](Value input) {
        return stage_of(input) != Stage::kInRegisters ||
               (stores_more ? may_store(input) : is_within(input, rows_written_, 1));
      };
      if (std::ranges::any_of(old->inputs, is_after) ||
          (!old->is<prim::Map>() && std::ranges::all_of(old->inputs, is_small)))
        stages_[old] = Stage::kAfter;
    }
    // The planner never stores a view, nor an outer product that only an Iterate reads.
    for (const Value old : body_) {
      if (stage_of(old) == Stage::kOnce || stage_of(old) == Stage::kInRegisters) continue;
      const bool is_lazy = old->is<prim::View, prim::Reshape, prim::Known>() ||
                           (old->is<prim::Map>() && stage_of(old) == Stage::kBefore);
      require_batchable(is_lazy || may_store(old));
      for (const Value input : old->inputs) {
        if (stage_of(input) == Stage::kOnce || may_store(input)) continue;
        require_batchable(stage_of(input) != Stage::kInRegisters && is_lazy &&
                          (stage_of(old) == Stage::kBefore || !input->is<prim::Map>()));
      }
    }
  }

  void rebuild(Value old) {
    const Node node = settled_node(old);
    std::vector<Tensor> inputs;
    Values values;
    for (const Value input : old->inputs) values.push_back(inputs.emplace_back(tensor_of(input)).value);
    b_.set_sources(old->sources);
    if (stage_of(old) == Stage::kOnce) {
      tensors_[old] = {b_.add(node.primitive, values, node.dtype, node.shape, node.elements)};
    } else {
      tensors_[old] = {batcher_.batch(node, inputs, stage_of(old) == Stage::kInRegisters), true};
    }
  }

  /// One Iterate's work: states that need each other, and what is wanted of them in one type.
  struct Group {
    DType dtype = DType::kFloat32;
    std::set<int> states;
    Values results;
    std::vector<int> kept;
  };

  void add_to_groups(std::vector<Group>& groups, Group added) const {
    for (std::size_t known = 0; known != added.states.size();) {
      known = added.states.size();
      for (const int state : std::set(added.states)) {
        const auto needed = states_of_.find(carries_[state].next);
        if (needed != states_of_.end()) added.states.merge(std::set(needed->second));
      }
    }
    std::erase_if(groups, [&](const Group& group) {
      const auto is_shared = [&](int state) { return added.states.contains(state); };
      if (group.dtype != added.dtype || std::ranges::none_of(group.states, is_shared)) return false;
      added.states.merge(std::set(group.states));
      added.results.insert(added.results.begin(), group.results.begin(), group.results.end());
      added.kept.insert(added.kept.begin(), group.kept.begin(), group.kept.end());
      return true;
    });
    groups.push_back(std::move(added));
  }

  void iterate() {
    std::vector<Group> groups;
    std::unordered_set<Value> wanted;
    const auto want_inputs_of = [&](Value old) {
      for (const Value input : old->inputs) {
        if (stage_of(input) == Stage::kInRegisters && wanted.insert(input).second)
          add_to_groups(groups, {input.dtype(), states_of_.at(input), {input}});
      }
    };
    for (const Value old : body_) {
      if (stage_of(old) == Stage::kAfter) want_inputs_of(old);
    }
    for (int i = 0; i < carries_.size(); ++i) {
      const Carry& carry = carries_[i];
      if (!carry.after || carry.kind == Carry::Kind::kUnchanged) continue;
      carry.kind == Carry::Kind::kState ? add_to_groups(groups, {carry.next.dtype(), {i}, {}, {i}})
                                        : want_inputs_of(carry.next);
    }
    std::unordered_map<Value, Tensor> stored;
    for (const Group& group : groups) add_iterate(group, stored);
    for (const auto& [old, tensor] : stored) tensors_[old] = tensor;
  }

  void add_iterate(const Group& group, std::unordered_map<Value, Tensor>& stored) {
    prim::Iterate loop{static_cast<int>(group.states.size())};
    Values states;
    Values nexts;
    for (const int index : group.states) {
      states.push_back(state_for(index));
      nexts.push_back(batcher_.spread(tensor_of(carries_[index].next)));
    }
    Values results;
    Shape sizes;
    for (const Value old : group.results) sizes.push_back(results.emplace_back(tensor_of(old).value).size());
    Values operands = states;
    operands.insert(operands.end(), nexts.begin(), nexts.end());
    operands.insert(operands.end(), results.begin(), results.end());
    for (const int index : group.kept) {
      loop.kept.push_back(static_cast<int>(std::distance(group.states.begin(), group.states.find(index))));
      results.push_back(states[loop.kept.back()]);
      sizes.push_back(carries_[index].initial.size());
    }
    require_batchable(find_state_layout(states, nexts, results).has_value());

    const Value all = b_.add(loop, operands, group.dtype, {std::accumulate(sizes.begin(), sizes.end(), Expr())});
    Expr start;
    const auto take = [&](const Shape& shape) {
      return plain_reshape(b_.slice(all, 0, std::exchange(start, start + product(shape)), product(shape)), shape);
    };
    for (const Value old : group.results) stored[old] = {take(tensor_of(old).value.shape()), true};
    for (const int index : group.kept) carries_[index].last = take(carries_[index].initial.shape());
  }

  Value collect(const Carry& carry) {
    if (carry.kind == Carry::Kind::kUnchanged) return carry.initial;
    const Value next = carry.next;
    b_.set_sources(next->sources);
    const Value parts = batcher_.spread(tensor_of(next->inputs.back()));
    if (const auto* concat = next->as<prim::Concat>()) return append_all(carry.initial, parts, concat->axis);
    Values operands{carry.initial};
    for (std::size_t i = 1; i + 1 < next->inputs.size(); ++i)
      operands.push_back(Batcher::lifted(tensor_of(next->inputs[i])));
    operands.push_back(parts);
    return b_.add(next->primitive, operands, next.dtype(), carry.initial.shape());
  }

  Rewriter& r_;
  Builder& b_;
  const CountedLoop& loop_;
  Iterations iterations_;
  Batcher batcher_{b_, iterations_};
  /// Knows the loop's other symbols, which are extents of carried values.
  Substitution growing_;
  std::vector<Carry> carries_;
  /// The nodes to rebuild, in order.
  Values body_;
  std::vector<CountedLoop::HoistedCheck> checks_;
  std::vector<Expr> final_values_;
  /// The elements that an iteration takes from each table, and adds to each output.
  Shape rows_read_;
  Shape rows_written_;
  std::unordered_map<Value, Stage> stages_;
  /// The carries that a node depends on within one iteration.
  std::unordered_map<Value, std::set<int>> states_of_;
  std::unordered_map<Value, Tensor> tensors_;
};

}  // namespace

bool split_loop(Rewriter& r, const CountedLoop& loop) {
  return loop.opening()->counted.empty() && loop.closing()->counted.empty() && LoopSplitter(r, loop).split();
}

}  // namespace steppe
