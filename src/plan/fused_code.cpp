// What each primitive computes at a point.
#include "plan/fused_code.h"

#include <algorithm>

#include "base/fail.h"
#include "ir/stored_order.h"
#include "plan/column_pairs.h"

namespace steppe {
namespace {

/// Whether it quantises or dequantises, or folds the constants for that. A bias is dequantised from int32.
bool is_quantised(const Plan& plan, const Kernel& kernel) {
  if (kernel.is_setup && plan.graph->multiplies_codes) return true;
  return std::ranges::any_of(kernel.members, [&](Value member) {
    const auto* map = member->as<prim::Map>();
    if (byte_product_of(*member) || (map != nullptr && converts_codes(map->op))) return true;
    if (!member->is_map(MapOp::kCast)) return false;
    const DType from = member->inputs[0].dtype();
    const DType to = member.dtype();
    return (is_float(from) && is_byte(to)) || (is_byte(from) && to == DType::kInt32) ||
           (kernel.is_setup && from == DType::kInt32 && is_float(to));
  });
}

}  // namespace

FusedCode::FusedCode(const Plan& plan, const Kernel& kernel, ProgramWriter& writer)
    : plan_(plan), kernel_(kernel), writer_(writer) {}

Digest FusedCode::key_of(Value value, const Site& site) {
  Digest key;
  key.add(0x5e).add(value->id).add(site.guard);
  for (const Expr& coordinate : site.index) key.add(coordinate.digest());
  return key;
}

FusedCode::Sites FusedCode::sites_at(const Points& points) const {
  Sites sites;
  for (const Point& point : points) sites.push_back({point.index, speculates_ ? kAlways : point.guard});
  return sites;
}

const Placement* FusedCode::placement_of(Value value) const {
  const auto found = plan_.placements.find(value);
  if (found == plan_.placements.end()) return nullptr;
  if (kernel_.copies) return &found->second;
  const bool is_own = kernel_.kind == Kernel::Kind::kElement ? std::ranges::count(kernel_.members, value) != 0
                                                             : value == kernel_.root || value == kernel_.codes;
  return is_own ? nullptr : &found->second;
}

Registers FusedCode::evaluate(Value value, const Points& points) { return at(value, sites_at(points)); }

void FusedCode::provide(Value value, std::function<Registers(const Points&)> provider) {
  providers_[value] = std::move(provider);
}

void FusedCode::bind(Value value, const Points& points, const Registers& registers) {
  const Sites sites = sites_at(points);
  for (std::size_t i = 0; i < sites.size(); ++i) writer_.remember(key_of(value, sites[i]), registers[i]);
}

void FusedCode::store_root(Points points) {
  ColumnPairs pairs(kernel_.head);
  const auto keep_points_of = [&](Value value) {
    if (!pairs.is_one_half(value)) return;
    for (std::size_t i = 0; 2 * i < points.size(); ++i) points[i] = points[2 * i];
    points.resize(points.size() / 2);
  };
  for (const Value view : kernel_.views) {
    keep_points_of(view->inputs[0]);
    const Registers values = evaluate(view->inputs[0], points);
    for (Point& point : points) point = point_in_result(view, point);
    pairs.pass(view);
    if (pairs.are_halves()) spell_as_pairs(points, pairs.distance());
    bind(view, points, values);
  }
  const Value root = kernel_.root;
  keep_points_of(root);
  const Registers values = evaluate(kernel_.scatters() ? root->inputs.back() : root, points);
  if (kernel_.scatters()) points = indexed_sites(root, root->as<prim::Scatter>()->checked, points);
  const auto first_of_codes = kernel_.stores.end() - kernel_.stores_of_codes;
  for (auto placement = kernel_.stores.begin(); placement != kernel_.stores.end(); ++placement)
    store(*placement, points, placement < first_of_codes ? values : evaluate(kernel_.codes, points));
  for (const SideResult& side : kernel_.side_results)
    side.value->is<prim::Peak>() ? raise_peak(side, points, values) : store_once(side, points.front());
}

Point FusedCode::point_in_result(Value view, const Point& point) {
  Point moved{index_in_result(*view, point.index), point.guard};
  for (int axis = 0; axis < view.rank() && is_crop(view); ++axis) {
    const Expr& start = view->as<prim::View>()->starts[axis];
    const Expr coordinate = point.index[axis] - start;
    if (start != 0) moved.guard = writer_.narrow(moved.guard, less_equal(0, coordinate));
    if (start + view.dim(axis) != view->inputs[0].dim(axis))
      moved.guard = writer_.narrow(moved.guard, less(coordinate, view.dim(axis)));
  }
  return moved;
}

// A slice of either half must then arrive at the very expressions of the points that are bound.
void FusedCode::spell_as_pairs(Points& points, std::int64_t distance) {
  for (std::size_t i = 0; i < points.size(); i += 2) {
    Expr& column = points[i].index.back();
    if (less_equal(0, column) != 1 || less(column, distance) != 1)
      column = writer_.symbol_for(writer_.index(column), distance);
    points[i + 1] = points[i];
    points[i + 1].index.back() = column + distance;
  }
}

Registers FusedCode::at(Value value, const Sites& sites) {
  std::vector<Digest> keys;
  std::unordered_map<Digest, std::size_t> pending;
  Sites missing;
  for (const Site& site : sites) {
    keys.push_back(key_of(value, site));
    if (!writer_.recall(keys.back()) && pending.emplace(keys.back(), missing.size()).second) missing.push_back(site);
  }
  if (!missing.empty()) {
    const Registers computed = compute(value, missing);
    for (const auto& [key, position] : pending) writer_.remember(key, computed[position]);
  }
  Registers registers;
  for (const Digest& key : keys) registers.push_back(writer_.recall(key).value_or(kAlways));
  return registers;
}

Registers FusedCode::operand_at(Value operand, Sites sites) {
  for (Site& site : sites) {
    for (int axis = 0; axis < operand.rank(); ++axis) {
      if (operand.dim(axis) == 1) site.index[axis] = 0;
    }
  }
  return at(operand, sites);
}

Registers FusedCode::compute(Value value, const Sites& sites) {
  if (const auto provider = providers_.find(value); provider != providers_.end()) return provider->second(sites);
  if (const Placement* placement = placement_of(value)) return load(*placement, sites);
  const auto unplaced = []() -> Registers {
    expect(false, "what a kernel cannot compute in place is stored");
    return {};
  };
  return value->dispatch<Registers>(
      [&](const prim::Map&) { return compute_map(value, sites); },
      [&](const prim::Known&) { return compute_known(value, sites); },
      [&](const prim::Pad&) { return compute_pad(value, sites); },
      [&](const prim::Concat&) { return compute_concat(value, sites); },
      [&](const prim::CacheUpdate&) { return compute_cache_update(value, sites); },
      [&](const prim::Gather&) { return compute_gather(value, sites); },
      [&](const prim::Reduce&) { return compute_reduce(value, sites); },
      [&](const prim::Stored&) { return at(value->inputs[0], sites); },
      [&](const prim::Iota&) { return compute_iota(value, sites); },
      [&](const OneOf<prim::View, prim::Reshape> auto&) { return compute_view(value, sites); },
      [&](const OneOf<prim::Input, prim::Constant, prim::Scatter, prim::Scores, prim::State, prim::TileSums,
                      prim::Peak> auto&) { return unplaced(); },
      [&](const NeverFused auto&) { return unplaced(); });
}

Registers FusedCode::compute_iota(Value value, const Sites& sites) {
  const int axis = value->as<prim::Iota>()->axis;
  Registers registers;
  for (const Site& site : sites) registers.push_back(writer_.cast(writer_.index(site.index[axis]), value.dtype()));
  return registers;
}

Registers FusedCode::compute_view(Value value, const Sites& sites) {
  Sites inner;
  for (const Site& site : sites) inner.push_back({index_in_input(*value, site.index), site.guard});
  return at(value->inputs[0], inner);
}

Registers FusedCode::compute_known(Value value, const Sites& sites) {
  const std::vector<Expr>& elements = value->elements;
  // Each layer has scales and zero points of its own. As parameters, they leave the layers the same code.
  if (elements.size() == 1 && size_of(value.dtype()) <= 4 && value.dtype() != DType::kBool && plan_.target.is_gpu() &&
      is_quantised(plan_, kernel_))
    return Registers(sites.size(), writer_.parameter(arithmetic_type(value.dtype()), elements[0]));
  Registers registers;
  for (const Site& site : sites) {
    Register chosen = writer_.host_value(value.dtype(), elements[0]);
    const Expr flat = elements.size() == 1 ? 0 : offset_of(row_major_placement(0, value.shape()), site.index);
    for (std::size_t i = 1; i < elements.size(); ++i) {
      chosen = writer_.apply(
          MapOp::kSelect, {writer_.condition(equal(flat, i)), writer_.host_value(value.dtype(), elements[i]), chosen});
    }
    registers.push_back(chosen);
  }
  return registers;
}

Registers FusedCode::compute_map(Value value, const Sites& sites) {
  const MapOp op = value->as<prim::Map>()->op;
  std::vector<Registers> operands;
  for (const Value input : value->inputs) operands.push_back(operand_at(input, sites));
  Registers registers;
  for (std::size_t i = 0; i < sites.size(); ++i) {
    Registers own;
    for (const Registers& operand : operands) own.push_back(operand[i]);
    registers.push_back(op == MapOp::kCast ? writer_.cast(own[0], value.dtype()) : writer_.apply(op, std::move(own)));
  }
  return registers;
}

Registers FusedCode::compute_pad(Value value, const Sites& sites) {
  const prim::Pad& pad = *value->as<prim::Pad>();
  const Value x = value->inputs[0];
  Sites inner = sites;
  Registers inside(sites.size(), kAlways);
  for (std::size_t i = 0; i < sites.size(); ++i) {
    for (int axis = 0; axis < x.rank(); ++axis) {
      Expr& coordinate = inner[i].index[axis];
      coordinate = coordinate - pad.before[axis];
      if (pad.before[axis] != 0) inside[i] = writer_.narrow(inside[i], less_equal(0, coordinate));
      if (pad.after[axis] != 0) inside[i] = writer_.narrow(inside[i], less(coordinate, x.dim(axis)));
    }
    inner[i].guard = writer_.both(inner[i].guard, inside[i]);
  }
  Registers registers = at(x, inner);
  // A load gives zeros where its guard fails.
  if (uniform_constant(value->inputs[prim::Pad::kFill]) == 0 && is_loaded(x)) return registers;
  const Register fill = at(value->inputs[prim::Pad::kFill], {Site{}})[0];
  for (std::size_t i = 0; i < sites.size(); ++i)
    registers[i] = writer_.apply(MapOp::kSelect, {inside[i], registers[i], fill});
  return registers;
}

Registers FusedCode::compute_concat(Value value, const Sites& sites) {
  const int axis = value->as<prim::Concat>()->axis;
  Registers registers;
  Expr start;
  for (std::size_t part = 0; part < value->inputs.size(); ++part) {
    const Value x = value->inputs[part];
    Sites inner = sites;
    Registers reached(sites.size(), kAlways);
    for (std::size_t i = 0; i < sites.size(); ++i) {
      Expr& coordinate = inner[i].index[axis];
      coordinate = coordinate - start;
      if (part > 0) reached[i] = writer_.narrow(kAlways, less_equal(0, coordinate));
      inner[i].guard = writer_.both(inner[i].guard, reached[i]);
      if (part + 1 < value->inputs.size())
        inner[i].guard = writer_.narrow(inner[i].guard, less(coordinate, x.dim(axis)));
    }
    const Registers own = where_reached(x, inner);
    if (part == 0) registers = own;
    for (std::size_t i = 0; i < sites.size(); ++i)
      registers[i] = writer_.apply(MapOp::kSelect, {reached[i], own[i], registers[i]});
    start = start + x.dim(axis);
  }
  return registers;
}

Registers FusedCode::compute_cache_update(Value value, const Sites& sites) {
  using enum prim::CacheUpdate::Operand;
  const prim::CacheUpdate& update = *value->as<prim::CacheUpdate>();
  const Dim& length = value->inputs[kFresh].dim(update.axis);
  const Dim& room = value->inputs[kPast].dim(update.axis);
  const auto number = [&](const Expr& expr) { return writer_.host_value(DType::kInt64, expr); };
  const Registers firsts = operand_at(value->inputs[kFirst], sites);
  Sites past = sites;
  Sites fresh = sites;
  Registers is_fresh;
  Registers is_kept;
  for (std::size_t i = 0; i < sites.size(); ++i) {
    const Expr& place = sites[i].index[update.axis];
    Register offset = writer_.apply(MapOp::kSub, {writer_.cast(writer_.index(place), DType::kInt64), firsts[i]});
    const Register is_before = writer_.apply(MapOp::kLess, {offset, number(0)});
    if (update.is_circular)
      offset = writer_.apply(MapOp::kSelect, {is_before, writer_.apply(MapOp::kAdd, {offset, number(room)}), offset});
    is_fresh.push_back(writer_.apply(
        MapOp::kLess, {writer_.cast(offset, DType::kUint64), writer_.cast(number(length), DType::kUint64)}));
    is_kept.push_back(update.cleared_end ? is_before : writer_.apply(MapOp::kNot, {is_fresh[i]}));
    if (room != value.dim(update.axis)) is_kept[i] = writer_.narrow(is_kept[i], less(place, room));
    past[i].guard = writer_.both(past[i].guard, is_kept[i]);
    fresh[i].guard = writer_.both(fresh[i].guard, is_fresh[i]);
    const Register inside = writer_.apply(MapOp::kSelect, {is_fresh[i], offset, number(0)});
    fresh[i].index[update.axis] = writer_.symbol_for(writer_.cast(inside, writer_.index_type()), length);
  }
  const Registers older = where_reached(value->inputs[kPast], past);
  Registers registers = where_reached(value->inputs[kFresh], fresh);
  for (std::size_t i = 0; i < sites.size(); ++i) {
    const Register zero = writer_.constant(writer_.type_of(older[i]), 0);
    const Register kept = writer_.apply(MapOp::kSelect, {is_kept[i], older[i], zero});
    registers[i] = writer_.apply(MapOp::kSelect, {is_fresh[i], registers[i], kept});
  }
  return registers;
}

Registers FusedCode::where_reached(Value value, const Sites& sites) {
  const auto is_reached = [&](const Site& site) {
    return site.guard == kAlways || writer_.constant_in(site.guard) != 0;
  };
  Sites reached;
  std::ranges::copy_if(sites, std::back_inserter(reached), is_reached);
  const Registers computed = at(value, reached);
  Registers registers;
  auto next = computed.begin();
  for (const Site& site : sites) registers.push_back(is_reached(site) ? *next++ : writer_.constant(value.dtype(), 0));
  return registers;
}

bool FusedCode::is_loaded(Value value) const {
  const auto only_moves = [](Value x) {
    return x->is<prim::View, prim::Reshape, prim::Stored>() ||
           (x->is<prim::Pad>() && uniform_constant(x->inputs[prim::Pad::kFill]) == 0);
  };
  while (placement_of(value) == nullptr && only_moves(value)) value = value->inputs[0];
  return placement_of(value) != nullptr;
}

std::optional<Expr> FusedCode::as_index(Value value, Index index) const {
  if (!is_integer(value.dtype()) || placement_of(value) != nullptr) return std::nullopt;
  for (int axis = 0; axis < value.rank(); ++axis) {
    if (value.dim(axis) == 1) index[axis] = 0;
  }
  if (const auto* iota = value->as<prim::Iota>()) return index[iota->axis];
  if (value->is<prim::Known>() && value->elements.size() == 1) {
    // Index arithmetic may be 32 bits wide.
    constexpr std::int64_t kModest = 1 << 20;
    const Expr& element = value->elements[0];
    return element.has(Origin::kData) || std::abs(element.offset()) > kModest ? std::nullopt : std::optional(element);
  }
  if (value->is<prim::View, prim::Reshape>()) return as_index(value->inputs[0], index_in_input(*value, index));
  const bool is_linear = value->is_map(MapOp::kAdd) || value->is_map(MapOp::kSub) || value->is_map(MapOp::kMul);
  if (!is_linear || value.dtype() != DType::kInt64) return std::nullopt;
  const auto a = as_index(value->inputs[0], index);
  const auto b = a ? as_index(value->inputs[1], index) : std::nullopt;
  return b ? std::optional(apply(value->as<prim::Map>()->op, value.dtype(), value.dtype(), {*a, *b})) : std::nullopt;
}

int FusedCode::source_of(Value value) const {
  if (!value->sources.empty()) return value->sources.front();
  return kernel_.sources.empty() ? -1 : kernel_.sources.front();
}

// A bad index reads nothing, and fails the run.
Expr FusedCode::checked_index(Value gather, const Dim& extent, Register given, Site& site) {
  const Register wide = writer_.cast(given, DType::kInt64);
  const Register length = writer_.host_value(DType::kInt64, extent);
  const Register from_end = writer_.apply(MapOp::kLess, {wide, writer_.constant(DType::kInt64, 0)});
  const Register wrapped = writer_.apply(MapOp::kSelect, {from_end, writer_.apply(MapOp::kAdd, {wide, length}), wide});
  const Register valid =
      writer_.apply(MapOp::kLess, {writer_.cast(wrapped, DType::kUint64), writer_.cast(length, DType::kUint64)});
  Instruction failure{Instruction::Code::kFail};
  failure.guard = writer_.both(site.guard, writer_.apply(MapOp::kNot, {valid}));
  failure.immediate = writer_.add_failure({Failure::Kind::kBadIndex, source_of(gather), extent});
  writer_.add(std::move(failure));
  site.guard = writer_.both(site.guard, valid);
  const DType type = writer_.index_type();
  return writer_.symbol_for(
      writer_.apply(MapOp::kSelect, {valid, writer_.cast(wrapped, type), writer_.constant(type, 0)}), extent);
}

FusedCode::Sites FusedCode::indexed_sites(Value value, const std::vector<bool>& checks, const Sites& sites) {
  const Value data = value->inputs[0];
  Sites inner;
  for (const Site& site : sites) inner.push_back({Index(data.rank()), site.guard});
  for (int axis = 0; axis < data.rank(); ++axis) {
    const Value indices = value->inputs[axis + 1];
    const bool checked = checks[axis];
    const bool is_formula = !checked && as_index(indices, sites[0].index);
    const Registers given = is_formula ? Registers() : operand_at(indices, sites);
    for (std::size_t i = 0; i < sites.size(); ++i) {
      Expr& coordinate = inner[i].index[axis];
      if (is_formula) {
        coordinate = as_index(indices, sites[i].index).value_or(0);
      } else if (checked) {
        coordinate = checked_index(value, data.dim(axis), given[i], inner[i]);
      } else {
        coordinate = writer_.symbol_for(writer_.cast(given[i], writer_.index_type()), data.dim(axis));
      }
    }
  }
  return inner;
}

Registers FusedCode::compute_gather(Value value, const Sites& sites) {
  return at(value->inputs[0], indexed_sites(value, value->as<prim::Gather>()->checked, sites));
}

// The planner leaves a reduction to a point's own thread only when its extents are small constants.
Registers FusedCode::compute_reduce(Value value, const Sites& sites) {
  const prim::Reduce& reduce = *value->as<prim::Reduce>();
  const Value x = value->inputs[0];
  const Shape taps = permuted(x.shape(), reduce.axes);
  expect(product(taps).is_constant(), "an unrolled reduction has constant extents");
  Registers totals;
  for (std::int64_t tap = 0; tap < product(taps).offset(); ++tap) {
    const Index position = unflatten(tap, taps);
    Sites inner = sites;
    for (Site& site : inner) {
      for (std::size_t i = 0; i < position.size(); ++i) site.index[reduce.axes[i]] = position[i];
    }
    const Registers terms = at(x, inner);
    if (tap == 0) totals = terms;
    for (std::size_t i = 0; tap > 0 && i < sites.size(); ++i)
      totals[i] = writer_.apply(reduce.op, {totals[i], terms[i]});
  }
  return totals;
}

}  // namespace steppe
