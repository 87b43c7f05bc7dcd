// Reads and writes one element of any floating type.
#pragma once

#include "phi_kernels/funcs/types.h"

namespace paddle_ext::format1 {

PADDLE_EXT_INLINE float Widened(uint32_t bits, DType dtype) {
  if (dtype == DType::kBfloat16) return BitCast<float>(bits << 16);
  const uint32_t magnitude = bits & 0x7FFF, bias = magnitude >= 0x7C00 ? 224 : 112;
  const float x = magnitude < 0x400 ? static_cast<float>(magnitude) * 0x1p-24f
                                    : BitCast<float>((magnitude << 13) + (bias << 23));
  return bits >> 15 ? -x : x;
}

// To the nearest, and ties to even.
PADDLE_EXT_INLINE uint16_t Narrowed(float x, DType dtype) {
  const uint32_t bits = BitCast<uint32_t>(x), magnitude = bits & 0x7FFFFFFF;
  if (dtype == DType::kBfloat16) return RoundToBfloat16(bits) >> 16;
  const uint32_t sign = bits >> 16 & 0x8000;
  if (!(fabsf(x) < 65520)) return sign | (x == x ? 0x7C00 : 0x7E00);
  if (fabsf(x) < 0x1p-14f) return sign | static_cast<uint32_t>(rintf(fabsf(x) * 0x1p24f));
  return sign | (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
}

template <typename T>
PADDLE_EXT_INLINE T Read(Array array, int64_t i) {
  if (array.dtype == DType::kFloat64) return static_cast<const double*>(array.data)[i];
  if (array.dtype == DType::kFloat32) return static_cast<const float*>(array.data)[i];
  return Widened(static_cast<const uint16_t*>(array.data)[i], array.dtype);
}

template <typename T>
PADDLE_EXT_INLINE T Read(Weights weights, int64_t i) {
  const T weight = Read<T>(weights.param, i);
  if (!weights.HasMaster()) return weight;
  const float master = Read<float>(weights.exact, i);
  const DType dtype = weights.param.dtype;
  return FreshMaster<T>(master, Widened(Narrowed(master, dtype), dtype), weight);
}

template <typename T>
PADDLE_EXT_INLINE void Write(Weights weights, int64_t i, T x) {
  if (weights.exact.dtype == kDTypeOf<T>) static_cast<T*>(weights.exact.data)[i] = x;
  if (weights.param.dtype == kDTypeOf<T>) return;
  static_cast<uint16_t*>(weights.param.data)[i] = Narrowed(x, weights.param.dtype);
}

}  // namespace paddle_ext::format1
