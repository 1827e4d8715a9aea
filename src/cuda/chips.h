// What is known of each chip without a card in sight.
#pragma once

#include <array>

namespace steppe::cuda {

struct Chip {
  int compute_capability;
  /// Of a typical card.
  int multiprocessors;
  int shared_kibibytes;
  /// The first NVRTC that compiles Steppe's kernels for it: 12080 for 12.8.
  int first_nvrtc;
  /// The last major version of NVRTC that is known to.
  int last_nvrtc_major = 13;
};

/// Earlier ones lack functions and instructions that the kernels use.
constexpr int kOldestNvrtc = 12030;

/// In ascending order.
constexpr std::array kChips{
    Chip{75, 40, 64, kOldestNvrtc},                                     // T4
    Chip{80, 108, 163, kOldestNvrtc},                                   // A100
    Chip{86, 82, 99, kOldestNvrtc},                                     // RTX 3090
    Chip{87, 16, 163, kOldestNvrtc},                                    // Orin
    Chip{88, 12, 99, 13000},          Chip{89, 128, 99, kOldestNvrtc},  // RTX 4090
    Chip{90, 132, 227, kOldestNvrtc},                                   // H100
    Chip{100, 148, 227, 12080},                                         // B200
    Chip{101, 20, 227, 12080, 12},                                      // Thor, as CUDA 12 numbers it
    Chip{103, 160, 227, 12090},                                         // B300
    Chip{110, 20, 227, 13000},                                          // Thor
    Chip{120, 170, 99, 12080},                                          // RTX 5090
    Chip{121, 48, 99, 12090},                                           // GB10
};

}  // namespace steppe::cuda
