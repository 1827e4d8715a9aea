#include "plan/regions.h"

#include <algorithm>
#include <set>

#include "ir/plain_views.h"
#include "ir/stored_order.h"
#include "plan/column_pairs.h"
#include "plan/indexing.h"
#include "plan/iterated_nodes.h"
#include "steppe/interrupt.h"

namespace steppe {
namespace {

constexpr std::size_t kMaxRegionNodes = 64;
constexpr std::int64_t kMaxUnrolledTaps = 128;
/// Any work on so many takes less time than a launch.
constexpr std::int64_t kFewResults = 1 << 16;

class Grower {
 public:
  Grower(const Graph& graph, const std::vector<Values>& users)
      : graph_(graph), users_(users), claimed_(find_unstorable_nodes(graph)), readers_(graph.nodes.size()) {
    for (const Node& node : graph.nodes) readers_[node.id] = static_cast<int>(users[node.id].size());
    for (const Value output : graph.outputs) ++readers_[output->id];
  }

  bool is_claimed(Value value) const { return claimed_[value->id]; }

  /// Takes the readers of the region in order, and in the end goes back to the last point where one value was live.
  Kernel grow(Value head, std::size_t limit) {
    Kernel kernel{is_anchor(head)    ? Kernel::Kind::kAnchor
                  : is_special(head) ? Kernel::Kind::kSpecial
                                     : Kernel::Kind::kRow,
                  head};
    std::unordered_map<Value, int> unread;
    std::set<int> frontier{head->id};
    Values taken;
    std::size_t whole = 0;
    Value last_view;
    ColumnPairs pairs(head);
    bool is_widened = false;
    bool is_dequantized = false;
    while (!frontier.empty() && taken.size() < limit) {
      const Value next(&graph_.nodes[frontier.extract(frontier.begin()).value()]);
      if (next != head && !fits(next, head, last_view, pairs)) break;
      for (const Value input : std::set<Value, ById>(next->inputs.begin(), next->inputs.end())) {
        if (const auto found = unread.find(input); found != unread.end() && --found->second == 0) unread.erase(found);
      }
      if (moves(next, head)) {
        if (!unread.empty()) break;
        pairs.pass(last_view = next);
      }
      taken.push_back(next);
      is_widened = widens_in_vain(next) || (is_widened && is_rearrangement(next));
      is_dequantized = !is_byte(next.dtype()) && !must_be_stored(next) &&
                       (widens_codes(next) || (is_dequantized && is_left_to_readers(next)));
      if (unread.empty() && !is_widened && !is_dequantized) whole = taken.size();
      unread[next] = readers_[next->id];
      for (const Value user : users_[next->id]) frontier.insert(user->id);
    }
    taken.resize(whole);
    for (const Value member : taken) {
      claimed_[member->id] = true;
      if (member->is<prim::Reduce>()) kernel.reductions.push_back(member);
      if (moves(member, head)) kernel.views.push_back(member);
    }
    kernel.root = taken.back();
    kernel.members = std::move(taken);
    return kernel;
  }

  /// Gives the kernel a quantisation of its root, if one of the root's several readers starts one.
  void take_codes(Kernel& kernel) {
    const Value root = kernel.root;
    for (Value next : users_[root->id]) {
      Values chain;
      for (Value last = root; next && quantizes_further(next, last); last = next, next = only_user(next)) {
        chain.push_back(next);
        if (!is_quantization(next)) continue;
        if (!runs_straight(root, next)) break;
        for (const Value member : chain) claimed_[member->id] = true;
        kernel.members.insert(kernel.members.end(), chain.begin(), chain.end());
        kernel.codes = next;
        return;
      }
    }
  }

 private:
  struct ById {
    bool operator()(Value a, Value b) const { return a->id < b->id; }
  };

  /// Whether it widens halves for readers that could do so as they load, at half the traffic.
  bool widens_in_vain(Value value) const { return widens_half(value) && !must_be_stored(value); }

  static bool widens_codes(Value value) {
    return (value->is_map(MapOp::kCast) || value->is_map(MapOp::kFromFloat8)) &&
           is_quantization(base_of(value->inputs[0]));
  }

  /// Whether readers could do this step of a dequantisation as they load the codes. A norm adds its residual itself.
  bool is_left_to_readers(Value value) const {
    const bool is_linear = value->is_map(MapOp::kAdd) || value->is_map(MapOp::kSub) || value->is_map(MapOp::kMul);
    if (!is_linear) return value->is_map(MapOp::kCast) || is_rearrangement(value);
    const Values& users = users_[value->id];
    return std::ranges::any_of(value->inputs, [](Value input) { return input->is_constant; }) ||
           (users.size() == 2 && users[0]->is<prim::Reduce>());
  }

  Value only_user(Value value) const {
    return readers_[value->id] == 1 && !users_[value->id].empty() ? users_[value->id][0] : Value();
  }

  /// Whether it is a map of `last` and constants alone.
  bool quantizes_further(Value next, Value last) const {
    return next->is<prim::Map>() && !is_claimed(next) && next.shape() == last.shape() &&
           std::ranges::all_of(next->inputs, [&](Value input) { return input == last || input->is_constant; });
  }

  /// Whether the host decides nothing between the two, so that the later's place is known at the earlier.
  bool runs_straight(Value first, Value last) const {
    return std::none_of(graph_.nodes.begin() + first->id, graph_.nodes.begin() + last->id, [](const Node& node) {
      return node.is_marker() || node.is<prim::Readback>() || node.defined_count() >= 0;
    });
  }

  bool must_be_stored(Value value) const {
    const Values& users = users_[value->id];
    return readers_[value->id] != users.size() || std::ranges::any_of(users, [&](Value user) {
             return is_anchor(user) || (is_rearrangement(user) && must_be_stored(user));
           });
  }

  /// Whether it only changes where the kernel's points lie, or drops some.
  static bool moves(Value value, Value head) { return is_rearrangement(value) || (is_anchor(head) && is_crop(value)); }

  bool fits(Value next, Value head, Value last_view, const ColumnPairs& pairs) const {
    if (is_claimed(next) || next->is_constant != head->is_constant || next->scope != head->scope) return false;
    // A transposing store would scatter a special's results.
    if (is_special(head) && next->is<prim::View>()) return false;
    // So would a row kernel's. An element kernel transposes whole sectors.
    if (head->is<prim::Reduce>() && next.size() != head.size() && crosses_layouts(next)) return false;
    // A sine's long, branching code needs more threads than a matrix kernel has to hide its latency.
    if (is_anchor(head) && is_trigonometric(next) && next.size().range().high > kFewResults) return false;
    // Rows that are cut up can no longer be padded, as when YOLO's 255 channels become 3 anchors.
    if (is_anchor(head) && next->is<prim::Reshape>() && has_many_odd_rows(next->inputs[0]) && next.rank() > 0 &&
        next.dim(-1) != 1 && next.dim(-1).range().high < next->inputs[0].dim(-1).offset())
      return false;
    if (moves(next, head) || pairs.computes(next)) return true;
    if (last_view) return next->is<prim::Map>() && next.shape() == last_view.shape();
    const auto* first = head->as<prim::Reduce>();
    if (next->is<prim::Map>()) {
      return next.shape() == head.shape() || (first != nullptr && next.shape() == head->inputs[0].shape());
    }
    const auto* reduce = next->as<prim::Reduce>();
    return first != nullptr && reduce != nullptr && reduce->axes == first->axes &&
           next->inputs[0].shape() == head->inputs[0].shape();
  }

  const Graph& graph_;
  const std::vector<Values>& users_;
  std::vector<bool> claimed_;
  std::vector<int> readers_;
};

/// A reduction over a window small enough for each thread to spell out.
bool is_unrolled_reduce(Value value) {
  const auto* reduce = value->as<prim::Reduce>();
  if (reduce == nullptr || !reduce->windowed) return false;
  const Dim taps = product(permuted(value->inputs[0].shape(), reduce->axes));
  return taps.is_constant() && taps.offset() <= kMaxUnrolledTaps;
}

}  // namespace

bool is_looped_window(Value value) {
  constexpr std::int64_t kMaxTapsAtOnce = 64;
  const auto* reduce = value->as<prim::Reduce>();
  if (reduce == nullptr || !reduce->windowed) return false;
  const Shape taps = permuted(value->inputs[0].shape(), reduce->axes);
  const auto fits = [](const Dim& extent) { return extent.is_constant() && extent.offset() <= kMaxTapsAtOnce; };
  return std::ranges::all_of(taps, fits) && !fits(product(taps));
}

bool has_long_odd_rows(Value value) {
  constexpr std::int64_t kLongRow = 64;
  const std::int64_t length = value.rank() > 1 ? value.dim(-1).constant().value_or(0) : 0;
  return length > kLongRow && length % 4 != 0;
}

bool has_many_odd_rows(Value value) {
  constexpr std::int64_t kManyElements = 1 << 20;
  return has_long_odd_rows(value) && value.size().range().high > kManyElements;
}

std::vector<bool> find_unstorable_nodes(const Graph& graph) {
  std::vector<bool> found(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    const bool follows =
        std::any_of(node.inputs.begin(), node.inputs.end(), [&](Value input) { return found[input->id]; });
    found[node.id] = node.is<prim::Scores>() || (follows && node.is<prim::Map>());
  }
  for (const Node& node : graph.nodes) {
    if (!node.is<prim::PackedConv>() || node.inputs.size() <= prim::PackedConv::kPrologue) continue;
    for (Value map = node.inputs.back(); map != node.inputs[prim::PackedConv::kX]; map = main_input(map))
      found[map->id] = true;
  }
  const std::vector<bool> is_iterated = find_iterated_nodes(graph);
  std::transform(found.begin(), found.end(), is_iterated.begin(), found.begin(), std::logical_or());
  return found;
}

std::vector<Kernel> grow_regions(const Graph& graph, const std::vector<Values>& users, const Target& target) {
  const std::vector<bool> live = live_nodes(graph);
  std::vector<int> depths(graph.nodes.size());
  Values anchors;
  Values reductions;
  Values specials;
  for (const Node& node : graph.nodes) {
    const Value value(&node);
    if (!live[node.id]) continue;
    for (const Value input : node.inputs) depths[node.id] = std::max(depths[node.id], depths[input->id]);
    if (is_anchor(value)) {
      ++depths[node.id];
      anchors.push_back(value);
    } else if (node.is<prim::Reduce>() && !is_unrolled_reduce(value) && !(target.is_gpu() && is_looped_window(value))) {
      reductions.push_back(value);
    } else if (is_special(value)) {
      specials.push_back(value);
    }
  }
  // Where two branches meet, the longer takes the sum, which leaves the shorter free to run beside it.
  std::stable_sort(anchors.begin(), anchors.end(), [&](Value a, Value b) { return depths[a->id] > depths[b->id]; });
  anchors.insert(anchors.end(), reductions.begin(), reductions.end());

  Grower grower(graph, users);
  std::vector<Kernel> kernels;
  for (const Value head : anchors) {
    InterruptCheck::poll();
    if (!grower.is_claimed(head)) kernels.push_back(grower.grow(head, target.is_gpu() ? kMaxRegionNodes : 1));
  }
  for (Kernel& kernel : kernels) {
    if (target.is_gpu() && is_float(kernel.root.dtype()) && !kernel.root->is_constant) grower.take_codes(kernel);
  }
  for (const Value head : specials)
    kernels.push_back(grower.grow(head, target.is_gpu() && is_streaming(head) ? kMaxRegionNodes : 1));
  return kernels;
}

}  // namespace steppe
