// The host's version of src/cuda/kernels/intrinsics.cuh.
#pragma once

#include "operand_types.cuh"
#include "scalar_math.h"

namespace steppe {

inline char* shared_memory() { return static_cast<char*>(host_gpu::dynamic_shared()); }
inline unsigned shared_address(const void* pointer) { return host_gpu::to_shared_address(pointer); }

inline void grid_dependency_wait() {
  if (__CUDA_ARCH__ >= 900) host_gpu::wait_for_prerequisite_grids();
}

inline void launch_dependents() {
  if (__CUDA_ARCH__ >= 900) host_gpu::let_dependent_grids_start();
}

inline unsigned long long nanoseconds() { return host_gpu::nanoseconds(); }
inline void prefetch_to_l2(const void* /*pointer*/) {}

inline void set_condition(unsigned long long handle, bool holds) { host_gpu::set_condition(handle, holds); }

inline uint4 read_with_line(const void* from) { return *static_cast<const uint4*>(from); }

inline void store_if(bool guard, void* to, const unsigned (&words)[4]) {
  if (guard) *static_cast<uint4*>(to) = uint4{words[0], words[1], words[2], words[3]};
}

inline void warp_atomic_max(unsigned* to, unsigned value) {
  if (value != 0) atomicMax(to, value);
}

inline float from_float16(unsigned bits) { return host_gpu::widen_half(bits); }

inline unsigned to_float16_pair(float first, float second) {
  return host_gpu::narrow_to_half(first) | unsigned{host_gpu::narrow_to_half(second)} << 16;
}

inline unsigned to_bfloat16_pair(float first, float second) {
  return host_gpu::narrow_to_bfloat16(first) | unsigned{host_gpu::narrow_to_bfloat16(second)} << 16;
}

template <class Convert>
unsigned quad_of(Convert convert, float a, float b, float c, float d) {
  return (convert(a) & 0xffU) | (convert(b) & 0xffU) << 8 | (convert(c) & 0xffU) << 16 | (convert(d) & 0xffU) << 24;
}

template <bool kIsSigned>
unsigned to_integer_quad(float a, float b, float c, float d) {
  return kIsSigned ? quad_of(math::to_int8, a, b, c, d) : quad_of(math::to_uint8, a, b, c, d);
}

#if __CUDA_ARCH__ >= 890
#define STEPPE_CONVERTS_FLOAT8

inline unsigned to_float8_quad(float a, float b, float c, float d) { return quad_of(math::to_float8, a, b, c, d); }

inline unsigned widen_float8_pair(unsigned codes) {
  return to_float16_pair(math::from_float8(codes), math::from_float8(codes >> 8));
}
#endif

template <char kOperator, class Index>
Index exactly(Index a, Index b) {
  Index result;
  const bool wraps = kOperator == '+'   ? __builtin_add_overflow(a, b, &result)
                     : kOperator == '-' ? __builtin_sub_overflow(a, b, &result)
                                        : __builtin_mul_overflow(a, b, &result);
  if (wraps) host_gpu::trap("an index wrapped on its way to a division or a comparison");
  return result;
}

inline unsigned fma_float16_pairs(unsigned a, unsigned b, unsigned c) {
  const auto half = [&](int shift) {
    return fmaf(from_float16(a >> shift), from_float16(b >> shift), from_float16(c >> shift));
  };
  return to_float16_pair(half(0), half(16));
}

inline unsigned and_or(unsigned word, unsigned mask, unsigned bits) { return (word & mask) | bits; }

template <bool kIsSigned>
unsigned max_of_quads(unsigned a, unsigned b) {
  const unsigned flips = kIsSigned ? 0x80808080 : 0;
  unsigned result = 0;
  for (unsigned mask = 0xff; mask != 0; mask <<= 8) result |= max((a ^ flips) & mask, (b ^ flips) & mask);
  return result ^ flips;
}

inline float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
inline float min_or_nan(float a, float b) { return a < b || a != a ? a : b; }
inline float quick_tanh(float x) { return tanhf(x); }
inline float quick_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float quick_divide(float a, float b) { return a / b; }
inline float quick_reciprocal(float x) { return 1 / x; }

template <class Word>
Word opaque(Word value) {
  return value;
}

inline void cp_async(void* to, const void* from, bool valid) {
  if (__CUDA_ARCH__ >= 800) {
    host_gpu::start_copy(to, valid ? from : nullptr);
  } else {
    *static_cast<uint4*>(to) = valid ? *static_cast<const uint4*>(from) : uint4{};
  }
}

inline void cp_async(char* to, int offset, const void* from, bool valid) { cp_async(to + offset, from, valid); }

inline void cp_async_commit() { host_gpu::commit_copies(); }

template <int kPending>
void cp_async_wait() {
  host_gpu::finish_copies(kPending);
}

inline void cp_async_wait_all() { cp_async_commit(), cp_async_wait<0>(); }

inline void ldmatrix(unsigned (&words)[4], const void* row) { host_gpu::load_fragments(words, row, false); }

inline void ldmatrix_trans(unsigned (&words)[4], const void* row) { host_gpu::load_fragments(words, row, true); }

constexpr host_gpu::Operand emulated(OperandType type) {
  if (type == OperandType::kBfloat16) return host_gpu::Operand::kBfloat16;
  if (type == OperandType::kInt8) return host_gpu::Operand::kInt8;
  if (type == OperandType::kUint8) return host_gpu::Operand::kUint8;
  if (type == OperandType::kFloat8) return host_gpu::Operand::kFloat8;
  return type == OperandType::kTf32 ? host_gpu::Operand::kTf32 : host_gpu::Operand::kHalf;
}

template <OperandType kType, bool kPromotes = false>
void mma_sync(SumOf<kType>* sums, const unsigned (&a)[4], unsigned b0, unsigned b1) {
  host_gpu::warp_mma(emulated(kType), sums, a, b0, b1);
}

}  // namespace steppe
