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

/// A load from global memory that brings its whole line into L2.
__device__ __forceinline__ uint4 read_with_line(const void* from) {
  uint4 words;
  asm volatile("ld.global.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(from));
  return words;
}

/// A store of 16 bytes to global memory with no branch round it, so that the work for several stores can interleave.
__device__ __forceinline__ void store_if(bool guard, void* to, const unsigned (&words)[4]) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5};}" ::"r"(+guard),
               "l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

/// One atomic in global memory for all the lanes that arrive together, at one address. Zeros take none.
__device__ __forceinline__ void warp_atomic_max(unsigned* to, unsigned value) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "{.reg .b32 lanes, most, before; .reg .pred p; activemask.b32 lanes; redux.sync.max.u32 most, %1, lanes;"
      "mov.b32 before, %lanemask_lt; and.b32 before, before, lanes; setp.eq.b32 p, before, 0;"
      "setp.ne.and.b32 p, most, 0, p; @p red.global.max.u32 [%0], most;}" ::"l"(to),
      "r"(value));
#else
  if (value > *static_cast<volatile unsigned*>(to)) atomicMax(to, value);
#endif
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

/// Four codes in a word, the first lowest. They saturate, and NaN gives 0. From sm_86 a pair takes one instruction.
template <bool kIsSigned>
__device__ __forceinline__ unsigned to_integer_quad(float a, float b, float c, float d) {
#define STEPPE_PACK_INTEGERS(type)                                                           \
  asm("{.reg .s32 a, b, c, d; .reg .b32 high; cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2;" \
      " cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4; cvt.pack.sat." type                    \
      ".s32.b32 high, d, c, 0;"                                                              \
      " cvt.pack.sat." type ".s32.b32 %0, b, a, high;}"                                      \
      : "=r"(quad)                                                                           \
      : "f"(a), "f"(b), "f"(c), "f"(d))
  unsigned quad;
  if constexpr (kIsSigned) {
    STEPPE_PACK_INTEGERS("s8");
  } else {
    STEPPE_PACK_INTEGERS("u8");
  }
  return quad;
}

#if __CUDA_ARCH__ >= 890
#define STEPPE_CONVERTS_FLOAT8

/// The same in e4m3, where NaN stays.
__device__ __forceinline__ unsigned to_float8_quad(float a, float b, float c, float d) {
  unsigned quad;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      " mov.b32 %0, {low, high};}"
      : "=r"(quad)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return quad;
}

/// A pair of float16, from the two e4m3 in the low 16 bits.
__device__ __forceinline__ unsigned widen_float8_pair(unsigned codes) {
  unsigned pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<unsigned short>(codes)));
  return pair;
}
#endif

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

/// The greater of each pair of bytes. Hopper compares 16-bit integers in one instruction, and their high bytes decide.
template <bool kIsSigned>
__device__ __forceinline__ unsigned max_of_quads(unsigned a, unsigned b) {
#if __CUDA_ARCH__ >= 900
  const auto max_of_pairs = [](unsigned x, unsigned y) { return kIsSigned ? __vmaxs2(x, y) : __vmaxu2(x, y); };
  return __byte_perm(max_of_pairs(a << 8, b << 8), max_of_pairs(a, b), 0x7351);
#else
  return kIsSigned ? __vmaxs4(a, b) : __vmaxu4(a, b);
#endif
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

/// PTX promises a relative error of 2^-11.
__device__ __forceinline__ float quick_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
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

#define STEPPE_MMA_SYNC(sum, instructions)                     \
  asm(instructions                                             \
      : sum(sums[0]), sum(sums[1]), sum(sums[2]), sum(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#define STEPPE_MMA_M16N8(sum, rest)                                                   \
  STEPPE_MMA_SYNC(sum, "mma.sync.aligned.m16n8" rest                                  \
                       " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, " \
                       "%3};")
#define STEPPE_MMA_FLOATS(k, types) STEPPE_MMA_M16N8("+f", k ".row.col.f32." types ".f32")
#if __CUDA_ARCH__ >= 800
#define STEPPE_MMA_INTEGERS(types) STEPPE_MMA_M16N8("+r", "k32.row.col.s32." types ".s32")
#else
// Turing's instruction takes 8 rows and 16 bytes.
#define STEPPE_MMA_M8N8(types, sums, a, b) \
  "mma.sync.aligned.m8n8k16.row.col.s32." types ".s32 {" sums "}, {" a "}, {" b "}, {" sums "};"
#define STEPPE_MMA_INTEGERS(types)                                                                                \
  STEPPE_MMA_SYNC("+r", STEPPE_MMA_M8N8(types, "%0, %1", "%4", "%8") STEPPE_MMA_M8N8(types, "%2, %3", "%5", "%8") \
                            STEPPE_MMA_M8N8(types, "%0, %1", "%6", "%9") STEPPE_MMA_M8N8(types, "%2, %3", "%7", "%9"))
#endif

/// Adds a product of 16 rows by 8 columns, over `kMmaKBytes`, to `sums`. In tf32 it ignores each operand's low 13 bits.
/// On sm_89, sums of float8 keep only 14 significant bits, unless `kPromotes`, which multiplies in float16.
template <OperandType kType, bool kPromotes = false>
__device__ __forceinline__ void mma_sync(SumOf<kType>* sums, const unsigned (&a)[4], unsigned b0, unsigned b1) {
  if constexpr (kType == OperandType::kInt8) STEPPE_MMA_INTEGERS("s8.s8");
  if constexpr (kType == OperandType::kUint8) STEPPE_MMA_INTEGERS("u8.s8");
#if __CUDA_ARCH__ >= 800
  if constexpr (kType == OperandType::kTf32) STEPPE_MMA_FLOATS("k8", "tf32.tf32");
  if constexpr (kType == OperandType::kFloat16) STEPPE_MMA_FLOATS("k16", "f16.f16");
  if constexpr (kType == OperandType::kBfloat16) STEPPE_MMA_FLOATS("k16", "bf16.bf16");
#else
  static_assert(kType == OperandType::kFloat16 || math::kSame<SumOf<kType>, int>);
  if constexpr (kType == OperandType::kFloat16) {
    STEPPE_MMA_SYNC(
        "+f",
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};"
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};");
  }
#endif
#if __CUDA_ARCH__ >= 890
  if constexpr (kType == OperandType::kFloat8) {
    // The other chips have no such instruction for a warp, and older compilers do not know it.
    constexpr bool kIsNative = __CUDA_ARCH__ >= 1200 || (__CUDA_ARCH__ == 890 && !kPromotes &&
                                                         100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ >= 1204);
    if constexpr (kIsNative) STEPPE_MMA_FLOATS("k32", "e4m3.e4m3");
#pragma unroll
    for (int shift = 0; shift < (kIsNative ? 0 : 32); shift += 16) {
      const auto widen = [&](unsigned codes) { return widen_float8_pair(codes >> shift); };
      mma_sync<OperandType::kFloat16>(sums, {widen(a[0]), widen(a[1]), widen(a[2]), widen(a[3])}, widen(b0), widen(b1));
    }
  }
#else
  static_assert(kType != OperandType::kFloat8);
#endif
}

}  // namespace steppe
