#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "ir/builder.h"
#include "ir/plain_views.h"
#include "ir/substitution.h"
#include "ir/target.h"

namespace steppe {

/// Copies the live nodes of a graph into a new one, in order, and lets a rule replace any of them.
class Rewriter {
 public:
  /// Returns the replacement of a node of the old graph, or nothing to have it copied.
  using Rule = std::function<Value(Value)>;

  Rewriter(const Graph& from, const Target& target);
  std::unique_ptr<Graph> apply(const Rule& rule);

  Builder& builder() { return builder_; }
  const Target& target() const { return target_; }
  /// What the current node needs.
  Precision precision() const { return target_.precision_of(sources_); }
  /// What an earlier node of the old graph has become.
  Value operator[](Value old) const { return replacements_[old->id]; }
  /// A constant of the old graph in the new one, though the rewriter may not have come to it yet.
  Value copy_constant(Value old);
  const Values& users(Value old) const { return users_[old->id]; }
  /// The node's one reader, if it has only one and is no output.
  Value only_user(Value old) const;
  /// The nodes added from now on stand for these old ones as well as for the current one.
  void absorb(const Values& old);
  /// Settles the current node or a later one, which no rule will then see. Without a `replacement`, it is left out.
  void replace(Value old, Value replacement = {});
  /// The nodes that are copied from now on have `value` in place of `symbol`.
  void define(const Expr& symbol, const Expr& value) { definitions_.define(symbol, value); }
  Substitution& definitions() { return definitions_; }

 private:
  const Graph& from_;
  Target target_;
  std::vector<Values> users_;
  std::vector<bool> is_output_;
  std::unique_ptr<Graph> to_ = std::make_unique<Graph>();
  Builder builder_{*to_};
  Values replacements_;
  std::vector<bool> is_replaced_;
  Substitution definitions_;
  std::vector<int> sources_;
};

// The passes, in the order in which they run.

/// Restates the integer products of QOperator and dynamic files as products of dequantised operands.
std::unique_ptr<Graph> scale_operands(const Graph& graph, const Target& target);
/// Leaves out the roundings to 8 bits in and just before an attention.
std::unique_ptr<Graph> unround_attention(const Graph& graph, const Target& target);
/// Pools, joins and reshapes codes rather than floats, and chooses each quantised tensor's sign.
std::unique_ptr<Graph> keep_codes(const Graph& graph, const Target& target);
/// Folds zero padding into convolutions, and constant scales and shifts into their weights. Keeps NaNs out of
/// two formulas that exporters write: a spectrum's phase, and a variance in float16.
std::unique_ptr<Graph> simplify(const Graph& graph, const Target& target);
/// Stops each non-maximum suppression at the last box that anything uses.
std::unique_ptr<Graph> limit_suppression(const Graph& graph, const Target& target);
/// Makes one RoiAlign of those that pool each level of a feature pyramid.
std::unique_ptr<Graph> merge_roi_levels(const Graph& graph, const Target& target);
/// Makes one convolution of a pointwise head that the levels of a pyramid share.
std::unique_ptr<Graph> merge_shared_heads(const Graph& graph, const Target& target);
/// Turns a loop into work on all its iterations at once, and a kernel that takes the carried values through them.
std::unique_ptr<Graph> fuse_loops(const Graph& graph, const Target& target);
/// Makes a loop of each recurrent layer that is too wide for one launch.
std::unique_ptr<Graph> step_wide_recurrences(const Graph& graph, const Target& target);
/// Adds an attention's bias before its mask, where the file joins the two into a tensor as large as the scores.
std::unique_ptr<Graph> separate_biases(const Graph& graph, const Target& target);
/// Finds softmax(f(q kᵀ)) v.
std::unique_ptr<Graph> fuse_attention(const Graph& graph, const Target& target);
/// Makes one product of those that project one tensor to an attention's queries, keys and values, or to shifts that
/// are broadcast.
std::unique_ptr<Graph> merge_projections(const Graph& graph, const Target& target);
/// Merges a gate's product with its partner's, and puts the columns that are combined after a product side by side.
std::unique_ptr<Graph> pair_columns(const Graph& graph, const Target& target);
/// Convolves the small picture where a convolution reads a nearest-neighbour enlargement.
std::unique_ptr<Graph> fold_upsampling(const Graph& graph, const Target& target);
/// Multiplies the 8-bit codes of quantised operands, and applies their zero points and scales to the sums.
std::unique_ptr<Graph> multiply_codes(const Graph& graph, const Target& target);
/// Folds the zero points, scales and biases between products of codes into one multiply-add for each tensor.
std::unique_ptr<Graph> fold_scales(const Graph& graph, const Target& target);
/// Joins a depthwise convolution or a max pool to the convolution of a few channels before it.
std::unique_ptr<Graph> fuse_stems(const Graph& graph, const Target& target);
/// Makes one convolution of the sum of two pointwise ones.
std::unique_ptr<Graph> join_shortcuts(const Graph& graph, const Target& target);
/// Joins a depthwise convolution or a max pool to the pointwise convolution before it.
std::unique_ptr<Graph> fuse_pointwise(const Graph& graph, const Target& target);
/// Makes one convolution of those that read one input in the same way.
std::unique_ptr<Graph> merge_siblings(const Graph& graph, const Target& target);
/// Has a depthwise convolution add up its tiles for the global pool after it.
std::unique_ptr<Graph> sum_tiles(const Graph& graph, const Target& target);
/// Makes one reduction of the rest of that pool and a narrow convolution after it.
std::unique_ptr<Graph> squeeze_tile_sums(const Graph& graph, const Target& target);
/// Has a pointwise convolution apply the few maps before it, if the target's kernel for it has a prologue.
std::unique_ptr<Graph> fuse_prologues(const Graph& graph, const Target& target);
/// Has a narrow pointwise convolution scale its input's channels as it loads them.
std::unique_ptr<Graph> scale_on_load(const Graph& graph, const Target& target);
/// Leaves only the convolutions and products that the target has kernels for.
std::unique_ptr<Graph> lower_matrices(const Graph& graph, const Target& target);
/// Has the kernel that stores a tensor find the ends of its dynamic range.
std::unique_ptr<Graph> fuse_ranges(const Graph& graph, const Target& target);
/// Splits reductions that one block would take too long over into two stages.
std::unique_ptr<Graph> split_reductions(const Graph& graph, const Target& target);

}  // namespace steppe
