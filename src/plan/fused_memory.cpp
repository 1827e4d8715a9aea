// The loads and stores of fused code, and how neighbouring ones become vectors.
#include <algorithm>
#include <map>

#include "plan/fused_code.h"

namespace steppe {
namespace {

/// Accesses to consecutive elements, the first of them at `offset`.
struct Run {
  Expr offset;
  std::vector<std::size_t> members;
};

/// Splits accesses into aligned runs of a power of two. Only those with equal `classes` may share one.
std::vector<Run> find_runs(const std::vector<Expr>& offsets, const Registers& classes, int widest) {
  std::unordered_map<Digest, std::size_t> numbers;
  std::vector<std::multimap<std::int64_t, std::size_t>> families;
  for (std::size_t i = 0; i < offsets.size(); ++i) {
    const Digest family = (offsets[i] - offsets[i].offset()).digest().add(classes[i]);
    const std::size_t number = numbers.emplace(family, families.size()).first->second;
    if (number == families.size()) families.emplace_back();
    families[number].emplace(offsets[i].offset(), i);
  }
  std::vector<Run> runs;
  for (auto& family : families) {
    while (!family.empty()) {
      const std::int64_t first = family.begin()->first;
      Run run{offsets[family.begin()->second]};
      int length = 1;
      while (length < widest && family.contains(first + length)) ++length;
      int width = widest;
      while (width > length || run.offset.known_factor() % width != 0) width /= 2;
      for (int lane = 0; lane < width; ++lane) {
        const auto member = family.lower_bound(first + lane);
        run.members.push_back(member->second);
        family.erase(member);
      }
      runs.push_back(std::move(run));
    }
  }
  return runs;
}

int widest_vector(const Plan& plan, const Placement& placement) {
  return plan.target.is_gpu() ? kBufferAlignment / static_cast<int>(size_of(plan.buffers[placement.buffer].dtype)) : 1;
}

}  // namespace

Registers FusedCode::load(const Placement& placement, const Sites& sites) {
  const Buffer& buffer = plan_.buffers[placement.buffer];
  std::vector<Expr> offsets;
  Registers guards;
  for (const Site& site : sites) {
    offsets.push_back(offset_of(placement, site.index));
    guards.push_back(site.guard);
  }
  Registers registers(sites.size());
  for (const Run& run : find_runs(offsets, guards, widest_vector(plan_, placement))) {
    Instruction load{Instruction::Code::kLoad, arithmetic_type(buffer.dtype)};
    load.guard = guards[run.members[0]];
    if (load.guard != kAlways && writer_.constant_in(load.guard) == 0) {
      for (const std::size_t member : run.members) registers[member] = writer_.constant(load.type, 0);
      continue;
    }
    load.width = static_cast<int>(run.members.size());
    const Expr start = speculates_ ? 0 : writer_.start_of(run.offset);
    load.immediate = writer_.use_buffer(placement.buffer, false, start);
    load.operands = {writer_.index(run.offset - start)};
    if (speculates_ && strays(run.offset)) {
      const DType natural = writer_.index_type() == DType::kInt32 ? DType::kUint32 : DType::kUint64;
      const Register end = writer_.cast(writer_.index(max(buffer.size - load.width + 1, 0)), natural);
      load.guard =
          writer_.both(load.guard, writer_.apply(MapOp::kLess, {writer_.cast(load.operands[0], natural), end}));
    }
    const Register loaded = writer_.add(load);
    for (int lane = 0; lane < load.width; ++lane) {
      Instruction pick{Instruction::Code::kLane, load.type};
      pick.immediate = lane;
      pick.operands = {loaded};
      registers[run.members[lane]] = load.width == 1 ? loaded : writer_.add(std::move(pick));
    }
  }
  return registers;
}

bool FusedCode::strays(const Expr& offset) const {
  bool found = false;
  for_each_symbol(offset, [&](const ExprNode& symbol) {
    found |= symbol.origins == static_cast<unsigned>(Origin::kLocal) && symbol.digest != exact_.digest();
  });
  return found;
}

void FusedCode::store(const Placement& placement, const Points& points, const Registers& values) {
  const DType dtype = plan_.buffers[placement.buffer].dtype;
  std::vector<Expr> offsets;
  Registers classes;
  for (const Point& point : points) offsets.push_back(offset_of(placement, point.index));
  for (std::size_t i = 0; i < points.size(); ++i) {
    // A vector may end in the padding, so there the guard of its first lane serves for all.
    const bool follows = placement.padded && i > 0 && points[i].index.back() == points[i - 1].index.back() + 1 &&
                         offsets[i] == offsets[i - 1] + 1;
    classes.push_back(follows ? classes.back() : points[i].guard);
  }
  const int widest =
      std::min(widest_vector(plan_, placement), placement.padded ? padded_elements(dtype) : kBufferAlignment);
  const prim::Scatter* scatter = kernel_.scatters() ? kernel_.root->as<prim::Scatter>() : nullptr;
  const bool accumulates = scatter != nullptr && scatter->op;
  for (const Run& run : find_runs(offsets, classes, accumulates ? 1 : widest)) {
    Instruction store{Instruction::Code::kStore, arithmetic_type(dtype), accumulates ? *scatter->op : MapOp::kAdd};
    store.accumulates = accumulates;
    store.width = static_cast<int>(run.members.size());
    const Expr start = writer_.start_of(run.offset);
    store.immediate = writer_.use_buffer(placement.buffer, true, start);
    store.guard = points[run.members[0]].guard;
    store.operands = {writer_.index(run.offset - start)};
    for (const std::size_t member : run.members) {
      const Register guard = points[member].guard == store.guard ? kAlways : points[member].guard;
      store.operands.push_back(writer_.apply(MapOp::kSelect, {guard, values[member], writer_.constant(store.type, 0)}));
    }
    if (dtype == DType::kFloat16 && kernel_.root.dtype() != dtype) {
      store.overflow = writer_.add_failure({Failure::Kind::kHalfOverflow, source_of(kernel_.head)});
    }
    writer_.add(std::move(store));
  }
}

void FusedCode::raise_peak(const SideResult& peak, const Points& points, const Registers& values) {
  const bool negates = peak.value->as<prim::Peak>()->negates;
  const Register zero = writer_.constant(DType::kFloat32, 0);
  Register end = zero;
  for (std::size_t i = 0; i < points.size(); ++i) {
    const Register term = writer_.apply(MapOp::kSelect, {points[i].guard, values[i], zero});
    end = writer_.apply(negates ? MapOp::kMin : MapOp::kMax, {end, term});
  }
  // The range of halves is that of their stored values.
  end = writer_.cast(end, kernel_.root.dtype());
  // As a parameter, the column leaves layers the same code.
  writer_.add({.code = Instruction::Code::kRaise,
               .type = DType::kFloat32,
               .width = prim::Peak::kSlots,
               .immediate = writer_.use_buffer(peak.place.buffer, true, peak.place.offset),
               .operands = {writer_.index(peak.place.strides[0]), writer_.apply(MapOp::kAbs, {end})}});
}

void FusedCode::store_once(const SideResult& scalar, const Point& point) {
  const Expr flat = offset_of(row_major_placement(0, kernel_.root.shape()), point.index);
  const Point only{Index(scalar.value.rank()), writer_.narrow(point.guard, equal(flat, 0))};
  store(scalar.place, {only}, evaluate(scalar.value, {{only.index}}));
}

}  // namespace steppe
