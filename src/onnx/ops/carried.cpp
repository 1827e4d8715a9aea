#include "onnx/ops/carried.h"

#include <algorithm>

#include "onnx/ops/sequence.h"

namespace steppe::onnx {
namespace {

OnnxValue in_packed_form(Builder& b, const OnnxValue& value) {
  return value.sequence ? as_value({value.sequence->dtype, pack(b, *value.sequence)}) : value;
}

template <class Form>
const Form* form_of(const OnnxValue& value) {
  return value.sequence ? std::get_if<Form>(&value.sequence->form) : nullptr;
}

OnnxValue with_pattern(const OnnxValue& value, ItemPattern pattern) {
  const auto& packed = std::get<Sequence::Packed>(value.sequence->form);
  return as_value({value.sequence->dtype, Sequence::Packed{packed.elements, packed.shapes, std::move(pattern)}});
}

/// The tensors that the values are made of. No sequence is in the form of chunks.
Values tensors_in(const OnnxValues& values) {
  Values tensors;
  for (const OnnxValue& value : values) {
    if (const auto* listed = form_of<Sequence::Listed>(value)) {
      tensors.insert(tensors.end(), listed->items.begin(), listed->items.end());
    } else if (const auto* packed = form_of<Sequence::Packed>(value)) {
      tensors.insert(tensors.end(), {packed->elements, packed->shapes});
    } else if (value.tensor) {
      tensors.push_back(value.tensor);
    }
  }
  return tensors;
}

/// The inverse: values like `models`, made of the first of `tensors`, which it removes.
OnnxValues take_values(OnnxValues models, Values& tensors) {
  auto next = tensors.begin();
  for (OnnxValue& value : models) {
    if (const auto* listed = form_of<Sequence::Listed>(value)) {
      const auto first = std::exchange(next, next + std::ssize(listed->items));
      value = as_value({value.sequence->dtype, Sequence::Listed{{first, next}}});
    } else if (const auto* packed = form_of<Sequence::Packed>(value)) {
      value = as_value({value.sequence->dtype, Sequence::Packed{next[0], next[1], packed->pattern}});
      next += 2;
    } else if (value.tensor) {
      value.tensor = *next++;
    }
  }
  tensors.erase(tensors.begin(), next);
  return models;
}

/// It does not look into the tensors, which may be of a building that was taken back.
bool are_of_one_kind(const OnnxValue& a, const OnnxValue& b) {
  if (!a.sequence || !b.sequence) {
    return !a.sequence && !b.sequence && a.narrow == b.narrow && a.is_empty_optional == b.is_empty_optional;
  }
  if (a.sequence->dtype != b.sequence->dtype || a.sequence->form.index() != b.sequence->form.index()) return false;
  const auto* listed = form_of<Sequence::Listed>(a);
  return listed == nullptr || listed->items.size() == form_of<Sequence::Listed>(b)->items.size();
}

void require_tensors_or_sequences(const OnnxValues& values) {
  if (std::ranges::any_of(values, &OnnxValue::is_empty_optional)) unsupported("a loop cannot carry an empty optional.");
}

}  // namespace

OnnxValues branch_on_values(Builder& b, Value condition, const std::function<OnnxValues(bool)>& body,
                            Builder::Site site) {
  if (const auto known = uniform_constant(condition)) return body(*known != 0);
  std::optional<OnnxValues> yes;
  OnnxValues last;
  const auto build = [&](bool taken) {
    last = body(taken);
    for (OnnxValue& value : last) {
      if (form_of<Sequence::Chunks>(value) != nullptr) value = in_packed_form(b, value);
    }
    const bool may_merge = taken || !yes || std::ranges::equal(*yes, last, are_of_one_kind);
    for (std::size_t i = 0; i < last.size(); ++i) {
      const auto* packed = form_of<Sequence::Packed>(last[i]);
      if (packed == nullptr) continue;
      ItemPattern pattern = packed->pattern;
      if (!taken && yes && may_merge) pattern.include(form_of<Sequence::Packed>((*yes)[i])->pattern);
      pattern.leave_scope();
      last[i] = with_pattern(last[i], pattern);
    }
    if (taken) yes = last;
    Values tensors = tensors_in(last);
    // The builder does not merge branches that give different numbers of tensors.
    if (!may_merge && tensors.size() == tensors_in(*yes).size()) tensors.push_back(condition);
    return tensors;
  };
  Values tensors = b.branch(condition, build, site);
  return take_values(last, tensors);
}

OnnxValues loop_on_values(Builder& b, const Expr& trips, Value enters, const OnnxValues& initial,
                          const std::function<ValueIteration(Value, const OnnxValues&)>& body, Builder::Site site,
                          const std::vector<std::optional<int>>& item_ranks) {
  require_tensors_or_sequences(initial);
  OnnxValues starts;
  for (const OnnxValue& value : initial) starts.push_back(in_packed_form(b, value));
  // For each carried sequence, what the items that any building of the body left in it have in common.
  std::vector<ItemPattern> patterns(starts.size());
  OnnxValues parameters = starts;
  for (std::size_t i = 0; i < starts.size(); ++i) {
    if (!starts[i].sequence) continue;
    ItemPattern open = patterns[i] = form_of<Sequence::Packed>(starts[i])->pattern;
    open.open_loops.insert(&patterns[i]);
    if (!open.has_items && i < item_ranks.size()) open.rank = item_ranks[i];
    parameters[i] = with_pattern(starts[i], open);
  }
  const auto build = [&](Value iteration, Values carried) {
    ValueIteration step = body(iteration, take_values(parameters, carried));
    require_tensors_or_sequences(step.carried);
    for (std::size_t i = 0; i < starts.size(); ++i) {
      OnnxValue& next = step.carried[i];
      next = in_packed_form(b, next);
      if (!are_of_one_kind(starts[i], next))
        invalid("carried value {} changes its type from one iteration to the next.", i);
      if (next.sequence) patterns[i].include(form_of<Sequence::Packed>(next)->pattern);
    }
    return Builder::Iteration{step.goes_on, tensors_in(step.carried), step.stacked};
  };
  Values tensors = b.loop(trips, enters, tensors_in(starts), build, site);

  OnnxValues results = take_values(starts, tensors);
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (!results[i].sequence) continue;
    ItemPattern pattern = patterns[i];
    pattern.open_loops.erase(&patterns[i]);
    pattern.leave_scope();
    // Another carried sequence flowed into this one, with items that were not followed.
    const auto& outer = form_of<Sequence::Packed>(starts[i])->pattern.open_loops;
    if (pattern.open_loops != outer) pattern = {.has_items = true, .open_loops = outer};
    results[i] = with_pattern(results[i], pattern);
  }
  results.insert(results.end(), tensors.begin(), tensors.end());
  return results;
}

}  // namespace steppe::onnx
