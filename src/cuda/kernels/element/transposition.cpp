#include "cuda/kernels/element/transposition.h"

#include <algorithm>
#include <unordered_set>

namespace steppe::cuda {
namespace {

/// A thread loads vectors of `kReadLanes`. A warp has 8 threads along the source and 4 along the result.
constexpr int kReadLanes = 4;
constexpr int kReadThreads = 8;
constexpr int kWriteThreads = 4;
/// With shorter axes, too many of a warp's threads would be idle.
constexpr std::int64_t kShortestAxis = 16;

Shape warps_of(const Transposition& t, int lanes) {
  return {product(t.before), product(t.between), ceil_div(product(t.read), kReadLanes * kReadThreads),
          ceil_div(t.written, lanes * kWriteThreads)};
}

class TranspositionFinder {
 public:
  TranspositionFinder(const Plan& plan, const Kernel& kernel) : plan_(plan), root_(kernel.root) {}

  /// `probes` are where the root's first element comes from in `value`, and then its neighbour along each axis.
  std::optional<Transposition> visit(Value value, std::vector<Index> probes) {
    if (!seen_.insert(value).second) return std::nullopt;
    if (const auto found = plan_.placements.find(value); found != plan_.placements.end() && value != root_)
      return classify(found->second, probes);
    if (value->is<prim::View, prim::Reshape>()) {
      for (Index& probe : probes) probe = index_in_input(*value, probe);
      return visit(value->inputs[0], probes);
    }
    for (const Value input : value->inputs) {
      if (!value->is<prim::Map, prim::Stored>() || input.shape() != value.shape()) continue;
      if (auto found = visit(input, probes)) return found;
    }
    return std::nullopt;
  }

 private:
  std::optional<Transposition> classify(const Placement& source, const std::vector<Index>& probes) const {
    const auto stride = [&](int axis) { return offset_of(source, probes[axis + 1]) - offset_of(source, probes[0]); };
    const int last = root_.rank() - 1;
    int end = last;
    while (end > 0 && (root_.dim(end - 1) == 1 || stride(end - 1) != 1)) --end;
    if (end == 0 || stride(last) == 1 || stride(last) == 0) return std::nullopt;
    const auto axes = [&](int from, int to) { return Shape(root_.shape().begin() + from, root_.shape().begin() + to); };
    int first = end - 1;
    while (first > 0 && stride(first - 1) == product(axes(first, end))) --first;
    if (std::min(product(axes(first, end)).range().high, root_.dim(last).range().high) < kShortestAxis)
      return std::nullopt;
    return Transposition{axes(0, first), axes(first, end), axes(end, last), root_.dim(last)};
  }

  const Plan& plan_;
  Value root_;
  std::unordered_set<Value> seen_;
};

}  // namespace

Dim Transposition::threads(int lanes) const { return product(warps_of(*this, lanes)) * 32; }

Points Transposition::points(ProgramWriter& writer, int lanes) const {
  Shape places = warps_of(*this, lanes);
  places.insert(places.end(), {kWriteThreads, kReadThreads});
  Index place = unflatten(writer.coordinate(0, threads(lanes)), places);
  // As symbols, the coordinates show that a vector is aligned.
  for (std::size_t axis = 0; axis < places.size(); ++axis)
    place[axis] = places[axis] == 1 ? 0 : Expr::coordinate(writer.index(place[axis]), places[axis]);
  const auto inside = [&](const Expr& first, int lane, int count, const Dim& extent) {
    while (extent.known_factor() % count != 0) count /= 2;
    return less(first + lane / count * count, extent);
  };
  const Expr line = (place[2] * kReadThreads + place[5]) * kReadLanes;
  const Expr column = (place[3] * kWriteThreads + place[4]) * lanes;
  Points tile;
  for (int i = 0; i < kReadLanes * lanes; ++i) {
    Index index = unflatten(place[0], before);
    for (const Index& part : {unflatten(line + i / lanes, read), unflatten(place[1], between), {column + i % lanes}})
      index.insert(index.end(), part.begin(), part.end());
    const Register guard = writer.narrow(kAlways, inside(line, i / lanes, kReadLanes, product(read)));
    tile.push_back({index, writer.narrow(guard, inside(column, i % lanes, lanes, written))});
  }
  return tile;
}

std::optional<Transposition> find_transposition(const Plan& plan, const Kernel& kernel) {
  const int rank = kernel.root.rank();
  if (kernel.copies || kernel.scatters() || rank < 2) return std::nullopt;
  std::vector<Index> probes(rank + 1, Index(rank));
  for (int axis = 0; axis < rank; ++axis) probes[axis + 1][axis] = kernel.root.dim(axis) == 1 ? 0 : 1;
  return TranspositionFinder(plan, kernel).visit(kernel.root, probes);
}

}  // namespace steppe::cuda
