// The wire format of a block, and the math that every device must do alike.
// docs/compression-method.md derives it.
//
// A packet is 1, 2 or 4 planes of 32 bytes, and then the bfloat16 scale, little-endian. Bit i of a
// plane is bit i % 8 of byte i / 8, and a set bit means -1. With two planes, q is their mean. With
// four, it is their sum with the weights 1, 2, 4 and 8.
#pragma once

#include "phi_kernels/funcs/types.h"

namespace paddle_ext {

inline constexpr int kBlock = 256;
inline constexpr int kPlaneBytes = kBlock / 8;

// The value is the number of sign planes in a packet.
enum class Codec : uint8_t { kDense = 0, kBinary = 1, kTernary = 2, kFourBit = 4 };

inline constexpr int kDenseBits = 32;

PADDLE_EXT_INLINE constexpr Codec CodecOf(int64_t bits) {
  return bits == kDenseBits ? Codec::kDense : static_cast<Codec>(bits);
}

// Up is towards a block's owner, down is from it.
enum class Leg : uint8_t { kUp, kDown };

// Below this, decoding would make denormals.
inline constexpr float kSmallestScale = 0x1p-120f;
inline constexpr float kTernaryThreshold = 0.75f;
// The spacing of 16 even levels that loses least of a unit Gaussian.
inline constexpr float kFourBitSpacing = 0.3352f;

PADDLE_EXT_INLINE constexpr int Planes(Codec codec) { return static_cast<int>(codec); }

// Four planes are the binary digits of an odd number from -15 to 15. Fewer count alike.
PADDLE_EXT_INLINE constexpr int PlaneWeight(int planes, int plane) {
  return planes == 4 ? 1 << plane : 1;
}

PADDLE_EXT_INLINE constexpr int PacketBytes(Codec codec) {
  return codec == Codec::kDense ? kBlock * 4 : Planes(codec) * kPlaneBytes + 2;
}

PADDLE_EXT_INLINE uint64_t Mix64(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ull;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBull;
  return x ^ (x >> 31);
}

PADDLE_EXT_INLINE uint32_t RotationKey(int64_t seed, int64_t step, Leg leg) {
  const uint64_t stream = Mix64(static_cast<uint64_t>(seed) + 0x9E3779B97F4A7C15ull);
  return static_cast<uint32_t>(
      Mix64(stream + 2 * static_cast<uint64_t>(step) + static_cast<uint64_t>(leg)));
}

// With a block as 16 x 16, bit 31 - r of the result says whether D negates row r of `column`.
template <typename Bits>
PADDLE_EXT_INLINE Bits ColumnSigns(uint32_t key, int64_t block, Bits column) {
  Bits x = (column + static_cast<uint32_t>(block) * 16u) * 0x9E3779B1u + key;
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  return x ^ (x >> 16);
}

// The power of two that brings a block's L1 norm near 1, so that no square under- or overflows.
PADDLE_EXT_INLINE float Normaliser(float l1) {
  const uint32_t exponent = Min(BitCast<uint32_t>(l1) >> 23, 253u);
  return BitCast<float>((254u - exponent) << 23);
}

// The inverse of the spacing in z * normaliser, where `energy` sums the squares of those.
PADDLE_EXT_INLINE float InverseSpacing(float energy) {
  return energy > 0 ? 16 / (kFourBitSpacing * Sqrt(energy)) : 0;
}

// A value's level counts down from the highest, so that q = 15 - 2 * level. Truncate the result.
template <typename V>
PADDLE_EXT_INLINE V FourBitLevel(V scaled, float inverse_spacing) {
  return Clamped(8 - scaled * inverse_spacing, 0.0f, 15.0f);
}

// s = |y|^2 / <y, q> as bfloat16, from sums over z = 16 y. `energy` sums (z * normaliser)^2.
PADDLE_EXT_INLINE uint16_t BlockScale(float energy, float alignment, float normaliser) {
  const float scale = energy / (alignment * normaliser) / normaliser * (1.0f / 16);
  // A block of zeros gives NaN, which fails the test too.
  return scale >= kSmallestScale ? RoundToBfloat16(BitCast<uint32_t>(scale)) >> 16 : 0;
}

// The factor of H * (the weighted sum of a packet's planes). The product is exact in float, so
// every device decodes to the same bits. A ternary q is half of that sum.
PADDLE_EXT_INLINE float FactorOfScale(uint32_t scale, int planes) {
  return BitCast<float>(scale << 16) * (planes == 2 ? 1.0f / 32 : 1.0f / 16);
}

PADDLE_EXT_INLINE float DecodeFactor(const uint8_t* packet, int planes) {
  const uint8_t* scale = packet + planes * kPlaneBytes;
  return FactorOfScale(scale[0] | scale[1] << 8, planes);
}

}  // namespace paddle_ext
