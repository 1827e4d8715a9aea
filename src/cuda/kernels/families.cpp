#include "cuda/kernels/families.h"

#include <array>

#include "base/fail.h"
#include "base/parallel.h"
#include "cuda/codegen/repeated_kernels.h"
#include "cuda/kernels/merged_launch.h"

namespace steppe::cuda {

std::span<const MatrixFamily* const> matrix_families(const Card& card) {
  static const std::array kAll{&sm90_matrix_family(), &sm80_matrix_family()};
  return std::span(kAll).subspan(card.uses_sm90_kernels ? 0 : 1);
}

const AttentionFamily& attention_family(const Card& card) {
  return card.uses_sm90_kernels ? sm90_attention_family() : sm80_attention_family();
}

const KernelFamily& family_of(const Node& head, const Card& card) {
  const auto* family = head.dispatch<const KernelFamily*>(
      [&](const OneOf<prim::PackedConv, prim::PackedMatMul> auto&) { return matrix_families(card).front(); },
      [&](const prim::MatMul&) { return matrix_families(card).back(); },
      [](const prim::QuantizedMatMul&) { return &quantized_matrix_family(); },
      [](const prim::Depthwise&) { return &depthwise_family(); },
      [&](const prim::Attention&) { return &attention_family(card); },
      [](const prim::Reduce&) { return &row_family(); }, [](const prim::Sort&) { return &sort_family(); },
      [](const prim::Compact&) { return &compact_family(); }, [](const prim::Suppress&) { return &suppress_family(); },
      [](const prim::RoiAlign&) { return &roi_align_family(); },
      [](const prim::Recurrence&) { return &recurrence_family(); },
      [](const prim::RecurrenceStep&) { return &recurrence_step_family(); },
      [](const prim::Iterate&) { return &iterate_family(); }, [](const prim::Moments&) { return &moments_family(); },
      [](const prim::If&) { return &branch_family(); }, [](const prim::Scan&) { return &scan_family(); },
      [](const prim::Fourier&) { return &fourier_family(); },
      [](const prim::Conv&) { return nullptr; },  // `lower_matrices` leaves none.
      [](const In<Category::kLeaf, Category::kFusible, Category::kMarker, Category::kTransfer,
                  Category::kHostStep> auto&) { return nullptr; });
  expect(family != nullptr, "the head of a kernel has a family");
  return *family;
}

std::vector<std::unique_ptr<Routine>> make_routines(Plan& plan) {
  std::vector<std::unique_ptr<GeneratedRoutine>> generated(plan.kernels.size());
  for_each_in_parallel(generated.size(), [&](std::size_t i) {
    const Kernel& kernel = plan.kernels[i];
    const bool is_element = kernel.kind == Kernel::Kind::kElement;
    generated[i] =
        (is_element ? element_family() : family_of(*kernel.head, card_of(plan.target))).make_routine(plan, kernel);
  });
  const std::vector<std::size_t> repeated = find_repeated_kernels(plan, generated);
  for_each_in_parallel(repeated.size(), [&](std::size_t i) {
    generated[repeated[i]] = make_shareable_element_routine(plan, plan.kernels[repeated[i]]);
  });
  std::vector<std::unique_ptr<Routine>> routines;
  for (auto& routine : generated) {
    routine->bind(plan.shapes);
    routines.push_back(std::move(routine));
  }
  add_merged_launches(plan, routines);
  return routines;
}

}  // namespace steppe::cuda
