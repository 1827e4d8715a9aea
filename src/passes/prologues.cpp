// A pointwise convolution may apply the maps before it as it loads its input: a squeeze-and-excitation block's scales,
// or the batch norm and ReLU with which a layer of a DenseNet starts.
#include <algorithm>

#include "passes/convolutions.h"
#include "passes/quantized_weights.h"

namespace steppe {
namespace {

constexpr int kMaxMaps = 6;
/// A shallower convolution may not be given to the tensor cores.
constexpr std::int64_t kLeastChannels = 24;
/// Each tile along the outputs applies the maps again.
constexpr std::int64_t kMaxOutputs = 1024;

/// Whether it takes an instruction or two, and all its other operands are the same for each pixel of a picture.
bool suits_prologue(Value map) {
  constexpr std::array kSimple{MapOp::kAdd, MapOp::kSub, MapOp::kMul, MapOp::kMax, MapOp::kMin, MapOp::kCast};
  if (!map->is<prim::Map>() || std::ranges::count(kSimple, map->as<prim::Map>()->op) == 0) return false;
  const Value x = main_input(map);
  const auto is_of_picture = [&](Value input) {
    return input == x || (input.size() != x.size() && (input.size() == 1 || input.dim(1) * input.dim(2) == 1));
  };
  return is_float(x.dtype()) && x.shape() == map.shape() && std::ranges::all_of(map->inputs, is_of_picture);
}

Value with_prologue(Rewriter& r, Value conv) {
  if (!keeps_pixels(conv) || conv.rank() != 4) return {};
  const Value operand = conv->inputs[prim::Conv::kX];
  Values absorbed{conv};
  Value x = operand;
  for (; absorbed.size() <= kMaxMaps && r.only_user(x) && suits_prologue(x); x = main_input(x)) absorbed.push_back(x);
  // Otherwise the kernel that makes x takes the maps.
  const bool is_stored_anyway = x->is<prim::Concat>() || (!r.only_user(x) && base_of(x) == x && !x->is<prim::Input>());
  if (x == operand || !is_stored_anyway || x.dtype() != operand.dtype() || is_dequantized(operand)) return {};
  const Accelerator& gpu = *r.target().accelerator;
  const std::int64_t channels = x.dim(-1).offset();
  if (x.dim(1) * x.dim(2) == 1 || channels < kLeastChannels || channels % 8 != 0 ||
      conv.dim(-1).offset() > kMaxOutputs || !gpu.multiplies(x.dtype()) || !have_one_precision(r, absorbed))
    return {};
  return gpu.lower_conv({.x = r[x],
                         .weight = r[conv->inputs[prim::Conv::kWeight]],
                         .shape = conv.shape(),
                         .precision = r.precision(),
                         .prologue = r[operand]},
                        *conv->as<prim::Conv>());
}

}  // namespace

std::unique_ptr<Graph> fuse_prologues(const Graph& graph, const Target& target) {
  Rewriter r(graph, target);
  return r.apply([&](Value value) { return with_prologue(r, value); });
}

}  // namespace steppe
