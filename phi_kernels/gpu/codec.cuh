// The codec on one block, in a warp's registers.
#pragma once

#include "phi_kernels/funcs/exchange.h"
#include "phi_kernels/gpu/warp.cuh"

namespace paddle_ext::gpu {

using Floats = Values<float>;

// The random diagonal D. A lane's values lie in four columns and two rows of the 16 x 16 block.
class Signs {
 public:
  PADDLE_EXT_DEVICE Signs(uint32_t key, int64_t block) {
    PADDLE_EXT_FOR_EACH(i, 4)
    bits_[i] = ColumnSigns<uint32_t>(key, block, Lane() % 4 * 4 + i) << Lane() / 4;
  }

  PADDLE_EXT_DEVICE Floats Apply(Floats x) const {
    PADDLE_EXT_FOR_EACH(i, kPerLane) {
      x[i] = BitCast<float>(BitCast<uint32_t>(x[i]) ^ (bits_[i % 4] << i / 4 * 8 & 0x80000000u));
    }
    return x;
  }

 private:
  uint32_t bits_[4];
};

PADDLE_EXT_DEVICE void ButterfliesInLane(Floats& x, int distance) {
  PADDLE_EXT_FOR_EACH(i, kPerLane) {
    if (i & distance) continue;
    const float a = x[i], b = x[i + distance];
    x[i] = a + b;
    x[i + distance] = a - b;
  }
}

PADDLE_EXT_DEVICE void ButterfliesAcrossLanes(Floats& x, int distance) {
  const float sign = Lane() & distance ? -1 : 1;
  PADDLE_EXT_FOR_EACH(i, kPerLane) x[i] = fmaf(sign, x[i], FromLaneAt(distance, x[i]));
}

// The stages come in the CPU's order, across the 16 rows and then along them, to round alike.
PADDLE_EXT_DEVICE Floats Hadamard(Floats x) {
  PADDLE_EXT_FOR_EACH(stage, 3) ButterfliesAcrossLanes(x, 4 << stage);
  ButterfliesInLane(x, 4);
  PADDLE_EXT_FOR_EACH(stage, 2) ButterfliesInLane(x, 1 << stage);
  PADDLE_EXT_FOR_EACH(stage, 2) ButterfliesAcrossLanes(x, 1 << stage);
  return x;
}

// A packet's content: the weighted sum of its sign planes, and the factor of H times that.
struct Levels {
  Floats sum;
  float factor;

  // H times the sum is small whole numbers, so this is exact.
  PADDLE_EXT_DEVICE Floats Decode(const Signs& signs) const {
    Floats x = Hadamard(sum);
    PADDLE_EXT_FOR_EACH(i, kPerLane) x[i] *= factor;
    return signs.Apply(x);
  }
};

PADDLE_EXT_DEVICE Levels Unpack(const uint8_t* packet, int planes) {
  Levels levels{{}, DecodeFactor(packet, planes)};
  PADDLE_EXT_FOR_EACH(plane, 4) {
    if (plane == planes) break;
    const float weight = PlaneWeight(planes, plane);
    PADDLE_EXT_FOR_EACH(half, 2) {
      const int bits = packet[plane * kPlaneBytes + IndexOf(4 * half) / 8] >> Lane() % 2 * 4;
      PADDLE_EXT_FOR_EACH(i, 4) levels.sum[4 * half + i] += bits >> i & 1 ? -weight : weight;
    }
  }
  return levels;
}

// Four lanes hold each 16-bit word of a plane. Packets are only that well aligned.
template <typename IsNegative>
PADDLE_EXT_DEVICE void PackPlane(uint8_t* plane, float weight, Floats& sum,
                                 IsNegative is_negative) {
  uint32_t bits = 0;
  PADDLE_EXT_FOR_EACH(i, kPerLane) {
    bits |= uint32_t{is_negative(i)} << (i / 4 * 16 + i % 4);
    sum[i] += is_negative(i) ? -weight : weight;
  }
  bits <<= Lane() % 4 * 4;
  PADDLE_EXT_FOR_EACH(stage, 2) bits |= FromLaneAt(1 << stage, bits);
  const int half = Lane() % 4;
  if (half < 2) reinterpret_cast<uint16_t*>(plane)[8 * half + Lane() / 4] = bits >> 16 * half;
}

// Fills a packet from z = H D x.
PADDLE_EXT_DEVICE Levels Quantise(const Floats& z, int planes, uint8_t* packet) {
  float l1 = 0, energy = 0, alignment = 0;
  PADDLE_EXT_FOR_EACH(i, kPerLane) l1 += fabsf(z[i]);
  l1 = WarpSum(l1);
  const float normaliser = Normaliser(l1), threshold = l1 * (kTernaryThreshold / kBlock);
  PADDLE_EXT_FOR_EACH(i, kPerLane) energy += (z[i] * normaliser) * (z[i] * normaliser);
  energy = WarpSum(energy);
  Levels levels{};
  if (planes == 1) {
    PackPlane(packet, 1, levels.sum, [&](int i) { return z[i] < 0; });
  } else if (planes == 4) {
    const float inverse_spacing = InverseSpacing(energy);
    Values<int> level;
    PADDLE_EXT_FOR_EACH(i, kPerLane) {
      level[i] = static_cast<int>(FourBitLevel(z[i] * normaliser, inverse_spacing));
    }
    PADDLE_EXT_FOR_EACH(plane, 4) {
      PackPlane(packet + plane * kPlaneBytes, PlaneWeight(4, plane), levels.sum,
                [&](int i) { return (level[i] >> plane & 1) != 0; });
    }
    PADDLE_EXT_FOR_EACH(i, kPerLane) alignment += z[i] * levels.sum[i];
  } else {
    PackPlane(packet, 1, levels.sum, [&](int i) { return z[i] <= threshold; });
    PackPlane(packet + kPlaneBytes, 1, levels.sum, [&](int i) { return z[i] < -threshold; });
    PADDLE_EXT_FOR_EACH(i, kPerLane) alignment += fabsf(z[i]) > threshold ? fabsf(z[i]) : 0;
  }
  const uint16_t scale = BlockScale(energy, planes == 1 ? l1 : WarpSum(alignment), normaliser);
  if (Lane() == 0) *reinterpret_cast<uint16_t*>(packet + planes * kPlaneBytes) = scale;
  levels.factor = FactorOfScale(scale, planes);
  return levels;
}

}  // namespace paddle_ext::gpu
