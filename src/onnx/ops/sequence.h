// Sequences of tensors, made of plain tensors. Most are lists that the importer resolves, and cost nothing in a run.
#pragma once

#include <set>
#include <variant>

#include "onnx/ops/common.h"

namespace steppe::onnx {

/// What all the items of a packed sequence have in common.
struct ItemPattern {
  /// Makes it cover the items of `other` too.
  void include(const ItemPattern& other);
  /// Forgets the extents that depend on data, which mean nothing outside the branch or loop that found them.
  void leave_scope();

  bool has_items = false;
  /// Missing if it is unknown, or differs. A run checks it wherever it is relied on.
  std::optional<int> rank;
  /// One for each axis, where all items provably agree.
  std::vector<std::optional<Dim>> extents;
  /// The carried values, of loops still being built, that may add items of other extents.
  std::set<const void*> open_loops;
};

struct Sequence {
  /// Its length is known when the model loads.
  struct Listed {
    Values items;
  };
  /// `x`, cut along `axis` into pieces of `chunk`. The last may be shorter.
  struct Chunks {
    Value x;
    int axis = 0;
    Dim chunk;
    bool keeps_axis = true;
  };
  /// The form that crosses a loop or the model's boundary.
  struct Packed {
    Value elements;  ///< A vector of all the items' elements, one item after another.
    Value shapes;    ///< int64 [length, kColumns]: each item's rank, its extents, and then ones.
    ItemPattern pattern;
  };
  static constexpr int kColumns = 9;

  DType dtype = DType::kFloat32;
  std::variant<Listed, Chunks, Packed> form;
};

OnnxValue as_value(Sequence sequence);
Dim length_of(const Sequence& sequence);
Sequence::Packed pack(Builder& b, const Sequence& sequence);

// The caller keeps each `index` in range.

Value item_at(Builder& b, const Sequence& sequence, const Expr& index);
Sequence with_item(Builder& b, const Sequence& sequence, const Expr& index, Value item);
Sequence without_item(Builder& b, const Sequence& sequence, const Expr& index);

/// The items side by side along `axis`, which may count from the end, and which is a new one if `stacks`.
Value concat_items(Builder& b, const Sequence& sequence, std::int64_t axis, bool stacks);

}  // namespace steppe::onnx
