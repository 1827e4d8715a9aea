// What each MapOp computes. The host, the CPU back end and NVRTC all compile this file, so it includes nothing on a
// GPU.
#pragma once

#ifdef __CUDACC_RTC__
#define STEPPE_SCALAR __device__ __forceinline__
#else
#include <math.h>  // NOLINT(modernize-deprecated-headers): a GPU has these functions in the global namespace.
#define STEPPE_SCALAR inline
#endif

namespace steppe::math {

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;
template <class T>
constexpr bool kFloat = kSame<T, float> || kSame<T, double>;
template <class T>
constexpr bool kSigned = T(-1) < T(0);

/// Integer arithmetic goes through this type, where overflow wraps.
template <class T, bool kWide = (sizeof(T) > 4)>
struct Wrapping {
  using Type = unsigned;
};
template <class T>
struct Wrapping<T, true> {
  using Type = unsigned long long;
};
template <>
struct Wrapping<float, false> {
  using Type = float;
};
template <>
struct Wrapping<double, true> {
  using Type = double;
};

template <class T>
STEPPE_SCALAR typename Wrapping<T>::Type widen(T a) {
  return static_cast<typename Wrapping<T>::Type>(a);
}

template <class To, class From>
STEPPE_SCALAR To cast(From a) {
  if constexpr (kSame<To, bool>) {
    return a != 0;
  } else if constexpr (kFloat<From> && !kFloat<To>) {
    // It saturates, so that values out of range give one answer on every back end.
    constexpr auto kMost = static_cast<To>(~0ULL >> (64 - 8 * sizeof(To) + (kSigned<To> ? 1 : 0)));
    constexpr auto kLeast = static_cast<To>(~kMost);
    constexpr From kBeyond = From((kMost >> 1) + 1) * 2;
    if (a != a) return 0;
    return a >= kBeyond ? kMost : a <= From(kLeast) ? kLeast : static_cast<To>(a);
  } else {
    return static_cast<To>(a);
  }
}

template <class T>
STEPPE_SCALAR T add(T a, T b) {
  return static_cast<T>(widen(a) + widen(b));
}

template <class T>
STEPPE_SCALAR T sub(T a, T b) {
  return static_cast<T>(widen(a) - widen(b));
}

template <class T>
STEPPE_SCALAR T mul(T a, T b) {
  if constexpr (kSame<T, bool>) {
    return a && b;
  } else {
    return static_cast<T>(widen(a) * widen(b));
  }
}

template <class T>
STEPPE_SCALAR T neg(T a) {
  return static_cast<T>(-widen(a));
}

template <class T>
STEPPE_SCALAR T abs(T a) {
  if constexpr (kFloat<T>) {
    return ::fabs(a);
  } else if constexpr (kSigned<T>) {
    return a < 0 ? neg(a) : a;
  } else {
    return a;
  }
}

template <class T>
STEPPE_SCALAR T div(T a, T b) {
  if constexpr (!kFloat<T>) {
    if (b == 0) return 0;
    if (kSigned<T> && b == T(-1)) return neg(a);
  }
  return a / b;
}

template <class T>
STEPPE_SCALAR T rem(T a, T b) {
  if constexpr (kFloat<T>) {
    return ::fmod(a, b);
  } else {
    return b == 0 || (kSigned<T> && b == T(-1)) ? T(0) : T(a % b);
  }
}

template <class T>
STEPPE_SCALAR T pow(T a, T b) {
  if constexpr (kFloat<T>) {
    return ::pow(a, b);
  } else {
    if constexpr (kSigned<T>) {
      if (b < 0) return a == 1 || a == -1 ? (b % 2 != 0 ? a : T(1)) : T(0);
    }
    T result = 1;
    for (auto bits = widen(b); bits != 0; bits /= 2, a = mul(a, a)) {
      if (bits % 2 != 0) result = mul(result, a);
    }
    return result;
  }
}

template <class T>
STEPPE_SCALAR T min(T a, T b) {
  return a < b || a != a ? a : b;
}

template <class T>
STEPPE_SCALAR T max(T a, T b) {
  return a > b || a != a ? a : b;
}

template <class T>
STEPPE_SCALAR T bit_not(T a) {
  if constexpr (kSame<T, bool>) {
    return !a;
  } else {
    return static_cast<T>(~a);
  }
}

template <class T>
STEPPE_SCALAR T bit_and(T a, T b) {
  return a & b;
}

template <class T>
STEPPE_SCALAR T bit_or(T a, T b) {
  return a | b;
}

template <class T>
STEPPE_SCALAR T bit_xor(T a, T b) {
  return a ^ b;
}

template <class T>
STEPPE_SCALAR T shift_left(T a, T b) {
  if constexpr (kSame<T, bool>) {
    return a && !b;
  } else {
    return widen(b) >= 8 * sizeof(T) ? T(0) : static_cast<T>(widen(a) << b);
  }
}

template <class T>
STEPPE_SCALAR T shift_right(T a, T b) {
  return widen(b) >= 8 * sizeof(T) ? T(0) : static_cast<T>(a >> b);
}

template <class T>
STEPPE_SCALAR bool equal(T a, T b) {
  return a == b;
}

template <class T>
STEPPE_SCALAR bool less(T a, T b) {
  return a < b;
}

template <class T>
STEPPE_SCALAR bool less_equal(T a, T b) {
  return a <= b;
}

template <class T>
STEPPE_SCALAR T select(bool condition, T a, T b) {
  return condition ? a : b;
}

// The functions of floats that C has already, overloaded for float and double.
using ::acos, ::acosh, ::asin, ::asinh, ::atan, ::atanh, ::ceil, ::cos, ::cosh, ::erf, ::exp, ::expm1, ::floor, ::log,
    ::log1p, ::rint, ::sin, ::sinh, ::sqrt, ::tan, ::tanh;

template <class T>
STEPPE_SCALAR T sigmoid(T a) {
  return T(1) / (T(1) + ::exp(-a));
}

#ifdef __CUDACC_RTC__
STEPPE_SCALAR unsigned float_bits(float a) { return __float_as_uint(a); }
STEPPE_SCALAR float float_with_bits(unsigned bits) { return __uint_as_float(bits); }
#else
STEPPE_SCALAR unsigned float_bits(float a) { return __builtin_bit_cast(unsigned, a); }
STEPPE_SCALAR float float_with_bits(unsigned bits) { return __builtin_bit_cast(float, bits); }
#endif

template <class T>
STEPPE_SCALAR T round_tf32(T a) {
  const float rounded = float_with_bits((float_bits(static_cast<float>(a)) + 0x1000) & ~0x1fffU);
  return a != a ? a : T(rounded);
}

/// The low bits of the integer that is nearest to `a` within the bounds. The sum rounds, as its last place is worth 1.
STEPPE_SCALAR unsigned nearest_code(float a, float least, float most) {
  const float number = a == a ? a : 0.F;
  const float raised = number > least ? number : least;
  return float_bits((raised < most ? raised : most) + 0x1.8p23F);
}

STEPPE_SCALAR signed char to_int8(float a) { return static_cast<signed char>(nearest_code(a, -128.F, 127.F)); }
STEPPE_SCALAR unsigned char to_uint8(float a) { return static_cast<unsigned char>(nearest_code(a, 0.F, 255.F)); }

// e4m3 has an exponent bias of 7, no infinities, and a NaN in place of 480. Its subnormals are multiples of 2^-9.

STEPPE_SCALAR unsigned char to_float8(float a) {
  const float magnitude = ::fabsf(a) < 448.F ? ::fabsf(a) : 448.F;
  const unsigned bits = float_bits(magnitude);
  const unsigned normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  const unsigned code = magnitude < 0x1p-6F ? float_bits(magnitude + 0x1p14F) & 0xf : normal;
  return static_cast<unsigned char>(a != a ? 0x7f : code | (float_bits(a) >> 24 & 0x80));
}

STEPPE_SCALAR float from_float8(unsigned char code) {
  const unsigned rest = code & 0x7fU;
  const unsigned finite = rest < 8 ? float_bits(static_cast<float>(rest) * 0x1p-9F) : (rest + (120 << 3)) << 20;
  return float_with_bits((rest == 0x7f ? 0x7fc00000U : finite) | (code & 0x80U) << 24);
}

}  // namespace steppe::math
