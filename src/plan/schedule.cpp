#include "plan/schedule.h"

#include <algorithm>
#include <deque>
#include <numeric>
#include <unordered_set>

#include "steppe/interrupt.h"

namespace steppe {
namespace {

/// How far ahead to look for kernels that can run beside the next one. Looking further keeps more buffers alive.
constexpr std::size_t kLookAhead = 6;
/// The same for those that are no anchors. Detectors repeat a chain of small ones for each level of their pyramid.
constexpr std::size_t kLookAheadForSmall = 48;

Tensor tensor_of(Value value) {
  if (const auto* constant = value->as<prim::Constant>()) return constant->tensor;
  Tensor tensor(value.dtype(), {value.size().offset()});
  for (std::int64_t i = 0; i < tensor.size(); ++i)
    write_element(tensor.data(), value.dtype(), i, value->elements[i].offset());
  return tensor;
}

/// The counts that its code may load.
std::vector<int> counts_read(const Plan& plan, const Kernel& kernel) {
  std::vector<int> counts;
  const auto note = [&](const Expr& expr) { for_each_count(expr, [&](int count) { counts.push_back(count); }); };
  const auto note_placement = [&](const Placement& placement) {
    note(placement.offset);
    std::ranges::for_each(placement.strides, note);
  };
  const auto note_value = [&](Value value) {
    std::ranges::for_each(value->counted, note);
    if (const auto found = plan.placements.find(value); found != plan.placements.end()) note_placement(found->second);
  };
  std::ranges::for_each(kernel.stores, note_placement);
  note_value(kernel.root);
  for (const Value member : kernel.members) {
    note_value(member);
    std::ranges::for_each(member->inputs, note_value);
  }
  return counts;
}

std::vector<int> ids_of(const std::vector<Expr>& symbols) {
  std::vector<int> ids;
  for (const Expr& symbol : symbols) ids.push_back(symbol.node()->id);
  return ids;
}

/// Appends steps to one list, and notes where each buffer's life begins and ends.
class StepList {
 public:
  StepList(Plan& plan, const Traffic& traffic, std::vector<Step>& steps)
      : plan_(plan), traffic_(traffic), steps_(steps) {}

  void add(Step step, const std::vector<int>& reads = {}) {
    InterruptCheck::poll();
    for (const int buffer : reads) {
      first_use_.emplace(buffer, steps_.size());
      last_use_[buffer] = steps_.size();
    }
    steps_.push_back(std::move(step));
  }

  void upload(int buffer) {
    const auto found = traffic_.uploads.find(buffer);
    if (found == traffic_.uploads.end() || last_use_.contains(buffer)) return;
    add({step::Upload{tensor_of(found->second), buffer}, {buffer}}, {buffer});
  }

  /// Kernels of one group read nothing that the others write. They all keep their buffers until the last is launched.
  void launch(const std::vector<int>& group) {
    std::vector<int> touched;
    for (int phase = 0, launched = 1; launched > 0; ++phase) {
      launched = 0;
      for (const int index : group) {
        const Kernel& kernel = plan_.kernels[index];
        if (phase >= kernel.phases) continue;
        Step step{step::Launch{index, launched++ > 0, phase}};
        if (phase == 0) {
          step.allocates = kernel.written_buffers();
          touched.insert(touched.end(), step.allocates.begin(), step.allocates.end());
          touched.insert(touched.end(), traffic_.reads[index].begin(), traffic_.reads[index].end());
          if (plan_.count_buffer >= 0 && !kernel.is_setup) step.allocates.push_back(plan_.count_buffer);
        }
        add(std::move(step), touched);
      }
    }
  }

  void launch_in_groups(std::deque<int> pending) {
    while (!pending.empty()) {
      std::vector<int> group;
      std::unordered_set<int> unwritten;
      std::unordered_set<int> uncounted;
      const auto any_in = [](const std::vector<int>& items, const std::unordered_set<int>& set) {
        return std::ranges::any_of(items, [&](int item) { return set.contains(item); });
      };
      const std::size_t reach = std::min(plan_.target.is_gpu() ? kLookAheadForSmall : 1, pending.size());
      for (std::size_t i = 0; i < reach; ++i) {
        const Kernel& kernel = plan_.kernels[pending[i]];
        const bool waits = any_in(traffic_.reads[pending[i]], unwritten) ||
                           (!uncounted.empty() && any_in(counts_read(plan_, kernel), uncounted));
        const bool is_near = i < kLookAhead || (kernel.kind != Kernel::Kind::kAnchor && plan_.count_buffer >= 0);
        if (!waits && is_near) group.push_back(pending[i]);
        for (const int buffer : kernel.written_buffers()) unwritten.insert(buffer);
        if (!kernel.copies && kernel.head->defined_count() >= 0) uncounted.insert(kernel.head->defined_count());
      }
      for (const int kernel : group) pending.erase(std::find(pending.begin(), pending.end(), kernel));
      launch(group);
    }
  }

  void add_marker(Value marker) {
    const std::size_t here = steps_.size();
    const std::size_t opener = marker->is<prim::If, prim::Loop>() ? here : open_.back();
    if (opener != here) open_.pop_back();
    if (marker->is<prim::If, prim::Else, prim::Loop>()) open_.push_back(here);
    if (const auto* branch = marker->as<prim::If>()) {
      add({step::If{marker, plan_.shapes.add(branch->condition), add_chooser(marker)}});
    } else if (marker->is<prim::Else>()) {
      std::get<step::If>(steps_[opener].action).otherwise = here;
      add({step::Else{}});
    } else if (marker->is<prim::EndIf>()) {
      std::get<step::Else>(steps_[opener].action).end = here;
      add({step::EndIf{}});
    } else if (const auto* loop = marker->as<prim::Loop>()) {
      add_turn(marker, marker, loop->condition, loop->values, opener);
    } else {
      add_turn(marker, marker->inputs[0], marker->as<prim::Repeat>()->condition, marker->as<prim::Repeat>()->values,
               opener);
      std::get<step::Turn>(steps_[opener].action).last = here;
      if (plan_.target.is_gpu()) overlap_iterations(opener, here);
      // What the loop reads from outside must last through all its iterations.
      for (auto& [buffer, last] : last_use_) {
        if (first_use_[buffer] < opener && last > opener) last = here;
      }
    }
  }

  void add_releases() {
    for (int buffer = 0; buffer < plan_.buffers.size(); ++buffer) {
      const auto last = last_use_.find(buffer);
      if (last != last_use_.end() && plan_.buffers[buffer].home == Buffer::Home::kArena) {
        steps_[last->second].releases.push_back(buffer);
      }
    }
  }

 private:
  /// Lets the first group of a loop's body run beside the last group of the iteration before, if it needs nothing from
  /// that group. For example, a recurrence's next state need not wait for the output of this one.
  void overlap_iterations(std::size_t opener, std::size_t closer) {
    const auto& turn = std::get<step::Turn>(steps_[closer].action);
    if (!turn.counts.empty()) return;
    std::vector<std::vector<step::Launch*>> groups;
    bool reads_table = false;
    for (std::size_t at = opener + 1; at < closer; ++at) {
      if (std::holds_alternative<step::Check>(steps_[at].action)) continue;
      // Such a readback waits only the first time.
      if (const auto* readback = std::get_if<step::Readback>(&steps_[at].action);
          readback != nullptr && !readback->places.empty()) {
        reads_table = true;
        continue;
      }
      auto* launch = std::get_if<step::Launch>(&steps_[at].action);
      if (launch == nullptr) return;
      if (!launch->independent) groups.emplace_back();
      groups.back().push_back(launch);
    }
    if (groups.size() == 1 &&
        std::ranges::all_of(groups[0], [&](const step::Launch* launch) { return only_appends(launch->kernel, turn); }))
      groups[0].front()->independent = true;
    // Otherwise one launch in each iteration must wait, since memory is reused only after a wait.
    if (groups.size() < 2 || reads_table) return;

    std::unordered_set<int> unfinished;
    for (const step::Launch* launch : groups.back()) {
      for (const Placement& store : plan_.kernels[launch->kernel].stores) unfinished.insert(store.buffer);
    }
    const auto is_unfinished_state = [&](int buffer) {
      const auto state = std::ranges::find(turn.states, buffer);
      return state != turn.states.end() && unfinished.contains(turn.yields[state - turn.states.begin()]);
    };
    const auto gets_new_memory = [&](const Placement& store) {
      const Buffer& buffer = plan_.buffers[store.buffer];
      return buffer.home == Buffer::Home::kArena && buffer.extends < 0 && first_use_.at(store.buffer) > opener;
    };
    for (const step::Launch* launch : groups.front()) {
      if (std::ranges::any_of(traffic_.reads[launch->kernel], is_unfinished_state) ||
          !std::ranges::all_of(plan_.kernels[launch->kernel].stores, gets_new_memory))
        return;
    }
    groups.front().front()->independent = true;
  }

  /// Whether a kernel of a loop's body needs no earlier iteration, and no memory but the end of what the loop appends
  /// to.
  bool only_appends(int index, const step::Turn& turn) const {
    const Kernel& kernel = plan_.kernels[index];
    return kernel.scratch < 0 &&
           std::ranges::find_first_of(traffic_.reads[index], turn.states) == traffic_.reads[index].end() &&
           std::ranges::all_of(kernel.stores,
                               [&](const Placement& store) { return plan_.buffers[store.buffer].extends >= 0; });
  }

  int add_chooser(Value branch) {
    if (!plan_.target.branches_on_device || branch->counted.empty()) return -1;
    plan_.kernels.push_back({.kind = Kernel::Kind::kSpecial, .head = branch, .root = branch, .members = {branch}});
    return static_cast<int>(plan_.kernels.size()) - 1;
  }

  void add_turn(Value marker, Value loop, const Expr& condition, const std::vector<Expr>& values, std::size_t first) {
    step::Turn turn{marker,
                    plan_.shapes.add(condition),
                    ids_of(loop->as<prim::Loop>()->symbols),
                    plan_.shapes.add_all(values),
                    traffic_.yields.at(marker),
                    traffic_.states.at(loop),
                    first,
                    steps_.size()};
    for (int id = loop->id; id < marker->id; ++id) {
      if (const int count = plan_.graph->nodes[id].defined_count(); count >= 0) turn.counts.push_back(count);
    }
    std::vector<int> buffers = turn.yields;
    buffers.insert(buffers.end(), turn.states.begin(), turn.states.end());
    add({turn, turn.yields}, buffers);
  }

  Plan& plan_;
  const Traffic& traffic_;
  std::vector<Step>& steps_;
  std::unordered_map<int, std::size_t> first_use_;
  std::unordered_map<int, std::size_t> last_use_;
  /// The steps that opened the current scopes.
  std::vector<std::size_t> open_;
};

void schedule_setup(Plan& plan, const Traffic& traffic, const std::vector<int>& order) {
  StepList list(plan, traffic, plan.setup);
  for (const int kernel : order) {
    if (!plan.kernels[kernel].is_setup) continue;
    for (const int buffer : traffic.reads[kernel]) list.upload(buffer);
    list.launch({kernel});
  }
  for (int buffer = 0; buffer < plan.buffers.size(); ++buffer) list.upload(buffer);
  list.add_releases();
}

// Between two readbacks or markers, checks and guards come before all kernels, so that a run that must fail launches
// nothing first. One that depends on a count must follow the kernel that finds it.
void schedule_run(Plan& plan, const Traffic& traffic, const std::vector<int>& order) {
  StepList list(plan, traffic, plan.steps);
  auto next = order.begin();
  const auto launch_before = [&](std::size_t position) {
    std::deque<int> pending;
    for (; next != order.end() && traffic.positions[*next] < position; ++next) {
      if (!plan.kernels[*next].is_setup) pending.push_back(*next);
    }
    list.launch_in_groups(std::move(pending));
  };
  for (const Node& node : plan.graph->nodes) {
    const Value value(&node);
    if (node.is_effect() && !node.counted.empty()) launch_before(node.id);
    if (const auto* check = node.as<prim::Check>()) {
      list.add({step::Check{value, plan.shapes.add(check->condition), plan.shapes.add_all(check->arguments)}});
    } else if (const auto* guard = node.as<prim::Guard>()) {
      list.add({step::Guard{value, plan.shapes.add(guard->value)}});
    } else if (node.is<prim::Readback>()) {
      launch_before(node.id);
      const int buffer = traffic.readbacks.at(node.inputs[0]);
      list.add({step::Readback{value, buffer, ids_of(node.elements),
                               plan.shapes.add_all(node.as<prim::Readback>()->places)}},
               {buffer});
    } else if (node.is_marker()) {
      launch_before(node.id);
      list.add_marker(value);
    }
  }
  launch_before(plan.graph->nodes.size() + 1);
  list.add_releases();
}

}  // namespace

void schedule(Plan& plan, const Traffic& traffic) {
  std::vector<int> order(plan.kernels.size());
  std::iota(order.begin(), order.end(), 0);
  // Copies were added last, and at one position they stay behind the kernel whose result they read.
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return traffic.positions[a] < traffic.positions[b]; });
  schedule_setup(plan, traffic, order);
  schedule_run(plan, traffic, order);
}

}  // namespace steppe
