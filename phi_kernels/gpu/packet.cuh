// Sends and receives one block under any codec, in its units.
#pragma once

#include "phi_kernels/funcs/compressed_adam.h"
#include "phi_kernels/gpu/codec.cuh"

namespace paddle_ext::gpu {

PADDLE_EXT_DEVICE Window WholePacket() { return {0, kBlock}; }

// Walks the units of a tensor's consecutive blocks.
class UnitCursor {
 public:
  PADDLE_EXT_DEVICE UnitCursor(const Span& span, int64_t block) : width_(span.units.columns) {
    if (!width_) return;
    const int64_t row = block * kBlock / span.units.columns;
    row_ = span.units.codes + row;
    column_ = block * kBlock - row * span.units.columns;
    of_columns_ = span.units.codes + span.numel / span.units.columns;
  }

  // Whether a lane's four values always share a row, and a block lies in at most two rows.
  PADDLE_EXT_DEVICE bool IsRegular() const {
    return !width_ || (width_ >= kBlock && width_ % 4 == 0);
  }

  template <bool kIsRegular = false>
  PADDLE_EXT_DEVICE void Advance() {
    if (!width_) return;
    const uint32_t rows = RowsIn<kIsRegular>(column_ += kBlock);
    row_ += rows, column_ -= rows * width_;
  }

  // Of a lane's values: all 1 where the tensor has none, and 0 in its padding otherwise.
  template <bool kIsRegular = false>
  PADDLE_EXT_DEVICE Floats Load(int valid) const {
    Floats units;
    PADDLE_EXT_FOR_EACH(i, kPerLane) units[i] = width_ ? 0 : 1;
    if (!width_) return units;
    PADDLE_EXT_FOR_EACH(half, 2) {
      const uint32_t at = column_ + IndexOf(4 * half), rows = RowsIn<kIsRegular>(at);
      const uint8_t *row = row_ + rows, *column = of_columns_ + (at - rows * width_);
      if (kIsRegular || width_ % 4 == 0) {
        if (IndexOf(4 * half) >= valid) continue;
        PADDLE_EXT_FOR_EACH(i, 4) units[4 * half + i] = Unit(*row, column[i]);
      } else {
        PADDLE_EXT_FOR_EACH(i, 4) {
          if (IndexOf(4 * half + i) < valid) units[4 * half + i] = Unit(*row, *column);
          if (++column == of_columns_ + width_) column = of_columns_, ++row;
        }
      }
    }
    return units;
  }

 private:
  template <bool kIsRegular>
  PADDLE_EXT_DEVICE uint32_t RowsIn(uint32_t at) const {
    return kIsRegular || width_ >= kBlock ? at >= width_ : at / width_;
  }

  // The product of both codes' UnitOfCode, to the bit. A shifted code is 2^-63 of its unit, also
  // for 0, and the row makes up for both.
  PADDLE_EXT_DEVICE static float Unit(uint32_t row, uint32_t column) {
    return BitCast<float>(row << 22) * 0x1p126f * BitCast<float>(column << 22);
  }

  const uint8_t *row_ = nullptr, *of_columns_ = nullptr;
  uint32_t column_ = 0, width_;
};

PADDLE_EXT_DEVICE Floats UnitsOf(const Span& span, int64_t block) {
  return UnitCursor(span, block).Load(span.Valid(block));
}

PADDLE_EXT_DEVICE Floats DirectionUnits(Floats units) {
  PADDLE_EXT_FOR_EACH(i, kPerLane) units[i] = DirectionUnit(units[i]);
  return units;
}

// packet = Q(x + residual), and the residual keeps what the packet lost.
PADDLE_EXT_DEVICE void Send(const Floats& x, Floats& residual, Codec codec, uint32_t key,
                            const Span& span, int64_t block, Floats units, uint8_t* to,
                            bool is_direction, EncodeHalves halves = {}) {
  if (codec == Codec::kDense) return WholePacket().Store(reinterpret_cast<float*>(to), x);
  if (is_direction) units = DirectionUnits(units);
  Floats owed;
  PADDLE_EXT_FOR_EACH(i, kPerLane) {
    owed[i] = x[i] + residual[i];
    if (span.units.codes) owed[i] = InUnits(owed[i], units[i]);
  }
  const Levels levels = halves.omits_packets
                            ? Unpack(to, Planes(codec))
                            : Quantise(Hadamard(Signs(key, block).Apply(owed)), Planes(codec), to);
  if (halves.omits_residual) return;
  const Floats sent = levels.Decode(Signs(key, block));
  PADDLE_EXT_FOR_EACH(i, kPerLane) {
    const float error = levels.factor == 0 ? 0 : owed[i] - sent[i];
    residual[i] = ResidualFromUnits(error, units[i], x[i] + residual[i], is_direction);
  }
}

// In units.
PADDLE_EXT_DEVICE Floats Receive(Codec codec, const Signs& signs, const uint8_t* from) {
  if (codec == Codec::kDense) return WholePacket().Load(reinterpret_cast<const float*>(from));
  return Unpack(from, Planes(codec)).Decode(signs);
}

// Of the packets that lie `stride` bytes apart, with zeros in the padding.
PADDLE_EXT_DEVICE Floats ReceiveMean(Codec codec, uint32_t key, const Span& span, int64_t block,
                                     const Floats& units, const uint8_t* from, int64_t stride,
                                     int count) {
  const float share = 1.0f / static_cast<float>(count);
  const Signs signs(key, block);
  Floats mean{};
  // Up to two sources are decoded apart, which is exact, and so gives the CPU's bits.
  if (codec == Codec::kDense || count <= 2) {
    mean = Receive(codec, signs, from);
    if (count > 1) {
#pragma unroll 1
      for (int source = 1; source < count; ++source) {
        from += stride;
        const Floats x = Receive(codec, signs, from);
        PADDLE_EXT_FOR_EACH(i, kPerLane) mean[i] += x[i];
      }
      PADDLE_EXT_FOR_EACH(i, kPerLane) mean[i] *= share;
    }
  } else {
    // The sources share D, so one transform serves all.
#pragma unroll 1
    for (int source = 0; source < count; ++source, from += stride) {
      const Levels levels = Unpack(from, Planes(codec));
      const Floats sum = levels.Sum();
      PADDLE_EXT_FOR_EACH(i, kPerLane) mean[i] += sum[i] * (levels.factor * share);
    }
    mean = signs.Apply(Hadamard(mean));
  }
  if (codec != Codec::kDense) PADDLE_EXT_FOR_EACH(i, kPerLane) mean[i] *= units[i];
  if (const int valid = span.Valid(block); valid < kBlock) {
    PADDLE_EXT_FOR_EACH(i, kPerLane) mean[i] = IndexOf(i) < valid ? mean[i] : 0;
  }
  return mean;
}

PADDLE_EXT_DEVICE uint32_t KeyOf(const Span& span, const Arrival& arrival) {
  return RotationKey(arrival.seed, *span.step, arrival.leg);
}

PADDLE_EXT_DEVICE Floats ArrivedAt(const Span& span, const Arrival& arrival, uint32_t key,
                                   int64_t block, Floats units, const uint8_t* from) {
  if (arrival.is_direction) units = DirectionUnits(units);
  return ReceiveMean(arrival.packets.codec, key, span, block, units, from, arrival.SourceStride(),
                     arrival.sources);
}

// Gives each of a lane's elements its token's value.
PADDLE_EXT_DEVICE Floats TokenValues(const Vocabulary& matrix, const float* values, Window window) {
  const int64_t row = window.offset / matrix.columns, first = window.offset - row * matrix.columns;
  Floats x;
  PADDLE_EXT_FOR_EACH(i, kPerLane) {
    const int64_t column = first + Min(IndexOf(i), window.valid - 1);
    const bool wraps = column >= matrix.columns;
    x[i] = values[matrix.ByRows() ? row + wraps : wraps ? column - matrix.columns : column];
  }
  return x;
}

PADDLE_EXT_DEVICE Floats RootsOfRho(const Span& span, const Corrections& corrections,
                                    int64_t block) {
  if (corrections.TokenRoots(span)) {
    return TokenValues(Vocabulary(span), corrections.token_roots, WindowOf(block, span.numel));
  }
  const float root = corrections.TensorRoot(span);
  Floats roots;
  PADDLE_EXT_FOR_EACH(i, kPerLane) roots[i] = root;
  return roots;
}

}  // namespace paddle_ext::gpu
