// Row kernels, which on the CPU are one Reduce. One coordinate runs over the kept axes and one over the reduced ones.
// The order of accumulation follows from the shape alone, so the thread count changes no bits.
#include <algorithm>
#include <cstring>

#include "cpu/parallel_program.h"
#include "plan/fused_code.h"

namespace steppe::cpu {
namespace {

constexpr int kKept = 0;
constexpr int kReduced = 1;
/// Longer rows are reduced in segments, so that threads can share one.
constexpr std::int64_t kSegment = 1 << 13;
/// The rows that are reduced side by side are few enough that a mean over 7x7x2048 still has work for 16 threads.
constexpr std::int64_t kRowsAtOnce = 128;

struct alignas(64) Block {
  std::array<std::byte, kBlockLanes * sizeof(double)> bytes;
};

/// Running totals, one to a lane. Sums of float32 are kept in double.
class Totals {
 public:
  Totals(MapOp op, DType dtype)
      : type_(op == MapOp::kAdd && is_float(dtype) ? DType::kFloat64 : arithmetic_type(dtype)),
        size_(static_cast<std::int64_t>(size_of(type_))),
        identity_(identity_of(op, type_)),
        combine_(loop_for(op, type_, type_)),
        widen_(type_ == arithmetic_type(dtype) ? nullptr : loop_for(MapOp::kCast, DType::kFloat32, type_)),
        round_(loop_for(MapOp::kCast, type_, arithmetic_type(dtype))),
        narrow_(narrowing_loop(dtype)) {}

  DType type() const { return type_; }
  std::byte* at(void* totals, std::int64_t lane) const { return static_cast<std::byte*>(totals) + lane * size_; }
  void clear(void* totals, std::int64_t count) const { fill(totals, type_, identity_, static_cast<int>(count)); }

  void merge(void* totals, const void* others, int count) const {
    const std::array<const void*, 2> operands{totals, others};
    combine_(totals, operands.data(), count);
  }

  void add(void* totals, const void* values, int count) const {
    if (widen_ == nullptr) return merge(totals, values, count);
    Block wide;
    widen_(&wide, &values, count);
    merge(totals, &wide, count);
  }

  /// Leaves the total of all lanes in the first.
  void fold(void* totals, int count) const {
    for (; count > 1; count -= count / 2) merge(totals, at(totals, count - count / 2), count / 2);
  }

  void store(void* out, const void* totals, int count) const {
    if (narrow_ == nullptr) return round_(out, &totals, count);
    Block singles;
    const void* rounded = &singles;
    round_(&singles, &totals, count);
    narrow_(out, &rounded, count);
  }

 private:
  DType type_;
  std::int64_t size_;
  Bits identity_;
  Loop combine_;
  Loop widen_;
  Loop round_;
  Loop narrow_;
};

class ReduceRoutine final : public Routine {
 public:
  ReduceRoutine(Plan& plan, const Kernel& kernel)
      : totals_(kernel.head->as<prim::Reduce>()->op, kernel.head.dtype()),
        buffer_(kernel.stores.at(0).buffer),
        element_size_(static_cast<std::int64_t>(size_of(kernel.head.dtype()))) {
    const Value input = kernel.head->inputs[0];
    std::vector<int> roles(input.rank(), kKept);
    for (const int axis : kernel.head->as<prim::Reduce>()->axes) roles[axis] = kReduced;
    std::array<Shape, 2> shapes;
    for (int axis = 0; axis < input.rank(); ++axis) {
      shapes[roles[axis]].push_back(input.dim(axis));
      if (input.dim(axis) != 1) ends_reduced_ = roles[axis] == kReduced;
    }

    Signature signature;
    ProgramWriter writer(plan, signature);
    std::array<Index, 2> parts;
    for (const int role : {kKept, kReduced}) {
      parts[role] = unflatten(writer.coordinate(role, product(shapes[role])), shapes[role]);
    }
    Index index;
    std::array<int, 2> taken{};
    for (const int role : roles) index.push_back(parts[role][taken[role]++]);
    writer.result(0, FusedCode(plan, kernel, writer).evaluate(input, {Point{index}})[0]);
    const Program program = writer.finish();
    program_ = ParallelProgram(plan, program, std::move(signature));
    rows_ = plan.shapes.add(product(shapes[kKept]));
    length_ = plan.shapes.add(product(shapes[kReduced]));
  }

  void run(const RunState& state) override {
    const std::int64_t rows = state.frame.values[rows_];
    const std::int64_t length = state.frame.values[length_];
    auto* out = static_cast<std::byte*>(state.frame.addresses[buffer_]);
    if (rows == 0) return;
    if (length == 0) return store_identity(out, rows);
    const bool along_rows = ends_reduced_ ? length >= std::min<std::int64_t>(kShortBlock, rows)
                                          : rows < std::min<std::int64_t>(kShortBlock, length);
    along_rows ? run_along_rows(state, out, rows, length) : run_across_rows(state, out, rows, length);
  }

 private:
  void store_identity(std::byte* out, std::int64_t rows) const {
    Block totals;
    totals_.clear(&totals, 1);
    for (std::int64_t row = 0; row < rows; ++row) totals_.store(out + row * element_size_, &totals, 1);
  }

  /// Leaves the total of part of a row in the first lane of `totals`.
  void reduce_segment(Interpreter& interpreter, std::int64_t row, std::int64_t first, std::int64_t end,
                      Block& totals) const {
    const int width = static_cast<int>(std::min<std::int64_t>(end - first, kBlockLanes));
    totals_.clear(&totals, width);
    while (first < end) {
      const int lanes = interpreter.run({row, first}, kReduced, end - first);
      totals_.add(&totals, interpreter.result(), lanes);
      first += lanes;
    }
    totals_.fold(&totals, width);
  }

  void run_along_rows(const RunState& state, std::byte* out, std::int64_t rows, std::int64_t length) const {
    const std::int64_t segments = (length + kSegment - 1) / kSegment;
    const Tensor partial = segments > 1 ? Tensor(totals_.type(), {rows, segments}) : Tensor();
    program_.run(state, rows * segments, rows * length, [&](Interpreter& interpreter, auto first, auto end) {
      Block totals;
      for (std::int64_t item = first; item < end; ++item) {
        const std::int64_t start = item % segments * kSegment;
        reduce_segment(interpreter, item / segments, start, std::min(start + kSegment, length), totals);
        if (segments == 1) {
          totals_.store(out + item * element_size_, &totals, 1);
        } else {
          std::memcpy(totals_.at(partial.data(), item), &totals, size_of(totals_.type()));
        }
      }
    });
    for (std::int64_t row = 0; segments > 1 && row < rows; ++row) {
      std::byte* totals = totals_.at(partial.data(), row * segments);
      totals_.fold(totals, static_cast<int>(segments));
      totals_.store(out + row * element_size_, totals, 1);
    }
  }

  void run_across_rows(const RunState& state, std::byte* out, std::int64_t rows, std::int64_t length) const {
    const std::int64_t groups = (rows + kRowsAtOnce - 1) / kRowsAtOnce;
    program_.run(state, groups, rows * length, [&](Interpreter& interpreter, auto first_group, auto end_group) {
      const std::int64_t end = std::min(end_group * kRowsAtOnce, rows);
      Block totals;
      for (std::int64_t first = first_group * kRowsAtOnce; first < end; first += kBlockLanes) {
        const int count = static_cast<int>(std::min<std::int64_t>(end - first, kBlockLanes));
        totals_.clear(&totals, count);
        for (std::int64_t position = 0; position < length; ++position) {
          for (int done = 0; done < count;) {
            const int lanes = interpreter.run({first + done, position}, kKept, count - done);
            totals_.add(totals_.at(&totals, done), interpreter.result(), lanes);
            done += lanes;
          }
        }
        totals_.store(out + first * element_size_, &totals, count);
      }
    });
  }

  Totals totals_;
  int buffer_;
  std::int64_t element_size_;
  /// The innermost axis that matters is a reduced one.
  bool ends_reduced_ = true;
  ParallelProgram program_;
  Slot rows_ = 0;
  Slot length_ = 0;
};

}  // namespace

std::unique_ptr<Routine> make_reduce_routine(Plan& plan, const Kernel& kernel) {
  return std::make_unique<ReduceRoutine>(plan, kernel);
}

}  // namespace steppe::cpu
