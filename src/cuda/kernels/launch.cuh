// What the host passes to kernels of every family. Host and device both compile this file.
#pragma once

#ifndef __CUDACC_RTC__
#include <cstdint>
#endif

namespace steppe {

#ifdef __CUDACC_RTC__
using Int64 = long long;
using Uint64 = unsigned long long;
#else
using Int64 = std::int64_t;
using Uint64 = std::uint64_t;
#endif

constexpr int kWarpSize = 32;
/// The widest load or store of one thread.
constexpr int kVectorBytes = 16;

/// The first member of every kernel's parameter.
struct Control {
  /// Mapped host memory, zero before a run. A failing kernel stores `failure_base` plus the failure's index there.
  unsigned* failure = nullptr;
  /// Null, or two words of device memory, which get the least start and the greatest end of the kernel's blocks, in
  /// nanoseconds. A block starts when the kernels that it waits for have ended.
  Uint64* stamps = nullptr;
  unsigned failure_base = 0;
  /// The kernel starts without waiting for the one before, and waits for it before it ends. See `step::Launch`.
  bool independent = false;
  /// The next kernel may start while this one still waits. It must be one that waits itself.
  bool triggers_early = false;
  /// The kernel takes its tiles from the last to the first. See `Routine::reversible_input`.
  bool runs_backward = false;
  /// What the next matrix kernel will read, which this one may fetch into L2. A multiple of 16 bytes.
  const void* next_weights = nullptr;
  unsigned next_weight_bytes = 0;
  /// Of a kernel that takes several launches.
  int phase = 0;
  /// Mapped host memory, which gets a copy of each count, by symbol.
  Int64* counts = nullptr;
  /// For the kernel that chooses a branch: the graph's handle.
  Uint64 condition = 0;
};

/// Division by a multiplication: for 0 <= n < 2^31, n / value is (n + the high word of n * magic) >> shift.
struct Divisor {
  int value = 1;
  unsigned magic = 1;
  int shift = 0;
};

/// For sorts, selections, RoiAlign and recurrences, which compute their extents themselves.
struct SpecialProblem {
  char* scratch = nullptr;
  /// Where kernels keep the count that this one defines, and its symbol.
  long long* count = nullptr;
  int symbol = 0;
};

}  // namespace steppe
