// The instructions that C++ cannot spell, for every chip. Tests that run kernels on the host replace this file.
#pragma once

#include "operand_types.cuh"
#include "scalar_math.h"

namespace steppe {

/// The block's dynamic shared memory, aligned to 16 bytes. Kernels declare no static shared memory.
__device__ __forceinline__ char* shared_memory() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

__device__ __forceinline__ unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

/// Returns when the kernel before this one has ended and its writes can be seen.
__device__ __forceinline__ void grid_dependency_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Once each block has called this, the next kernel may start.
__device__ __forceinline__ void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ __forceinline__ unsigned long long nanoseconds() {
  unsigned long long time;
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(time)::"memory");
  return time;
}

// The driver supplies this when it loads the kernel.
extern "C" __device__ void cudaGraphSetConditional(unsigned long long handle,
                                                   unsigned value);  // NOLINT(readability-identifier-naming)

/// Tells a conditional node of the running graph which branch to take.
__device__ __forceinline__ void set_condition(unsigned long long handle, bool holds) {
  cudaGraphSetConditional(handle, holds);
}

__device__ __forceinline__ void prefetch_to_l2(const void* pointer) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer));
}

/// A store of 16 bytes to global memory with no branch round it, so that the work for several stores can interleave.
__device__ __forceinline__ void store_if(bool guard, void* to, const unsigned (&words)[4]) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5};}" ::"r"(+guard),
               "l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// Conversions. Halves are the low 16 bits of a word, and a pair has its first element there. All round to nearest.

__device__ __forceinline__ float from_float16(unsigned bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<unsigned short>(bits)));
  return value;
}

__device__ __forceinline__ unsigned to_float16_pair(float first, float second) {
  unsigned pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
#else
  asm("{.reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
      : "=r"(pair)
      : "f"(first), "f"(second));
#endif
  return pair;
}

__device__ __forceinline__ unsigned to_bfloat16_pair(float first, float second) {
#if __CUDA_ARCH__ >= 800
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
#else
  const auto rounded = [](float value) {
    const unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return rounded(first) | rounded(second) << 16;
#endif
}

// Arithmetic.

/// '+', '-' or '*' on indices whose result must not wrap. Only the emulator checks that.
template <char kOperator, class Index>
__device__ __forceinline__ Index exactly(Index a, Index b) {
  return kOperator == '+' ? math::add(a, b) : kOperator == '-' ? math::sub(a, b) : math::mul(a, b);
}

/// a * b + c on pairs of float16, rounded once.
__device__ __forceinline__ unsigned fma_float16_pairs(unsigned a, unsigned b, unsigned c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

/// (word & mask) | bits in one instruction, where the compiler would take two for two constants.
__device__ __forceinline__ unsigned and_or(unsigned word, unsigned mask, unsigned bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

/// NaN passes through, from either side.
__device__ __forceinline__ float max_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

__device__ __forceinline__ float min_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a < b || a != a ? a : b;
#endif
}

/// Within 2 units in the last place; results below the normal range are zero.
__device__ __forceinline__ float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Within 2 units in the last place, over the whole range.
__device__ __forceinline__ float quick_divide(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

/// Within a unit in the last place, of a number that is at least 1.
__device__ __forceinline__ float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Keeps the compiler from regrouping a sum. It would give each of several addresses a register or an addition of its
/// own, where they could share a term.
template <class Word>
__device__ __forceinline__ Word opaque(Word value) {
  if constexpr (sizeof(Word) == 4) asm("" : "+r"(value));
  return value;
}

// Asynchronous copies, which are plain ones before sm_80.

/// Copies 16 bytes to shared memory, or writes zeros there and reads nothing unless `valid`.
__device__ __forceinline__ void cp_async(void* to, const void* from, bool valid) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(valid ? 16 : 0)
               : "memory");
#else
  *static_cast<uint4*>(to) = valid ? *static_cast<const uint4*>(from) : uint4{};
#endif
}

/// The same to `offset` bytes past `to`. A constant offset becomes part of the instruction. Only from sm_80.
__device__ __forceinline__ void cp_async(char* to, int offset, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(opaque(shared_address(to)) + offset), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
}

/// Waits for all of this thread's `cp_async`.
__device__ __forceinline__ void cp_async_wait_all() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

/// Makes a group of this thread's `cp_async` since the last group.
__device__ __forceinline__ void cp_async_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

/// Waits for all but the last `kPending` groups.
template <int kPending>
__device__ __forceinline__ void cp_async_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// Tensor cores, a warp at a time.

/// ldmatrix.x4: lanes 8i to 8i + 7 name the 16-byte rows of matrix i, and lane l gets word l % 4 of its row l / 4.
__device__ __forceinline__ void ldmatrix(unsigned (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

/// The same, with each 8 by 8 matrix of halves transposed.
__device__ __forceinline__ void ldmatrix_trans(unsigned (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

#define STEPPE_MMA_SYNC(instructions)                              \
  asm(instructions                                                 \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#define STEPPE_MMA_M16N8(k, types)                                 \
  STEPPE_MMA_SYNC("mma.sync.aligned.m16n8" k ".row.col.f32." types \
                  ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};")

/// Adds a product of 16 rows by 8 columns, over `kMmaKBytes`, to `sums`. In tf32 it ignores each operand's low 13 bits.
template <OperandType kType>
__device__ __forceinline__ void mma_sync(float* sums, const unsigned (&a)[4], unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kType == OperandType::kTf32) STEPPE_MMA_M16N8("k8", "tf32.tf32");
  if constexpr (kType == OperandType::kFloat16) STEPPE_MMA_M16N8("k16", "f16.f16");
  if constexpr (kType == OperandType::kBfloat16) STEPPE_MMA_M16N8("k16", "bf16.bf16");
#else
  static_assert(kType == OperandType::kFloat16);
  STEPPE_MMA_SYNC(
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};"
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};");
#endif
}

}  // namespace steppe
