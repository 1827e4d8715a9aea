#include "passes/loops/counted_loop.h"

#include <algorithm>

namespace steppe {

std::optional<CountedLoop> CountedLoop::find(Rewriter& r, Value loop) {
  const auto& nodes = loop->graph->nodes;
  const Value repeat(&*std::find_if(nodes.begin() + loop->id + 1, nodes.end(), std::mem_fn(&Node::is_marker)));
  const auto* closing = repeat->as<prim::Repeat>();
  if (closing == nullptr) return std::nullopt;
  const Expr& number = loop->as<prim::Loop>()->symbols[0];
  const Expr trips = closing->remaining + number;
  if (closing->remaining == 1 || closing->condition != less(number + 1, trips)) return std::nullopt;
  const CountedLoop found(r, loop, repeat, r.definitions()(trips));
  return found.trips().range().high > 1 && found.enters() != 0 ? std::optional(found) : std::nullopt;
}

Values CountedLoop::body() const {
  Values nodes;
  for (int id = loop_->id + 1; id < repeat_->id; ++id) nodes.emplace_back(&loop_->graph->nodes[id]);
  return nodes;
}

Value CountedLoop::carried_by(Value marker, int index) const {
  const Values& users = r_.users(marker);
  const auto found = std::ranges::find_if(
      users, [&](Value user) { return user->is<prim::Carried>() && user->as<prim::Carried>()->index == index; });
  return found == users.end() ? Value() : *found;
}

std::vector<CountedLoop::Carry> CountedLoop::carries() const {
  std::vector<Carry> carries;
  for (int i = 0; i < loop_->inputs.size(); ++i) {
    const Value next = repeat_->inputs[i + 1]->inputs[0];
    Carry carry{Carry::Kind::kState, r_[loop_->inputs[i]->inputs[0]], carried_by(loop_, i), next,
                carried_by(repeat_, i)};
    const bool collects = carry.current && r_.only_user(carry.current) == next && r_.only_user(next) &&
                          std::ranges::count(next->inputs, carry.current) == 1 && next->inputs[0] == carry.current;
    if (next == carry.current) {
      carry.kind = Carry::Kind::kUnchanged;
    } else if (collects && next->is<prim::Concat>() && next->inputs.size() == 2) {
      carry.kind = Carry::Kind::kAppended;
    } else if (collects && next->is<prim::Scatter>()) {
      carry.kind = Carry::Kind::kAssigned;
    }
    carries.push_back(carry);
  }
  return carries;
}

Expr CountedLoop::enters() const { return r_.definitions()(loop_->as<prim::Loop>()->condition); }

Expr CountedLoop::first_value(std::size_t symbol) const {
  return r_.definitions()(loop_->as<prim::Loop>()->values[symbol]);
}

Expr CountedLoop::next_value(std::size_t symbol) const {
  return r_.definitions()(repeat_->as<prim::Repeat>()->values[symbol]);
}

bool CountedLoop::has_bounded_trips() const {
  constexpr std::int64_t kMaxConstantTrips = 1 << 22;
  return !trips_.has(Origin::kData) && trips_.constant().value_or(0) <= kMaxConstantTrips;
}

void CountedLoop::add_checks(const std::vector<HoistedCheck>& checks) const {
  for (const auto& [source, check] : checks) {
    r_.builder().set_sources(source->sources);
    if (check.condition != 1) r_.builder().add(check, {}, DType::kBool, {});
  }
}

void CountedLoop::replace(const std::vector<Carry>& carries, const std::vector<Expr>& final_values) const {
  for (std::size_t i = 0; i < final_values.size(); ++i) r_.define(symbols()[i], final_values[i]);
  r_.replace(loop_);
  r_.replace(repeat_);
  // Constants belong to no scope.
  for (const Value old : body()) {
    if (!old->is_constant) r_.replace(old);
  }
  for (const Carry& carry : carries) {
    if (carry.after) r_.replace(carry.after, r_.builder().relabel(carry.last, r_.definitions()(carry.after.shape())));
  }
}

Value append_all(Value initial, Value parts, int axis) {
  Builder& b = builder_of(initial);
  Shape shape = initial.shape();
  shape[axis] = parts.dim(0) * parts.dim(axis + 1);
  return b.concat({initial, plain_reshape(b.move_axis(parts, 0, axis), shape)}, axis);
}

}  // namespace steppe
