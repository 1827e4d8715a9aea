// How sorts and selections compare elements.
#pragma once

#include "prelude.cuh"
#include "select_layout.cuh"

namespace steppe {

/// Bits that order as the values do. NaN is the greatest.
template <class T>
STEPPE_DEVICE auto ordered_bits(T value) {
  using Word = typename Unsigned<T>::Type;
  constexpr Word kSign = Word{1} << (8 * sizeof(Word) - 1);
  if constexpr (!math::kFloat<T>) {
    return static_cast<Word>(value) ^ (math::kSigned<T> ? kSign : 0);
  } else {
    const Word bits = value == 0 ? 0 : sizeof(T) == 8 ? __double_as_longlong(value) : __float_as_uint(value);
    return value != value ? ~Word{0} : (bits & kSign) != 0 ? ~bits : bits | kSign;
  }
}

template <bool kDescending, class T, class Index, class Word = typename Unsigned<T>::Type>
STEPPE_DEVICE SortEntry<Word> entry_of(T value, Index place) {
  return {static_cast<Word>(place), kDescending ? ~ordered_bits(value) : ordered_bits(value)};
}

template <class Word>
STEPPE_DEVICE bool operator<(const SortEntry<Word>& a, const SortEntry<Word>& b) {
  if constexpr (sizeof(Word) == 8) return a.key < b.key || (a.key == b.key && a.place < b.place);
  return (static_cast<unsigned long long>(a.key) << 32 | a.place) <
         (static_cast<unsigned long long>(b.key) << 32 | b.place);
}

/// The key of the last possible value. For floats that descend it is the bits of minus infinity.
template <class T, bool kDescending, class Word = typename Unsigned<T>::Type>
constexpr Word kTailKey = !kDescending || !math::kFloat<T> ? ~Word{0} : ~Word{0} << (sizeof(T) == 8 ? 52 : 23);

}  // namespace steppe
