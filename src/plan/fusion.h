#pragma once

#include <vector>

#include "plan/plan.h"

namespace steppe {

/// What fusion decided for one node.
struct Role {
  /// An anchor's input that is this tensor, or a view of it.
  struct OperandUse {
    int kernel = 0;
    int input = 0;
  };

  bool is_stored = false;
  /// A Concat, Yield or Merge that no kernel computes: its inputs are stored into their places.
  bool by_parts = false;
  /// The kernel whose root it is, or -1.
  int kernel = -1;
  /// For a `SideResult`: the root of the kernel that writes it.
  Value beside;
  /// The kernels whose fused code loads it.
  std::vector<int> readers;
  std::vector<OperandUse> operand_uses;
  /// For a constant: something other than the setup steps reads it.
  bool is_read_in_run = false;
};

/// Its elements are in the model, and reach the device by a copy.
bool is_uploaded(Value value);

/// Fills `plan.kernels`, but for their placements, and returns each node's role.
std::vector<Role> fuse(Plan& plan, const std::vector<Values>& users);

}  // namespace steppe
