#include "ir/fold.h"

#include <algorithm>

#include "ir/builder.h"

namespace steppe {
namespace {

using Extents = std::vector<std::int64_t>;

bool advance(Extents& index, const Extents& extents) {
  for (std::size_t axis = index.size(); axis-- > 0;) {
    if (++index[axis] < extents[axis]) return true;
    index[axis] = 0;
  }
  return false;
}

/// Computes one element of a node at a time, from inputs whose shapes are static.
class Folder {
 public:
  Folder(const Node& node, const std::vector<std::vector<Expr>>& inputs, std::vector<Extents> extents)
      : node_(node), inputs_(inputs), extents_(std::move(extents)) {}

  std::optional<Expr> element(const Extents& index, std::int64_t flat) const {
    return node_.dispatch<std::optional<Expr>>(
        [&](const OneOf<prim::Reshape, prim::Stored> auto&) { return inputs_[0][inputs_[0].size() == 1 ? 0 : flat]; },
        [&](const prim::Iota& iota) { return Expr(index[iota.axis]); },
        [&](const prim::Map& map) { return mapped(map.op, index); },
        [&](const prim::View& view) { return viewed(view, index); },
        [&](const prim::Pad& pad) { return padded(pad, index); },
        [&](const prim::Concat& concat) { return joined(concat.axis, index); },
        [&](const prim::Gather& gather) { return gathered(gather, index); },
        [&](const prim::Reduce& reduce) { return reduced(reduce, index); },
        [&](const prim::Scan& scan) { return scanned(scan, index); },
        [](const OneOf<prim::Input, prim::Constant, prim::Known, prim::Scatter, prim::CacheUpdate, prim::Scores,
                       prim::TileSums, prim::Peak, prim::State> auto&) { return std::nullopt; },
        [](const NeverFused auto&) { return std::nullopt; });
  }

 private:
  /// Axes of extent 1 broadcast.
  Expr at(std::size_t input, const Extents& index) const {
    if (inputs_[input].size() == 1) return inputs_[input][0];
    std::int64_t flat = 0;
    for (std::size_t axis = 0; axis < index.size(); ++axis) {
      flat = flat * extents_[input][axis] + (extents_[input][axis] == 1 ? 0 : index[axis]);
    }
    return inputs_[input].at(flat);
  }

  bool contains(const Extents& index) const {
    for (std::size_t axis = 0; axis < index.size(); ++axis) {
      if (index[axis] < 0 || index[axis] >= extents_[0][axis]) return false;
    }
    return true;
  }

  Expr mapped(MapOp op, const Extents& index) const {
    std::vector<Expr> operands;
    for (std::size_t i = 0; i < inputs_.size(); ++i) operands.push_back(at(i, index));
    return apply(op, node_.inputs.back().dtype(), node_.dtype, operands);
  }

  std::optional<Expr> viewed(const prim::View& view, const Extents& index) const {
    std::vector<Expr> source = view.starts;
    for (std::size_t axis = 0; axis < index.size(); ++axis) {
      const auto& from = view.axes[axis];
      if (from.source >= 0) source[from.source] = source[from.source] + from.step * index[axis];
    }
    const auto place = static_extents(source);
    return place && contains(*place) ? std::optional(at(0, *place)) : std::nullopt;
  }

  std::optional<Expr> padded(const prim::Pad& pad, Extents index) const {
    const auto before = static_extents(pad.before);
    if (!before) return std::nullopt;
    for (std::size_t axis = 0; axis < index.size(); ++axis) index[axis] -= (*before)[axis];
    return contains(index) ? at(0, index) : inputs_[prim::Pad::kFill][0];
  }

  Expr joined(int axis, Extents index) const {
    std::size_t part = 0;
    while (index[axis] >= extents_[part][axis]) index[axis] -= extents_[part++][axis];
    return at(part, index);
  }

  /// A bad index is left for the run to report: the node may lie in a branch that is never taken.
  std::optional<Expr> gathered(const prim::Gather& gather, const Extents& index) const {
    Extents source;
    for (std::size_t axis = 0; axis < gather.checked.size(); ++axis) {
      const auto place = at(axis + 1, index).constant();
      if (!place) return std::nullopt;
      source.push_back(*place < 0 && gather.checked[axis] ? *place + extents_[0][axis] : *place);
    }
    return contains(source) ? std::optional(at(0, source)) : std::nullopt;
  }

  std::optional<Expr> reduced(const prim::Reduce& reduce, Extents index) const {
    if (node_.inputs[0].size().offset() > Builder::kMaxKnownElements) return std::nullopt;
    const DType dtype = arithmetic_type(node_.dtype);
    Extents span;
    for (const int axis : reduce.axes) span.push_back(extents_[0][axis]);
    std::optional<Expr> total;
    Extents place(span.size());
    do {
      for (std::size_t i = 0; i < span.size(); ++i) index[reduce.axes[i]] = place[i];
      total = total ? apply(reduce.op, dtype, dtype, {*total, at(0, index)}) : at(0, index);
    } while (advance(place, span));
    return dtype == node_.dtype ? *total : apply(MapOp::kCast, dtype, node_.dtype, {*total});
  }

  std::optional<Expr> scanned(const prim::Scan& scan, Extents index) const {
    if (scan.op == prim::Scan::Op::kLogSumExp) return std::nullopt;
    const MapOp op = scan.op == prim::Scan::Op::kSum ? MapOp::kAdd : MapOp::kMul;
    const std::int64_t last = extents_[0][1] - 1;
    const std::int64_t terms = (scan.is_reversed ? last - index[1] : index[1]) + (scan.is_exclusive ? 0 : 1);
    Expr total = identity_of(op, node_.dtype);
    for (std::int64_t term = 0; term < terms; ++term) {
      index[1] = scan.is_reversed ? last - term : term;
      total = term == 0 ? at(0, index) : apply(op, node_.dtype, node_.dtype, {total, at(0, index)});
    }
    return total;
  }

  const Node& node_;
  const std::vector<std::vector<Expr>>& inputs_;
  std::vector<Extents> extents_;
};

std::vector<Expr> fold_uniform(const Node& node, const std::vector<std::vector<Expr>>& inputs) {
  std::vector<Expr> operands;
  for (const auto& input : inputs) {
    if (input.size() != 1) return {};
    operands.push_back(input[0]);
  }
  if (const auto* map = node.as<prim::Map>()) return {apply(map->op, node.inputs.back().dtype(), node.dtype, operands)};
  const bool moves = node.is<prim::View, prim::Reshape, prim::Stored, prim::Pad, prim::Concat>();
  const auto same = [&](const Expr& operand) { return operand == operands[0]; };
  if (moves && std::all_of(operands.begin(), operands.end(), same)) return {operands[0]};
  return {};
}

}  // namespace

std::optional<std::vector<std::int64_t>> static_extents(const Shape& shape) {
  Extents extents;
  for (const Dim& dim : shape) {
    if (!dim.is_constant()) return std::nullopt;
    extents.push_back(dim.offset());
  }
  return extents;
}

std::vector<Expr> fold_elements(const Node& node, const std::vector<std::vector<Expr>>& inputs) {
  if (std::any_of(inputs.begin(), inputs.end(), std::mem_fn(&std::vector<Expr>::empty))) return {};
  if (auto uniform = fold_uniform(node, inputs); !uniform.empty()) return uniform;
  const auto extents = static_extents(node.shape);
  if (!extents) return {};
  const std::int64_t size = product(node.shape).offset();
  if (size <= 0 || size > Builder::kMaxKnownElements) return {};
  std::vector<Extents> input_extents;
  for (const Value input : node.inputs) {
    auto known = static_extents(input.shape());
    if (!known) return {};
    input_extents.push_back(std::move(*known));
  }
  const Folder folder(node, inputs, std::move(input_extents));
  std::vector<Expr> elements;
  Extents index(extents->size());
  do {
    auto element = folder.element(index, static_cast<std::int64_t>(elements.size()));
    if (!element) return {};
    elements.push_back(std::move(*element));
  } while (advance(index, *extents));
  return elements;
}

}  // namespace steppe
