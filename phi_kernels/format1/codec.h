// Format 1's packets. A matrix's come with a bit for each row that a block overlaps: a row of zeros
// is silent. It arrives as zeros, and its residual waits for its next gradient.
#pragma once

#include "phi_kernels/funcs/codec.h"

// For the large functions, whose copies would take nvcc half a minute to compile.
#ifdef __CUDACC__
#define PADDLE_EXT_CALLED inline __host__ __device__ __noinline__
#else
#define PADDLE_EXT_CALLED inline
#endif

namespace paddle_ext::format1 {

using Block = float[kBlock];

struct RowMasks {
  int64_t row_numel;  // 0: the tensor has no masks
  int64_t offset;     // in bytes, from the start of each shard

  PADDLE_EXT_INLINE int BytesPerBlock() const {
    return row_numel ? CeilDiv(CeilDiv(kBlock, row_numel) + (kBlock % row_numel != 0), 8) : 0;
  }
};

struct Packet {
  uint8_t* bytes;
  uint8_t* mask;  // may be null
  int planes;     // 0: dense

  PADDLE_EXT_INLINE Packet After(int64_t distance) const {
    return {bytes + distance, mask ? mask + distance : nullptr, planes};
  }
};

PADDLE_EXT_INLINE bool Bit(const uint8_t* bits, int64_t i) { return bits[i / 8] >> i % 8 & 1; }

// A block of a tensor, on one leg of one step.
struct Place {
  uint32_t key;
  int64_t block;
  int valid;
  RowMasks masks;

  PADDLE_EXT_INLINE int64_t RowOf(int i) const {
    return (block * kBlock % masks.row_numel + i) / masks.row_numel;
  }
  PADDLE_EXT_INLINE bool IsSilent(const Packet& packet, int i) const {
    return packet.mask && i < valid && Bit(packet.mask, RowOf(i));
  }
  PADDLE_EXT_INLINE float Signed(float x, int i) const {
    return ColumnSigns<uint32_t>(key, block, i % 16) << i / 16 >> 31 ? -x : x;
  }
};

// With the block as 16 x 16: the Hadamard transform along its rows (1), or down its columns (16).
PADDLE_EXT_CALLED void Transform(Block& x, int first_stride) {
  for (int stride = first_stride; stride < 16 * first_stride; stride *= 2) {
    for (int i = 0; i < kBlock; ++i) {
      if (i & stride) continue;
      const float a = x[i], b = x[i + stride];
      x[i] = a + b, x[i + stride] = a - b;
    }
  }
}

// Each row's even and odd terms are added apart, from one end, and then the rows as a tree.
template <typename Term>
PADDLE_EXT_INLINE float Sum(const Block& z, bool from_right, Term term) {
  float rows[16], quad[4];
  for (int row = 0; row < 16; ++row) {
    float halves[2] = {};
    for (int i = 0; i < 16; ++i) halves[i % 2] += term(z[16 * row + (from_right ? 15 - i : i)]);
    rows[row] = halves[0] + halves[1];
  }
  for (int i = 0; i < 4; ++i) quad[i] = (rows[i] + rows[i + 8]) + (rows[i + 4] + rows[i + 12]);
  return (quad[0] + quad[2]) + (quad[1] + quad[3]);
}

PADDLE_EXT_CALLED void Pack(const Block& x, const Place& place, const Packet& to) {
  Block z;
  for (int i = 0; i < kBlock; ++i) z[i] = place.Signed(x[i], i);
  Transform(z, 16), Transform(z, 1);
  const float l1 = Sum(z, false, [](float v) { return fabsf(v); }), normaliser = Normaliser(l1);
  const float threshold = l1 * (kTernaryThreshold / kBlock);
  const float energy = Sum(z, true, [=](float v) { return (v * normaliser) * (v * normaliser); });
  const float above = Sum(z, true, [=](float v) { return fabsf(v) > threshold ? fabsf(v) : 0; });
  for (int i = 0; i < to.planes * kPlaneBytes; ++i) to.bytes[i] = 0;
  for (int i = 0; i < kBlock; ++i) {
    to.bytes[i / 8] |= (to.planes == 1 ? z[i] < 0 : z[i] <= threshold) << i % 8;
    if (to.planes == 2) to.bytes[kPlaneBytes + i / 8] |= (z[i] < -threshold) << i % 8;
  }
  const uint16_t scale = BlockScale(energy, to.planes == 1 ? l1 : above, normaliser);
  to.bytes[to.planes * kPlaneBytes] = scale & 0xFF;
  to.bytes[to.planes * kPlaneBytes + 1] = scale >> 8;
}

// The sum of an element's signs.
PADDLE_EXT_INLINE float Level(const Packet& from, int i) {
  return from.planes - 2 * (Bit(from.bytes, i) + (from.planes == 2 && Bit(from.bytes, kBlock + i)));
}

PADDLE_EXT_CALLED void Unpack(const Packet& from, const Place& place, Block& x) {
  if (from.planes == 0) return static_cast<void>(__builtin_memcpy(x, from.bytes, sizeof(x)));
  for (int i = 0; i < kBlock; ++i) x[i] = Level(from, i);
  Transform(x, 1), Transform(x, 16);
  const float factor = DecodeFactor(from.bytes, from.planes);
  for (int i = 0; i < kBlock; ++i) {
    x[i] = place.IsSilent(from, i) ? 0 : place.Signed(x[i] * factor, i);
  }
}

PADDLE_EXT_INLINE void MarkSilentRows(const Block& x, const Place& place, uint8_t* mask) {
  for (int i = 0; i < place.masks.BytesPerBlock(); ++i) mask[i] = 0;
  for (int row = 0; row <= place.RowOf(place.valid - 1); ++row) mask[row / 8] |= 1 << row % 8;
  for (int i = 0; i < place.valid; ++i) {
    if (x[i] != 0) mask[place.RowOf(i) / 8] &= ~(1 << place.RowOf(i) % 8);
  }
}

// packet = Q(x + residual), and the residual keeps what the packet lost.
PADDLE_EXT_CALLED void Send(Block& x, float* residual, const Place& place, const Packet& to) {
  if (to.planes == 0) return static_cast<void>(__builtin_memcpy(to.bytes, x, sizeof(x)));
  if (to.mask) MarkSilentRows(x, place, to.mask);
  for (int i = 0; i < place.valid; ++i) x[i] += place.IsSilent(to, i) ? 0 : residual[i];
  Pack(x, place, to);
  Block sent;
  Unpack(to, place, sent);
  const bool has_scale = DecodeFactor(to.bytes, to.planes) != 0;
  for (int i = 0; i < place.valid; ++i) {
    if (!place.IsSilent(to, i)) residual[i] = has_scale ? x[i] - sent[i] : 0;
  }
}

// Of `count` packets, `stride` bytes apart, with zeros in the padding.
PADDLE_EXT_CALLED void ReceiveMean(const Packet& first, int64_t stride, int64_t count,
                                   const Place& place, Block& mean) {
  bool any_silent = false;
  for (int64_t source = 0; first.mask && source < count; ++source) {
    for (int i = 0; i < place.masks.BytesPerBlock(); ++i) {
      any_silent |= first.mask[source * stride + i] != 0;
    }
  }
  const float share = 1.0f / static_cast<float>(count);
  const bool is_rotated = first.planes && count > 2 && !any_silent;
  for (float& x : mean) x = 0;
  Block one;
  for (int64_t source = 0; source < count; ++source) {
    const Packet from = first.After(source * stride);
    if (is_rotated) {
      const float factor = DecodeFactor(from.bytes, from.planes) * share;
      for (int i = 0; i < kBlock; ++i) mean[i] += Level(from, i) * factor;
    } else {
      Unpack(from, place, one);
      for (int i = 0; i < kBlock; ++i) mean[i] += any_silent ? one[i] * share : one[i];
    }
  }
  if (is_rotated) Transform(mean, 1), Transform(mean, 16);
  for (int i = 0; i < kBlock; ++i) {
    const float x = is_rotated ? place.Signed(mean[i], i) : any_silent ? mean[i] : mean[i] * share;
    mean[i] = i < place.valid ? x : 0;
  }
}

}  // namespace paddle_ext::format1
