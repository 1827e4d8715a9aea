#pragma once

#include <functional>
#include <optional>
#include <unordered_map>
#include <vector>

#include "plan/indexing.h"
#include "plan/plan.h"
#include "plan/program_writer.h"

namespace steppe {

/// An element to compute. Where `guard` does not hold, the index may be out of range and nothing is touched.
struct Point {
  Index index;
  Register guard = kAlways;
};
using Points = std::vector<Point>;
using Registers = std::vector<Register>;

/// Writes the code that computes tensors of a plan at given points: stored tensors are loaded, and all others are
/// computed in place. Neighbouring points share their work, and become vector loads and stores where that is provably
/// aligned.
class FusedCode {
 public:
  FusedCode(const Plan& plan, const Kernel& kernel, ProgramWriter& writer);

  /// One register for each point.
  Registers evaluate(Value value, const Points& points);
  /// Evaluates the kernel's root and writes it to all its stores. The points are those of the tensor before the
  /// kernel's views, or of a scatter's updates. Of neighbours along the last axis, a later one may fail its guard only
  /// by lying past the end.
  void store_root(Points points);

  /// Whether `value` is only loaded, and so is zero at a point whose guard fails.
  bool is_loaded(Value value) const;

  /// From now on `value` is not computed: `provider` gives its registers.
  void provide(Value value, std::function<Registers(const Points&)> provider);
  /// `value` is in `registers` at `points`, and is asked for nowhere else.
  void bind(Value value, const Points& points, const Registers& registers);
  /// Loads ignore the guards of the points that follow, and check their own offset instead, so that points with
  /// different guards can share them. `exact` is a coordinate that is in range at every point. Not for a kernel that
  /// checks indices.
  void speculate_loads(const Expr& exact) {
    speculates_ = true;
    exact_ = exact;
  }

 private:
  /// A point whose guard is the one that loads obey.
  using Site = Point;
  using Sites = Points;

  static Digest key_of(Value value, const Site& site);
  Sites sites_at(const Points& points) const;
  const Placement* placement_of(Value value) const;
  Point point_in_result(Value view, const Point& point);
  void spell_as_pairs(Points& points, std::int64_t distance);
  Registers at(Value value, const Sites& sites);
  /// Zero, and no code, at a site whose guard is known to fail.
  Registers where_reached(Value value, const Sites& sites);
  Registers operand_at(Value operand, Sites sites);
  Registers compute(Value value, const Sites& sites);
  Registers compute_iota(Value value, const Sites& sites);
  Registers compute_view(Value value, const Sites& sites);
  Registers compute_known(Value value, const Sites& sites);
  Registers compute_map(Value value, const Sites& sites);
  Registers compute_pad(Value value, const Sites& sites);
  Registers compute_concat(Value value, const Sites& sites);
  Registers compute_cache_update(Value value, const Sites& sites);
  Sites indexed_sites(Value value, const std::vector<bool>& checks, const Sites& sites);
  Registers compute_gather(Value value, const Sites& sites);
  Registers compute_reduce(Value value, const Sites& sites);
  std::optional<Expr> as_index(Value value, Index index) const;
  Expr checked_index(Value gather, const Dim& extent, Register given, Site& site);
  int source_of(Value value) const;

  // In fused_memory.cpp.
  Registers load(const Placement& placement, const Sites& sites);
  bool strays(const Expr& offset) const;
  void store(const Placement& placement, const Points& points, const Registers& values);
  void raise_peak(const SideResult& peak, const Points& points, const Registers& values);
  /// Stores the scalar if `point` is the root's first.
  void store_once(const SideResult& scalar, const Point& point);

  const Plan& plan_;
  const Kernel& kernel_;
  ProgramWriter& writer_;
  bool speculates_ = false;
  Expr exact_;
  std::unordered_map<Value, std::function<Registers(const Points&)>> providers_;
};

}  // namespace steppe
