// What the wgmma kernels share: rings of stages in shared memory, and descriptors of the matrices in them.
#pragma once

#include "prelude.cuh"
#include "sm90_intrinsics.cuh"

namespace steppe {

/// The value, which all lanes share. ptxas would rather compute it anew at each use, and in a loop as short as the main
/// one that takes longer than the products do.
STEPPE_DEVICE int warp_uniform(int value) { return __shfl_sync(~0U, value, 0); }

/// A place in a ring of stages.
struct PipelineState {
  int stage = 0;
  int phase = 0;

  /// With `flip` 0 the stages are filled once, and stay full on every lap.
  STEPPE_DEVICE void advance(int stages, int flip = 1) {
    const bool wraps = ++stage == stages;
    stage = wraps ? 0 : stage;
    phase ^= wraps ? flip : 0;
  }
};

// A matrix descriptor counts in units of 16 bytes:
//
//     bits   | 63..62  | 45..32             | 29..16              | 13..0   |
//            | swizzle | stride byte offset | leading byte offset | address |
//
// The stride byte offset goes from 8 rows of shared memory to the next 8. Only an N-major operand that is wider than
// its swizzle uses the leading one, which goes from panel to panel.

/// The low word, to which offsets may be added.
STEPPE_DEVICE unsigned descriptor_start(unsigned address, unsigned leading_byte_offset = 16) {
  return leading_byte_offset >> 4 << 16 | (address & 0x3ffff) >> 4;
}

template <int kSwizzleBytes>
STEPPE_DEVICE unsigned long long matrix_descriptor(unsigned start, unsigned stride_byte_offset) {
  constexpr unsigned kSwizzle = kSwizzleBytes == 128 ? 1 : kSwizzleBytes == 64 ? 2 : 3;
  return static_cast<unsigned long long>(kSwizzle << 30 | stride_byte_offset >> 4) << 32 | start;
}

}  // namespace steppe
