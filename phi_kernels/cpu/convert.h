// The seam between how an array is stored and the type that the math runs in.
#pragma once

#include "phi_kernels/cpu/simd.h"

namespace paddle_ext::cpu {
namespace {

using Halves = Vector<uint16_t>;

template <typename T>
PADDLE_EXT_INLINE T* As(Array array, int64_t offset) {
  return static_cast<T*>(array.data) + offset;
}

PADDLE_EXT_INLINE Floats FromBfloat16(Halves h) {
  return BitCast<Floats>(BitCast<Bits>(Extend<uint16_t>(h)) << 16);
}

PADDLE_EXT_INLINE Halves ToBfloat16(Floats x) {
  return __builtin_convertvector(RoundToBfloat16(BitCast<Bits>(x)) >> 16, Halves);
}

PADDLE_EXT_INLINE Floats FromFloat16(Halves h) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(BitCast<__m256i>(h));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(BitCast<__m128i>(h));
#else
  const Ints wide = Extend<uint16_t>(h), magnitude = wide & 0x7FFF;
  const Ints normal = (magnitude << 13) + (magnitude >= 0x7C00 ? 224 << 23 : 112 << 23);
  const Floats denormal = __builtin_convertvector(magnitude, Floats) * 0x1p-24f;
  return Negate(magnitude < 0x400 ? denormal : BitCast<Floats>(normal), BitCast<Bits>(wide) << 16);
#endif
}

PADDLE_EXT_INLINE Halves ToFloat16(Floats x) {
#if defined(__AVX512F__)
  return BitCast<Halves>(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return BitCast<Halves>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  const Bits magnitude = BitCast<Bits>(Abs(x));
  const Bits normal = (magnitude - (112u << 23) + 0xFFFu + ((magnitude >> 13) & 1u)) >> 13;
  // Adding 0.5 leaves the denormal, rounded, in the low bits.
  const Bits denormal = BitCast<Bits>(Abs(x) + 0.5f) - BitCast<uint32_t>(0.5f);
  const Bits special = magnitude > 0x7F800000u ? 0x7E00u : 0x7C00u;
  const Bits half = Abs(x) < 0x1p-14f ? denormal : Abs(x) < 65520.0f ? normal : special;
  return __builtin_convertvector(half | (BitCast<Bits>(x) >> 16 & 0x8000u), Halves);
#endif
}

// Stores convert(vector) for each vector of `from`, cast to the type of `to`.
template <typename From, typename To, typename Convert>
PADDLE_EXT_INLINE void Map(const From* from, int size, To* to, Convert convert) {
  ForEachVector<kLanes>(size, [&](int i, int count) PADDLE_EXT_LAMBDA {
    Store(to + i, __builtin_convertvector(convert(Load<Vector<From>>(from + i, count)), Vector<To>),
          count);
  });
}

constexpr auto kSame = [](const auto& v) PADDLE_EXT_LAMBDA { return v; };

template <typename T>
void WidenInto(Array array, int64_t offset, int size, T* to) {
  switch (array.dtype) {
    case DType::kFloat32:
      return Map(As<float>(array, offset), size, to, kSame);
    case DType::kFloat64:
      return Map(As<double>(array, offset), size, to, kSame);
    case DType::kFloat16:
      return Map(As<uint16_t>(array, offset), size, to, FromFloat16);
    case DType::kBfloat16:
      return Map(As<uint16_t>(array, offset), size, to, FromBfloat16);
    case DType::kInt8:
      return Map(As<int8_t>(array, offset), size, to, Extend<int8_t>);
  }
}

// The elements as T: the array itself where it stores T, or else a copy in `scratch`.
template <typename T>
PADDLE_EXT_INLINE T* Widen(Array array, int64_t offset, int size, T* scratch) {
  if (array.dtype == kDTypeOf<T>) return As<T>(array, offset);
  WidenInto(array, offset, size, scratch);
  return scratch;
}

// Rounds to the nearest stored value. For int8, the values must already be in its range.
template <typename T>
void NarrowInto(const T* from, int size, Array array, int64_t offset) {
  const auto from_floats = [&](auto* to, auto convert) PADDLE_EXT_LAMBDA {
    Map(from, size, to, [&](const Vector<T>& v) PADDLE_EXT_LAMBDA {
      return convert(__builtin_convertvector(v, Floats));
    });
  };
  switch (array.dtype) {
    case DType::kFloat32:
      return Map(from, size, As<float>(array, offset), kSame);
    case DType::kFloat64:
      return Map(from, size, As<double>(array, offset), kSame);
    case DType::kFloat16:
      return from_floats(As<uint16_t>(array, offset), ToFloat16);
    case DType::kBfloat16:
      return from_floats(As<uint16_t>(array, offset), ToBfloat16);
    case DType::kInt8:
      // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
      return from_floats(As<int8_t>(array, offset), [](Floats v) PADDLE_EXT_LAMBDA {
        return __builtin_convertvector(BitCast<Ints>(v + 0x1.8p23f), Vector<int16_t>);
      });
  }
}

inline void RefreshMaster(Weights weights, int64_t offset, int size) {
  float* master = As<float>(weights.exact, offset);
  const uint16_t* param = As<uint16_t>(weights.param, offset);
  const auto refresh = [&](auto narrow, auto widen) PADDLE_EXT_LAMBDA {
    ForEachVector<kLanes>(size, [&](int i, int count) PADDLE_EXT_LAMBDA {
      const Floats x = Load<Floats>(master + i, count);
      Store(master + i, FreshMaster(x, widen(narrow(x)), widen(Load<Halves>(param + i, count))),
            count);
    });
  };
  weights.param.dtype == DType::kFloat16 ? refresh(ToFloat16, FromFloat16)
                                         : refresh(ToBfloat16, FromBfloat16);
}

// The weights that an update starts from.
template <typename T>
PADDLE_EXT_INLINE T* Widen(Weights weights, int64_t offset, int size, T* scratch) {
  if (weights.HasMaster()) RefreshMaster(weights, offset, size);
  return Widen(weights.exact, offset, size, scratch);
}

// Finishes an update of what Widen returned. A master weight was updated in place, so for weights
// the array is the parameter.
template <typename T>
PADDLE_EXT_INLINE void WriteBack(const T* updated, int size, Array array, int64_t offset) {
  if (array.dtype != kDTypeOf<T>) NarrowInto(updated, size, array, offset);
}

}  // namespace
}  // namespace paddle_ext::cpu
