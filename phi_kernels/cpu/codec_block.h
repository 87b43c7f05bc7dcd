// The codec on one block, held as 16 x 16. Every sum is taken in an order that does not depend on
// the vector width, so all instruction sets give the same bits.
#pragma once

#include "phi_kernels/cpu/simd.h"
#include "phi_kernels/funcs/exchange.h"

namespace paddle_ext::cpu {
namespace {

// A row of the block is this many vectors, and a strip is one such vector from each row.
constexpr int kStrips = 16 / kLanes;

struct Block {
  Floats rows[16][kStrips];

  PADDLE_EXT_INLINE float* Data() { return reinterpret_cast<float*>(rows); }
};

PADDLE_EXT_INLINE constexpr int64_t IndexOf(int64_t row, int64_t strip) {
  return row * 16 + strip * kLanes;
}

template <typename Body>
PADDLE_EXT_INLINE void ForEachInBlock(Body body) {
  for (int strip = 0; strip < kStrips; ++strip) {
    PADDLE_EXT_UNROLL
    for (int row = 0; row < 16; ++row) body(row, strip);
  }
}

// The random diagonal D.
class Signs {
 public:
  PADDLE_EXT_INLINE Signs(uint32_t key, int64_t block) {
    static constexpr uint32_t kColumns[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    PADDLE_EXT_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      bits_[strip] = ColumnSigns(key, block, Load<Bits>(kColumns + strip * kLanes));
    }
  }

  PADDLE_EXT_INLINE Floats Apply(Floats x, int row, int strip) const {
    return Negate(x, bits_[strip] << row);
  }

 private:
  Bits bits_[kStrips];
};

// The Hadamard transform across kCount vectors. Each half is finished first, so that AVX2's 16
// registers suffice.
template <int kCount = 16, typename V>
PADDLE_EXT_INLINE void Butterflies(V* v) {
  if constexpr (kCount > 1) {
    Butterflies<kCount / 2>(v);
    Butterflies<kCount / 2>(v + kCount / 2);
    PADDLE_EXT_UNROLL
    for (int i = 0; i < kCount / 2; ++i) {
      const V a = v[i], b = v[i + kCount / 2];
      v[i] = a + b;
      v[i + kCount / 2] = a - b;
    }
  }
}

// H times the block that read(row, strip) gives. write(value, row, strip) gets it transposed.
template <typename Read, typename Write>
PADDLE_EXT_INLINE void Hadamard(Read read, Write write) {
  Block halfway;
  Floats v[16];
  for (int strip = 0; strip < kStrips; ++strip) {
    PADDLE_EXT_UNROLL
    for (int row = 0; row < 16; ++row) v[row] = read(row, strip);
    Butterflies(v);
    PADDLE_EXT_UNROLL
    for (int tile = 0; tile < kStrips; ++tile) {
      Transpose(v + tile * kLanes);
      PADDLE_EXT_UNROLL
      for (int i = 0; i < kLanes; ++i)
        halfway.rows[strip * kLanes + i][tile] = v[tile * kLanes + i];
    }
  }
  for (int strip = 0; strip < kStrips; ++strip) {
    PADDLE_EXT_UNROLL
    for (int row = 0; row < 16; ++row) v[row] = halfway.rows[row][strip];
    Butterflies(v);
    PADDLE_EXT_UNROLL
    for (int row = 0; row < 16; ++row) write(v[row], row, strip);
  }
}

PADDLE_EXT_INLINE float SumOfSixteen(const Floats (&columns)[kStrips]) {
  Vector<float, 4> quads[4];
  __builtin_memcpy(quads, columns, sizeof(quads));
  const auto quad = (quads[0] + quads[2]) + (quads[1] + quads[3]);
  return (quad[0] + quad[2]) + (quad[1] + quad[3]);
}

// Sums a block: even and odd rows apart, for two short dependency chains, then the lanes as a tree.
class BlockSum {
 public:
  PADDLE_EXT_INLINE void Add(Floats x, int row, int strip) {
    Floats& sum = sums_[row % 2][strip];
    sum = row < 2 ? x : sum + x;
  }

  PADDLE_EXT_INLINE float Total() const {
    Floats columns[kStrips];
    PADDLE_EXT_UNROLL
    for (int strip = 0; strip < kStrips; ++strip)
      columns[strip] = sums_[0][strip] + sums_[1][strip];
    return SumOfSixteen(columns);
  }

 private:
  Floats sums_[2][kStrips];
};

// Fills a packet from z = H D x, transposed, whose lanes then collect the packet's 16-bit words.
template <int kPlanes>
PADDLE_EXT_INLINE void Quantise(const Block& z, float l1, uint8_t* packet) {
  const float normaliser = Normaliser(l1);
  const float threshold = l1 * (kTernaryThreshold / kBlock);
  BlockSum energy, alignment;
  float inverse_spacing = 0;
  if constexpr (kPlanes == 4) {
    ForEachInBlock([&](int row, int strip) PADDLE_EXT_LAMBDA {
      const Floats scaled = z.rows[row][strip] * normaliser;
      energy.Add(scaled * scaled, row, strip);
    });
    inverse_spacing = InverseSpacing(energy.Total());
  }
  for (int strip = 0; strip < kStrips; ++strip) {
    Ints words[kPlanes] = {};
    PADDLE_EXT_UNROLL
    for (int i = 0; i < 16; ++i) {
      const Floats v = z.rows[15 - i][strip], scaled = v * normaliser;
      if constexpr (kPlanes < 4) energy.Add(scaled * scaled, i, strip);
      // A comparison gives -1, so this shifts its bit in.
      if constexpr (kPlanes == 1) {
        words[0] += words[0] - (v < 0);
      } else if constexpr (kPlanes == 4) {
        const Ints level = __builtin_convertvector(FourBitLevel(scaled, inverse_spacing), Ints);
        PADDLE_EXT_UNROLL
        for (int plane = 0; plane < 4; ++plane) words[plane] += words[plane] + (level >> plane & 1);
        alignment.Add(v * __builtin_convertvector(15 - 2 * level, Floats), i, strip);
      } else {
        words[0] += words[0] - (v <= threshold);
        words[1] += words[1] - (v < -threshold);
        alignment.Add(Abs(v) > threshold ? Abs(v) : 0, i, strip);
      }
    }
    for (int plane = 0; plane < kPlanes; ++plane) {
      Store(packet + plane * kPlaneBytes + 2 * kLanes * strip,
            __builtin_convertvector(words[plane], Vector<uint16_t>));
    }
  }
  const uint16_t scale =
      BlockScale(energy.Total(), kPlanes == 1 ? l1 : alignment.Total(), normaliser);
  Store(packet + kPlanes * kPlaneBytes, scale);
}

// H times the 8 signs of a byte, for the low and the high byte of a row's word.
struct ByteTransforms {
  alignas(64) int16_t of[2][256][16] = {};

  constexpr ByteTransforms() {
    for (int byte = 0; byte < 256; ++byte) {
      for (int out = 0; out < 16; ++out) {
        int sum = 0;
        for (int bit = 0; bit < 8; ++bit) {
          sum += (byte >> bit ^ __builtin_popcount(bit & out)) & 1 ? -1 : 1;
        }
        of[0][byte][out] = static_cast<int16_t>(sum);
        of[1][byte][out] = static_cast<int16_t>(out < 8 ? sum : -sum);
      }
    }
  }
};
constexpr ByteTransforms kByteTransforms;

// Gives write(value, row, strip) the decoded block. H q is small integers, so the transform runs
// in 16 bits: a table look-up along the rows, and butterflies across them.
template <int kPlanes, typename Write>
PADDLE_EXT_INLINE void Decode(const uint8_t* packet, const Signs& signs, Write write) {
  constexpr int kWidth = Min(2 * kLanes, 16);
  using Shorts = Vector<int16_t, kWidth>;
  alignas(64) int16_t transformed[16][16];
  for (int column = 0; column < 16; column += kWidth) {
    Shorts v[16] = {};
    PADDLE_EXT_UNROLL
    for (int row = 0; row < 16; ++row) {
      PADDLE_EXT_UNROLL
      for (int plane = 0; plane < kPlanes; ++plane) {
        const uint8_t* word = packet + plane * kPlaneBytes + 2 * row;
        v[row] += (Load<Shorts>(kByteTransforms.of[0][word[0]] + column) +
                   Load<Shorts>(kByteTransforms.of[1][word[1]] + column)) *
                  static_cast<int16_t>(PlaneWeight(kPlanes, plane));
      }
    }
    Butterflies(v);
    PADDLE_EXT_UNROLL
    for (int row = 0; row < 16; ++row) Store(transformed[row] + column, v[row]);
  }
  const float factor = DecodeFactor(packet, kPlanes);
  ForEachInBlock([&](int row, int strip) PADDLE_EXT_LAMBDA {
    const Ints whole = Extend<int16_t>(Load<Vector<int16_t>>(transformed[row] + strip * kLanes));
    write(signs.Apply(__builtin_convertvector(whole, Floats) * factor, row, strip), row, strip);
  });
}

// packet = Q(the block that read(row, strip) gives).
template <int kPlanes, typename Read>
PADDLE_EXT_INLINE void Pack(Read read, const Signs& signs, uint8_t* packet) {
  Block z;
  BlockSum l1;
  Hadamard([&](int row, int strip)
               PADDLE_EXT_LAMBDA { return signs.Apply(read(row, strip), row, strip); },
           [&](Floats v, int row, int strip) PADDLE_EXT_LAMBDA {
             z.rows[row][strip] = v;
             l1.Add(Abs(v), row, strip);
           });
  Quantise<kPlanes>(z, l1.Total(), packet);
}

// Gives write(error, row, strip) what the packet has lost of the block that read(row, strip) gives.
// A block too small for a scale loses nothing, so that no denormal stays in a residual.
template <int kPlanes, typename Read, typename Write>
PADDLE_EXT_INLINE void ErrorOf(const uint8_t* packet, const Signs& signs, Read read, Write write) {
  if (DecodeFactor(packet, kPlanes) == 0) {
    return ForEachInBlock([&](int row, int strip)
                              PADDLE_EXT_LAMBDA { write(Floats{}, row, strip); });
  }
  Decode<kPlanes>(packet, signs, [&](Floats sent, int row, int strip) PADDLE_EXT_LAMBDA {
    write(read(row, strip) - sent, row, strip);
  });
}

// Encodes the block that read(row, strip) gives, and gives write(error, row, strip) what was lost.
// tick(n) is called for n below 32, spread over the work, for the caller to prefetch.
template <int kPlanes, typename Read, typename Write, typename Tick>
PADDLE_EXT_INLINE void EncodeWithFeedback(Read read, Write write, const Signs& signs,
                                          uint8_t* packet, EncodeHalves halves, Tick tick) {
  const auto ticking = [&](int first, int row, int strip) PADDLE_EXT_LAMBDA {
    if (row < kLanes) tick(first + strip * kLanes + row);
  };
  if (halves.omits_packets || halves.omits_residual) {
    const auto read_and_tick = [&](int row, int strip) PADDLE_EXT_LAMBDA {
      ticking(0, row, strip), ticking(16, row, strip);
      return read(row, strip);
    };
    if (!halves.omits_packets) Pack<kPlanes>(read_and_tick, signs, packet);
    if (!halves.omits_residual) ErrorOf<kPlanes>(packet, signs, read_and_tick, write);
    return;
  }
  Block owed;
  Pack<kPlanes>(
      [&](int row, int strip) PADDLE_EXT_LAMBDA {
        ticking(0, row, strip);
        return owed.rows[row][strip] = read(row, strip);
      },
      signs, packet);
  ErrorOf<kPlanes>(
      packet, signs,
      [&](int row, int strip) PADDLE_EXT_LAMBDA {
        ticking(16, row, strip);
        return owed.rows[row][strip];
      },
      write);
}

// The mean of `count` packets, `stride` bytes apart. They share D, so one transform serves all.
template <int kPlanes>
void DecodeMean(const uint8_t* packets, int64_t stride, int64_t count, const Signs& signs,
                Block& mean) {
  // Two transforms in integers cost less than one in floats.
  if (count <= 2) {
    Decode<kPlanes>(packets, signs, [&](Floats v, int row, int strip) PADDLE_EXT_LAMBDA {
      mean.rows[row][strip] = v;
    });
    if (count == 1) return;
    Decode<kPlanes>(packets + stride, signs, [&](Floats v, int row, int strip) PADDLE_EXT_LAMBDA {
      mean.rows[row][strip] = (mean.rows[row][strip] + v) * 0.5f;
    });
    return;
  }
  Block rotated{};
  const float share = 1.0f / static_cast<float>(count);
  for (int strip = 0; strip < kStrips; ++strip) {
    for (int64_t source = 0; source < count; ++source) {
      const uint8_t* packet = packets + source * stride;
      const Floats factor = Floats{} + DecodeFactor(packet, kPlanes) * share;
      Bits words[kPlanes];
      for (int plane = 0; plane < kPlanes; ++plane) {
        const uint8_t* from = packet + plane * kPlaneBytes + 2 * kLanes * strip;
        words[plane] = BitCast<Bits>(Extend<uint16_t>(Load<Vector<uint16_t>>(from)));
      }
      PADDLE_EXT_UNROLL
      for (int row = 0; row < 16; ++row) {
        Floats value = Negate(factor, words[0] << (31 - row));
        PADDLE_EXT_UNROLL
        for (int plane = 1; plane < kPlanes; ++plane) {
          const float weight = PlaneWeight(kPlanes, plane);
          value += Negate(factor * weight, words[plane] << (31 - row));
        }
        rotated.rows[row][strip] += value;
      }
    }
  }
  Hadamard([&](int row, int strip) PADDLE_EXT_LAMBDA { return rotated.rows[row][strip]; },
           [&](Floats v, int row, int strip)
               PADDLE_EXT_LAMBDA { mean.rows[row][strip] = signs.Apply(v, row, strip); });
}

}  // namespace
}  // namespace paddle_ext::cpu
