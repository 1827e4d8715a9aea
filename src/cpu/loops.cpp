#include "cpu/loops.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <cstdint>
#include <type_traits>
#include <utility>

#include "cpu/vector_math.h"
#include "ir/dispatch.h"

namespace steppe::cpu {
namespace {

/// Compilers vectorise loops over bytes, but not over bool.
template <class T>
using InMemory = std::conditional_t<std::is_same_v<T, bool>, std::uint8_t, T>;

template <class Function, class... Operands>
struct Elementwise {
  using Result = InMemory<std::invoke_result_t<Function, Operands...>>;

  [[gnu::always_inline]] static void over(Result* out, int count, const InMemory<Operands>*... operands) {
#pragma omp simd
    for (int i = 0; i < count; ++i) out[i] = Function{}(static_cast<Operands>(operands[i])...);
  }

  template <std::size_t... kPositions>
  [[gnu::always_inline]] static void unpack(void* out, const void* const* operands, int count,
                                            std::index_sequence<kPositions...> /*positions*/) {
    over(static_cast<Result*>(out), count, static_cast<const InMemory<Operands>*>(operands[kPositions])...);
  }

  static void baseline(void* out, const void* const* operands, int count) {
    unpack(out, operands, count, std::index_sequence_for<Operands...>());
  }

#ifdef __x86_64__
  [[gnu::target("avx2")]] static void avx2(void* out, const void* const* operands, int count) {
    unpack(out, operands, count, std::index_sequence_for<Operands...>());
  }
#endif
};

/// The types that models compute in at length. The others get no second copy of their loops.
template <class T>
constexpr bool kIsCommon = math::kFloat<T> || std::is_same_v<T, std::int64_t> || std::is_same_v<T, bool> ||
                           std::is_same_v<T, std::int32_t> || std::is_same_v<T, std::uint8_t>;

template <class... Operands, class Function>
Loop loop_of(Function /*function*/) {
#ifdef __x86_64__
  if constexpr ((kIsCommon<Operands> && ...)) {
    if (__builtin_cpu_supports("avx2")) return Elementwise<Function, Operands...>::avx2;
  }
#endif
  return Elementwise<Function, Operands...>::baseline;
}

#ifdef __x86_64__
/// Every quantised layer ends in this, and the compiler vectorises it poorly.
[[gnu::target("avx2")]] void to_uint8_avx2(void* out, const void* const* operands, int count) {
  constexpr int kLanes = 8;
  const auto* numbers = static_cast<const float*>(operands[0]);
  auto* codes = static_cast<std::uint8_t*>(out);
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    // A NaN passes the minimum and becomes the least integer, as very negative numbers do. Packing makes those 0.
    const __m256i whole = _mm256_cvtps_epi32(_mm256_min_ps(_mm256_set1_ps(255), _mm256_loadu_ps(numbers + i)));
    const __m128i words = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
    _mm_storeu_si64(codes + i, _mm_packus_epi16(words, words));
  }
  for (; i < count; ++i) codes[i] = math::to_uint8(numbers[i]);
}
#endif

}  // namespace

Loop loop_for(MapOp op, DType operand, DType result) {
#ifdef __x86_64__
  if (op == MapOp::kToUint8 && __builtin_cpu_supports("avx2")) return to_uint8_avx2;
#endif
  if (converts_codes(op))
    return with_conversion(op, []<class From>(From, auto function) { return loop_of<From>(function); });
  if (operand == DType::kFloat32) {
    if (const Loop loop = vector_math_loop(op)) return loop;
  }
  return with_arithmetic_type(operand, [&]<class T>(T) {
    if (op == MapOp::kCast) {
      return with_arithmetic_type(result,
                                  []<class To>(To) { return loop_of<T>([](T a) { return math::cast<To>(a); }); });
    }
    if (op == MapOp::kSelect)
      return loop_of<bool, T, T>([](bool which, T a, T b) { return math::select(which, a, b); });
    if (arity(op) == 1) return with_unary<T>(op, [](auto function) { return loop_of<T>(function); });
    return with_binary<T>(op, [](auto function) { return loop_of<T, T>(function); });
  });
}

Loop widening_loop(DType stored) {
  switch (stored) {
    case DType::kBool:
      return loop_for(MapOp::kCast, DType::kUint8, DType::kBool);
    case DType::kFloat16:
      return loop_of<std::uint16_t>([](std::uint16_t bits) { return float16_to_float(bits); });
    case DType::kBfloat16:
      return loop_of<std::uint16_t>([](std::uint16_t bits) { return bfloat16_to_float(bits); });
    default:
      return nullptr;
  }
}

Loop narrowing_loop(DType stored) {
  if (stored == DType::kFloat16) return loop_of<float>([](float a) { return float_to_float16(a); });
  if (stored == DType::kBfloat16) return loop_of<float>([](float a) { return float_to_bfloat16(a); });
  return nullptr;
}

Loop rounding_loop(DType half) {
  if (half == DType::kFloat16) return loop_of<float>([](float a) { return float16_to_float(float_to_float16(a)); });
  return loop_of<float>([](float a) { return bfloat16_to_float(float_to_bfloat16(a)); });
}

}  // namespace steppe::cpu
