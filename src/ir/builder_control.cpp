// Branches and loops. Each tries its best form first, and takes back what it built if that form does not serve.
#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "ir/builder.h"
#include "ir/fold.h"
#include "ir/stored_order.h"

namespace steppe {
namespace {

/// A loop of at most this many iterations and nodes is spelled out, which lets it join a CUDA graph.
constexpr std::int64_t kMaxUnrolledTrips = 8;
constexpr std::size_t kMaxUnrolledNodes = 2000;
/// Nested loops settle their forms together, in a few buildings of the outermost. After this many, as when one body is
/// called with two ranks, each loop settles its own.
constexpr int kMaxRebuilds = 16;

/// Whether running it needlessly costs little and cannot fail.
bool is_harmless(const Node& node) {
  return node.dispatch<bool>(
      [](const prim::Gather& gather) { return std::ranges::count(gather.checked, true) == 0; },
      [](const OneOf<prim::Map, prim::View, prim::Reshape, prim::Pad, prim::Concat, prim::Reduce, prim::Stored,
                     prim::CacheUpdate, prim::Scores, prim::Sort, prim::Compact, prim::Suppress, prim::Scan> auto&) {
        return true;
      },
      [](const OneOf<prim::Scatter, prim::RoiAlign, prim::Recurrence, prim::RecurrenceStep, prim::State, prim::Iterate,
                     prim::Moments, prim::Fourier, prim::TileSums, prim::Peak> auto&) { return false; },
      [](const In<Category::kLeaf, Category::kTransfer> auto&) { return true; },
      [](const In<Category::kAnchor, Category::kMarker, Category::kHostStep> auto&) { return false; });
}

bool are_alike(const Values& a, const Values& b) {
  return std::ranges::equal(a, b, [](Value x, Value y) { return x.dtype() == y.dtype() && x.rank() == y.rank(); });
}

Shape stack_shape(const Dim& count, Shape each) {
  each.insert(each.begin(), count);
  return each;
}

}  // namespace

struct Builder::Checkpoint {
  std::size_t nodes = 0;
  std::size_t sources = 0;
  std::size_t input_symbols = 0;
  std::size_t twins = 0;
  std::size_t scopes = 0;
  int guards = 0;
  bool is_provisional = false;
  std::vector<int> current_sources;
  std::unordered_map<Expr, std::int64_t> pinned;
  std::unordered_map<Value, std::vector<Expr>> host_elements;
};

void Builder::cross_marker(const Node& marker) {
  if (!marker.is<prim::If, prim::Loop>()) {
    // Constants belong to no scope.
    const auto own = std::remove_if(
        twin_log_.begin() + static_cast<std::ptrdiff_t>(scopes_.back().twins), twin_log_.end(),
        [&](const Digest& digest) { return !twins_.at(digest)->is_constant && twins_.erase(digest) != 0; });
    twin_log_.erase(own, twin_log_.end());
    host_elements_ = std::move(scopes_.back().host_elements);
    scopes_.pop_back();
  }
  if (marker.is<prim::If, prim::Else, prim::Loop>())
    scopes_.push_back({marker.id, false, twin_log_.size(), host_elements_});
}

Builder::Checkpoint Builder::checkpoint() const {
  return {graph_.nodes.size(),
          graph_.sources.size(),
          graph_.input_symbols.size(),
          twin_log_.size(),
          scopes_.size(),
          guard_count_,
          is_provisional_,
          sources_,
          pinned_,
          host_elements_};
}

void Builder::roll_back(const Checkpoint& to) {
  for (; twin_log_.size() > to.twins; twin_log_.pop_back()) twins_.erase(twin_log_.back());
  graph_.nodes.resize(to.nodes);
  graph_.sources.resize(to.sources);
  for (Node& node : graph_.nodes) std::erase_if(node.sources, [&](int source) { return source >= to.sources; });
  graph_.input_symbols.resize(to.input_symbols);
  scopes_.resize(to.scopes);
  guard_count_ = to.guards;
  is_provisional_ = to.is_provisional;
  sources_ = to.current_sources;
  pinned_ = to.pinned;
  host_elements_ = to.host_elements;
}

const Builder::Scope* Builder::innermost_loop() const {
  const auto loop = std::find_if(scopes_.rbegin(), scopes_.rend(), [&](const Scope& scope) {
    return scope.marker >= 0 && graph_.nodes[scope.marker].is<prim::Loop>();
  });
  return loop == scopes_.rend() ? nullptr : &*loop;
}

Values Builder::branch(Value condition, const std::function<Values(bool)>& body, Site site) {
  const std::vector<Expr> known = host_elements(condition, 0);
  if (!known.empty() && known[0].is_constant()) return body(known[0] != 0);
  const Expr holds = known.empty() ? compact(reshape(condition, {1})).dim(0) : known[0];
  const Checkpoint start = checkpoint();
  try {
    if (!known.empty() && holds.has(Origin::kCount) && forms_[site].may_flatten) {
      if (auto results = try_speculating(holds, body)) return *results;
      forms_[site].may_flatten = site == nullptr;
      roll_back(start);
    }
    if (auto results = try_branching(holds, body)) return *results;
  } catch (const UncertainGuard&) {  // NOLINT(bugprone-empty-catch)
  } catch (const Error& error) {
    // A branch may be impossible for these inputs, and then is an error only when taken.
    if (error.kind() != ErrorKind::kInvalidModel) throw;
  }
  roll_back(start);
  return body(pin(holds, "the condition") != 0);
}

// Exporters guard some work against an empty tensor. The work is harmless on one, and cheaper than a branch.
std::optional<Values> Builder::try_speculating(const Expr& condition, const std::function<Values(bool)>& body) {
  const auto first = static_cast<std::ptrdiff_t>(graph_.nodes.size());
  const std::vector<int> sources = sources_;
  scopes_.push_back({scopes_.empty() ? -1 : scopes_.back().marker});
  const Values yes = body(true);
  const Values no = body(false);
  scopes_.pop_back();
  sources_ = sources;
  if (!are_alike(yes, no) || !std::all_of(graph_.nodes.begin() + first, graph_.nodes.end(), is_harmless))
    return std::nullopt;
  Values results;
  for (std::size_t i = 0; i < yes.size(); ++i) {
    const Value full = yes[i].size() == 0 ? no[i] : yes[i];
    if (full.rank() == 0 || (yes[i].dim(0) != 0 && no[i].dim(0) != 0)) return std::nullopt;
    if (!std::equal(yes[i].shape().begin() + 1, yes[i].shape().end(), no[i].shape().begin() + 1)) return std::nullopt;
    results.push_back(slice(full, 0, 0, steppe::select(condition, yes[i].dim(0), no[i].dim(0))));
  }
  return results;
}

std::optional<Values> Builder::try_branching(const Expr& condition, const std::function<Values(bool)>& body) {
  const std::vector<int> sources = sources_;
  add(prim::If{condition}, {}, DType::kBool, {});
  Values yes = body(true);
  sources_ = sources;
  std::vector<Axes> orders;
  for (Value& result : yes) {
    orders.push_back(stored_order(result).value_or(axis_range(0, result.rank())));
    result = yield(transpose(result, orders.back()));
  }
  add(prim::Else{}, {}, DType::kBool, {});
  Values no = body(false);
  sources_ = sources;
  if (!are_alike(yes, no)) return std::nullopt;
  for (std::size_t i = 0; i < no.size(); ++i) no[i] = yield(transpose(no[i], orders[i]));
  add(prim::EndIf{}, {}, DType::kBool, {});
  Values results;
  for (std::size_t i = 0; i < yes.size(); ++i) {
    Shape shape;
    for (int axis = 0; axis < yes[i].rank(); ++axis)
      shape.push_back(steppe::select(condition, yes[i].dim(axis), no[i].dim(axis)));
    results.push_back(transpose(add(prim::Merge{}, {yes[i], no[i]}, yes[i].dtype(), shape), inverse(orders[i])));
  }
  return results;
}

Values Builder::loop(const Expr& trips, Value enters, const Values& initial, const LoopBody& body, Site site) {
  Form own;
  Form& form = site != nullptr ? forms_[site] : own;
  Expr runs = steppe::less(0, trips);
  if (enters) runs = both(runs, elements(enters, "the loop's condition").front());
  if (runs == 1 && trips.is_constant() && trips.offset() <= kMaxUnrolledTrips && form.may_flatten) {
    const Checkpoint start = checkpoint();
    if (auto results = try_unrolling(trips.offset(), initial, body)) return *results;
    form.may_flatten = false;
    roll_back(start);
  }
  const bool is_outermost = innermost_loop() == nullptr;
  if (is_outermost) rebuilds_ = 0;
  const bool settles = !is_provisional_ && (is_outermost || site == nullptr || rebuilds_ >= kMaxRebuilds);
  for (bool surely_runs = false;; ++rebuilds_) {
    const Checkpoint start = checkpoint();
    try {
      Values results = add_loop(trips, runs, initial, body, form, surely_runs);
      if (!settles || !is_provisional_) return results;
      roll_back(start);
    } catch (const ProvisionalGuard&) {
      if (!settles) throw;
      roll_back(start);
    } catch (const UncertainGuard&) {
      roll_back(start);
      if (surely_runs) throw;
      surely_runs = pin(runs, "whether the loop runs") != 0;
      if (!surely_runs) return initial;
    }
  }
}

std::optional<Values> Builder::try_unrolling(std::int64_t trips, Values carried, const LoopBody& body) {
  const std::size_t first = graph_.nodes.size();
  const std::vector<int> sources = sources_;
  std::vector<Values> stacks;
  for (std::int64_t i = 0; i < trips; ++i) {
    const Iteration step = body(scalar(i), carried);
    sources_ = sources;
    if ((step.goes_on && uniform_constant(step.goes_on) != 1) || graph_.nodes.size() - first > kMaxUnrolledNodes)
      return std::nullopt;
    carried = step.carried;
    stacks.resize(step.stacked.size());
    for (std::size_t j = 0; j < stacks.size(); ++j) stacks[j].push_back(unsqueeze(step.stacked[j], {0}));
  }
  for (const Values& parts : stacks) carried.push_back(concat(parts, 0));
  return carried;
}

// A stack is carried as a flat list, to which each iteration appends. If the body shows that `form` does not serve,
// this mends the form, and gives provisional results, which have only the right types, ranks and fixed extents.
Values Builder::add_loop(const Expr& trips, const Expr& enters, const Values& initial, const LoopBody& body, Form& form,
                         bool surely_runs) {
  const std::vector<int> sources = sources_;
  const auto new_extent = [&] { return new_symbol(Origin::kData, {0, std::int64_t{1} << 46}, {}); };
  const Expr iteration = new_extent();
  Values starts = initial;
  for (const DType dtype : form.stack_types) starts.push_back(known(dtype, {0}, {0}));
  form.varies.resize(starts.size());
  for (std::size_t i = 0; i < starts.size(); ++i) {
    if (form.varies[i].size() != starts[i].rank()) form.varies[i].assign(starts[i].rank(), i >= initial.size());
  }
  prim::Loop opening{enters, {iteration}, {0}};
  std::vector<Shape> shapes;
  for (std::size_t i = 0; i < starts.size(); ++i) {
    Shape& shape = shapes.emplace_back(starts[i].shape());
    for (int axis = 0; axis < shape.size(); ++axis) {
      if (!form.varies[i][axis]) continue;
      opening.values.push_back(shape[axis]);
      opening.symbols.push_back(shape[axis] = new_extent());
    }
    starts[i] = yield(starts[i]);
  }
  for (std::size_t i = 0; i < form.stacked_extents; ++i) {
    opening.values.emplace_back(0);
    opening.symbols.push_back(new_extent());
  }
  const auto carried_by = [&](Value marker) {
    Values carried;
    for (int i = 0; i < starts.size(); ++i)
      carried.push_back(add(prim::Carried{i}, {marker}, starts[i].dtype(), shapes[i]));
    return carried;
  };
  const Value loop = add(opening, starts, DType::kBool, {});
  scopes_.back().may_pin = surely_runs;
  const Values carried = carried_by(loop);
  Iteration step = body(scalar(iteration), {carried.begin(), carried.begin() + std::ssize(initial)});
  sources_ = sources;
  if (!are_alike(initial, step.carried)) {
    fail(ErrorKind::kUnsupported, "a carried value changes its type or rank from one iteration to the next.");
  }

  std::vector<DType> stack_types;
  for (const Value part : step.stacked) stack_types.push_back(part.dtype());
  bool is_settled = std::exchange(form.stack_types, stack_types) == stack_types;
  for (std::size_t i = 0; is_settled && i < step.stacked.size(); ++i)
    step.carried.push_back(
        concat({carried[initial.size() + i], reshape(step.stacked[i], {step.stacked[i].size()})}, 0));
  const bool is_counted_out = !step.goes_on || uniform_constant(step.goes_on) == 1;
  prim::Repeat closing{steppe::less(iteration + 1, trips), {iteration + 1}, is_counted_out ? trips - iteration : 1};
  Values ends{loop};
  for (std::size_t i = 0; i < step.carried.size(); ++i) {
    for (int axis = 0; axis < shapes[i].size(); ++axis) {
      if (form.varies[i][axis]) closing.values.push_back(step.carried[i].dim(axis));
      if (form.varies[i][axis] || step.carried[i].dim(axis) == shapes[i][axis]) continue;
      form.varies[i][axis] = true;
      shapes[i][axis] = new_extent();
      is_settled = false;
    }
    ends.push_back(yield(step.carried[i]));
  }
  const auto depends_on_iteration = [&](const Dim& extent) {
    bool has_own_count = false;
    for_each_count(extent, [&](int count) { has_own_count = has_own_count || count > iteration.node()->id; });
    return has_own_count || extent.has(Origin::kData);
  };
  std::vector<Shape> part_shapes;
  std::size_t stacked_extents = 0;
  for (const Value part : step.stacked) {
    for (Dim& extent : part_shapes.emplace_back(part.shape())) {
      if (!depends_on_iteration(extent) || ++stacked_extents > form.stacked_extents || !is_settled) continue;
      closing.values.push_back(extent);
      extent = opening.symbols[closing.values.size() - 1];
    }
  }
  if (std::exchange(form.stacked_extents, stacked_extents) != stacked_extents || !is_settled) {
    is_provisional_ = true;
    Values results = carried_by(add(closing, ends, DType::kBool, {}));
    results.resize(initial.size());
    for (std::size_t i = 0; i < step.stacked.size(); ++i) {
      const prim::Carried stack{static_cast<int>(results.size())};
      results.push_back(add(stack, {loop}, stack_types[i], stack_shape(iteration, part_shapes[i])));
    }
    return results;
  }
  if (step.goes_on) closing.condition = both(closing.condition, elements(step.goes_on, "the loop's condition").front());
  Values results = carried_by(add(closing, ends, DType::kBool, {}));
  for (std::size_t i = 0; i < step.stacked.size(); ++i) {
    Value& stack = results[initial.size() + i];
    const Shape shape = stack_shape(iteration, part_shapes[i]);
    require_equal(stack.size(), product(shape),
                  "a scan output changed its shape between iterations: it has {} elements, not {}.");
    stack = add(prim::Reshape{}, {stack}, stack.dtype(), shape);
  }
  return results;
}

// A loop that takes its extents from a table's rows reads the table back once, not a row at a time.
std::vector<Expr> Builder::pick_from_outside_loop(Value value) {
  const auto* view = value->as<prim::View>();
  const auto extents = static_extents(value.shape());
  const Scope* loop = innermost_loop();
  if (view == nullptr || !extents || loop == nullptr || value->inputs[0]->id > loop->marker) return {};
  const Value table = value->inputs[0];
  prim::Readback readback{"the host needs the values from which a loop takes its extents"};
  std::vector<Expr> elements;
  for (std::int64_t flat = 0; flat < value.size().offset(); ++flat) {
    std::vector<Expr> index = view->starts;
    std::int64_t rest = flat;
    for (int axis = value.rank(); axis-- > 0; rest /= (*extents)[axis]) {
      const auto& from = view->axes[axis];
      if (from.source >= 0) index[from.source] = index[from.source] + from.step * (rest % (*extents)[axis]);
    }
    Expr& place = readback.places.emplace_back();
    for (int axis = 0; axis < table.rank(); ++axis) place = place * table.dim(axis) + index[axis];
    elements.push_back(new_element(value.dtype(), {}));
  }
  add(std::move(readback), {table}, value.dtype(), value.shape(), elements);
  return elements;
}

}  // namespace steppe
