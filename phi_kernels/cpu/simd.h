// Vectors of the instruction set that this file is compiled for. Only loops.cc includes it, and
// everything here and in the *_loop.h headers has internal linkage, since each set gets its own.
#pragma once

#include <utility>

#include "phi_kernels/funcs/types.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define PADDLE_EXT_LAMBDA __attribute__((always_inline))
#define PADDLE_EXT_UNROLL _Pragma("GCC unroll 16")

namespace paddle_ext::cpu {
namespace {

constexpr int kLanes = PADDLE_EXT_LANES;

template <typename T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * kCount)));
};
template <typename T, int kCount = kLanes>
using Vector = typename VectorOf<T, kCount>::Type;

// One register of T.
template <typename T>
using Register = Vector<T, kLanes * 4 / sizeof(T)>;

using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Bits = Vector<uint32_t>;

constexpr uint32_t kSignBit = 0x80000000u;

// Lanes past `count` are zero.
template <typename V, typename T>
PADDLE_EXT_INLINE V Load(const T* from, int count = sizeof(V) / sizeof(T)) {
  V v{};
  __builtin_memcpy(&v, from, count * sizeof(T));
  return v;
}

template <typename V, typename T>
PADDLE_EXT_INLINE void Store(T* to, V v, int count = sizeof(V) / sizeof(T)) {
  __builtin_memcpy(to, &v, count * sizeof(T));
}

// Calls body(index, count) on whole vectors, then once on what is left.
template <int kWidth, typename Body>
PADDLE_EXT_INLINE void ForEachVector(int size, Body body) {
  int i = 0;
  for (; i + kWidth <= size; i += kWidth) body(i, kWidth);
  if (i < size) body(i, size - i);
}

template <typename T, typename Body>
PADDLE_EXT_INLINE void ForEachRegister(int size, Body body) {
  ForEachVector<sizeof(Register<T>) / sizeof(T)>(size, body);
}

// The address may lie past the array: a prefetch never faults.
PADDLE_EXT_INLINE void Prefetch(const void* base, int64_t bytes_ahead) {
  __builtin_prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes_ahead));
}

PADDLE_EXT_INLINE Floats Abs(Floats x) { return BitCast<Floats>(BitCast<Bits>(x) & ~kSignBit); }

// Magnitudes are compared as integers, so that a NaN is the largest and is never lost.
PADDLE_EXT_INLINE Ints LargerMagnitude(Ints largest, Floats x) {
  const Ints magnitude = BitCast<Ints>(Abs(x));
  return magnitude > largest ? magnitude : largest;
}

PADDLE_EXT_INLINE float LargestLane(Ints largest) {
  int32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits = largest[lane] > bits ? largest[lane] : bits;
  return BitCast<float>(bits);
}

// Negates the lanes whose top bit is set in `signs`.
PADDLE_EXT_INLINE Floats Negate(Floats x, Bits signs) {
  return BitCast<Floats>(BitCast<Bits>(x) ^ (signs & kSignBit));
}

// x, negated where `signs` is negative. No lane of `signs` may be zero.
template <typename V>
PADDLE_EXT_INLINE V TimesSignOf(V x, V signs) {
#ifdef __AVX2__
  return BitCast<V>(_mm256_sign_epi16(BitCast<__m256i>(x), BitCast<__m256i>(signs)));
#else
  return signs < 0 ? -x : x;
#endif
}

// GCC widens a vector half by half, so x86 gets the single instruction by name.
template <typename T>
PADDLE_EXT_INLINE Ints Extend(Vector<T> narrow) {
  if constexpr (sizeof(T) == 2) {
#if defined(__AVX512F__)
    const auto v = BitCast<__m256i>(narrow);
    return BitCast<Ints>(T(-1) < 0 ? _mm512_cvtepi16_epi32(v) : _mm512_cvtepu16_epi32(v));
#elif defined(__AVX2__)
    const auto v = BitCast<__m128i>(narrow);
    return BitCast<Ints>(T(-1) < 0 ? _mm256_cvtepi16_epi32(v) : _mm256_cvtepu16_epi32(v));
#endif
    return __builtin_convertvector(narrow, Ints);
  } else {
#if defined(__AVX512F__)
    if constexpr (T(-1) > 0) return BitCast<Ints>(_mm512_cvtepu8_epi32(BitCast<__m128i>(narrow)));
#elif defined(__AVX2__)
    if constexpr (T(-1) > 0) {
      return BitCast<Ints>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(BitCast<int64_t>(narrow))));
    }
#endif
    return Extend<int16_t>(__builtin_convertvector(narrow, Vector<int16_t>));
  }
}

template <typename Pick, typename V, std::size_t... kLane>
PADDLE_EXT_INLINE V ShuffleLanes(V a, V b, std::index_sequence<kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::From(kLane)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pick::From(kLane)...});
#endif
}

// Interleaves the low or high halves of each 128 bits of two vectors.
template <int kHigh>
struct Zip {
  static constexpr int From(int lane) {
    return (lane & 1) * kLanes + (lane & ~3) + 2 * kHigh + (lane & 3) / 2;
  }
};

// Takes the even or odd runs of kRun lanes from two vectors in turn.
template <int kRun, int kOdd>
struct Runs {
  static constexpr int From(int lane) {
    return (lane & kRun ? kLanes : 0) + (lane & ~kRun) + kOdd * kRun;
  }
};

template <typename Low, typename High>
PADDLE_EXT_INLINE void ShufflePairs(Floats* tile, int distance) {
  PADDLE_EXT_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i & distance) continue;
    const Floats a = tile[i], b = tile[i + distance];
    tile[i] = ShuffleLanes<Low>(a, b, std::make_index_sequence<kLanes>());
    tile[i + distance] = ShuffleLanes<High>(a, b, std::make_index_sequence<kLanes>());
  }
}

// Transposes kLanes vectors.
PADDLE_EXT_INLINE void Transpose(Floats* tile) {
  ShufflePairs<Zip<0>, Zip<1>>(tile, 2);
  ShufflePairs<Zip<0>, Zip<1>>(tile, 1);
  if constexpr (kLanes >= 8) ShufflePairs<Runs<4, 0>, Runs<4, 1>>(tile, 4);
  if constexpr (kLanes >= 16) ShufflePairs<Runs<8, 0>, Runs<8, 1>>(tile, 8);
}

}  // namespace
}  // namespace paddle_ext::cpu
