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
    const uint32_t own = ColumnSigns<uint32_t>(key, block, Lane());
    PADDLE_EXT_FOR_EACH(i, 4) bits_[i] = FromLane(Lane() % 4 * 4 + i, own) << Lane() / 4;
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

template <typename T, int kCount>
PADDLE_EXT_DEVICE void ButterfliesInLane(T (&x)[kCount], int distance) {
  PADDLE_EXT_FOR_EACH(i, kCount) {
    if (i & distance) continue;
    const T a = x[i], b = x[i + distance];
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
  ButterfliesInLane(x.at, 4);
  PADDLE_EXT_FOR_EACH(stage, 2) ButterfliesInLane(x.at, 1 << stage);
  PADDLE_EXT_FOR_EACH(stage, 2) ButterfliesAcrossLanes(x, 1 << stage);
  return x;
}

// A packet's content: the weighted sum of its sign planes, and the factor of H times that.
// The sum and its transform are whole numbers within 15 * 256, so they are held in pairs, as
// value i + 65536 * value (i + 4). That halves the shuffles, and is exact.
struct Levels {
  int32_t pairs[4];
  float factor;

  // Of a plane of plus signs in each place.
  PADDLE_EXT_DEVICE explicit Levels(int planes) {
    PADDLE_EXT_FOR_EACH(i, 4) pairs[i] = (planes == 4 ? 15 : planes) * 0x10001;
  }

  // Bits i and 16 + i of `negative` are set where the plane has a minus sign in pair i.
  PADDLE_EXT_DEVICE void Negate(uint32_t negative, int weight) {
    PADDLE_EXT_FOR_EACH(i, 4) pairs[i] -= 2 * weight * static_cast<int>(negative >> i & 0x10001);
  }

  PADDLE_EXT_DEVICE Floats Sum() const {
    // A number under 2^16 in the low bits of 2^23 converts faster than by a cast.
    constexpr float kOffset = 0x1p23f + 0x8000;
    Floats x;
    PADDLE_EXT_FOR_EACH(i, 4) {
      const uint32_t both = pairs[i] + 0x80008000u;
      x[i] = BitCast<float>(__byte_perm(both, 0x4B000000u, 0x7610)) - kOffset;
      x[i + 4] = BitCast<float>(__byte_perm(both, 0x4B000000u, 0x7632)) - kOffset;
    }
    return x;
  }

  PADDLE_EXT_DEVICE Floats Decode(const Signs& signs) const {
    Levels y = *this;
    PADDLE_EXT_FOR_EACH(stage, 5) {
      const int sign = Lane() >> stage & 1 ? -1 : 1;
      PADDLE_EXT_FOR_EACH(i, 4) y.pairs[i] = sign * y.pairs[i] + FromLaneAt(1 << stage, y.pairs[i]);
    }
    PADDLE_EXT_FOR_EACH(stage, 2) ButterfliesInLane(y.pairs, 1 << stage);
    Floats x = y.Sum();
    ButterfliesInLane(x.at, 4);
    x = signs.Apply(x);
    // Adding 0 turns -0 into the CPU's +0.
    PADDLE_EXT_FOR_EACH(i, kPerLane) x[i] = fmaf(x[i], factor, 0.0f);
    return x;
  }
};

template <int kPlanes>
PADDLE_EXT_DEVICE Levels Unpack(const uint8_t* packet) {
  Levels levels(kPlanes);
  const uint16_t scale = *reinterpret_cast<const uint16_t*>(packet + kPlanes * kPlaneBytes);
  levels.factor = FactorOfScale(scale, kPlanes);
  PADDLE_EXT_FOR_EACH(plane, kPlanes) {
    const uint8_t* own = packet + plane * kPlaneBytes + Lane() / 2;
    levels.Negate((own[0] | own[kPlaneBytes / 2] << 16) >> Lane() % 2 * 4,
                  PlaneWeight(kPlanes, plane));
  }
  return levels;
}

PADDLE_EXT_DEVICE Levels Unpack(const uint8_t* packet, int planes) {
  return planes == 1 ? Unpack<1>(packet) : planes == 2 ? Unpack<2>(packet) : Unpack<4>(packet);
}

// Four lanes hold each 16-bit word of a plane. Packets are only that well aligned.
template <typename IsNegative>
PADDLE_EXT_DEVICE void PackPlane(uint8_t* plane, int weight, Levels& levels,
                                 IsNegative is_negative) {
  uint32_t bits = 0;
  PADDLE_EXT_FOR_EACH(i, kPerLane) bits |= uint32_t{is_negative(i)} << (i / 4 * 16 + i % 4);
  levels.Negate(bits, weight);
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
  Levels levels(planes);
  if (planes == 1) {
    PackPlane(packet, 1, levels, [&](int i) { return z[i] < 0; });
  } else if (planes == 4) {
    const float inverse_spacing = InverseSpacing(energy);
    Values<int> level;
    PADDLE_EXT_FOR_EACH(i, kPerLane) {
      level[i] = static_cast<int>(FourBitLevel(z[i] * normaliser, inverse_spacing));
    }
    PADDLE_EXT_FOR_EACH(plane, 4) {
      PackPlane(packet + plane * kPlaneBytes, PlaneWeight(4, plane), levels,
                [&](int i) { return (level[i] >> plane & 1) != 0; });
    }
    const Floats sum = levels.Sum();
    PADDLE_EXT_FOR_EACH(i, kPerLane) alignment += z[i] * sum[i];
  } else {
    PackPlane(packet, 1, levels, [&](int i) { return z[i] <= threshold; });
    PackPlane(packet + kPlaneBytes, 1, levels, [&](int i) { return z[i] < -threshold; });
    PADDLE_EXT_FOR_EACH(i, kPerLane) alignment += fabsf(z[i]) > threshold ? fabsf(z[i]) : 0;
  }
  const uint16_t scale = BlockScale(energy, planes == 1 ? l1 : WarpSum(alignment), normaliser);
  if (Lane() == 0) *reinterpret_cast<uint16_t*>(packet + planes * kPlaneBytes) = scale;
  levels.factor = FactorOfScale(scale, planes);
  return levels;
}

}  // namespace paddle_ext::gpu
