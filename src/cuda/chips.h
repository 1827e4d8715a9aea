// One row for each chip, and a second where its GeForce cards are slower than the others.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

namespace steppe::cuda {

/// Workstation cards count as datacentre ones. A GeForce's tensor cores halve their rate when they sum in float32.
enum class Segment : std::uint8_t { kDatacentre, kGeForce, kEmbedded };

struct Features {
  bool cp_async = false;
  bool programmatic_dependent_launch = false;
  /// With TMA and clusters. It needs the compiler's "a" target, whose code runs on no other chip.
  bool wgmma = false;
};

constexpr Features kTuring{};
constexpr Features kAmpere{.cp_async = true};
constexpr Features kHopper{.cp_async = true, .programmatic_dependent_launch = true, .wgmma = true};
constexpr Features kBlackwell{.cp_async = true, .programmatic_dependent_launch = true};

/// Earlier ones lack functions and instructions that the kernels use.
constexpr int kOldestNvrtc = 12030;

/// What the driver keeps of a multiprocessor's shared memory for each block on it, from sm_80.
constexpr int kSharedReservedPerBlock = 1024;

/// Flops are dense, for one multiprocessor and one clock.
struct Chip {
  int compute_capability;
  Segment segment;
  int multiprocessors;   ///< Of a typical card.
  int shared_kibibytes;  ///< The most for one block.
  int fma_flops;
  int tensor_flops;                 ///< On 16-bit operands, summed in float32; 0 if not known.
  int mma_sync_flops;               ///< What the cost model expects of those by mma.sync.
  int memory_gigabytes_per_second;  ///< Of a typical card.
  Features features;
  /// The first NVRTC that compiles Steppe's kernels for it: 12080 for 12.8.
  int first_nvrtc = kOldestNvrtc;
  /// The last major version of NVRTC that is known to.
  int last_nvrtc_major = 13;
  /// What L2 gives a multiprocessor in a clock, when it reads whole lines and when half lines. Measured on an H200.
  double l2_bytes_of_whole_lines = 34;
  double l2_bytes_of_half_lines = 24;

  constexpr int shared_reserved_per_block() const { return compute_capability >= 80 ? kSharedReservedPerBlock : 0; }
  constexpr int shared_bytes_per_sm() const { return (shared_kibibytes << 10) + kSharedReservedPerBlock; }
};

/// In ascending order. A target that names only the chip means its first row.
// clang-format off
inline constexpr std::array kChips{
    //   sm   segment               SMs  KiB  FMA  tensor mma  GB/s  features, NVRTC
    Chip{ 75, Segment::kDatacentre,  40,  64, 128, 1024, 1024,  320, kTuring},               // T4
    Chip{ 75, Segment::kGeForce,     68,  64, 128,  512,  512,  616, kTuring},               // RTX 2080 Ti
    Chip{ 80, Segment::kDatacentre, 108, 163, 128, 2048, 2048, 1555, kAmpere},               // A100
    Chip{ 86, Segment::kGeForce,     82,  99, 256,  512,  512,  936, kAmpere},               // RTX 3090
    Chip{ 86, Segment::kDatacentre,  72,  99, 256, 1024, 1024,  600, kAmpere},               // A10
    Chip{ 87, Segment::kEmbedded,    16, 163, 256, 2048, 2048,  205, kAmpere},               // Orin
    Chip{ 88, Segment::kEmbedded,    12,  99, 256,    0,  512,    0, kAmpere, 13000},
    Chip{ 89, Segment::kGeForce,    128,  99, 256,  512,  512, 1008, kAmpere},               // RTX 4090
    Chip{ 89, Segment::kDatacentre, 142,  99, 256, 1024, 1024,  864, kAmpere},               // L40S
    Chip{ 90, Segment::kDatacentre, 132, 227, 256, 4096, 2560, 3350, kHopper},               // H100
    Chip{100, Segment::kDatacentre, 148, 227, 256, 8192, 2560, 8000, kBlackwell, 12080},     // B200
    Chip{101, Segment::kEmbedded,    20, 227, 256,    0,  512,  273, kBlackwell, 12080, 12}, // Thor, before CUDA 13
    Chip{103, Segment::kDatacentre, 160, 227, 256,    0, 2560, 8000, kBlackwell, 12090},     // B300
    Chip{110, Segment::kEmbedded,    20, 227, 256,    0,  512,  273, kBlackwell, 13000},     // Thor
    Chip{120, Segment::kGeForce,    170,  99, 256,  512,  512, 1792, kBlackwell, 12080},     // RTX 5090
    Chip{120, Segment::kDatacentre, 188,  99, 256, 1024, 1024, 1792, kBlackwell, 12080},     // RTX PRO 6000
    Chip{121, Segment::kEmbedded,    48,  99, 256,    0,  512,  273, kBlackwell, 12090},     // GB10
};
// clang-format on

/// The row for a compute capability, and for that segment if it has one. A chip that the table lacks is taken to be
/// like the one before it.
constexpr const Chip& chip_for(int compute_capability, std::optional<Segment> segment = {}) {
  const Chip* found = kChips.data();
  for (const Chip& row : kChips) {
    if (row.compute_capability > compute_capability) break;
    if (row.compute_capability > found->compute_capability || row.segment == segment) found = &row;
  }
  return *found;
}

constexpr bool has_wgmma(int compute_capability) {
  const Chip& chip = chip_for(compute_capability);
  return chip.features.wgmma && chip.compute_capability == compute_capability;
}

}  // namespace steppe::cuda
