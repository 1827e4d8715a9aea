#include "plan/plan.h"

#include <algorithm>
#include <set>

#include "plan/schedule.h"

namespace steppe {
namespace {

/// A Concat that is stored by parts has no kernel, so the kernels of its parts answer for it.
void credit_sources(Plan& plan, const std::vector<Values>& users, const std::vector<Role>& roles) {
  for (Kernel& kernel : plan.kernels) {
    std::set<int> sources;
    for (const Value member : kernel.members) {
      // A shared leaf remembers only the first node that used it, and a view that ends another kernel's work is free.
      const bool is_borrowed = member->inputs.empty() || (member->is<prim::Reshape>() && member->id < kernel.head->id);
      if (!is_borrowed || member == kernel.root) sources.insert(member->sources.begin(), member->sources.end());
    }
    for (const Value user : users[kernel.root->id]) {
      if (roles[user->id].by_parts) sources.insert(user->sources.begin(), user->sources.end());
    }
    kernel.sources.assign(sources.begin(), sources.end());
  }
}

}  // namespace

std::vector<int> Kernel::written_buffers() const {
  std::vector<int> buffers;
  for (const Placement& store : stores) buffers.push_back(store.buffer);
  for (const SideResult& side : side_results) buffers.push_back(side.place.buffer);
  if (scratch >= 0) buffers.push_back(scratch);
  return buffers;
}

Plan make_plan(std::unique_ptr<Graph> graph, const Target& target) {
  Plan plan{std::move(graph), target};
  const std::vector<Values> users = users_of(*plan.graph);
  const std::vector<Role> roles = fuse(plan, users);
  schedule(plan, place(plan, users, roles));
  credit_sources(plan, users, roles);
  for (const Value input : plan.graph->inputs) plan.input_shapes.push_back(plan.shapes.add_all(input.shape()));
  for (const Value output : plan.graph->outputs) plan.output_shapes.push_back(plan.shapes.add_all(output.shape()));
  return plan;
}

}  // namespace steppe
