// A stored tensor may lie in several places: in its slice of each Concat, in an output, and in a buffer of its own
// where a reader needs another type or pitch. Its kernel writes them all.
#include "plan/placement.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "plan/indexing.h"
#include "plan/operands.h"
#include "plan/regions.h"
#include "steppe/interrupt.h"

namespace steppe {
namespace {

/// A Concat or a Scatter hands its places on to its inputs. From a tensor with more than these, they would pile up
/// along a chain, so such an input is stored once and copied.
constexpr std::size_t kMaxInheritedHomes = 2;

class Placer {
 public:
  Placer(Plan& plan, const std::vector<Values>& users, const std::vector<Role>& roles)
      : plan_(plan),
        graph_(*plan.graph),
        users_(users),
        roles_(roles),
        narrowable_(find_narrowable(graph_, users, plan.target)),
        homes_(graph_.nodes.size()),
        late_copies_(graph_.nodes.size()) {
    int segment = 0;
    for (const Node& node : graph_.nodes) {
      segments_.push_back(node.is<prim::Readback>() || node.is_marker() ? ++segment : segment);
      if (node.defined_count() >= 0) counters_[node.defined_count()] = node.id;
    }
  }

  Traffic run() {
    for (Kernel& kernel : plan_.kernels) {
      if (is_anchor(kernel.head) || is_special(kernel.head)) kernel.operands.resize(kernel.head->inputs.size());
      const Accelerator* gpu = plan_.target.accelerator.get();
      const bool splits_k = gpu != nullptr && kernel.head->is<prim::MatMul>() && gpu->launches_of(*kernel.head) > 1;
      if (splits_k || (gpu != nullptr && (is_special(kernel.head) || kernel.head->is<prim::Attention>()))) {
        kernel.scratch = add_buffer(DType::kUint8, gpu->scratch_bytes(*kernel.head));
        kernel.phases = gpu->launches_of(*kernel.head);
      }
      traffic_.positions.push_back(kernel.root->id);
    }
    traffic_.reads.resize(plan_.kernels.size());
    for (int i = 0; i < graph_.inputs.size(); ++i) {
      const Value input = graph_.inputs[i];
      homes_[input->id].push_back(new_buffer(input, input.dtype(), Buffer::Home::kInput, false, i));
      plan_.input_buffers.push_back(homes_[input->id].back().buffer);
    }
    for (int i = 0; i < graph_.outputs.size(); ++i) {
      const Value output = graph_.outputs[i];
      const Placement placement = new_buffer(output, output.dtype(), Buffer::Home::kOutput, false, i);
      plan_.output_buffers.push_back(placement.buffer);
      deliver(output, {placement, static_cast<int>(graph_.nodes.size())}, !output->is_constant);
    }
    if (!counters_.empty() && plan_.target.is_gpu())
      plan_.count_buffer = add_buffer(DType::kInt64, graph_.symbol_count);
    for (const Node& node : graph_.nodes) {
      if (node.is<prim::Loop, prim::Repeat>()) place_turn(Value(&node));
    }
    for (auto node = graph_.nodes.rbegin(); node != graph_.nodes.rend(); ++node) {
      if (roles_[node->id].beside) {
        place_side_result(Value(&*node));
      } else if (roles_[node->id].is_stored) {
        settle(Value(&*node));
      }
    }
    return std::move(traffic_);
  }

 private:
  struct Copy {
    Placement to;
    int position = 0;
    bool is_setup = false;
    Value cause;  ///< The node that needs it, unless that is an output.
  };

  /// The first `parts` of a Concat are at its `home` as soon as they are made.
  struct Prefix {
    Value whole;
    Placement home;
    std::size_t parts = 0;
  };

  static bool is_given(Value value) { return value->is<prim::Input, prim::Carried>() || is_uploaded(value); }
  DType type_at(const Placement& placement) const { return plan_.buffers[placement.buffer].dtype; }

  int add_buffer(DType dtype, const Dim& size, Buffer::Home home = Buffer::Home::kArena, int index = 0) {
    plan_.buffers.push_back({home, dtype, size, index, plan_.shapes.add(size * size_of(dtype))});
    return static_cast<int>(plan_.buffers.size()) - 1;
  }

  Placement new_buffer(Value value, DType dtype, Buffer::Home home, bool padded, int index = 0) {
    Shape room = value.shape();
    if (padded) room.back() = round_up(room.back(), padded_elements(dtype));
    return row_major_placement(add_buffer(dtype, product(room), home, index), value.shape(),
                               padded ? padded_elements(dtype) : 1);
  }

  /// Whether its kernel would store each element alone, at the cost of a sector of L2. Padded rows and a copy take
  /// half as long. The kernel for a `prim::MatMul` rearranges such rows itself.
  bool is_better_copied(Value value, const Placement& to) const {
    // A product may have one row. Only a vocabulary's weight then takes so long to read that a launch hardly counts.
    constexpr std::int64_t kLeastVocabulary = 1024;
    const int kernel = roles_[value->id].kernel;
    if (kernel < 0 || to.padded || !has_many_odd_rows(value)) return false;
    const Value head = plan_.kernels[kernel].head;
    const bool is_vocabulary = head->is<prim::PackedMatMul>() && head.dim(-1).offset() >= kLeastVocabulary;
    return (is_vocabulary || head->is<prim::PackedConv>()) && value.dim(-1) == head.dim(-1);
  }

  /// `value` must come to lie at `copy.to`: written there by its own kernel if it has one and `in_place`, or else
  /// copied.
  void deliver(Value value, const Copy& copy, bool in_place) {
    if (in_place && !is_given(value) && !is_better_copied(value, copy.to)) {
      homes_[value->id].push_back(copy.to);
    } else {
      late_copies_[value->id].push_back(copy);
    }
  }

  Placement add_home(Value value, DType dtype, bool padded) {
    const bool kept = value->is_constant && roles_[value->id].is_read_in_run;
    Placement placement = new_buffer(value, dtype, kept ? Buffer::Home::kWeights : Buffer::Home::kArena, padded);
    if (is_given(value) && !homes_[value->id].empty()) {
      late_copies_[value->id].push_back({placement, value->id, value->is_constant});
    }
    homes_[value->id].push_back(placement);
    return placement;
  }

  /// A constant's slice of a Concat that only the setup steps read is gone by the time of a run.
  bool lasts(Value value, const Placement& placement) const {
    if (placement.is_transient) return false;
    return !value->is_constant || !roles_[value->id].is_read_in_run ||
           plan_.buffers[placement.buffer].home != Buffer::Home::kArena;
  }

  void place_operand(Value base, const Role::OperandUse& use) {
    const Value anchor = plan_.kernels[use.kernel].head;
    const bool is_packed = anchor->is<prim::QuantizedMatMul>() && use.input != prim::QuantizedMatMul::kA;
    const DType dtype = is_special(anchor) || is_packed ? base.dtype() : operand_type(anchor, plan_.target);
    const auto through = [&](const Placement& home) {
      return operand_placement(anchor, use.input, base, home, plan_.target);
    };
    std::optional<Placement> found;
    for (const Placement& home : homes_[base->id]) {
      if (!found && type_at(home) == dtype && lasts(base, home)) found = through(home);
    }
    if (!found) found = through(add_home(base, dtype, !through(row_major_placement(0, base.shape()))));
    if (!found) fail(ErrorKind::kInternal, "internal error: an anchor cannot read {}.", describe(base));
    traffic_.reads[use.kernel].push_back(found->buffer);
    plan_.kernels[use.kernel].operands[use.input] = std::move(found);
  }

  void place_readback(Value value) {
    const Placement dense = row_major_placement(0, value.shape());
    const std::vector<Placement>& homes = homes_[value->id];
    const auto found = std::find_if(homes.begin(), homes.end(), [&](const Placement& home) {
      return type_at(home) == value.dtype() && home.offset == 0 && home.strides == dense.strides &&
             lasts(value, home) && plan_.buffers[home.buffer].size == value.size();
    });
    traffic_.readbacks[value] = found != homes.end() ? found->buffer : add_home(value, value.dtype(), false).buffer;
  }

  Placement home_for_readers(Value value) {
    const DType narrowest = narrowable_[value->id] ? narrow_type(plan_.target) : value.dtype();
    if (value->is<prim::Input, prim::Carried>()) return homes_[value->id].front();
    for (const DType dtype : {value.dtype(), narrowest}) {
      for (const Placement& home : homes_[value->id]) {
        if (type_at(home) == dtype && lasts(value, home)) return home;
      }
    }
    const int kernel = roles_[value->id].kernel;
    const bool is_product = plan_.target.is_gpu() && kernel >= 0 && plan_.kernels[kernel].kind == Kernel::Kind::kAnchor;
    return add_home(value, narrowest, is_product && has_long_odd_rows(value));
  }

  /// Whether the kernel of `part` can write it at `to`, on behalf of `whole`. Across a readback or before a count, that
  /// place may not be known yet. On the CPU, only element kernels write to any place.
  bool may_write_early(Value part, Value whole, const Placement& to) const {
    const bool hands_on = roles_[part->id].by_parts || part->is<prim::Scatter>();
    if (hands_on && homes_[whole->id].size() > kMaxInheritedHomes) return false;
    bool is_known = part->is_constant == whole->is_constant && segments_[part->id] == segments_[whole->id];
    const auto note = [&](int count) { is_known = is_known && counters_.at(count) < part->id; };
    for_each_count(to.offset, note);
    for (const Expr& stride : to.strides) for_each_count(stride, note);
    return is_known && !writes_one_buffer(part);
  }

  /// The places of later Concats that start with all its parts, as each of a dense block's does with the one before.
  std::vector<Placement> homes_as_prefix(Value concat) const {
    std::vector<Placement> homes;
    const auto [first, last] = prefixes_.equal_range(concat->inputs[0]);
    for (const auto& [part, prefix] : std::ranges::subrange(first, last)) {
      if (concat->inputs.size() <= prefix.parts && concat->scope == prefix.whole->scope &&
          concat->as<prim::Concat>()->axis == prefix.whole->as<prim::Concat>()->axis &&
          std::equal(concat->inputs.begin(), concat->inputs.end(), prefix.whole->inputs.begin()))
        homes.push_back(prefix.home);
    }
    return homes;
  }

  /// The first `filled` homes get the parts anyway.
  void place_parts(Value concat, std::size_t filled) {
    const int axis = concat->as<prim::Concat>()->axis;
    for (const Placement& whole : std::span(homes_[concat->id]).subspan(filled)) {
      Placement slice = whole;
      slice.padded = whole.padded && axis + 1 != concat.rank();
      bool is_there = plan_.buffers[whole.buffer].extends >= 0 && whole.offset == 0 && appends(concat);
      Prefix prefix{concat, slice};
      bool is_prefix = plan_.target.is_gpu() && !concat->is_constant && !whole.is_transient && !is_there;
      for (const Value part : concat->inputs) {
        const bool is_early = may_write_early(part, concat, slice);
        if (!std::exchange(is_there, false)) deliver(part, {slice, concat->id, concat->is_constant, concat}, is_early);
        slice.offset = slice.offset + part.dim(axis) * whole.strides[axis];
        is_prefix = is_prefix && is_early && !is_given(part);
        if (is_prefix) ++prefix.parts;
      }
      if (prefix.parts > 1) prefixes_.emplace(concat->inputs[0], prefix);
    }
  }

  void pass_homes_on(Value value) {
    const Values& users = users_[value->id];
    for (const Placement& home : homes_[value->id]) {
      for (const Value input : value->inputs) {
        // What a loop carries has a buffer of its own shape, which no later readback can bear on.
        const bool is_carried = users.size() == 1 && users[0]->is<prim::Repeat>() && input->scope == value->scope &&
                                !input->is_constant && !writes_one_buffer(input);
        deliver(input, {home, value->id, false, value},
                value->is<prim::Merge>() || is_carried || may_write_early(input, value, home));
      }
    }
  }

  /// The data go where the result will lie, and the kernel then writes the updates over them.
  void place_scatter(Value scatter) {
    const Value data = scatter->inputs[0];
    for (Placement home : homes_[scatter->id]) {
      home.is_transient = true;
      deliver(data, {home, scatter->id - 1, scatter->is_constant, scatter}, may_write_early(data, scatter, home));
      traffic_.reads[roles_[scatter->id].kernel].push_back(home.buffer);
    }
  }

  /// Whether it is a carried value with more elements after its last.
  static bool appends(Value value) {
    const auto* concat = value->as<prim::Concat>();
    return concat != nullptr && value->inputs[0]->is<prim::Carried>() &&
           product(Shape(value.shape().begin(), value.shape().begin() + concat->axis)) == 1;
  }

  void place_turn(Value marker) {
    const auto* repeat = marker->as<prim::Repeat>();
    const Value loop = repeat != nullptr ? marker->inputs[0] : marker;
    std::vector<int>& states = traffic_.states[loop];
    std::vector<int>& yields = traffic_.yields[marker];
    for (const Value yield : std::span(marker->inputs).subspan(repeat != nullptr ? 1 : 0)) {
      Placement home = new_buffer(yield, yield.dtype(), Buffer::Home::kArena, false);
      home.is_transient = repeat == nullptr;
      homes_[yield->id].push_back(home);
      const Value next = yield->inputs[0];
      if (repeat == nullptr) {
        states.push_back(add_buffer(yield.dtype(), 0));
      } else if (appends(next) && next->inputs[0]->inputs[0] == loop &&
                 next->inputs[0]->as<prim::Carried>()->index == yields.size()) {
        plan_.buffers[home.buffer].extends = states[yields.size()];
        plan_.buffers[home.buffer].remaining = plan_.shapes.add(repeat->remaining);
      }
      yields.push_back(home.buffer);
    }
    for (const Value user : users_[marker->id]) {
      if (!user->is<prim::Carried>()) continue;
      const int state = states[user->as<prim::Carried>()->index];
      plan_.buffers[state].size = user.size();
      homes_[user->id].push_back(row_major_placement(state, user.shape()));
    }
  }

  bool writes_one_buffer(Value value) const {
    const int kernel = roles_[value->id].kernel;
    return !plan_.target.is_gpu() && kernel >= 0 && plan_.kernels[kernel].kind != Kernel::Kind::kElement;
  }

  void add_copy(Value value, const Copy& copy) {
    Kernel& kernel = plan_.kernels.emplace_back();
    kernel.head = kernel.root = value;
    kernel.copies = true;
    kernel.stores = {copy.to};
    kernel.is_setup = copy.is_setup;
    kernel.members = {copy.cause ? copy.cause : value};
    // A decoder copies each layer's past into its present. Taken first, those copies can share a launch.
    const bool is_past = value->is<prim::Input>() && copy.cause && copy.cause->is<prim::Concat>() &&
                         !copy.to.is_transient && plan_.buffers[copy.to.buffer].home == Buffer::Home::kOutput;
    const bool goes_first = is_past && plan_.target.is_gpu() && segments_[copy.cause->id] == 0 && counters_.empty();
    traffic_.positions.push_back(goes_first ? 0 : copy.position);
    traffic_.reads.push_back({plan_.placements.at(value).buffer});
  }

  /// A column of the copy of its zeros, which is made before anything else.
  Placement home_of_peak(Value value) {
    const prim::Peak& peak = *value->as<prim::Peak>();
    const Value zeros = value->inputs[prim::Peak::kZeros];
    if (!peaks_.contains(zeros)) {
      peaks_[zeros] = new_buffer(zeros, zeros.dtype(), Buffer::Home::kArena, false);
      late_copies_[zeros->id].push_back({.to = peaks_[zeros], .cause = value});
    }
    const Placement& all = peaks_[zeros];
    return {all.buffer, all.strides[0] * (peak.negates ? 1 : 0) + peak.column, {all.strides[1]}};
  }

  void place_side_result(Value value) {
    const Role& role = roles_[value->id];
    const int writer = roles_[role.beside->id].kernel;
    const bool is_peak = value->is<prim::Peak>();
    const Placement& home = plan_.placements[value] =
        is_peak ? home_of_peak(value) : new_buffer(value, value.dtype(), Buffer::Home::kArena, false);
    plan_.kernels.at(writer).side_results.push_back({value, home});
    if (is_peak) traffic_.reads[writer].push_back(home.buffer);
    for (const int reader : role.readers) traffic_.reads[reader].push_back(home.buffer);
  }

  void settle(Value value) {
    InterruptCheck::poll();
    const Role& role = roles_[value->id];
    std::vector<Placement>& homes = homes_[value->id];
    const bool may_be_prefix = role.by_parts && value->is<prim::Concat>() && homes.empty();
    if (may_be_prefix) homes = homes_as_prefix(value);
    const std::size_t filled = may_be_prefix ? homes.size() : 0;
    if (is_uploaded(value)) traffic_.uploads[add_home(value, value.dtype(), false).buffer] = value;
    if (value->is<prim::TileSums>())
      plan_.kernels.at(roles_[value->inputs[0]->id].kernel).scratch = add_home(value, value.dtype(), false).buffer;
    for (; writes_one_buffer(value) && homes.size() > 1; homes.pop_back()) {
      late_copies_[value->id].push_back({homes.back(), value->id, value->is_constant});
    }
    for (const Role::OperandUse& use : role.operand_uses) place_operand(value, use);
    const Values& users = users_[value->id];
    if (std::any_of(users.begin(), users.end(), [](Value user) { return user->is<prim::Readback>(); })) {
      place_readback(value);
    }
    if (!role.readers.empty() || !late_copies_[value->id].empty() || homes.empty()) {
      const Placement& home = plan_.placements[value] = home_for_readers(value);
      for (const int reader : role.readers) traffic_.reads[reader].push_back(home.buffer);
    }
    for (const Copy& copy : late_copies_[value->id]) add_copy(value, copy);
    if (role.by_parts) value->is<prim::Concat>() ? place_parts(value, filled) : pass_homes_on(value);
    if (value->is<prim::Scatter>()) place_scatter(value);
    if (role.kernel < 0) return;
    // A kernel's codes are settled before its root.
    Kernel& kernel = plan_.kernels[role.kernel];
    kernel.stores.insert(kernel.stores.begin(), homes.begin(), homes.end());
    if (value == kernel.codes) kernel.stores_of_codes = static_cast<int>(homes.size());
  }

  Plan& plan_;
  const Graph& graph_;
  const std::vector<Values>& users_;
  const std::vector<Role>& roles_;
  std::vector<bool> narrowable_;
  /// For each node, the readbacks and markers up to it.
  std::vector<int> segments_;
  /// The node that defines each count.
  std::unordered_map<int, int> counters_;
  std::vector<std::vector<Placement>> homes_;
  std::vector<std::vector<Copy>> late_copies_;
  /// By their first part.
  std::unordered_multimap<Value, Prefix> prefixes_;
  /// For the zeros of peaks, their copy.
  std::unordered_map<Value, Placement> peaks_;
  Traffic traffic_;
};

}  // namespace

Traffic place(Plan& plan, const std::vector<Values>& users, const std::vector<Role>& roles) {
  return Placer(plan, users, roles).run();
}

}  // namespace steppe
