// Which kernel family serves what.
#pragma once

#include <span>

#include "cuda/kernels/family.h"

namespace steppe::cuda {

// Each is defined in its own folder.
const KernelFamily& element_family();
const KernelFamily& depthwise_family();
const KernelFamily& row_family();
const KernelFamily& sort_family();
const KernelFamily& compact_family();
const KernelFamily& suppress_family();
const KernelFamily& roi_align_family();
const KernelFamily& recurrence_family();
const KernelFamily& recurrence_step_family();
const KernelFamily& iterate_family();
const KernelFamily& moments_family();
const KernelFamily& scan_family();
const KernelFamily& fourier_family();
const KernelFamily& branch_family();
const KernelFamily& quantized_matrix_family();
const MatrixFamily& sm80_matrix_family();
const MatrixFamily& sm90_matrix_family();
const AttentionFamily& sm80_attention_family();
const AttentionFamily& sm90_attention_family();

/// Its constant extents and offsets are parameters, so that kernels which differ only in those have the same code.
std::unique_ptr<GeneratedRoutine> make_shareable_element_routine(const Plan& plan, const Kernel& kernel);

/// Those that the card has, best first. Only the first may pack weights, and the last takes any product.
std::span<const MatrixFamily* const> matrix_families(const Card& card);
const AttentionFamily& attention_family(const Card& card);
/// For a kernel that starts with `head`, and is no element kernel.
const KernelFamily& family_of(const Node& head, const Card& card);

}  // namespace steppe::cuda
