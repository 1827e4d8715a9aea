// Unlike the builder's functions, these keep the axes in the order given, and check nothing. They are for passes and
// kernel families, which choose layouts themselves.
#pragma once

#include <optional>

#include "ir/builder.h"

namespace steppe {

/// The builder of the graph that `x` is in.
Builder& builder_of(Value x);

Value plain_reshape(Value x, const Shape& shape);
Value plain_pad(Value x, const std::vector<Dim>& before, const std::vector<Dim>& after, Value fill);
/// `x` with zeros after its last axis, up to a multiple of `elements`.
Value pad_rows_to_multiple(Value x, const Expr& elements);
/// `x`, computed once and stored with its axes in `order`.
Value stored_in_order(Value x, const Axes& order);

/// What is left of `value` without its outer Views and Reshapes.
Value base_of(Value value);

/// A Reshape or a permuting View: each element of its input appears exactly once.
bool is_rearrangement(Value value);
/// A cast from float16 or bfloat16 to float32.
bool widens_half(Value value);
/// Either of those.
bool keeps_values(Value value);

/// A sine, cosine or tangent.
bool is_trigonometric(Value value);

/// The input of a map that is not broadcast, if it has one, and otherwise a node's first.
Value main_input(Value x);

/// The order in which a View that only transposes takes its input's axes.
std::optional<Axes> permutation_of(Value x);

/// 0 or 1 for a View of the first or second half of a last axis of constant extent, and otherwise -1.
int which_half(Value x);

}  // namespace steppe
