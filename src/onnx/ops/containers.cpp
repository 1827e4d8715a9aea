// The operators on sequences and optionals.
#include "onnx/ops/carried.h"
#include "onnx/ops/sequence.h"

namespace steppe::onnx {
namespace {

/// A tensor that splits into at most this many pieces becomes a list.
constexpr std::int64_t kLongestList = 1024;

const Sequence& sequence_input(OnnxNode& node, int index) {
  const OnnxValue& value = node.any_input(index);
  if (!value) node.input(index);
  if (!value.sequence) invalid("input {} is {}, but must be a sequence.", index, describe(value));
  return *value.sequence;
}

/// Input `index` as a position from 0 to `last`, or `last` if it is left out. It may count from the end.
Expr position_input(Builder& b, OnnxNode& node, int index, const Dim& length, const Expr& last) {
  const Expr given = node.optional_input(index) ? host_integer(b, node.input(index), "the position") : last;
  b.require(both(less_equal(-length, given), less_equal(max(given, 0), last)),
            "position {} is out of range for a sequence of length {}.", {given, length});
  return node.optional_input(index) ? select(less(given, 0), given + length, given) : last;
}

OnnxValue lower_sequence_empty(Builder& /*b*/, OnnxNode& node) {
  return as_value({node.dtype("dtype", DType::kFloat32), Sequence::Listed{}});
}

OnnxValue lower_sequence_construct(Builder& /*b*/, OnnxNode& node) {
  const Values items = node.inputs();
  for (const Value item : items) {
    if (item.dtype() == items[0].dtype()) continue;
    invalid("the inputs are {} and {}, but must have one type.", name_of(items[0].dtype()), name_of(item.dtype()));
  }
  return as_value({items[0].dtype(), Sequence::Listed{items}});
}

Value lower_sequence_length(Builder& b, OnnxNode& node) { return b.scalar(length_of(sequence_input(node, 0))); }

Value lower_sequence_at(Builder& b, OnnxNode& node) {
  const Sequence& sequence = sequence_input(node, 0);
  node.input(1);
  return item_at(b, sequence, position_input(b, node, 1, length_of(sequence), length_of(sequence) - 1));
}

OnnxValue lower_sequence_insert(Builder& b, OnnxNode& node) {
  const Sequence& sequence = sequence_input(node, 0);
  const Expr position = position_input(b, node, 2, length_of(sequence), length_of(sequence));
  return as_value(with_item(b, sequence, position, node.input(1)));
}

OnnxValue lower_sequence_erase(Builder& b, OnnxNode& node) {
  const Sequence& sequence = sequence_input(node, 0);
  return as_value(without_item(b, sequence, position_input(b, node, 1, length_of(sequence), length_of(sequence) - 1)));
}

Value lower_concat_from_sequence(Builder& b, OnnxNode& node) {
  return concat_items(b, sequence_input(node, 0), node.integer("axis"), node.flag("new_axis"));
}

OnnxValue lower_split_to_sequence(Builder& b, OnnxNode& node) {
  const Value x = node.input(0, 1);
  const int axis = node.axis("axis", x.rank(), 0);
  const Value split = node.optional_input(1) ? node.input(1, 0, 1) : Value();
  const bool keeps_axis = node.flag("keepdims", true) || split;
  Sequence::Listed list;
  if (split && split.rank() == 1) {
    const std::int64_t count = b.pin(split.dim(0), "the number of pieces");
    Expr start;
    for (const Dim& size : host_shape(b, b.relabel(split, {count}), "the sizes of the pieces")) {
      b.require(less_equal(size, x.dim(axis) - start), "the pieces exceed the axis, whose extent is {}.",
                {x.dim(axis)});
      list.items.push_back(b.slice(x, axis, std::exchange(start, start + size), size));
    }
    b.require_equal(start, x.dim(axis), "the pieces add up to {}, but the axis has extent {}.");
    return as_value({x.dtype(), list});
  }
  const Expr chunk = split ? host_integer(b, split, "the size of the pieces") : 1;
  b.require(less(0, chunk), "the size of the pieces is {}, but must be positive.", {chunk});
  const Sequence chunks{x.dtype(),
                        Sequence::Chunks{x, axis, assume_at_least(min(chunk, Builder::kMaxExtent), 1), keeps_axis}};
  const std::optional<std::int64_t> count = length_of(chunks).constant();
  if (!count || *count > kLongestList) return as_value(chunks);
  for (std::int64_t i = 0; i < *count; ++i) list.items.push_back(item_at(b, chunks, i));
  return as_value({x.dtype(), list});
}

OnnxValues lower_sequence_map(Builder& b, OnnxNode& node) {
  const Sequence& first = sequence_input(node, 0);
  const Dim length = length_of(first);
  for (int i = 1; i < node.input_count(); ++i) {
    if (const auto& other = node.any_input(i).sequence) {
      b.require_equal(length, length_of(*other), "the sequences have lengths {} and {}, but must agree.");
    }
  }
  const auto append_results = [&](const Expr& index, OnnxValues lists) {
    Values arguments;
    for (int i = 0; i < node.input_count(); ++i) {
      const auto& sequence = node.any_input(i).sequence;
      arguments.push_back(sequence ? item_at(b, *sequence, index) : node.input(i));
    }
    const Values results = node.inline_subgraph("body", arguments);
    if (results.size() != lists.size()) invalid("the body has {} outputs, but needs {}.", results.size(), lists.size());
    for (std::size_t i = 0; i < lists.size(); ++i) {
      lists[i] = as_value(with_item(b, *lists[i].sequence, length_of(*lists[i].sequence), results[i]));
    }
    return lists;
  };
  OnnxValues lists;
  for (int i = 0; i < node.output_count(); ++i) {
    lists.push_back(as_value({node.subgraph_output_type("body", i).value_or(first.dtype), Sequence::Listed{}}));
  }
  if (std::holds_alternative<Sequence::Listed>(first.form)) {
    for (std::int64_t index = 0; index < length.offset(); ++index) lists = append_results(index, lists);
    return lists;
  }
  const auto step = [&](Value iteration, const OnnxValues& carried) {
    return ValueIteration{{}, append_results(host_integer(b, iteration, "the position"), carried)};
  };
  return loop_on_values(b, length, {}, lists, step, node.site());
}

OnnxValue lower_optional(Builder& /*b*/, OnnxNode& node) {
  node.ignore("type");
  OnnxValue value = node.any_input(0);
  value.is_empty_optional = !value.tensor && !value.sequence;
  return value;
}

Value lower_has_element(Builder& b, OnnxNode& node) {
  const OnnxValue& value = node.any_input(0);
  return b.scalar(DType::kBool, value.tensor || value.sequence ? 1 : 0);
}

OnnxValue lower_get_element(Builder& /*b*/, OnnxNode& node) {
  const OnnxValue& value = node.any_input(0);
  if (!value.tensor && !value.sequence) invalid("the optional is empty, so it has no element to get.");
  return value;
}

}  // namespace

Operators container_operators() {
  return {
      {"ConcatFromSequence", 11, lower_concat_from_sequence},
      {"Optional", 15, lower_optional},
      {"OptionalGetElement", 15, lower_get_element},
      {"OptionalHasElement", 15, lower_has_element},
      {"SequenceAt", 11, lower_sequence_at},
      {"SequenceConstruct", 11, lower_sequence_construct},
      {"SequenceEmpty", 11, lower_sequence_empty},
      {"SequenceErase", 11, lower_sequence_erase},
      {"SequenceInsert", 11, lower_sequence_insert},
      {"SequenceLength", 11, lower_sequence_length},
      {"SequenceMap", 17, lower_sequence_map},
      {"SplitToSequence", 11, lower_split_to_sequence, "The number of entries in `split` is a guard."},
  };
}

}  // namespace steppe::onnx
