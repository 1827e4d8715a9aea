// The special primitives, on dense operands.
#include <algorithm>
#include <atomic>
#include <numeric>

#include "base/interrupt.h"
#include "cpu/fourier.h"
#include "cpu/moments.h"
#include "cpu/recurrence.h"
#include "cpu/routine.h"
#include "cpu/scan.h"
#include "cpu/team.h"
#include "ir/box_math.h"

namespace steppe::cpu {
namespace {

using Extents = std::vector<std::int64_t>;

/// NaN is the greatest, and a tie goes to the earlier element.
template <class T>
void sort_row(const T* keys, std::int64_t length, std::int64_t* out, std::int64_t count, bool descending) {
  std::vector<std::int64_t> places(length);
  std::iota(places.begin(), places.end(), 0);
  const auto is_less = [](T a, T b) { return a == a && !(b <= a); };  // NOLINT(misc-redundant-expression)
  SparsePoll poll;
  std::partial_sort(places.begin(), places.begin() + count, places.end(), [&](std::int64_t a, std::int64_t b) {
    poll();
    const T first = keys[descending ? b : a];
    const T second = keys[descending ? a : b];
    return is_less(first, second) || (!is_less(second, first) && a < b);
  });
  std::copy_n(places.begin(), count, out);
}

/// Halves arrive as float32, and each narrower integer keeps its order as an int64.
void sort_row(const std::byte* keys, DType dtype, std::int64_t length, std::int64_t* out, std::int64_t count,
              bool descending) {
  if (dtype == DType::kFloat32) return sort_row(reinterpret_cast<const float*>(keys), length, out, count, descending);
  if (dtype == DType::kFloat64) return sort_row(reinterpret_cast<const double*>(keys), length, out, count, descending);
  if (dtype == DType::kUint64)
    return sort_row(reinterpret_cast<const std::uint64_t*>(keys), length, out, count, descending);
  std::vector<std::int64_t> wide(length);
  for (std::int64_t i = 0; i < length; ++i) wide[i] = read_element(keys, dtype, i);
  sort_row(wide.data(), length, out, count, descending);
}

void align_bin(const float* image, const Extents& x, const math::BinSamples& down, const math::BinSamples& across,
               bool takes_max, float* out) {
  const std::int64_t channels = x[3];
  const int samples = down.count * across.count;
  std::fill_n(out, channels, takes_max && samples > 0 ? -std::numeric_limits<float>::infinity() : 0);
  for (int n = 0; n < 4 * samples; ++n) {
    const math::Neighbours rows = down.at(n / 4 / across.count);
    const math::Neighbours columns = across.at(n / 4 % across.count);
    const float weight = rows.weights[n / 2 % 2] * columns.weights[n % 2];
    const float* pixel = image + (rows.places[n / 2 % 2] * x[2] + columns.places[n % 2]) * channels;
    if (takes_max) {
      for (std::int64_t c = 0; c < channels; ++c) out[c] = std::max(out[c], weight * pixel[c]);
    } else {
#pragma omp simd
      for (std::int64_t c = 0; c < channels; ++c) out[c] += weight * pixel[c];
    }
  }
  for (std::int64_t c = 0; !takes_max && samples > 0 && c < channels; ++c) out[c] /= static_cast<float>(samples);
}

class SpecialRoutine final : public Routine {
 public:
  SpecialRoutine(Plan& plan, const Kernel& kernel) : head_(kernel.head), result_(kernel.stores.at(0).buffer) {
    for (const auto& operand : kernel.operands) {
      operands_.emplace_back(operand.value().buffer,
                             plan.shapes.add(operand->offset * size_of(plan.buffers[operand->buffer].dtype)));
    }
    extents_ = plan.shapes.add_all(head_->inputs[0].shape());
    if (head_->defined_count() < 0) result_extents_ = plan.shapes.add_all(head_.shape());
    if (const auto* suppress = head_->as<prim::Suppress>()) limit_ = plan.shapes.add(suppress->limit);
  }

  void run(const RunState& state) override {
    Frame& frame = state.frame;
    const Extents x = frame.values.all(extents_);
    const auto publish = [&](std::int64_t count) { frame.values.set_symbol(head_->defined_count(), count); };
    head_->dispatch<void>(
        [&](const prim::Sort&) { sort(state, x); }, [&](const prim::RoiAlign&) { align(state, x); },
        [&](const prim::Recurrence&) { recur(state, x); }, [&](const prim::Compact&) { publish(compact(frame, x[0])); },
        [&](const prim::Moments& moments) {
          run_moments(moments, operand<float>(frame, 0), x[0], x[1], x[2], result<float>(frame), state.threads);
        },
        [&](const prim::Scan& scan) {
          run_scan(scan, head_.dtype(), operand<void>(frame, 0), {x[0], x[1], x.size() > 2 ? x[2] : 1},
                   result<void>(frame), state.threads);
        },
        [&](const prim::Fourier& fourier) {
          run_fourier(fourier, head_.dtype(), operand<void>(frame, 0), x, result<void>(frame),
                      frame.values.all(result_extents_), state.threads);
        },
        [&](const prim::Suppress&) { publish(suppress(frame, x)); },
        [](const OneOf<prim::RecurrenceStep, prim::Iterate> auto&) { expect(false, "only a GPU's passes make these"); },
        []<class P>(const P&) { static_assert(!In<P, Category::kSpecial>, "each special primitive needs a case"); });
  }

 private:
  template <class T>
  const T* operand(Frame& frame, int input) const {
    const auto [buffer, offset] = operands_[input];
    return reinterpret_cast<const T*>(static_cast<const std::byte*>(frame.addresses[buffer]) + frame.values[offset]);
  }
  template <class T>
  T* result(const Frame& frame) const {
    return static_cast<T*>(frame.addresses[result_]);
  }

  void sort(const RunState& state, const Extents& x) const {
    const std::int64_t rows = std::accumulate(x.begin(), x.end() - 1, std::int64_t{1}, std::multiplies<>());
    const std::int64_t count = state.frame.values[result_extents_.back()];
    const auto* keys = operand<std::byte>(state.frame, 0);
    const DType dtype = head_->inputs[0].dtype();
    for_each_on_team(rows, state.threads, [&](std::int64_t row) {
      if (row % 16 == 0) InterruptCheck::poll();
      sort_row(keys + row * x.back() * size_of(dtype), dtype, x.back(), result<std::int64_t>(state.frame) + row * count,
               count, head_->as<prim::Sort>()->descending);
    });
  }

  std::int64_t compact(Frame& frame, std::int64_t length) const {
    const auto* mask = operand<std::uint8_t>(frame, 0);
    std::int64_t count = 0;
    for (std::int64_t i = 0; i < length; ++i) {
      if (mask[i] != 0) result<std::int64_t>(frame)[count++] = i;
    }
    return count;
  }

  std::int64_t suppress(Frame& frame, const Extents& x) const {
    const auto* order = operand<std::int64_t>(frame, prim::Suppress::kOrder);
    const auto* eligible = operand<std::uint8_t>(frame, prim::Suppress::kEligible);
    const auto* corners = operand<float>(frame, prim::Suppress::kBoxes);
    const float overlap = *operand<float>(frame, prim::Suppress::kOverlap);
    auto* out = result<std::int64_t>(frame);
    for (std::int64_t row = 0; row < x[0] * x[1]; ++row) {
      std::vector<math::Box> kept;
      for (std::int64_t i = 0; i < x[2] && std::ssize(kept) < frame.values[limit_]; ++i) {
        if (i % 64 == 0) InterruptCheck::poll();
        const std::int64_t place = order[row * x[2] + i];
        if (eligible[row * x[2] + place] == 0) break;
        const float* own = corners + (row / x[1] * x[2] + place) * 4;
        const math::Box box{{own[0], own[1]}, {own[2], own[3]}};
        if (std::ranges::any_of(kept,
                                [&](const math::Box& other) { return math::overlap_exceeds(box, other, overlap); }))
          continue;
        kept.push_back(box);
        for (const std::int64_t value : {row / x[1], row % x[1], place}) *out++ = value;
      }
    }
    return (out - result<std::int64_t>(frame)) / 3;
  }

  void align(const RunState& state, const Extents& x) const {
    const prim::RoiAlign& how = *head_->as<prim::RoiAlign>();
    const Extents y = state.frame.values.all(result_extents_);
    const auto* features = operand<float>(state.frame, prim::RoiAlign::kFeatures);
    const auto* boxes = operand<float>(state.frame, prim::RoiAlign::kBoxes);
    const auto* images = operand<std::int64_t>(state.frame, prim::RoiAlign::kImages);
    const auto fill_bin = [&](std::int64_t bin) {
      const std::int64_t region = bin / (y[1] * y[2]);
      const auto samples = [&](int side, std::int64_t place, int axis) {
        return math::BinSamples::of(boxes[4 * region + side], boxes[4 * region + 2 + side], static_cast<int>(place),
                                    static_cast<int>(y[axis]), how.samples, static_cast<int>(x[axis]));
      };
      align_bin(features + images[region] * x[1] * x[2] * x[3], x, samples(1, bin / y[2] % y[1], 1),
                samples(0, bin % y[2], 2), how.takes_max, result<float>(state.frame) + bin * x[3]);
    };
    // Regions differ in size, so each thread takes a few bins at a time.
    constexpr std::int64_t kBinsAtOnce = 16;
    const std::int64_t bins = y[0] * y[1] * y[2];
    std::atomic<std::int64_t> taken = 0;
    for_each_on_team(state.threads, state.threads, [&](std::int64_t /*thread*/) {
      for (std::int64_t first = taken.fetch_add(kBinsAtOnce); first < bins; first = taken.fetch_add(kBinsAtOnce)) {
        InterruptCheck::poll();
        for (std::int64_t bin = first; bin < std::min(first + kBinsAtOnce, bins); ++bin) fill_bin(bin);
      }
    });
  }

  void recur(const RunState& state, const Extents& x) const {
    Frame& frame = state.frame;
    using enum prim::Recurrence::Operand;
    const Value weight = head_->inputs[kWeight];
    run_recurrence({*head_->as<prim::Recurrence>(), x[0], x[1], weight.dim(0).offset(), weight.dim(1).offset(),
                    operand<float>(frame, kProjected), operand<float>(frame, kWeight), operand<float>(frame, kBias),
                    operand<float>(frame, kInitial), operand<std::int64_t>(frame, kLengths), result<float>(frame)},
                   state.threads);
  }

  Value head_;
  int result_;
  /// Each one's buffer, and its offset in bytes.
  std::vector<std::pair<int, Slot>> operands_;
  std::vector<Slot> extents_;
  std::vector<Slot> result_extents_;
  Slot limit_ = 0;
};

}  // namespace

std::unique_ptr<Routine> make_special_routine(Plan& plan, const Kernel& kernel) {
  return std::make_unique<SpecialRoutine>(plan, kernel);
}

}  // namespace steppe::cpu
