// What the skinny kernel can take of a plan. It reads a float weight as the other families have laid it out, so that
// none is stored twice.
#pragma once

#include <optional>
#include <string>

#include "cuda/card.h"
#include "cuda/kernels/matmul/skinny/skinny_layout.cuh"
#include "plan/plan.h"

namespace steppe::cuda::skinny {

/// With more rows, a float weight goes to the kernel of its own family.
constexpr int kFewRows = 16;

struct Product {
  const Kernel* kernel = nullptr;
  const OperandTraits* operand = nullptr;
  SkinnyFormat format;
  /// The struct `Config`, which is all that the main loop needs to know.
  std::string config;
  /// As a matrix [m, k].
  Placement x;
  Placement weight;
  Placement scales;
  Dim m;
  int n = 0;
  int k = 0;
  /// See `SkinnyWeight::pitch`.
  int pitch = 0;
  int steps_per_block = 1;
  int zero_point = 0;

  /// Whether one launch can compute both.
  bool is_sibling_of(const Product& other) const;
};

/// Any quantised product, or one with a large float weight that may have few rows.
std::optional<Product> as_product(const Plan& plan, const Kernel& kernel);

/// Whether the product's blocks can do the work of `kernel`, which stores its first operand.
bool is_norm_of(const Plan& plan, const Kernel& kernel, const Product& product);

}  // namespace steppe::cuda::skinny
