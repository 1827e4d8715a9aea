// What NVRTC declares before it reads a kernel.
#pragma once

#include "runtime.h"

#define __CUDACC__ 1
#define __CUDACC_RTC__ 1
#define __host__
#define __device__
#define __global__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) ((condition) ? void() : host_gpu::trap("an assumption is false: " #condition))

#define threadIdx (host_gpu::thread_index())
#define blockIdx (host_gpu::block_index())
#define blockDim (host_gpu::block_extents())
#define gridDim (host_gpu::grid_extents())

namespace host_gpu = steppe::host_gpu;

using size_t = decltype(sizeof(0));
constexpr int warpSize = 32;

extern "C" int printf(const char* format, ...);
extern "C" void* memcpy(void* to, const void* from, size_t bytes);
extern "C" void* memset(void* to, int value, size_t bytes);

#define STEPPE_VECTORS(name, T)                                \
  struct alignas(2 * sizeof(T)) name##2 {                      \
    T x, y;                                                    \
  };                                                           \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { \
    T x, y, z, w;                                              \
  };                                                           \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }   \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
STEPPE_VECTORS(uchar, unsigned char)
STEPPE_VECTORS(ushort, unsigned short)
STEPPE_VECTORS(int, int)
STEPPE_VECTORS(uint, unsigned)
STEPPE_VECTORS(longlong, long long)
STEPPE_VECTORS(ulonglong, unsigned long long)
STEPPE_VECTORS(float, float)
STEPPE_VECTORS(double, double)

// Arithmetic.

#define STEPPE_MATH(name)          \
  extern "C" double name(double);  \
  extern "C" float name##f(float); \
  inline float name(float x) { return name##f(x); }
#define STEPPE_MATH_OF_TWO(name)          \
  extern "C" double name(double, double); \
  extern "C" float name##f(float, float); \
  inline float name(float x, float y) { return name##f(x, y); }
// clang-format off
STEPPE_MATH(acos) STEPPE_MATH(acosh) STEPPE_MATH(asin) STEPPE_MATH(asinh) STEPPE_MATH(atan) STEPPE_MATH(atanh)
STEPPE_MATH(ceil) STEPPE_MATH(cos) STEPPE_MATH(cosh) STEPPE_MATH(erf) STEPPE_MATH(exp) STEPPE_MATH(exp2)
STEPPE_MATH(expm1) STEPPE_MATH(fabs) STEPPE_MATH(floor) STEPPE_MATH(log) STEPPE_MATH(log1p) STEPPE_MATH(log2)
STEPPE_MATH(rint) STEPPE_MATH(sin) STEPPE_MATH(sinh) STEPPE_MATH(sqrt) STEPPE_MATH(tan) STEPPE_MATH(tanh)
STEPPE_MATH(trunc)
STEPPE_MATH_OF_TWO(copysign) STEPPE_MATH_OF_TWO(fmax) STEPPE_MATH_OF_TWO(fmin) STEPPE_MATH_OF_TWO(fmod)
STEPPE_MATH_OF_TWO(pow)
extern "C" double fma(double, double, double);
// clang-format on
extern "C" float fmaf(float, float, float);
inline float fma(float x, float y, float z) { return fmaf(x, y, z); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __fadd_rn(float x, float y) { return x + y; }
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline float __expf(float x) { return expf(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __frcp_rn(float x) { return 1 / x; }
inline void sincospi(double x, double* sine, double* cosine) {
  // Exact at the multiples of a half, as CUDA's is.
  const double quarters = rint(2 * x);
  const double angle = (x - quarters / 2) * 3.141592653589793;
  const double sines[] = {sin(angle), cos(angle), -sin(angle), -cos(angle)};
  *sine = sines[static_cast<long long>(quarters) & 3];
  *cosine = sines[(static_cast<long long>(quarters) + 1) & 3];
}
inline void sincospif(float x, float* sine, float* cosine) {
  double wide[2];
  sincospi(x, wide, wide + 1);
  *sine = wide[0], *cosine = wide[1];
}
inline bool isnan(double x) { return x != x; }
inline bool isinf(double x) { return __builtin_isinf(x); }
inline bool isfinite(double x) { return __builtin_isfinite(x); }

template <class A, class B>
auto min(A a, B b) -> decltype(a + b) {
  return b < a || a != a ? b : a;
}
template <class A, class B>
auto max(A a, B b) -> decltype(a + b) {
  return b > a || a != a ? b : a;
}
inline int abs(int x) { return x < 0 ? -x : x; }

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }

inline unsigned __umulhi(unsigned a, unsigned b) { return static_cast<unsigned long long>(a) * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> (selectors >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return result;
}
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x == 0 ? 32 : __builtin_clz(x); }

// Memory. Only one thread runs at a time, so any update is atomic.

template <class T>
T __ldg(const T* from) {
  return *from;
}
#define __ldcg __ldg
#define __ldcs __ldg

#define STEPPE_ATOMIC(name, update)                                         \
  template <class T, class V>                                               \
  __attribute__((no_sanitize("kernel-address"))) T name(T* at, V operand) { \
    host_gpu::check_atomic(at, sizeof(T));                                  \
    const T old = *at;                                                      \
    const T value = operand;                                                \
    *at = (update);                                                         \
    return old;                                                             \
  }
STEPPE_ATOMIC(atomicAdd, old + value)
STEPPE_ATOMIC(atomicMin, value < old ? value : old)
STEPPE_ATOMIC(atomicMax, value > old ? value : old)
STEPPE_ATOMIC(atomicOr, old | value)
STEPPE_ATOMIC(atomicExch, value)

template <class T>
T atomicCAS(T* at, T expected, T value) {
  return *at == expected ? atomicExch(at, value) : *at;
}

inline void __threadfence() {}
inline void __threadfence_system() {}

// Threads.

inline void __trap() { host_gpu::trap("__trap"); }
inline void __nanosleep(unsigned /*nanoseconds*/) { host_gpu::yield(); }
inline void __syncthreads() { host_gpu::sync_barrier(0, 0); }
inline int __syncthreads_count(int predicate) {
  return host_gpu::sync_barrier(0, 0, host_gpu::Vote::kCount, predicate);
}
inline int __syncthreads_and(int predicate) { return host_gpu::sync_barrier(0, 0, host_gpu::Vote::kAll, predicate); }
inline int __syncthreads_or(int predicate) { return host_gpu::sync_barrier(0, 0, host_gpu::Vote::kAny, predicate); }
inline void __barrier_sync_count(unsigned id, unsigned threads) { host_gpu::sync_barrier(id, threads); }
inline void __syncwarp(unsigned mask = ~0U) { host_gpu::ballot(mask, false); }
inline unsigned __ballot_sync(unsigned mask, int predicate) { return host_gpu::ballot(mask, predicate); }
inline int __any_sync(unsigned mask, int predicate) { return host_gpu::ballot(mask, predicate) != 0; }
inline int __all_sync(unsigned mask, int predicate) { return host_gpu::ballot(mask, !predicate) == 0; }

#define STEPPE_SHUFFLE(name, mode)                                                           \
  template <class T>                                                                         \
  auto name(unsigned mask, T value, int operand, int width = warpSize) {                     \
    union {                                                                                  \
      unsigned long long bits = 0;                                                           \
      decltype(+value) promoted;                                                             \
    } word;                                                                                  \
    word.promoted = value;                                                                   \
    word.bits = host_gpu::shuffle(mask, host_gpu::Shuffle::mode, word.bits, operand, width); \
    return word.promoted;                                                                    \
  }
STEPPE_SHUFFLE(__shfl_sync, kIndex)
STEPPE_SHUFFLE(__shfl_up_sync, kUp)
STEPPE_SHUFFLE(__shfl_down_sync, kDown)
STEPPE_SHUFFLE(__shfl_xor_sync, kXor)

// The emulator ends each source with STEPPE_EXPORT_KERNEL(its name, its launch bounds).

namespace steppe::host_gpu {

template <class Parameter>
Parameter parameter_of(void (*kernel)(Parameter));

template <auto kKernel>
__attribute__((no_sanitize("kernel-address"))) void enter(const void* bytes) {
  decltype(parameter_of(kKernel)) parameter;
  __builtin_memcpy(&parameter, bytes, sizeof(parameter));
  kKernel(parameter);
}

constexpr unsigned first_of(unsigned threads, unsigned /*blocks*/ = 0) { return threads; }

}  // namespace steppe::host_gpu

#ifdef _WIN32
#define STEPPE_EXPORTED __declspec(dllexport)
#define STEPPE_IMAGE_BOUNDS nullptr, nullptr
#else
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];
#define STEPPE_EXPORTED __attribute__((visibility("default")))
#define STEPPE_IMAGE_BOUNDS __ehdr_start, _end
#endif

#define STEPPE_EXPORT_KERNEL(kernel, ...)                                                               \
  namespace steppe {                                                                                    \
  extern "C" STEPPE_EXPORTED const host_gpu::Entry steppe_host_entry = {                                \
      host_gpu::enter<kernel>, sizeof(host_gpu::parameter_of(kernel)), host_gpu::first_of(__VA_ARGS__), \
      STEPPE_IMAGE_BOUNDS};                                                                             \
  }
