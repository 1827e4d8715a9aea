// What the readings need to know about operators, from their types alone.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "steppe/profile.h"

namespace steppe::profiling {

/// Whether `word` is among the space-separated `words`.
bool is_one_of(std::string_view word, std::string_view words);

/// An operator of ONNX or ONNX Runtime, and so no name that a user chose.
bool is_public_operator(std::string_view op_type);
/// The ONNX operator that an engine's variant stands for: "Conv" for "FusedConv", "MatMul" for "Gemm".
std::string_view family_of(std::string_view op_type);
/// Convolutions and matrix products, into which engines fuse their neighbours.
bool is_matrix_operator(std::string_view op_type);
/// They cost the most of the nodes that share a kernel. The order is otherwise kept.
void put_matrix_operators_first(std::span<ProfileNode> nodes);
/// If, Loop and their kin, whose time includes that of the nodes inside them.
bool holds_nodes(std::string_view op_type);
bool is_device_copy(std::string_view op_type);
/// A change of memory layout that the engine inserted.
bool is_layout_change(std::string_view op_type);

/// The operator that does most of a kernel's work.
const std::string& operator_of(const ProfileKernel& kernel);
const std::string& name_of(const ProfileKernel& kernel);

}  // namespace steppe::profiling
