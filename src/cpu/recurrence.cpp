#include "cpu/recurrence.h"

#include <omp.h>
#include <oneapi/dnnl/dnnl.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/fail.h"
#include "cpu/team.h"
#include "ir/cell_math.h"
#include "steppe/interrupt.h"

namespace steppe::cpu {
namespace {

/// The sequences that one thread takes together. It is fixed so that the thread count changes no bit.
constexpr std::int64_t kSequencesAtOnce = 16;

/// The states live at the end of the result. `sums` has room for the gates of `rows` sequences.
void run_sequences(const RecurrentLayer& layer, std::int64_t direction, std::int64_t first, std::int64_t rows,
                   float* sums) {
  const std::int64_t width = layer.width;
  const std::int64_t pitch = layer.directions * width;
  const std::int64_t gates = layer.kind.is_lstm ? 4 : 3;
  const auto at = [&](std::int64_t time, std::int64_t row) {
    return (time * layer.batch + first + row) * pitch + direction * width;
  };
  for (std::int64_t done = 0; done < layer.steps; ++done) {
    InterruptCheck::poll();
    const std::int64_t time = layer.kind.is_reversed || direction == 1 ? layer.steps - 1 - done : done;
    for (std::int64_t row = 0; row < rows; ++row)
      std::copy_n(layer.bias + direction * width * 4, width * 4, sums + row * width * 4);
    expect(dnnl_sgemm('N', 'N', rows, width * 4, width, 1, layer.result + at(layer.steps, 0), pitch,
                      layer.weight + direction * width * width * 4, width * 4, 1, sums, width * 4) == dnnl_success,
           "oneDNN multiplies a recurrent layer's states");
    for (std::int64_t row = 0; row < rows; ++row) {
      float* output = layer.result + at(time, row);
      float* hidden = layer.result + at(layer.steps, row);
      float* memory = layer.kind.is_lstm ? layer.result + at(layer.steps + 1, row) : nullptr;
      std::fill_n(output, width, 0.F);
      for (std::int64_t unit = 0; time < layer.lengths[first + row] && unit < width; ++unit) {
        std::array<float, 4> input{};
        for (int gate = 0; gate < gates; ++gate)
          input.at(gate) = layer.projected[at(time, row) * gates + gate * width + unit];
        const float* recalled = sums + (row * width + unit) * 4;
        const math::CellState next = memory != nullptr
                                         ? math::next_state<true>(input.data(), recalled, {hidden[unit], memory[unit]})
                                         : math::next_state<false>(input.data(), recalled, {hidden[unit]});
        output[unit] = hidden[unit] = next.hidden;
        if (memory != nullptr) memory[unit] = next.memory;
      }
    }
  }
}

}  // namespace

void run_recurrence(const RecurrentLayer& layer, int threads) {
  const std::int64_t plane = layer.batch * layer.directions * layer.width;
  std::copy_n(layer.initial, plane * (layer.kind.is_lstm ? 2 : 1), layer.result + layer.steps * plane);
  const std::int64_t tasks = (layer.batch + kSequencesAtOnce - 1) / kSequencesAtOnce * layer.directions;
  std::vector<float> sums(plane * 4);
  for_each_on_team(tasks, threads, [&](std::int64_t task) {
    // This holds until the region ends, and keeps oneDNN on the calling thread.
    omp_set_num_threads(1);
    const std::int64_t direction = task % layer.directions;
    const std::int64_t first = task / layer.directions * kSequencesAtOnce;
    run_sequences(layer, direction, first, std::min(kSequencesAtOnce, layer.batch - first),
                  &sums[(direction * layer.batch + first) * layer.width * 4]);
  });
}

}  // namespace steppe::cpu
