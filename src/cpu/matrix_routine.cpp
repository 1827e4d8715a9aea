// Convolutions and matrix products, by oneDNN 2 or 3, except for those of `multiply_bytes`.
#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <list>
#include <mutex>
#include <oneapi/dnnl/dnnl.hpp>

#include "base/fail.h"
#include "cpu/byte_matmul.h"
#include "cpu/executable.h"
#include "cpu/matrix_problem.h"
#include "cpu/routine.h"
#include "steppe/interrupt.h"

namespace steppe::cpu {
namespace {

using Extents = std::vector<std::int64_t>;
using Layout = dnnl::memory::desc;
using Type = dnnl::memory::data_type;

struct Types {
  Type input;
  Type weight;
  Type output;
};

constexpr Types kFloats{Type::f32, Type::f32, Type::f32};
constexpr Types kBytes{Type::u8, Type::s8, Type::s32};
/// For each kernel. Behind this stands oneDNN's own bounded cache of generated code.
constexpr std::size_t kShapesKept = 8;

const dnnl::engine& engine() {
  // Never destroyed: a session may outlive this library's static objects.
  static const auto* const engine = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *engine;
}

// VNNI adds in 32 bits, and so do processors other than x86, for which both of these are false.
bool predates_avx2() {
  const dnnl::cpu_isa isa = dnnl::get_effective_cpu_isa();
  return isa == dnnl::cpu_isa::sse41 || isa == dnnl::cpu_isa::avx;
}

bool has_avx2_without_vnni() {
  const dnnl::cpu_isa isa = dnnl::get_effective_cpu_isa();
  return isa == dnnl::cpu_isa::avx2 || isa == dnnl::cpu_isa::avx512_core;
}

/// oneDNN takes its thread count from the calling thread's OpenMP setting, which belongs to the host program.
class ScopedThreadCount {
 public:
  explicit ScopedThreadCount(int threads) { omp_set_num_threads(threads); }
  ScopedThreadCount(const ScopedThreadCount&) = delete;
  ScopedThreadCount& operator=(const ScopedThreadCount&) = delete;
  ~ScopedThreadCount() { omp_set_num_threads(before_); }

 private:
  int before_ = omp_get_max_threads();
};

Extents row_major_strides(const Extents& extents) {
  Extents strides(extents.size(), 1);
  for (std::size_t axis = extents.size() - 1; axis > 0; --axis) strides[axis - 1] = strides[axis] * extents[axis];
  return strides;
}

Layout row_major(const Extents& extents, Type type) { return {extents, type, row_major_strides(extents)}; }

/// A row-major tensor whose last axis is the channels, which oneDNN lists at `position`.
Layout channels_last(Extents extents, int position, Type type) {
  Extents strides = row_major_strides(extents);
  for (Extents* list : {&extents, &strides}) std::rotate(list->begin() + position, list->end() - 1, list->end());
  return {extents, type, strides};
}

Layout any_layout_like(const Layout& layout, Type type) {
#if DNNL_VERSION_MAJOR >= 3
  return {layout.get_dims(), type, dnnl::memory::format_tag::any};
#else
  return {layout.dims(), type, dnnl::memory::format_tag::any};
#endif
}

/// oneDNN 2 describes the operation first; oneDNN 3 takes the same arguments directly.
template <class Operation, class... Arguments>
typename Operation::primitive_desc choose_implementation(const Arguments&... arguments) {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
#if DNNL_VERSION_MAJOR >= 3
  return {engine(), arguments..., attributes};
#else
  return {typename Operation::desc(arguments...), attributes, engine()};
#endif
}

/// All that running one problem needs.
struct Prepared {
  MatrixProblem problem;
  Layout input;
  Layout plain_weight;
  Layout output;
  dnnl::primitive primitive;
  Layout weight;
  Layout scratchpad;
  /// A constant weight in the layout that the primitive wants, if that is not the plain one.
  dnnl::memory reordered;

  template <class Operation, class... Arguments>
  void create(const Arguments&... arguments) {
    const auto chosen = choose_implementation<Operation>(arguments...);
    primitive = Operation(chosen);
    weight = chosen.weights_desc();
    scratchpad = chosen.scratchpad_desc();
  }
};

void prepare_conv(const prim::Conv& conv, const Types& types, Prepared& prepared) {
  const MatrixProblem& problem = prepared.problem;
  Extents weight = problem.weight;
  if (conv.groups > 1) {
    weight[0] /= conv.groups;
    weight.insert(weight.begin(), conv.groups);
  }
  prepared.input = channels_last(problem.input, 1, types.input);
  prepared.plain_weight = channels_last(weight, conv.groups > 1 ? 2 : 1, types.weight);
  prepared.output = channels_last(problem.output, 1, types.output);
  Extents gaps = conv.window.dilations;
  for (std::int64_t& gap : gaps) --gap;
  prepared.create<dnnl::convolution_forward>(dnnl::prop_kind::forward_inference, dnnl::algorithm::convolution_direct,
                                             prepared.input, any_layout_like(prepared.plain_weight, types.weight),
                                             prepared.output, conv.window.strides, gaps, problem.before, problem.after);
}

void prepare_matmul(const Types& types, Prepared& prepared) {
  const MatrixProblem& problem = prepared.problem;
  const MatrixBatch all = batch_of(problem);
  const auto matrices = [&](std::int64_t height, std::int64_t width, Type type) {
    return row_major(all.count == 1 ? Extents{height, width} : Extents{all.count, height, width}, type);
  };
  prepared.input = matrices(all.rows, all.depth, types.input);
  prepared.plain_weight = matrices(all.depth, all.columns, types.weight);
  prepared.output = matrices(all.rows, all.columns, types.output);
  const Layout weight =
      problem.weight_is_constant ? any_layout_like(prepared.plain_weight, types.weight) : prepared.plain_weight;
  prepared.create<dnnl::matmul>(prepared.input, weight, prepared.output);
}

void reorder(const dnnl::stream& stream, dnnl::memory from, dnnl::memory to) {
  dnnl::reorder(from, to).execute(stream, from, to);
}

class MatrixRoutine final : public Routine {
 public:
  MatrixRoutine(Plan& plan, const Kernel& kernel) : conv_(kernel.head->as<prim::Conv>()) {
    expect(
        (conv_ != nullptr || kernel.head->is<prim::MatMul>()) &&
            (kernel.head->inputs[0].dtype() == DType::kFloat32 || byte_product_of(*kernel.head) == ByteProduct::kUint8),
        "a CPU anchor is a convolution or matrix product of float32, or of uint8 by int8");
    const auto operand = [&](Value value, const std::optional<Placement>& placement) {
      if (!placement) fail(ErrorKind::kInternal, "internal error: an operand of a CPU anchor is not stored");
      return Operand{value.dtype(), placement->buffer, plan.shapes.add(placement->offset),
                     plan.shapes.add_all(value.shape())};
    };
    input_ = operand(kernel.head->inputs[0], kernel.operands.at(0));
    weight_ = operand(kernel.head->inputs[1], kernel.operands.at(1));
    output_ = operand(kernel.head, kernel.stores.at(0));
    weight_is_constant_ = kernel.head->inputs[1]->is_constant && !kernel.is_setup;
    if (conv_ != nullptr) {
      before_ = plan.shapes.add_all(conv_->window.before);
      after_ = plan.shapes.add_all(conv_->window.after);
    }
  }

  void run(const RunState& state) override {
    ShapeValues& values = state.frame.values;
    const MatrixProblem problem{values.all(input_.shape), values.all(weight_.shape), values.all(output_.shape),
                                values.all(before_),      values.all(after_),        state.threads,
                                weight_is_constant_};
    if (size_of_axes(problem.output) == 0) return;
    try {
      const ScopedThreadCount scope(state.threads);
      dnnl::stream stream(engine());
      run_in_pieces({problem, input_.address(state.frame), weight_.address(state.frame), output_.address(state.frame),
                     static_cast<int>(size_of(input_.dtype))},
                    stream, state.scratch);
    } catch (const dnnl::error& error) {
      fail(error.status == dnnl_out_of_memory ? ErrorKind::kOutOfMemory : ErrorKind::kUnsupported,
           "oneDNN could not run a {} of {} with {}: {}", conv_ != nullptr ? "convolution" : "matrix product",
           describe(input_.dtype, problem.input), describe(weight_.dtype, problem.weight), error.what());
    }
  }

  std::size_t weight_bytes() const override { return reordered_bytes_; }

 private:
  struct Operand {
    DType dtype = DType::kFloat32;
    int buffer = 0;
    Slot offset = 0;
    std::vector<Slot> shape;

    std::byte* address(Frame& frame) const {
      return static_cast<std::byte*>(frame.addresses[buffer]) + frame.values[offset] * size_of(dtype);
    }
  };

  void run_in_pieces(const MatrixCall& call, dnnl::stream& stream, Scratch& scratch) {
    if (size_of_axes(call.problem.input) == 0 || size_of_axes(call.problem.weight) == 0) {
      std::memset(call.output, 0, size_of_axes(call.problem.output) * kSumBytes);
    } else if (const auto halves = halve_if_long(call, conv_)) {
      for (const MatrixCall& half : *halves) {
        InterruptCheck::poll();
        run_in_pieces(half, stream, scratch);
      }
    } else if (conv_ == nullptr && input_.dtype == DType::kUint8 && has_avx2_without_vnni()) {
      multiply_bytes(call, call.problem.weight_is_constant ? &panels_for(call) : nullptr);
    } else {
      execute(*prepared_for(call, stream), call, stream, scratch);
      stream.wait();
    }
  }

  const Tensor& panels_for(const MatrixCall& call) {
    const std::lock_guard lock(mutex_);
    if (!panels_) reordered_bytes_ += panels_.emplace(weight_in_panels(call)).bytes();
    return *panels_;
  }

  std::shared_ptr<const Prepared> prepared_for(const MatrixCall& call, dnnl::stream& stream) {
    const MatrixProblem& problem = call.problem;
    const std::lock_guard lock(mutex_);
    const auto found =
        std::find_if(recent_.begin(), recent_.end(), [&](const auto& entry) { return entry->problem == problem; });
    if (found != recent_.end()) {
      recent_.splice(recent_.begin(), recent_, found);
      return recent_.front();
    }
    auto prepared = std::make_shared<Prepared>();
    prepared->problem = problem;
    const Types& types = input_.dtype == DType::kFloat32 ? kFloats : kBytes;
    conv_ != nullptr ? prepare_conv(*conv_, types, *prepared) : prepare_matmul(types, *prepared);
    if (problem.weight_is_constant && prepared->weight != prepared->plain_weight) {
      prepared->reordered = reordered_weight(*prepared, stream, call.weight);
    }
    if (recent_.size() == kShapesKept) recent_.pop_back();
    return recent_.emplace_front(std::move(prepared));
  }

  /// Shapes share these: oneDNN has only a few layouts for any one weight.
  dnnl::memory reordered_weight(const Prepared& prepared, dnnl::stream& stream, std::byte* weight) {
    for (const dnnl::memory& known : reordered_) {
      if (known.get_desc() == prepared.weight) return known;
    }
    const dnnl::memory reordered(prepared.weight, engine());
    reorder(stream, {prepared.plain_weight, engine(), weight}, reordered);
    stream.wait();
    reordered_bytes_ += prepared.weight.get_size();
    return reordered_.emplace_back(reordered);
  }

  static void execute(const Prepared& prepared, const MatrixCall& call, const dnnl::stream& stream, Scratch& room) {
    const bool reorders_now = !prepared.reordered && prepared.weight != prepared.plain_weight;
    const std::size_t scratchpad_bytes = (prepared.scratchpad.get_size() / 64 + 1) * 64;
    std::byte* scratch = room.reserve(scratchpad_bytes + (reorders_now ? prepared.weight.get_size() : 0));
    dnnl::memory weight = prepared.reordered;
    if (!weight) weight = {prepared.plain_weight, engine(), call.weight};
    if (reorders_now) {
      const dnnl::memory reordered(prepared.weight, engine(), scratch + scratchpad_bytes);
      reorder(stream, weight, reordered);
      weight = reordered;
    }
    prepared.primitive.execute(stream, {{DNNL_ARG_SRC, {prepared.input, engine(), call.input}},
                                        {DNNL_ARG_WEIGHTS, weight},
                                        {DNNL_ARG_DST, {prepared.output, engine(), call.output}},
                                        {DNNL_ARG_SCRATCHPAD, {prepared.scratchpad, engine(), scratch}}});
  }

  const prim::Conv* conv_;
  Operand input_;
  Operand weight_;
  Operand output_;
  std::vector<Slot> before_;
  std::vector<Slot> after_;
  bool weight_is_constant_ = false;

  std::mutex mutex_;
  std::list<std::shared_ptr<const Prepared>> recent_;
  std::vector<dnnl::memory> reordered_;
  std::optional<Tensor> panels_;
  std::atomic<std::size_t> reordered_bytes_ = 0;
};

}  // namespace

bool byte_convs_saturate() { return predates_avx2() || has_avx2_without_vnni(); }

bool byte_matmuls_saturate() { return predates_avx2(); }

std::unique_ptr<Routine> make_matrix_routine(Plan& plan, const Kernel& kernel) {
  return std::make_unique<MatrixRoutine>(plan, kernel);
}

}  // namespace steppe::cpu
