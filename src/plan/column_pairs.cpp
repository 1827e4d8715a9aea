#include "plan/column_pairs.h"

#include <algorithm>
#include <utility>

#include "ir/plain_views.h"
#include "ir/stored_order.h"

namespace steppe {

ColumnPairs::ColumnPairs(Value head)
    : space_(head),
      is_zipped_(head->is<prim::MatMul, prim::PackedMatMul, prim::QuantizedMatMul, prim::PackedConv>() &&
                 head.dim(-1).is_constant() && head.dim(-1).offset() % 2 == 0) {}

void ColumnPairs::pass(Value view) {
  const Value x = view->inputs[0];
  if (is_one_half(x)) distance_ = 0;
  space_ = view;
  if (view->is<prim::Reshape>()) return;
  const auto order = stored_order(view);
  Axes swapped = axis_range(0, x.rank());
  if (x.rank() >= 2) std::swap(swapped.rbegin()[0], swapped.rbegin()[1]);
  const bool unzips = std::exchange(is_zipped_, false) && view->as<prim::View>()->permutes && order == swapped &&
                      x.rank() >= 2 && x.dim(-1) == 2;
  distance_ = unzips ? x.dim(-2).constant().value_or(0) : 0;
}

bool ColumnPairs::is_one_half(Value value) const {
  return are_halves() && value.rank() == space_.rank() && value.dim(-1) == distance_ &&
         std::equal(value.shape().begin(), value.shape().end() - 1, space_.shape().begin());
}

bool ColumnPairs::computes(Value value) const {
  if (value->is<prim::Concat>()) {
    return value.shape() == space_.shape() && value->inputs.size() == 2 && is_one_half(value->inputs[0]) &&
           is_one_half(value->inputs[1]);
  }
  return is_one_half(value) &&
         (value->is<prim::Map>() || (which_half(value) >= 0 && value->inputs[0].shape() == space_.shape()));
}

}  // namespace steppe
