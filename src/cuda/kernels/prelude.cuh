// What all generated code uses.
#pragma once

#include "intrinsics.cuh"
#include "launch.cuh"
#include "scalar_math.h"

#define STEPPE_DEVICE __device__ __forceinline__

namespace steppe {

/// The two sides of programmatic dependent launch. Before this, a thread may read only weights.
STEPPE_DEVICE void begin_kernel(const Control& control) {
  if (control.triggers_early) launch_dependents();
  if (!control.independent) grid_dependency_wait();
  launch_dependents();
  if (control.stamps != nullptr && threadIdx.x == 0) atomicMin(control.stamps, nanoseconds());
}

/// To call before reading anything but weights. It has a name so that no body need be a generic lambda, in which NVRTC
/// takes exponential time over a chain of divisions.
struct Begin {
  const Control& control;
  bool is_due;

  STEPPE_DEVICE void operator()() const {
    if (is_due) begin_kernel(control);
  }
};

STEPPE_DEVICE void end_kernel(const Control& control) {
  if (threadIdx.x != 0) return;
  if (control.stamps != nullptr) atomicMax(control.stamps + 1, nanoseconds());
  if (control.independent && blockIdx.x == 0) grid_dependency_wait();
}

/// A block's place in the order of the grid's work.
STEPPE_DEVICE int block_in_order(const Control& control) {
  return control.runs_backward ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
}

/// Runs a generated stage in one go.
template <class Stage, class Arguments, class Values>
STEPPE_DEVICE void evaluate(const Arguments& args, typename Arguments::Index batch, typename Arguments::Index line,
                            typename Arguments::Index position, Values& values) {
  Stage::finish(args, batch, line, position, Stage::fetch_columns(args, batch, position),
                Stage::fetch(args, batch, line, position), values);
}

/// Generated code overloads this for an epilogue that would take NVRTC many seconds if it were unrolled across a tile.
/// A specialisation would not do, since a batch of kernels has a namespace for each.
template <class Stage>
constexpr bool is_long(Stage) {
  return false;
}
template <class Stage>
constexpr bool kIsLong = is_long(Stage());

/// The extents that a kernel computes for itself, since they may depend on counts. Only after `begin_kernel`.
template <class Stage, int kCount, class Arguments>
STEPPE_DEVICE auto measure(const Arguments& args) {
  struct {
    typename Arguments::Index values[kCount];
  } extents;
  evaluate<Stage>(args, 0, 0, 0, extents.values);
  return extents;
}

STEPPE_DEVICE void report(const Control& control, int failure) { *control.failure = control.failure_base + failure; }

// Division, rounding down, by what is positive.

STEPPE_DEVICE int divide_natural(int n, const Divisor& by) { return (__umulhi(n, by.magic) + n) >> by.shift; }
STEPPE_DEVICE int divide_natural(int n, int by) {
  return static_cast<unsigned>(n) / static_cast<unsigned>(by > 0 ? by : 1);
}
STEPPE_DEVICE long long divide_natural(long long n, long long by) { return n / (by > 0 ? by : 1); }
STEPPE_DEVICE long long divide_natural(long long n, const Divisor& by) { return n / by.value; }

template <class Index, class By>
STEPPE_DEVICE Index divide_down(Index n, const By& by) {
  const Index sign = n >> (8 * sizeof(Index) - 1);
  return divide_natural(n ^ sign, by) ^ sign;
}

/// Returns `n` modulo the divisor, and leaves the quotient in `n`.
template <class Index>
STEPPE_DEVICE int take_remainder(Index& n, const Divisor& by) {
  const Index whole = n;
  n = divide_natural(whole, by);
  return whole - n * by.value;
}

// Storage.

/// The word that holds a T.
template <class T, bool kIsWide = sizeof(T) == 8>
struct Unsigned {
  using Type = unsigned;
};
template <class T>
struct Unsigned<T, true> {
  using Type = unsigned long long;
};

STEPPE_DEVICE float round_to(Float16, float value) { return from_float16(to_float16_pair(value, 0.F)); }
STEPPE_DEVICE float round_to(Bfloat16, float value) { return __uint_as_float(to_bfloat16_pair(0.F, value)); }

/// An accumulator's bits as a float, and back, so that one kind of store and load moves both kinds.
STEPPE_DEVICE float as_float(float sum) { return sum; }
STEPPE_DEVICE float as_float(int sum) { return __int_as_float(sum); }
STEPPE_DEVICE void add_bits(float& total, float bits) { total += bits; }
STEPPE_DEVICE void add_bits(int& total, float bits) { total = math::add(total, __float_as_int(bits)); }

/// Elements as they lie in memory. They are converted only when picked, so a load need not be waited for until then.
template <class T, int kCount>
struct Vector {
  static constexpr int kBytes = kCount * sizeof(T);
  unsigned words[(kBytes + 3) / 4];

  STEPPE_DEVICE auto operator[](int i) const {
    const unsigned low = words[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8;
    if constexpr (math::kSame<T, Float16>) {
      return from_float16(low);
    } else if constexpr (math::kSame<T, Bfloat16>) {
      return __uint_as_float(low << 16);
    } else if constexpr (math::kSame<T, float>) {
      return __uint_as_float(low);
    } else if constexpr (math::kSame<T, double>) {
      return __longlong_as_double(static_cast<unsigned long long>(words[2 * i + 1]) << 32 | low);
    } else if constexpr (sizeof(T) == 8) {
      return static_cast<T>(static_cast<unsigned long long>(words[2 * i + 1]) << 32 | low);
    } else if constexpr (math::kSame<T, bool>) {
      return (low & 0xff) != 0;
    } else {
      return static_cast<T>(low);
    }
  }
};

template <class T, int kCount, class Element>
STEPPE_DEVICE Vector<T, kCount> pack(const Element (&elements)[kCount]) {
  Vector<T, kCount> vector{};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (math::kSame<T, Float16>) {
      if (i % 2 == 0) vector.words[i / 2] = to_float16_pair(elements[i], elements[(i + 1) % kCount]);
    } else if constexpr (math::kSame<T, Bfloat16>) {
      if (i % 2 == 0) vector.words[i / 2] = to_bfloat16_pair(elements[i], elements[(i + 1) % kCount]);
    } else if constexpr (math::kSame<T, float>) {
      vector.words[i] = __float_as_uint(elements[i]);
    } else if constexpr (sizeof(T) == 8) {
      const long long bits = math::kFloat<T> ? __double_as_longlong(elements[i]) : static_cast<long long>(elements[i]);
      vector.words[2 * i] = bits;
      vector.words[2 * i + 1] = bits >> 32;
    } else {
      constexpr unsigned kMask = ~0U >> (32 - 8 * sizeof(T));
      vector.words[i * sizeof(T) / 4] |= (static_cast<unsigned>(elements[i]) & kMask) << i * sizeof(T) % 4 * 8;
    }
  }
  return vector;
}

/// Weights take the read-only path, which the compiler may move above `begin_kernel`. Nothing else may.
template <bool kIsWeight, class Word>
STEPPE_DEVICE Word read(const void* from) {
  if constexpr (kIsWeight) {
    return __ldg(static_cast<const Word*>(from));
  } else {
    return *static_cast<const Word*>(from);
  }
}

/// Zeros unless `guard` holds. `kWantsLine` says that the rest of a whole vector's line will be read soon.
template <int kCount, bool kIsWeight, bool kWantsLine = false, class T>
STEPPE_DEVICE Vector<T, kCount> load(const T* from, bool guard = true) {
  constexpr int kBytes = kCount * sizeof(T);
  if (!guard) return {};
  if constexpr (kBytes == 16) {
    const uint4 words = kWantsLine && !kIsWeight ? read_with_line(from) : read<kIsWeight, uint4>(from);
    return {words.x, words.y, words.z, words.w};
  } else if constexpr (kBytes == 8) {
    const uint2 words = read<kIsWeight, uint2>(from);
    return {words.x, words.y};
  } else if constexpr (kBytes == 4) {
    return {read<kIsWeight, unsigned>(from)};
  } else if constexpr (kBytes == 2) {
    return {read<kIsWeight, unsigned short>(from)};
  } else {
    return {read<kIsWeight, unsigned char>(from)};
  }
}

template <class T, int kCount, class Element>
STEPPE_DEVICE void store(T* to, const Element (&elements)[kCount]) {
  constexpr int kBytes = kCount * sizeof(T);
  const Vector<T, kCount> vector = pack<T>(elements);
  if constexpr (kBytes == 16) {
    *reinterpret_cast<uint4*>(to) = uint4{vector.words[0], vector.words[1], vector.words[2], vector.words[3]};
  } else if constexpr (kBytes == 8) {
    *reinterpret_cast<uint2*>(to) = uint2{vector.words[0], vector.words[1]};
  } else if constexpr (kBytes == 4) {
    *reinterpret_cast<unsigned*>(to) = vector.words[0];
  } else if constexpr (kBytes == 2) {
    *reinterpret_cast<unsigned short*>(to) = vector.words[0];
  } else {
    *reinterpret_cast<unsigned char*>(to) = vector.words[0];
  }
}

/// Only to global memory.
template <class T, int kCount, class Element>
STEPPE_DEVICE void store(T* to, const Element (&elements)[kCount], bool guard) {
  if constexpr (kCount * sizeof(T) == 16) {
    store_if(guard, to, pack<T>(elements).words);
  } else if (guard) {
    store(to, elements);
  }
}

/// Replaces an element by `combine` of it and `value`, atomically.
template <class T, class Element, class Combine>
STEPPE_DEVICE void accumulate(T* to, Element value, bool guard, Combine combine) {
  if (!guard) return;
  using Word = typename Unsigned<T>::Type;
  const int offset = reinterpret_cast<unsigned long long>(to) % sizeof(Word);
  Word* word = reinterpret_cast<Word*>(reinterpret_cast<char*>(to) - offset);
  constexpr Word kMask = ~Word{0} >> 8 * (sizeof(Word) - sizeof(T));
  for (Word seen = *word, expected = ~seen; seen != expected;) {
    expected = seen;
    Vector<T, 1> old;
    old.words[0] = seen >> 8 * offset;
    if constexpr (sizeof(T) == 8) old.words[1] = seen >> 32;
    const Element total[] = {combine(static_cast<Element>(old[0]), value)};
    const Vector<T, 1> packed = pack<T>(total);
    Word bits = packed.words[0];
    if constexpr (sizeof(T) == 8) bits |= static_cast<Word>(packed.words[1]) << 32;
    const Word wanted = (expected & ~(kMask << 8 * offset)) | (bits & kMask) << 8 * offset;
    // In a crowded cell, few updates change a minimum or a maximum.
    if (wanted != expected) seen = atomicCAS(word, expected, wanted);
  }
}

/// The same for a sum. The hardware's own addition never has to try again.
template <class T, class Element>
STEPPE_DEVICE void accumulate_sum(T* to, Element value, bool guard) {
  if constexpr (sizeof(T) < 4) {
    accumulate(to, value, guard, [](Element a, Element b) { return math::add(a, b); });
  } else if (guard) {
    atomicAdd(reinterpret_cast<typename math::Wrapping<T>::Type*>(to), math::widen(value));
  }
}

/// The same for the maximum of floats whose sign is clear. Their bits are in the same order, with NaNs last.
STEPPE_DEVICE void raise_peak(float* to, float value, bool guard = true) {
  warp_atomic_max(reinterpret_cast<unsigned*>(to), guard ? __float_as_uint(value) : 0);
}

/// Whether a finite one of them would round to a half's infinity.
template <int kCount>
STEPPE_DEVICE bool overflows_float16(const float (&elements)[kCount]) {
  float peak = fabsf(elements[0]);
#pragma unroll
  for (int i = 1; i < kCount; ++i) peak = fmaxf(peak, fabsf(elements[i]));
  return __float_as_uint(peak) - __float_as_uint(65520.F) < 0x7f800000 - __float_as_uint(65520.F);
}

/// The tensor cores truncate to tf32. Adding half a step on average makes up for that, and keeps a NaN.
STEPPE_DEVICE unsigned before_truncation(unsigned word) { return __float_as_uint(__uint_as_float(word) * 1.000352F); }

// Quantisation. The general forms of these have branches, which are slow to run and far slower to compile.

/// As `math::cast`, to an integer type of 8 or 16 bits.
template <class T>
STEPPE_DEVICE T saturate_to(float x) {
  constexpr int kCount = 1 << 8 * sizeof(T);
  constexpr float kLeast = math::kSigned<T> ? -kCount / 2 : 0;
  const float clamped = fminf(fmaxf(x, kLeast), kLeast + (kCount - 1));
  return static_cast<T>(static_cast<int>(x == x ? clamped : 0.F));
}

/// rint(x / by), where many share one positive divisor of moderate size. One step of Newton's method from the rounded
/// reciprocal gives the rounded quotient. Its residual is not finite for the largest quotients, which go without it.
STEPPE_DEVICE float round_quotient(float x, float by) {
  const float reciprocal = 1.F / by;
  const float estimate = __fmul_rn(x, reciprocal);
  const float quotient = fmaf(-fmaf(estimate, by, -x), reciprocal, estimate);
  return math::rint(fabsf(estimate) < 1e30F ? quotient : estimate);
}

// 8-bit codes are converted four at a time, and stay packed.

STEPPE_DEVICE Vector<signed char, 4> to_int8(float a, float b = 0, float c = 0, float d = 0) {
  return {to_integer_quad<true>(a, b, c, d)};
}
STEPPE_DEVICE Vector<unsigned char, 4> to_uint8(float a, float b = 0, float c = 0, float d = 0) {
  return {to_integer_quad<false>(a, b, c, d)};
}
STEPPE_DEVICE Vector<unsigned char, 4> to_float8(float a, float b = 0, float c = 0, float d = 0) {
#ifdef STEPPE_CONVERTS_FLOAT8
  return {to_float8_quad(a, b, c, d)};
#else
  return pack<unsigned char>({math::to_float8(a), math::to_float8(b), math::to_float8(c), math::to_float8(d)});
#endif
}

/// The byte becomes the low bits of 2^23, since a conversion would run at a quarter of the rate.
template <class T, int kCount>
STEPPE_DEVICE float from_integer(const Vector<T, kCount>& codes, int i) {
  const unsigned natural = codes.words[i / 4] ^ (math::kSigned<T> ? 0x80808080 : 0);
  return __uint_as_float(__byte_perm(natural, 0x4b000000, 0x7440 + i % 4)) - (0x1p23F + (math::kSigned<T> ? 128 : 0));
}

template <int kCount>
STEPPE_DEVICE float from_float8(const Vector<unsigned char, kCount>& codes, int i) {
#ifdef STEPPE_CONVERTS_FLOAT8
  return from_float16(widen_float8_pair(codes.words[i / 4] >> i % 4 / 2 * 16) >> i % 2 * 16);
#else
  return math::from_float8(codes[i]);
#endif
}

// Good to about 1e-6, where the precision allows it.

constexpr float kLog2E = 1.44269504F;

/// The reciprocal is computed once for all that share it.
STEPPE_DEVICE float quick_divide_by_scale(float x, float scale) { return x * quick_divide(1.F, scale); }
STEPPE_DEVICE float quick_exp(float x) { return quick_exp2(x * kLog2E); }
STEPPE_DEVICE float quick_sigmoid(float x) { return quick_reciprocal(1.F + quick_exp(-x)); }
/// x / 2 * (1 + tanh(argument))
STEPPE_DEVICE float quick_tanh_gelu(float x, float argument) {
  return x * quick_reciprocal(1.F + quick_exp2(argument * (-2 * kLog2E)));
}

/// The polynomial is a minimax fit to the logarithm of erfc. The error is absolute, as suits a sum with 1.
STEPPE_DEVICE float quick_erf(float x) {
  const float a = fabsf(x);
  const float slope = (((-2.9441623e-3F * a + 2.9590057e-2F) * a - 0.14866565F) * a - 0.91850936F) * a - 1.627889F;
  return copysignf(1.F - quick_exp2(slope * a), x);
}

/// x * sigmoid(x), with one special function where that form takes two.
STEPPE_DEVICE float silu_for_halves(float x) { return fmaf(0.5F * x, quick_tanh(0.5F * x), 0.5F * x); }

/// x / 2 * (1 + erf(x * scale)) to 1e-5, as max(x, 0) less a tail. `scale` is a constant near the root of a half. The
/// polynomial is a minimax fit to the logarithm of the normal distribution's tail.
STEPPE_DEVICE float gelu_for_halves(float x, float scale) {
  const float k = scale * 1.41421356F;
  const float a = fminf(fabsf(x), 9.F / k);
  const float slope =
      ((4.1608741e-3F * k * k * k * k * a - 4.5732304e-2F * k * k * k) * a - 0.4649342F * k * k) * a - 1.1495657F * k;
  return fmaf(-a, quick_exp2(fmaf(slope, a, -1.F)), max_or_nan(x, 0.F));
}

}  // namespace steppe
