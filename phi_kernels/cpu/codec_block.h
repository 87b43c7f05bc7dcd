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
  PADDLE_EXT_UNROLL
  for (int strip = 0; strip < kStrips; ++strip) {
    PADDLE_EXT_UNROLL
    for (int row = 0; row < 16; ++row) body(row, strip);
  }
}

// A row of 16-bit numbers is this many vectors.
constexpr int kShortLanes = Min(2 * kLanes, 16), kShortStrips = 16 / kShortLanes;
using Shorts = Vector<int16_t, kShortLanes>;

struct OddLanes {
  static constexpr int From(int lane) { return 2 * lane + 1; }
};

// Of as many numbers as fill Shorts. They stay in registers: a copy through memory would stall.
template <typename Halves = Vector<uint16_t, kShortLanes>, typename Wide>
PADDLE_EXT_INLINE Halves UpperHalves(const Wide* wide) {
  if constexpr (kShortLanes == kLanes) {
    return __builtin_convertvector(*wide >> 16, Halves);
  } else {
    return ShuffleLanes<OddLanes>(BitCast<Halves>(wide[0]), BitCast<Halves>(wide[1]),
                                  std::make_index_sequence<kShortLanes>());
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

  // On the 16 rows of a strip of 16-bit numbers.
  PADDLE_EXT_INLINE void Apply(Shorts* rows, int strip) const {
    const auto bits = UpperHalves(bits_ + strip * kShortLanes / kLanes);
    PADDLE_EXT_UNROLL
    for (int row = 0; row < 16; ++row) {
      rows[row] =
          TimesSignOf(rows[row], BitCast<Shorts>(row < 15 ? (bits | 1) << row : bits << 15 | 1));
    }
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

// H times a block is these two halves. The first transforms the columns of the block that
// read(row, strip) gives, and transposes it.
template <typename Read>
PADDLE_EXT_INLINE void BeginHadamard(Read read, Block& halfway) {
  PADDLE_EXT_UNROLL
  for (int strip = 0; strip < kStrips; ++strip) {
    Floats v[16];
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
}

// write(value, row, strip) gets the result, transposed.
template <typename Write>
PADDLE_EXT_INLINE void EndHadamard(const Block& halfway, Write write) {
  PADDLE_EXT_UNROLL
  for (int strip = 0; strip < kStrips; ++strip) {
    Floats v[16];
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

// The sum of (z * normaliser)^2, for a block whose plain squares would under- or overflow.
__attribute__((cold, noinline)) float NormalisedEnergy(const Block& z, float normaliser) {
  BlockSum energy;
  ForEachInBlock([&](int row, int strip) PADDLE_EXT_LAMBDA {
    const Floats scaled = z.rows[row][strip] * normaliser;
    energy.Add(scaled * scaled, row, strip);
  });
  return energy.Total();
}

// Collects a plane from a transposed block, whose lanes then hold the plane's 16-bit words.
class Plane {
 public:
  // Takes the top bit of each lane. The rows must come in order.
  template <typename V>
  PADDLE_EXT_INLINE void Add(V top, int row, int strip) {
    Bits& byte = bytes_[strip][row / 8];
    byte = (row % 8 ? byte >> 1 : Bits{}) | (BitCast<Bits>(top) & kSignBit);
  }

  PADDLE_EXT_INLINE void StoreTo(uint8_t* to) const {
    PADDLE_EXT_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      const Bits words = bytes_[strip][0] >> 24 | bytes_[strip][1] >> 16;
      Store(to + 2 * kLanes * strip, __builtin_convertvector(words, Vector<uint16_t>));
    }
  }

 private:
  Bits bytes_[kStrips][2];
};

// Turns what BeginHadamard has made of D x into z = H D x, and fills a packet from that.
template <int kPlanes>
__attribute__((noinline)) void Quantise(Block& z, uint8_t* packet) {
  BlockSum magnitudes, squares, alignment;
  Plane planes[kPlanes];
  EndHadamard(z, [&](Floats v, int row, int strip) PADDLE_EXT_LAMBDA {
    z.rows[row][strip] = v;
    magnitudes.Add(Abs(v), row, strip);
    squares.Add(v * v, row, strip);
    if constexpr (kPlanes == 1) planes[0].Add(v < 0, row, strip);
  });
  const float l1 = magnitudes.Total(), normaliser = Normaliser(l1);
  const float energy = l1 > 0x1p-30f && l1 < 0x1p60f ? squares.Total() * normaliser * normaliser
                                                     : NormalisedEnergy(z, normaliser);
  if constexpr (kPlanes == 2) {
    const float threshold = l1 * (kTernaryThreshold / kBlock);
    ForEachInBlock([&](int row, int strip) PADDLE_EXT_LAMBDA {
      const Floats v = z.rows[row][strip];
      planes[0].Add(v <= threshold, row, strip);
      planes[1].Add(v < -threshold, row, strip);
      alignment.Add(Abs(v) > threshold ? Abs(v) : 0, row, strip);
    });
  } else if constexpr (kPlanes == 4) {
    const float inverse_spacing = InverseSpacing(energy);
    ForEachInBlock([&](int row, int strip) PADDLE_EXT_LAMBDA {
      const Floats v = z.rows[row][strip];
      const Ints level =
          __builtin_convertvector(FourBitLevel(v * normaliser, inverse_spacing), Ints);
      PADDLE_EXT_UNROLL
      for (int i = 0; i < 4; ++i) planes[i].Add(BitCast<Bits>(level) << (31 - i), row, strip);
      alignment.Add(v * __builtin_convertvector(15 - 2 * level, Floats), row, strip);
    });
  }
  PADDLE_EXT_UNROLL
  for (int i = 0; i < kPlanes; ++i) planes[i].StoreTo(packet + i * kPlaneBytes);
  Store(packet + kPlanes * kPlaneBytes,
        BlockScale(energy, kPlanes == 1 ? l1 : alignment.Total(), normaliser));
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

// A packet's block. H q is small whole numbers, so the transform runs in 16 bits: a table look-up
// along the rows, and butterflies across them.
class Decoded {
 public:
  template <int kPlanes>
  __attribute__((noinline)) void Unpack(const uint8_t* packet, const Signs& signs) {
    if (DecodeFactor(packet, kPlanes) == 0)
      return void(__builtin_memset(whole_, 0, sizeof(whole_)));
    for (int strip = 0; strip < kShortStrips; ++strip) {
      const int column = strip * kShortLanes;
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
      signs.Apply(v, strip);
      PADDLE_EXT_UNROLL
      for (int row = 0; row < 16; ++row) Store(whole_[row] + column, v[row]);
    }
  }

  PADDLE_EXT_INLINE Floats At(int row, int strip) const {
    const Ints whole = Extend<int16_t>(Load<Vector<int16_t>>(whole_[row] + strip * kLanes));
    return __builtin_convertvector(whole, Floats);
  }

 private:
  alignas(64) int16_t whole_[16][16];
};

// packet = Q(the block that read(row, strip) gives).
template <int kPlanes, typename Read>
PADDLE_EXT_INLINE void Pack(Read read, const Signs& signs, uint8_t* packet) {
  Block z;
  BeginHadamard([&](int row, int strip)
                    PADDLE_EXT_LAMBDA { return signs.Apply(read(row, strip), row, strip); },
                z);
  Quantise<kPlanes>(z, packet);
}

// Gives write(error, row, strip) what the packet has lost of the block that read(row, strip) gives.
// A block too small for a scale loses nothing, so that no denormal stays in a residual.
template <int kPlanes, typename Read, typename Write>
PADDLE_EXT_INLINE void ErrorOf(const uint8_t* packet, const Signs& signs, Read read, Write write) {
  Decoded sent;
  sent.Unpack<kPlanes>(packet, signs);
  const float factor = DecodeFactor(packet, kPlanes);
  if (factor == 0) {
    return ForEachInBlock([&](int row, int strip)
                              PADDLE_EXT_LAMBDA { write(Floats{}, row, strip); });
  }
  ForEachInBlock([&](int row, int strip) PADDLE_EXT_LAMBDA {
    write(read(row, strip) - sent.At(row, strip) * factor, row, strip);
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

// Gives write(value, row, strip) the mean of `count` packets, `stride` bytes apart.
template <int kPlanes, typename Write>
PADDLE_EXT_INLINE void DecodeMean(const uint8_t* packets, int64_t stride, int64_t count,
                                  const Signs& signs, Write write) {
  const float factor = DecodeFactor(packets, kPlanes);
  Decoded first, second;
  if (count <= 2) first.Unpack<kPlanes>(packets, signs);
  if (count == 1) {
    return ForEachInBlock([&](int row, int strip) PADDLE_EXT_LAMBDA {
      write(first.At(row, strip) * factor, row, strip);
    });
  }
  // Two transforms in integers cost less than one in floats.
  if (count == 2) {
    second.Unpack<kPlanes>(packets + stride, signs);
    const float a = factor / 2, b = DecodeFactor(packets + stride, kPlanes) / 2;
    return ForEachInBlock([&](int row, int strip) PADDLE_EXT_LAMBDA {
      write(first.At(row, strip) * a + second.At(row, strip) * b, row, strip);
    });
  }
  // The packets share D, so one transform serves all.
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
  Block halfway;
  BeginHadamard([&](int row, int strip) PADDLE_EXT_LAMBDA { return rotated.rows[row][strip]; },
                halfway);
  EndHadamard(halfway, [&](Floats v, int row, int strip)
                           PADDLE_EXT_LAMBDA { write(signs.Apply(v, row, strip), row, strip); });
}

}  // namespace
}  // namespace paddle_ext::cpu
