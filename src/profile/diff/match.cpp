// Matching goes from sure evidence to weak: equal names, names less what optimisers add, shapes and order, neighbours.
#include "profile/diff/match.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "profile/summary/operators.h"
#include "profile/summary/shapes.h"

namespace steppe::profiling {
namespace {

constexpr std::size_t kNone = std::string_view::npos;

template <class Value>
using BothSides = std::array<Value, 2>;

/// Removes `mark` and the digits after it from the end of `name`.
bool strip_numbered(std::string_view& name, std::string_view mark) {
  const std::string_view stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
  if (stem.size() == name.size() || !stem.ends_with(mark)) return false;
  name = stem.substr(0, stem.size() - mark.size());
  return true;
}

/// The ONNX node's name, less what ONNX Runtime's optimisers add. Some name a node after its output.
std::string_view original_name(std::string_view name) {
  for (std::size_t length = 0; length != name.size();) {
    length = name.size();
    for (const std::string_view prefix : {"fused ", "_inlfunc_"}) {
      if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
    }
    for (const std::string_view suffix : {"/", "_nchwc", "_nhwc", "_bn", "_mul", "_quant", "_transformed"}) {
      if (name.ends_with(suffix)) name.remove_suffix(suffix.size());
    }
    strip_numbered(name, "_token_");
    strip_numbered(name, "_output_");
    const std::size_t slash = name.rfind('/');
    if (slash != kNone && slash > 0 && name.ends_with("Fusion")) name = name.substr(0, slash);
  }
  return name;
}

/// "Conv_12" is what ONNX Runtime calls a node with no name. The number shifts when the optimiser changes.
bool is_numbered(const ProfileKernel& kernel) {
  std::string_view name = name_of(kernel);
  return strip_numbered(name, "_") && name == operator_of(kernel);
}

bool is_anonymous(std::string_view name) { return strip_numbered(name, "#") && name.empty(); }

bool is_inserted(const ProfileKernel& kernel) { return is_device_copy(kernel.kind) || is_layout_change(kernel.kind); }

bool shows_fusion(const ProfileKernel& kernel) {
  return kernel.nodes.size() > 1 || kernel.kind.find("Fused") != kNone ||
         original_name(name_of(kernel)) != name_of(kernel);
}

class Matcher {
 public:
  Matcher(const Summary& before, const Summary& after) {
    for (int side = 0; side < 2; ++side) {
      const Summary& summary = side == 0 ? before : after;
      for (const int k : summary.order) {
        const KernelCost& cost = summary.kernels[k];
        sides_[side].push_back(static_cast<int>(items_.size()));
        items_.push_back({side, k, &summary.profile->kernels[k], cost.us,
                          cost.shapes < 0 ? std::string_view() : summary.profile->labels[cost.shapes]});
      }
    }
    roots_.resize(items_.size());
    std::iota(roots_.begin(), roots_.end(), 0);
    paired_.resize(items_.size());
    same_engine_ = before.profile->engine == after.profile->engine;
    if (same_engine_ && before.profile->engine == Engine::kOnnxRuntime) distrust_shifted_numbers();
  }

  std::vector<Match> match() {
    pool([](const Item& item) { return is_device_copy(item.kernel->kind) ? "copy" : ""; });
    pool([](const Item& item) { return is_layout_change(item.kernel->kind) ? "layout" : ""; });
    pair_in_order([&](const Item& item) { return full_identity(item); });
    join_by_names();
    adopt_matrix_operators();
    if (same_engine_) pair_in_order([](const Item& item) { return with_family(item, item.shapes); });
    pair_in_order([](const Item& item) { return with_family(item, output_size(item)); });
    pair_in_order([](const Item& item) { return with_family(item, "any"); });
    join_by_neighbours();
    pool([](const Item& item) { return with_family(item, output_size(item)); }, /*needs_both=*/true);
    return collect();
  }

 private:
  struct Item {
    int side = 0;
    int index = 0;
    const ProfileKernel* kernel = nullptr;
    double us = 0;
    std::string_view shapes;
  };

  static std::string with_family(const Item& item, std::string_view rest) {
    if (rest.empty() || is_inserted(*item.kernel)) return "";
    return std::string(family_of(operator_of(*item.kernel))) + " " + std::string(rest);
  }

  /// The count of elements, which neither layout nor type changes.
  static std::string output_size(const Item& item) {
    const LaunchShapes shapes = parse_shapes(item.shapes);
    return shapes.outputs.empty() ? "" : std::to_string(element_count(shapes.outputs[0]));
  }

  int root(int item) {
    while (roots_[item] != item) item = roots_[item] = roots_[roots_[item]];
    return item;
  }
  bool is_paired(int item) { return paired_[root(item)]; }
  void join(int a, int b) {
    const bool paired = is_paired(a) || is_paired(b) || items_[a].side != items_[b].side;
    roots_[root(a)] = root(b);
    paired_[root(b)] = paired;
  }

  void distrust_shifted_numbers() {
    std::map<std::string, BothSides<std::set<std::string>>> names;
    for (const Item& item : items_) {
      if (is_numbered(*item.kernel)) names[item.kernel->kind][item.side].insert(name_of(*item.kernel));
    }
    // If one side merely has more of them, the numbers have not moved.
    for (const auto& [op_type, sets] : names) {
      if (!std::ranges::includes(sets[0], sets[1]) && !std::ranges::includes(sets[1], sets[0]))
        shifted_.insert(op_type);
    }
  }

  bool has_telling_name(const Item& item) const {
    if (is_inserted(*item.kernel) || is_anonymous(name_of(*item.kernel))) return false;
    return !shifted_.contains(item.kernel->kind) || !is_numbered(*item.kernel);
  }

  std::string full_identity(const Item& item) const {
    if (!has_telling_name(item) || name_of(*item.kernel).empty()) return "";
    std::string text = name_of(*item.kernel) + '\n' + item.kernel->kind;
    for (const ProfileNode& node : item.kernel->nodes) text += '\n' + node.name;
    return text;
  }

  /// The items not yet paired, by `key`. An empty key leaves an item out.
  template <class Key>
  std::map<std::string, BothSides<std::vector<int>>> unpaired_by(const Key& key) {
    std::map<std::string, BothSides<std::vector<int>>> groups;
    for (int i = 0; i < items_.size(); ++i) {
      if (!is_paired(i)) groups[key(items_[i])][items_[i].side].push_back(i);
    }
    groups.erase("");
    return groups;
  }

  void join_all(const BothSides<std::vector<int>>& group) {
    const int first = group[group[0].empty() ? 1 : 0][0];
    for (const std::vector<int>& side : group) {
      for (const int item : side) join(item, first);
    }
  }

  template <class Key>
  void pool(const Key& key, bool needs_both = false) {
    for (const auto& [text, group] : unpaired_by(key)) {
      if (!needs_both || (!group[0].empty() && !group[1].empty())) join_all(group);
    }
  }

  /// Where both sides have equally many with one key, the first goes with the first, and so on.
  template <class Key>
  void pair_in_order(const Key& key) {
    for (const auto& [text, group] : unpaired_by(key)) {
      if (group[0].size() != group[1].size()) continue;
      for (std::size_t i = 0; i < group[0].size(); ++i) join(group[0][i], group[1][i]);
    }
  }

  /// Kernels that share an ONNX node belong together. A cheap node that is repeated in many kernels would chain them
  /// all, so it counts only for those that it leads, or else for the costliest.
  void join_by_names() {
    std::map<std::string_view, BothSides<std::vector<int>>> leaders;
    std::map<std::string_view, BothSides<std::vector<int>>> members;
    for (int i = 0; i < items_.size(); ++i) {
      if (is_paired(i) || !has_telling_name(items_[i])) continue;
      const std::vector<ProfileNode>& nodes = items_[i].kernel->nodes;
      for (const ProfileNode& node : nodes) {
        const std::string_view name = original_name(node.name);
        if (name.empty()) continue;
        members[name][items_[i].side].push_back(i);
        if (&node == nodes.data()) leaders[name][items_[i].side].push_back(i);
      }
    }
    for (const auto& [name, holders] : members) {
      if (holders[0].empty() || holders[1].empty()) continue;
      BothSides<std::vector<int>> group = leaders[name];
      const bool is_repeated = holders[0].size() > 1 || holders[1].size() > 1;
      if (is_repeated && group[0].empty() && group[1].empty()) continue;
      for (int side = 0; side < 2; ++side) {
        if (group[side].empty())
          group[side] = {std::ranges::max(holders[side], {}, [&](int i) { return items_[i].us; })};
      }
      join_all(group);
    }
  }

  /// A fused convolution may bear the name of its last node, a Relu say, and so have met only that node. Its
  /// counterpart is then the nearest unpaired convolution before that one.
  void adopt_matrix_operators() {
    constexpr int kReach = 8;
    std::map<int, BothSides<std::multiset<std::string_view>>> families;
    for (int i = 0; i < items_.size(); ++i) {
      if (!is_paired(i)) continue;
      for (const ProfileNode& node : items_[i].kernel->nodes) {
        if (is_matrix_operator(node.op_type)) families[root(i)][items_[i].side].insert(family_of(node.op_type));
      }
    }
    for (int i = 0; i < items_.size(); ++i) {
      if (!families.contains(root(i))) continue;
      const int side = items_[i].side;
      BothSides<std::multiset<std::string_view>>& held = families[root(i)];
      for (int j = i - 1; j >= std::max(i - kReach, sides_[side][0]); --j) {
        const std::string_view family = family_of(operator_of(*items_[j].kernel));
        if (is_paired(j) || held[1 - side].count(family) <= held[side].count(family)) continue;
        held[side].insert(family);
        join(j, i);
      }
    }
  }

  /// What is left after the same paired kernel on both sides is one computation, fused differently. What is left on
  /// one side only was absorbed by that kernel's counterpart, if that shows signs of fusion.
  void join_by_neighbours() {
    std::map<int, BothSides<std::vector<int>>> following;
    std::map<int, BothSides<bool>> fused;
    for (int side = 0; side < 2; ++side) {
      int last = -1;
      for (const int i : sides_[side]) {
        if (is_inserted(*items_[i].kernel)) continue;
        if (is_paired(i)) {
          last = root(i);
          fused[last][side] |= shows_fusion(*items_[i].kernel);
        } else if (last >= 0) {
          following[last][side].push_back(i);
        }
      }
    }
    for (const auto& [last, group] : following) {
      if (!group[0].empty() && !group[1].empty()) {
        join_all(group);
        continue;
      }
      const int side = group[0].empty() ? 1 : 0;
      for (const int i : group[side]) {
        const bool fusable = is_one_of(operator_of(*items_[i].kernel),
                                       "Add BatchNormalization Clip Div Erf Gelu HardSigmoid HardSwish LeakyRelu Mul "
                                       "Relu Reshape Sigmoid Sub Tanh");
        if (!fusable || !fused[last][1 - side]) break;
        join(i, last);
      }
    }
  }

  std::vector<Match> collect() {
    std::vector<int> ranked(items_.size());
    std::iota(ranked.begin(), ranked.end(), 0);
    std::ranges::stable_sort(ranked, std::greater(), [&](int i) { return items_[i].us; });
    std::vector<Match> matches;
    std::map<int, std::size_t> places;
    for (const int i : ranked) {
      const auto [place, is_new] = places.try_emplace(root(i), matches.size());
      if (is_new) matches.emplace_back();
      matches[place->second].sides[items_[i].side].push_back(items_[i].index);
    }
    return matches;
  }

  std::vector<Item> items_;
  BothSides<std::vector<int>> sides_;
  std::vector<int> roots_;
  std::vector<bool> paired_;
  std::set<std::string> shifted_;
  bool same_engine_ = false;
};

}  // namespace

std::vector<Match> match_kernels(const Summary& before, const Summary& after) { return Matcher(before, after).match(); }

}  // namespace steppe::profiling
