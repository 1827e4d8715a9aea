// One unit's step in an LSTM or GRU. Like scalar_math.h, this is compiled for the host and by NVRTC.
#pragma once

#include "scalar_math.h"

namespace steppe::math {

struct CellState {
  float hidden = 0;
  float memory = 0;
};

/// Each gate has a term from the input and one from the hidden state, in ONNX's order: input, output, forget and cell
/// for an LSTM; update, reset and hidden for a GRU, which resets after its product.
template <bool kIsLstm>
STEPPE_SCALAR CellState next_state(const float* input, const float* recalled, CellState state) {
  const float first = sigmoid(input[0] + recalled[0]);
  const float second = sigmoid(input[1] + recalled[1]);
  if constexpr (kIsLstm) {
    const float memory = sigmoid(input[2] + recalled[2]) * state.memory + first * tanh(input[3] + recalled[3]);
    return {second * tanh(memory), memory};
  } else {
    return {(1 - first) * tanh(input[2] + second * recalled[2]) + first * state.hidden};
  }
}

}  // namespace steppe::math
