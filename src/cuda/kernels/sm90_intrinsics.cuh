// The instructions of sm_90a. Tests that run kernels on the host replace this file. An `unsigned` address is one in
// shared memory, as `shared_address` gives it.
#pragma once

#include "intrinsics.cuh"

namespace steppe {

struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

// Barriers in shared memory (mbarrier), of 8 bytes each.

__device__ __forceinline__ void mbarrier_init(unsigned barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

/// Makes this thread's `mbarrier_init` visible to the copy engine and to the cluster.
__device__ __forceinline__ void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

/// Makes this thread's stores to shared memory visible to wgmma.
__device__ __forceinline__ void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ __forceinline__ void mbarrier_arrive(unsigned barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/// Arrives, and makes the phase wait for `bytes` more of asynchronous writes.
__device__ __forceinline__ void mbarrier_arrive_expect_tx(unsigned barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

/// Waits until the barrier's current phase does not have this parity. On a new barrier, 1 passes at once.
__device__ __forceinline__ void mbarrier_wait(unsigned barrier, int parity) {
  asm volatile(
      "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

/// As two calls of `mbarrier_wait`, in the time of one.
__device__ __forceinline__ void mbarrier_wait_both(unsigned first, int first_parity, unsigned second,
                                                   int second_parity) {
  asm volatile(
      "{.reg .pred p, q; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
      " mbarrier.try_wait.parity.shared::cta.b64 q, [%2], %3; and.pred p, p, q; @!p bra again;}" ::"r"(first),
      "r"(first_parity), "r"(second), "r"(second_parity)
      : "memory");
}

// Named barriers, which open when so many threads have arrived or waited. 0 is that of `__syncthreads`.

__device__ __forceinline__ void named_barrier_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ __forceinline__ void named_barrier_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// The copy engine (TMA). Each load counts its bytes on `barrier`.

__device__ __forceinline__ void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ __forceinline__ void tma_prefetch_bulk(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

__device__ __forceinline__ void tma_load_bulk(unsigned to, const void* from, int bytes, unsigned barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(barrier)
               : "memory");
}

/// The same, to the same place and barrier in each of the cluster's blocks that has a bit in `blocks`.
__device__ __forceinline__ void tma_multicast_bulk(unsigned to, const void* from, int bytes, unsigned barrier,
                                                   unsigned short blocks) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], "
      "%4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "h"(blocks)
      : "memory");
}

/// From a tiled map of rank 4 or 5.
template <int kRank>
__device__ __forceinline__ void tma_load_tile(unsigned to, const TensorMap& map, const int (&corner)[kRank],
                                              unsigned barrier) {
  if constexpr (kRank == 4) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], "
        "[%2];" ::"r"(to),
        "l"(&map), "r"(barrier), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3])
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6, %7}], "
        "[%2];" ::"r"(to),
        "l"(&map), "r"(barrier), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3]), "r"(corner[4])
        : "memory");
  }
}

/// From an im2col map of rank 4.
__device__ __forceinline__ void tma_load_im2col(unsigned to, const TensorMap& map, int c, int w, int h, int n,
                                                int offset_w, int offset_h, unsigned barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};" ::"r"(to),
      "l"(&map), "r"(c), "r"(w), "r"(h), "r"(n), "r"(barrier), "h"(static_cast<unsigned short>(offset_w)),
      "h"(static_cast<unsigned short>(offset_h))
      : "memory");
}

/// From an im2col map of rank 5.
__device__ __forceinline__ void tma_load_im2col(unsigned to, const TensorMap& map, const int (&first)[5],
                                                const int (&offsets)[3], unsigned barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], {%8, %9, %10};" ::"r"(to),
      "l"(&map), "r"(first[0]), "r"(first[1]), "r"(first[2]), "r"(first[3]), "r"(first[4]), "r"(barrier),
      "h"(static_cast<unsigned short>(offsets[0])), "h"(static_cast<unsigned short>(offsets[1])),
      "h"(static_cast<unsigned short>(offsets[2]))
      : "memory");
}

// Clusters. Every thread that has not exited arrives; only those that need to wait do.

__device__ __forceinline__ void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

/// The same place in the shared memory of the cluster's block `rank`. Offsets may be added to it.
__device__ __forceinline__ unsigned address_in_peer(unsigned address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

/// If `guard` holds, arrives at the barrier that block `rank` has at this place. It needs no branch.
__device__ __forceinline__ void mbarrier_arrive_in_peer_if(bool guard, unsigned barrier, int rank) {
  asm volatile(
      "{.reg .pred p; .reg .b32 to; setp.ne.b32 p, %0, 0; mapa.shared::cluster.u32 to, %1, %2;"
      " @p mbarrier.arrive.shared::cluster.b64 _, [to];}" ::"r"(+guard),
      "r"(barrier), "r"(rank)
      : "memory");
}

/// Writes 16 bytes to a peer, and counts them on its barrier. Both addresses come from `address_in_peer`.
__device__ __forceinline__ void store_to_peer(unsigned to, float a, float b, float c, float d, unsigned barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
      "f"(a), "f"(b), "f"(c), "f"(d), "r"(barrier)
      : "memory");
}

// Tensor cores, a warpgroup at a time (wgmma).

template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits for all but the last `kPending` commits.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving accesses to `sum` across the asynchronous products.
__device__ __forceinline__ void fence_accumulator(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
__device__ __forceinline__ void fence_accumulator(int& sum) { asm volatile("" : "+r"(sum)::"memory"); }

// An asm statement needs its operands spelled out, for each width.
// clang-format off
#define STEPPE_SUMS_32 "%2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17"
#define STEPPE_SUMS_64 STEPPE_SUMS_32 ", %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33"
#define STEPPE_SUMS_96 STEPPE_SUMS_64 ", %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49"
#define STEPPE_SUMS_128 STEPPE_SUMS_96 ", %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65"
#define STEPPE_SUMS_160 STEPPE_SUMS_128 ", %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81"
#define STEPPE_SUMS_192 STEPPE_SUMS_160 ", %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97"
#define STEPPE_SUMS_224 STEPPE_SUMS_192 ", %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113"
#define STEPPE_SUMS_256 STEPPE_SUMS_224 ", %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129"
#define STEPPE_BIND_FOUR(sum, i) sum(sums[i]), sum(sums[(i) + 1]), sum(sums[(i) + 2]), sum(sums[(i) + 3])
#define STEPPE_BIND_SIXTEEN(sum, i) STEPPE_BIND_FOUR(sum, i), STEPPE_BIND_FOUR(sum, (i) + 4), \
  STEPPE_BIND_FOUR(sum, (i) + 8), STEPPE_BIND_FOUR(sum, (i) + 12)
#define STEPPE_BIND_32(sum) STEPPE_BIND_SIXTEEN(sum, 0)
#define STEPPE_BIND_64(sum) STEPPE_BIND_32(sum), STEPPE_BIND_SIXTEEN(sum, 16)
#define STEPPE_BIND_96(sum) STEPPE_BIND_64(sum), STEPPE_BIND_SIXTEEN(sum, 32)
#define STEPPE_BIND_128(sum) STEPPE_BIND_96(sum), STEPPE_BIND_SIXTEEN(sum, 48)
#define STEPPE_BIND_160(sum) STEPPE_BIND_128(sum), STEPPE_BIND_SIXTEEN(sum, 64)
#define STEPPE_BIND_192(sum) STEPPE_BIND_160(sum), STEPPE_BIND_SIXTEEN(sum, 80)
#define STEPPE_BIND_224(sum) STEPPE_BIND_192(sum), STEPPE_BIND_SIXTEEN(sum, 96)
#define STEPPE_BIND_256(sum) STEPPE_BIND_224(sum), STEPPE_BIND_SIXTEEN(sum, 112)
#define STEPPE_WGMMA_SCALED(n, sum, types, scale, flags) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n types " {" STEPPE_SUMS_##n "}, %0, %1, " scale flags ";" \
               : "+l"(a), "+l"(b), STEPPE_BIND_##n(sum))
#define STEPPE_WGMMA(n, type, sum, types, flags) \
  if constexpr (kN == (n) && kType == OperandType::type) { \
    if constexpr (kAccumulates) STEPPE_WGMMA_SCALED(n, sum, types, "1", flags); \
    else STEPPE_WGMMA_SCALED(n, sum, types, "0", flags); \
  }
// Floats take a sign for each operand, and halves say too whether each is transposed.
#define STEPPE_MULTIPLY(n) \
  STEPPE_WGMMA(n, kFloat16, "+f", "k16.f32.f16.f16", ", 1, 1, 0, 0") \
  STEPPE_WGMMA(n, kBfloat16, "+f", "k16.f32.bf16.bf16", ", 1, 1, 0, 0") \
  STEPPE_WGMMA(n, kTf32, "+f", "k8.f32.tf32.tf32", ", 1, 1") \
  STEPPE_WGMMA(n, kFloat8, "+f", "k32.f32.e4m3.e4m3", ", 1, 1") \
  STEPPE_WGMMA(n, kInt8, "+r", "k32.s32.s8.s8", "") \
  STEPPE_WGMMA(n, kUint8, "+r", "k32.s32.u8.s8", "")

/// Multiplies 64 rows by `kN` columns over `kMmaKBytes`, and adds that to `sums`, or else replaces them.
/// `a` and `b` are matrix descriptors of swizzled, K-major operands. In float8 the sums keep only 14 significant bits.
template <OperandType kType, int kN, bool kAccumulates = true>
__device__ __forceinline__ void wgmma(SumOf<kType> (&sums)[kN / 2], unsigned long long a, unsigned long long b) {
  STEPPE_MULTIPLY(32)
  STEPPE_MULTIPLY(64)
  STEPPE_MULTIPLY(96)
  STEPPE_MULTIPLY(128)
  STEPPE_MULTIPLY(160)
  STEPPE_MULTIPLY(192)
  STEPPE_MULTIPLY(224)
  STEPPE_MULTIPLY(256)
}

#define STEPPE_SUMS_16 "%2, %3, %4, %5, %6, %7, %8, %9"
#define STEPPE_SUMS_48 STEPPE_SUMS_32 ", %18, %19, %20, %21, %22, %23, %24, %25"
#define STEPPE_BIND_16(sum) STEPPE_BIND_FOUR(sum, 0), STEPPE_BIND_FOUR(sum, 4)
#define STEPPE_BIND_48(sum) STEPPE_BIND_32(sum), STEPPE_BIND_FOUR(sum, 16), STEPPE_BIND_FOUR(sum, 20)
#define STEPPE_WGMMA_FRAGMENT(n, types, fragment, flags) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n types " {" STEPPE_SUMS_##n "}, {" fragment "}, %1, 1, 1, 1" flags ";" \
               : "+l"(unused), "+l"(b), STEPPE_BIND_##n("+f") : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))
#define STEPPE_MULTIPLY_FRAGMENT(n, fragment) \
  if constexpr (kN == (n) && kType == OperandType::kFloat16) STEPPE_WGMMA_FRAGMENT(n, "k16.f32.f16.f16", fragment, ", 1"); \
  if constexpr (kN == (n) && kType == OperandType::kBfloat16) STEPPE_WGMMA_FRAGMENT(n, "k16.f32.bf16.bf16", fragment, ", 1"); \
  if constexpr (kN == (n) && kType == OperandType::kTf32) STEPPE_WGMMA_FRAGMENT(n, "k8.f32.tf32.tf32", fragment, "");

/// The same with `a` in registers, as mma.sync takes it. `b` is N-major in 16 bits, and K-major in tf32.
template <OperandType kType, int kN>
__device__ __forceinline__ void wgmma_from_registers(float* sums, const unsigned (&a)[4], unsigned long long b) {
  static_assert(kN == 128 || (kN <= 64 && kN % 16 == 0));
  unsigned long long unused = 0;  // Keeps the numbers of the other operands.
  STEPPE_MULTIPLY_FRAGMENT(16, "%10, %11, %12, %13")
  STEPPE_MULTIPLY_FRAGMENT(32, "%18, %19, %20, %21")
  STEPPE_MULTIPLY_FRAGMENT(48, "%26, %27, %28, %29")
  STEPPE_MULTIPLY_FRAGMENT(64, "%34, %35, %36, %37")
  STEPPE_MULTIPLY_FRAGMENT(128, "%66, %67, %68, %69")
}
// clang-format on

}  // namespace steppe
