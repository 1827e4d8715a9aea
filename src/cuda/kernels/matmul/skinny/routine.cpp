// The family for products of a few rows, and for those with quantised weights: skinny_matmul.cuh.
#include "cuda/kernels/matmul/skinny/routine.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/fail.h"
#include "cuda/codegen/stage.h"
#include "cuda/kernels/families.h"
#include "cuda/kernels/matmul/skinny/schedule.h"

namespace steppe::cuda {
namespace skinny {
namespace {

/// A block normalises one row after another, and each waits for memory.
constexpr int kMostNormalizedRows = 2;

class SkinnyRoutine final : public MergedRoutine {
 public:
  SkinnyRoutine(const Plan& plan, const std::vector<Product>& products, const Kernel* norm)
      : MergedRoutine(plan),
        first_(products.front()),
        norm_(norm != nullptr ? static_cast<int>(norm - plan.kernels.data()) : -1),
        variants_(variants_for(first_.format, first_.m, card_)),
        m_(want(first_.m)),
        x_pitch_(want(first_.x.strides[0] * first_.operand->bytes())) {
    kind = "matmul";
    triggers_early = false;
    detail = fmt::format("{} mma.sync, int{} weights", first_.operand->name, first_.format.bits);
    std::string support = first_.config;
    std::string epilogues;
    for (const Product& product : products) {
      const std::string name = fmt::format("Epilogue{}", columns_.size());
      const Value head = product.kernel->head;
      support += print_rolled_epilogue(name, plan, *product.kernel, signature, Stack::of(head.shape(), head.rank() - 1),
                                       kSkinnyLanes);
      epilogues += ", " + name;
      columns_.push_back(product.n);
    }
    // An epilogue may read the norm's result too, as a residual. That must then be stored.
    has_norm_ =
        norm != nullptr && std::ranges::count(signature.buffers, first_.x.buffer, &Signature::BufferUse::buffer) == 0;
    if (has_norm_) support += print_norm(plan, *norm);
    x_ = want_operand(plan, first_.x);
    for (const Product& product : products) {
      weights_.push_back({.data = want_operand(plan, product.weight), .pitch = product.pitch});
      if (product.format.has_codes()) weights_.back().scales = want_operand(plan, product.scales);
    }
    packed_weights = std::ranges::max(products, {}, &Product::n).weight.buffer;
    for (const Variant& variant : variants_) {
      const char* own_norm = has_norm_ && variant.mmas_m == 1 ? "Norm" : "NoNorm";
      add_source({.header = "skinny_matmul.cuh",
                  .members = "SkinnyProblem problem;",
                  .support = support,
                  .bounds = fmt::format("{}, {}", kSkinnyThreads, variant.blocks_per_sm),
                  .body = fmt::format("  SkinnyMatmul<Config, {}, {}, {}, Arguments, {}{}>(args).run();\n",
                                      variant.mmas_m, variant.panels, variant.stages, own_norm, epilogues)});
    }
  }

  bool always_replaces(int kernel) const override { return kernel != norm_ && first_.format.has_codes(); }

  bool replaces(Frame& frame, int kernel) const override {
    if (always_replaces(kernel)) return true;
    if (kernel == norm_ && !has_norm_) return false;
    // A forced tile is one of the other families'.
    if (!first_.format.has_codes() && forced_tile() >= 0) return false;
    return get(frame, m_) <= (kernel == norm_ ? kMostNormalizedRows : kFewRows);
  }

  bool prepare(Frame& frame, const Control& control, Launch& launch) const override {
    const Extents extents{.format = first_.format,
                          .m = get(frame, m_),
                          .k = first_.k,
                          .columns = columns_,
                          .normalizes = has_norm_ && replaces(frame, norm_)};
    if (extents.m == 0) return false;
    const Schedule schedule = choose_schedule(extents, variants_, card_, forced_tile());
    if (std::max(schedule.blocks, extents.m) > std::numeric_limits<int>::max())
      fail(ErrorKind::kInvalidArgument, "a product of {} rows is more than a GPU can launch at once", extents.m);
    SkinnyProblem problem = schedule.problem;
    const auto address = [&](const Operand& operand) {
      return reinterpret_cast<const char*>(address_of(frame, operand));
    };
    problem.x = address(x_);
    problem.x_pitch = get(frame, x_pitch_);
    problem.zero_point = first_.zero_point;
    problem.steps_per_block = divisor_for(first_.steps_per_block);
    for (std::size_t i = 0; i < weights_.size(); ++i) {
      problem.weights[i].data = address(weights_[i].data);
      problem.weights[i].scales = first_.format.has_codes() ? address(weights_[i].scales) : nullptr;
      problem.weights[i].pitch = weights_[i].pitch;
    }
    launch.variant = schedule.variant;
    launch.grid = {static_cast<unsigned>(schedule.blocks), 1, 1};
    launch.block = {kSkinnyThreads, 1, 1};
    launch.shared_bytes = schedule.shared_bytes;
    if (launch.wants_note) {
      const Variant& variant = variants_[schedule.variant];
      launch.note =
          fmt::format("skinny {}x{}, {} stages, {} products{}", variant.tile_m(), variant.tile_n(problem.log_warps_k),
                      problem.stages, weights_.size(), extents.normalizes ? ", norm" : "");
    }
    write_arguments(frame, control, launch, problem);
    return true;
  }

 private:
  struct Weight {
    Operand data;
    Operand scales;
    int pitch = 0;
  };

  /// An octet of `value`, which may depend on the first `sums` of the norm's reductions.
  std::string print_norm_stage(std::string_view name, const Plan& plan, const Kernel& norm, Value value,
                               std::size_t sums) {
    ProgramWriter writer(plan, signature, /*shareable=*/true);
    FusedCode code(plan, norm, writer);
    for (std::size_t i = 0; i < sums; ++i) {
      const Register sum = writer.argument(DType::kFloat32, kFirstValue + kOctet + static_cast<int>(i));
      code.provide(norm.reductions[i], [sum](const Points& points) { return Registers(points.size(), sum); });
    }
    const Registers values =
        code.evaluate(value, vector_points(writer, Stack::of(value.shape(), value.rank() - 1), kOctet));
    for (int lane = 0; lane < kOctet; ++lane) writer.result(lane, values[lane]);
    return print_stage(name, plan, norm, signature, writer.finish());
  }

  std::string print_norm(const Plan& plan, const Kernel& norm) {
    const std::size_t sums = norm.reductions.size();
    std::string text;
    for (std::size_t i = 0; i < sums; ++i)
      text += print_norm_stage(fmt::format("Terms{}", i), plan, norm, norm.reductions[i]->inputs[0], i);
    text += print_norm_stage("Normalized", plan, norm, norm.root, sums);
    int overflow = -1;
    if (first_.operand->may_overflow && norm.root.dtype() != first_.operand->dtype) {
      const int source = norm.head->sources.empty() ? -1 : norm.head->sources.front();
      overflow = ProgramWriter(plan, signature).add_failure({Failure::Kind::kHalfOverflow, source});
    }
    return text + fmt::format("using Norm = SkinnyNorm<{}, {}, {}, Terms0, Terms{}, Normalized>;\n", first_.k, sums,
                              overflow, sums - 1);
  }

  /// The others differ from it only in their weights and epilogues.
  Product first_;
  /// Among the plan's kernels, or -1.
  int norm_;
  bool has_norm_ = false;
  std::vector<Variant> variants_;
  Wanted m_;
  Wanted x_pitch_;
  Operand x_;
  std::vector<Weight> weights_;
  std::vector<int> columns_;
};

class Family final : public KernelFamily {
  OperandLayout layout_of(int input) const override {
    return {.is_direct = true, .is_dense = input != prim::QuantizedMatMul::kA, .alignment_bytes = kVectorBytes};
  }

  std::unique_ptr<GeneratedRoutine> make_routine(const Plan& plan, const Kernel& kernel) const override {
    return skinny::make_routine(plan, {as_product(plan, kernel).value()}, nullptr);
  }
};

}  // namespace

std::unique_ptr<MergedRoutine> make_routine(const Plan& plan, const std::vector<Product>& products,
                                            const Kernel* norm) {
  return std::make_unique<SkinnyRoutine>(plan, products, norm);
}

}  // namespace skinny

const KernelFamily& quantized_matrix_family() {
  static const skinny::Family kFamily;
  return kFamily;
}

}  // namespace steppe::cuda
