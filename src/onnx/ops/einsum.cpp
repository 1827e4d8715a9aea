// Einsum, as a chain of batched matrix products.
#include <algorithm>
#include <map>

#include "onnx/ops/common.h"

namespace steppe::onnx {
namespace {

/// A letter's code; or, for the axes that "..." stands for, -1 for the last, -2 for the one before, and so on.
using Labels = std::vector<int>;

struct Operand {
  Value value;
  Labels labels;
};

bool contains(const Labels& labels, int label) {
  return std::find(labels.begin(), labels.end(), label) != labels.end();
}
int place_in(const Labels& labels, int label) {
  return static_cast<int>(std::find(labels.begin(), labels.end(), label) - labels.begin());
}

Labels operator+(Labels a, const Labels& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

Labels parse_term(std::string_view term, int ellipsis_rank) {
  const std::size_t ellipsis = term.find("...");
  Labels labels;
  for (std::size_t i = 0; i < term.size(); ++i) {
    if (i == ellipsis) {
      labels = labels + axis_range(-ellipsis_rank, 0);
      i += 2;
    } else if ((term[i] >= 'a' && term[i] <= 'z') || (term[i] >= 'A' && term[i] <= 'Z')) {
      labels.push_back(term[i]);
    } else {
      invalid("the equation has the term {}, but a term holds only letters and one \"...\".", quote(term));
    }
  }
  return labels;
}

/// Takes the diagonal where a label repeats.
Operand without_repeats(Builder& b, const Operand& operand) {
  Labels labels;
  Shape shape;
  for (int axis = 0; axis < operand.value.rank(); ++axis) {
    const int place = place_in(labels, operand.labels[axis]);
    if (place == labels.size()) {
      labels.push_back(operand.labels[axis]);
      shape.push_back(operand.value.dim(axis));
    }
    b.require_equal(shape[place], operand.value.dim(axis), "one label stands for extents of both {} and {}.");
  }
  if (labels == operand.labels) return operand;
  const Values at = coordinates(b, shape);
  Values indices;
  for (const int label : operand.labels) indices.push_back(at[place_in(labels, label)]);
  return {gather_inside(b, operand.value, indices), labels};
}

/// The operand's axes in the order of `labels`, summed over those that are not among them.
Value arranged(Builder& b, const Operand& operand, const Labels& labels) {
  Axes order;
  for (const int label : labels) order.push_back(place_in(operand.labels, label));
  for (int axis = 0; axis < operand.value.rank(); ++axis) {
    if (!contains(order, axis)) order.push_back(axis);
  }
  const Axes summed = axis_range(static_cast<int>(labels.size()), operand.value.rank());
  return b.squeeze(sum(b, b.transpose(operand.value, order), summed), summed);
}

/// The product of two operands, summed over the labels that are not `needed` later.
Operand contract(Builder& b, const Operand& left, const Operand& right, const Labels& needed) {
  Labels batch;
  Labels rows;
  Labels inner;
  Labels columns;
  for (const int label : left.labels) {
    if (contains(right.labels, label)) {
      (contains(needed, label) ? batch : inner).push_back(label);
    } else if (contains(needed, label)) {
      rows.push_back(label);
    }
  }
  for (const int label : right.labels) {
    if (!contains(left.labels, label) && contains(needed, label)) columns.push_back(label);
  }
  const int first = static_cast<int>(batch.size());
  const int row_end = first + static_cast<int>(rows.size());
  const int inner_end = first + static_cast<int>(inner.size());
  const Value a = arranged(b, left, batch + rows + inner);
  const Value c = arranged(b, right, batch + inner + columns);
  const Shape depth = b.broadcast_shapes(extents(a, row_end, a.rank()), extents(c, first, inner_end));
  const Shape row_shape = extents(a, first, row_end);
  const Shape column_shape = extents(c, inner_end, c.rank());
  const auto matrix = [&](Value x, const Shape& height, const Shape& width) {
    const Shape leading = extents(x, 0, first);
    return b.reshape(b.expand(x, joined(leading, joined(height, width))),
                     joined(leading, {product(height), product(width)}));
  };
  const Value p = matrix(a, row_shape, depth);
  const Value q = matrix(c, depth, column_shape);
  const Value y = inner.empty() ? p * q : b.matmul(p, q);
  return {b.reshape(y, joined(extents(y, 0, first), joined(row_shape, column_shape))), batch + rows + columns};
}

std::vector<Operand> parse_operands(std::string_view terms, const Values& inputs) {
  require_length(std::count(terms.begin(), terms.end(), ',') + 1, inputs.size(), "the equation's left side");
  std::vector<Operand> operands;
  for (const Value input : inputs) {
    const std::string_view term = terms.substr(0, terms.find(','));
    terms.remove_prefix(std::min(term.size() + 1, terms.size()));
    operands.push_back({input, parse_term(term, input.rank() + 3 - static_cast<int>(term.size()))});
    if (operands.back().labels.size() != input.rank()) {
      invalid("the term {} does not fit an input of rank {}.", quote(term), input.rank());
    }
  }
  return operands;
}

/// With no `term`, the result has the axes of "..." and then, in order, the letters that appear once.
Labels result_labels(std::optional<std::string_view> term, const std::vector<Operand>& operands) {
  std::map<int, int> uses;
  for (const Operand& operand : operands) {
    for (const int label : operand.labels) ++uses[label];
  }
  Labels labels;
  if (!term) {
    for (const auto& [label, count] : uses) {
      if (label < 0 || count == 1) labels.push_back(label);
    }
    return labels;
  }
  for (const int label : parse_term(*term, uses.empty() ? 0 : -uses.begin()->first)) {
    if (!uses.contains(label) || contains(labels, label)) {
      invalid("the result's term is {}, but each of its letters must appear once there, and in an input's.",
              quote(*term));
    }
    labels.push_back(label);
  }
  return labels;
}

Value lower_einsum(Builder& b, OnnxNode& node) {
  std::string text = node.text("equation");
  std::erase(text, ' ');
  const std::string_view equation = text;
  const std::size_t arrow = equation.find("->");
  std::vector<Operand> operands = parse_operands(equation.substr(0, arrow), node.inputs());
  const Labels result = result_labels(
      arrow == std::string_view::npos ? std::nullopt : std::optional(equation.substr(arrow + 2)), operands);
  // One product rounds only its result, so halves need not be widened for it.
  const auto is_kept_for_product = [&](int label) {
    return contains(result, label) || (contains(operands[0].labels, label) && contains(operands[1].labels, label));
  };
  const bool is_one_product =
      operands.size() == 2 && std::ranges::all_of(operands[0].labels + operands[1].labels, is_kept_for_product);
  for (Operand& operand : operands)
    operand = without_repeats(b, {is_one_product ? operand.value : widened(b, operand.value), operand.labels});
  Operand total = operands.front();
  for (std::size_t next = 1; next < operands.size(); ++next) {
    Labels needed = result;
    for (std::size_t later = next + 1; later < operands.size(); ++later) needed = needed + operands[later].labels;
    total = contract(b, total, operands[next], needed);
  }
  return b.cast(arranged(b, total, result), node.input(0).dtype());
}

}  // namespace

Operators einsum_operators() { return {{"Einsum", 12, lower_einsum, "Operands are multiplied from left to right."}}; }

}  // namespace steppe::onnx
