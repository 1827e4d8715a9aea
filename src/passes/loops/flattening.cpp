// Independent iterations of pointwise and indexing work become one formula of the iteration and the output's indices.
// Shapes inside the body may change with the iteration, as when each box of a table is resized and pasted. What the
// host would have read back and computed for each iteration, a kernel computes for all.
#include <algorithm>
#include <map>

#include "passes/loops/loops.h"
#include "passes/loops/sampler.h"

namespace steppe {
namespace {

class LoopFlattener {
 public:
  LoopFlattener(Rewriter& r, const CountedLoop& loop)
      : r_(r), b_(r.builder()), loop_(loop), iterations_(loop.symbols()[0], loop.trips(), loop.enters()) {}

  void flatten() {
    require_batchable(loop_.has_bounded_trips() && std::ranges::all_of(carries_, [](const Carry& carry) {
                        return carry.kind == Carry::Kind::kUnchanged || carry.kind == Carry::Kind::kAppended;
                      }));
    take_readbacks();
    const std::vector<Expr> final_values = follow_extents();
    take_host_steps();
    // The first sampling only learns which expressions the second needs in a table.
    collect([&](const Expr& expr, DType dtype) { return add_column(expr, dtype); });
    store_tables();
    loop_.add_checks(checks_);
    if (is_irregular_) assume_regular();
    collect([&](const Expr& expr, DType dtype) { return read_column(expr, dtype); });
    loop_.replace(carries_, final_values);
  }

 private:
  using Carry = CountedLoop::Carry;
  using TensorOf = std::function<Value(const Expr&, DType)>;
  /// Numbers of one type that each iteration has for itself.
  struct Table {
    Values columns;
    Value stored;
  };

  Expr settle(const Expr& expr) { return iterations_.settle()(extents_(r_.definitions()(expr))); }
  Value compute(const Expr& expr, DType dtype) { return iterations_.tensor_of(b_, expr, dtype); }

  Value outside(Value old) {
    if (old->is_constant) return r_.copy_constant(old);
    if (old->id < loop_.opening()->id) return r_[old];
    const auto carry = std::ranges::find(carries_, old, &Carry::current);
    return carry != carries_.end() && carry->kind == Carry::Kind::kUnchanged ? carry->initial : Value();
  }

  Sampler sampler_for(int rank, TensorOf tensor_of) {
    return {b_,
            {[this](Value old) { return outside(old); }, [this](const Expr& expr) { return settle(expr); },
             std::move(tensor_of)},
            rank};
  }

  void take_readbacks() {
    for (const Value old : body_) {
      require_batchable(old->defined_count() < 0 && (!old->is_effect() || old->is<prim::Check, prim::Readback>()));
      if (!old->is<prim::Readback>()) continue;
      for (const Expr& symbol : old->elements) iterations_.settle().define(symbol, symbol);
    }
  }

  /// Each extent that the loop hands on either grows evenly or is the same after every iteration. Defines their values
  /// in each iteration, and returns the last ones.
  std::vector<Expr> follow_extents() {
    const std::vector<Expr>& symbols = loop_.symbols();
    Substitution changing;
    for (std::size_t i = 1; i < symbols.size(); ++i) {
      const bool stays = loop_.next_value(i) == symbols[i];
      (stays ? extents_ : changing).define(symbols[i], stays ? loop_.first_value(i) : symbols[i]);
    }
    std::vector<Expr> steps(symbols.size());
    for (std::size_t i = 1; i < symbols.size(); ++i) steps[i] = settle(loop_.next_value(i));
    std::vector<Expr> final_values{iterations_.count()};
    for (std::size_t i = 1; i < symbols.size(); ++i) {
      const bool grows = changing.affects(steps[i]);
      const Expr fixed = grows ? steps[i] - symbols[i] : steps[i];
      require_batchable(!changing.affects(fixed) && !iterations_.varies(fixed));
      const auto after = [&](const Expr& trips) {
        return grows ? loop_.first_value(i) + trips * fixed : select(less(0, trips), fixed, loop_.first_value(i));
      };
      extents_.define(symbols[i], after(symbols[0]));
      final_values.push_back(after(iterations_.count()));
    }
    return final_values;
  }

  void take_host_steps() {
    Sampler sampler = sampler_for(1, [this](const Expr& expr, DType dtype) { return compute(expr, dtype); });
    for (const Value old : body_) {
      b_.set_sources(old->sources);
      if (old->is<prim::Readback>()) {
        read_on_device(old, sampler);
      } else if (old->is<prim::Check>()) {
        take_check(old);
      } else if (old->is<prim::Gather>() && !old->is_constant && !r_.users(old).empty()) {
        check_indices(old, sampler);
      }
    }
    require_batchable(!is_irregular_ || r_.target().may_assume);
  }

  // The values are stored, so that all kernels see the same extents.
  void read_on_device(Value readback, Sampler& sampler) {
    const Value x = readback->inputs[0];
    const std::vector<Expr>& places = readback->as<prim::Readback>()->places;
    for (std::size_t i = 0; i < readback->elements.size(); ++i) {
      Value element;
      if (places.empty()) {
        Values index(x.rank());
        Expr rest = i;
        for (int axis = x.rank(); axis-- > 0; rest = floor_div(rest, x.dim(axis)))
          index[axis] = sampler.scalar(floor_mod(rest, x.dim(axis)));
        element = b_.stored(sampler.at(x, index));
      } else {
        element = sampler.load(plain_reshape(b_.stored(outside(x)), {outside(x).size()}), {sampler.scalar(places[i])});
      }
      iterations_.define(readback->elements[i], element);
    }
  }

  void take_check(Value old) {
    prim::Check check = *old->as<prim::Check>();
    check.condition = settle(check.condition);
    for (Expr& argument : check.arguments) argument = settle(argument);
    try {
      require_batchable(
          !iterations_.reads_data(check.condition) &&
          std::ranges::none_of(check.arguments, [&](const Expr& x) { return iterations_.reads_data(x); }));
      checks_.emplace_back(old, iterations_.hoist(check));
    } catch (const NotBatchable&) {
      expect_on_device(compute(check.condition, DType::kBool));
    }
  }

  void check_indices(Value gather, Sampler& sampler) {
    const Value data = gather->inputs[0];
    for (int axis = 0; axis < data.rank(); ++axis) {
      if (!gather->as<prim::Gather>()->checked[axis]) continue;
      const Value index = gather->inputs[axis + 1];
      require_batchable(index.size() == 1);
      const Value place = b_.cast(sampler.at(index, Values(index.rank())), DType::kInt64);
      expect_on_device(b_.less_equal(sampler.scalar(-data.dim(axis)), place));
      expect_on_device(b_.less(place, sampler.scalar(data.dim(axis))));
    }
  }

  void expect_on_device(Value condition) {
    if (uniform_constant(condition) == 1) return;
    const Value fails = b_.map(MapOp::kNot, {condition});
    is_irregular_ = is_irregular_ ? b_.map(MapOp::kOr, {is_irregular_, fails}) : fails;
  }

  /// The plan that serves a run with a failing iteration leaves the loop to the host, which reports the failure.
  void assume_regular() {
    b_.set_sources(loop_.opening()->sources);
    const Value irregular = b_.compact(b_.cast(column_of(is_irregular_), DType::kBool));
    const prim::Check assumption{
        .condition = equal(irregular.dim(0), 0), .message = "an iteration fails a check", .is_assumption = true};
    if (assumption.condition != 1) b_.add(assumption, {}, DType::kBool, {});
  }

  Value add_column(Value column) {
    Values& columns = tables_[column.dtype()].columns;
    if (std::ranges::count(columns, column) == 0) columns.push_back(column);
    return column;
  }

  bool needs_column(const Expr& expr) { return iterations_.varies(expr) && !iterations_.line_of(expr); }

  Value add_column(const Expr& expr, DType dtype) {
    return needs_column(expr) ? add_column(compute(expr, dtype)) : compute(expr, dtype);
  }

  /// One kernel makes each table.
  void store_tables() {
    b_.set_sources(loop_.opening()->sources);
    if (is_irregular_) is_irregular_ = add_column(b_.cast(is_irregular_, DType::kInt64));
    for (auto& [dtype, table] : tables_) {
      const Value number = b_.iota(table.columns.size(), 1, 2);
      Value chosen;
      for (std::size_t i = 0; i < table.columns.size(); ++i) {
        const Value column = plain_reshape(table.columns[i], {table.columns[i].dim(0), 1});
        chosen = chosen ? b_.select(b_.equal(number, b_.scalar(i)), column, chosen) : column;
      }
      table.stored = b_.stored(b_.expand(chosen, {iterations_.count(), table.columns.size()}));
    }
  }

  Value column_of(Value computed) {
    const Table& table = tables_.at(computed.dtype());
    const auto number = std::ranges::find(table.columns, computed) - table.columns.begin();
    return plain_reshape(b_.slice(table.stored, 1, number, 1), {iterations_.count()});
  }

  Value read_column(const Expr& expr, DType dtype) {
    return needs_column(expr) ? column_of(compute(expr, dtype)) : compute(expr, dtype);
  }

  void collect(const TensorOf& tensor_of) {
    for (Carry& carry : carries_) {
      carry.last = carry.initial;
      if (!carry.after || carry.kind == Carry::Kind::kUnchanged) continue;
      const Value part = carry.next->inputs.back();
      const Shape part_shape = batched_shape(part);
      require_batchable(std::ranges::none_of(part_shape, [&](const Dim& dim) { return iterations_.varies(dim); }));
      // A scan output is appended as a flat list. Its own axes need no divisions.
      Value shaped = part;
      if (part->is<prim::Reshape>() &&
          std::ranges::none_of(batched_shape(part->inputs[0]), [&](const Dim& dim) { return iterations_.varies(dim); }))
        shaped = part->inputs[0];
      const Shape shape = batched_shape(shaped);
      const int rank = shaped.rank() + 1;
      b_.set_sources(carry.next->sources);
      Values index;
      for (int axis = 1; axis < rank; ++axis) index.push_back(b_.iota(shape[axis], axis, rank));
      const Value parts = b_.expand(sampler_for(rank, tensor_of).at(shaped, index), shape);
      b_.set_sources(carry.next->sources);
      carry.last = append_all(carry.initial, plain_reshape(parts, part_shape), carry.next->as<prim::Concat>()->axis);
    }
  }

  Shape batched_shape(Value old) {
    Shape shape{iterations_.count()};
    for (const Dim& dim : old.shape()) shape.push_back(settle(dim));
    return shape;
  }

  Rewriter& r_;
  Builder& b_;
  const CountedLoop& loop_;
  Iterations iterations_;
  const Values body_ = loop_.body();
  std::vector<Carry> carries_ = loop_.carries();
  /// The extents of carried values, in terms of the iteration's number.
  Substitution extents_;
  std::vector<CountedLoop::HoistedCheck> checks_;
  /// For each iteration, whether it fails a check that the host cannot make. Null if there are no such checks.
  Value is_irregular_;
  std::map<DType, Table> tables_;
};

}  // namespace

bool flatten_loop(Rewriter& r, const CountedLoop& loop) {
  try {
    LoopFlattener(r, loop).flatten();
    return true;
  } catch (const NotBatchable&) {
    return false;
  }
}

}  // namespace steppe
