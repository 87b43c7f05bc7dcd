// Sends and receives one block under any codec, in its units or with its mask of silent rows.
#pragma once

#include "phi_kernels/gpu/codec.cuh"

namespace paddle_ext::gpu {

// For format 1: the rows that a block overlaps. The methods give a bit for each of a lane's values.
class BlockRows {
 public:
  PADDLE_EXT_DEVICE BlockRows(const Span& span, int64_t block) : valid_(span.Valid(block)) {
    // A row longer than a block acts as one of 256 elements that ends at the same place.
    const int64_t width = span.masks.row_numel, left = width - span.masks.Phase(block);
    const int64_t short_width = Min<int64_t>(width, kBlock);
    start_ = static_cast<float>(short_width - Min(left, short_width)) + 0.5f;
    rows_per_element_ = 1.0f / static_cast<float>(short_width);
    bytes_ = span.masks.BytesPerBlock();
  }

  PADDLE_EXT_DEVICE uint32_t Mark(const Floats& x, uint8_t* mask) const {
    uint32_t own = 0;
    for (int word = 0; 4 * word < bytes_; ++word) {
      uint32_t live = 0;
      PADDLE_EXT_FOR_EACH(i, kPerLane) {
        const int row = RowOf(IndexOf(i));
        if (row / 32 == word && x[i] != 0) live |= 1u << row % 32;
      }
      live = AcrossLanes(live, [](uint32_t a, uint32_t b) { return a | b; });
      const int rows = RowOf(valid_ - 1) + 1 - 32 * word;
      const uint32_t silent = rows <= 0 ? 0 : ~live & 0xFFFFFFFFu >> (32 - Min(rows, 32));
      if (Lane() < Min(4, bytes_ - 4 * word)) mask[4 * word + Lane()] = silent >> 8 * Lane();
      PADDLE_EXT_FOR_EACH(i, kPerLane) {
        const int row = RowOf(IndexOf(i));
        if (row / 32 == word) own |= (silent >> row % 32 & 1) << i;
      }
    }
    return own;
  }

  PADDLE_EXT_DEVICE uint32_t Read(const uint8_t* mask) const {
    uint32_t own = 0;
    PADDLE_EXT_FOR_EACH(i, kPerLane) own |= uint32_t{IsSilent(mask, RowOf(IndexOf(i)))} << i;
    return own;
  }

 private:
  // Exact, since the quotient stays half an element away from any whole number.
  PADDLE_EXT_DEVICE int RowOf(int index) const {
    return static_cast<int>((start_ + static_cast<float>(index)) * rows_per_element_);
  }

  int valid_, bytes_;
  float start_, rows_per_element_;
};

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

  PADDLE_EXT_DEVICE void Advance() {
    if (!width_) return;
    row_ += (column_ + kBlock) / width_;
    column_ = (column_ + kBlock) % width_;
  }

  // Of a lane's values: all 1 where the tensor has none, and 0 in its padding otherwise.
  PADDLE_EXT_DEVICE Floats Load(int valid) const {
    Floats units;
    PADDLE_EXT_FOR_EACH(i, kPerLane) units[i] = width_ ? 0 : 1;
    if (!width_) return units;
    PADDLE_EXT_FOR_EACH(half, 2) {
      const uint32_t at = column_ + IndexOf(4 * half);
      const uint8_t *row = row_ + at / width_, *column = of_columns_ + at % width_;
      if (width_ % 4 == 0) {
        if (IndexOf(4 * half) >= valid) continue;
        PADDLE_EXT_FOR_EACH(i, 4) units[4 * half + i] = Unit(*row) * Unit(column[i]);
      } else {
        PADDLE_EXT_FOR_EACH(i, 4) {
          if (IndexOf(4 * half + i) < valid) units[4 * half + i] = Unit(*row) * Unit(*column);
          if (++column == of_columns_ + width_) column = of_columns_, ++row;
        }
      }
    }
    return units;
  }

 private:
  PADDLE_EXT_DEVICE static float Unit(uint32_t code) { return UnitOfCode<float>(code); }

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

// packet = Q(x + residual), and the residual keeps what the packet lost. A silent row's waits.
PADDLE_EXT_DEVICE void Send(const Floats& x, Floats& residual, Codec codec, uint32_t key,
                            const Span& span, int64_t block, Floats units, Packet to,
                            bool is_direction, EncodeHalves halves = {}) {
  if (codec == Codec::kDense) return WholePacket().Store(reinterpret_cast<float*>(to.bytes), x);
  const uint32_t silent = to.mask ? BlockRows(span, block).Mark(x, to.mask) : 0;
  const Signs signs(key, block);
  if (is_direction) units = DirectionUnits(units);
  Floats owed;
  PADDLE_EXT_FOR_EACH(i, kPerLane) {
    owed[i] = silent >> i & 1 ? 0 : x[i] + residual[i];
    if (span.units.codes) owed[i] = InUnits(owed[i], units[i]);
  }
  const Levels levels = halves.omits_packets
                            ? Unpack(to.bytes, Planes(codec))
                            : Quantise(Hadamard(signs.Apply(owed)), Planes(codec), to.bytes);
  if (halves.omits_residual) return;
  const Floats sent = levels.Decode(signs);
  PADDLE_EXT_FOR_EACH(i, kPerLane) {
    if (silent >> i & 1) continue;
    const float error = levels.factor == 0 ? 0 : owed[i] - sent[i];
    residual[i] = ResidualFromUnits(error, units[i], x[i] + residual[i], is_direction);
  }
}

// In units.
PADDLE_EXT_DEVICE Floats Receive(Codec codec, const Signs& signs, const Span& span, int64_t block,
                                 Packet from) {
  if (codec == Codec::kDense) return WholePacket().Load(reinterpret_cast<float*>(from.bytes));
  Floats x = Unpack(from.bytes, Planes(codec)).Decode(signs);
  if (from.mask) {
    const uint32_t silent = BlockRows(span, block).Read(from.mask);
    PADDLE_EXT_FOR_EACH(i, kPerLane) x[i] = silent >> i & 1 ? 0 : x[i];
  }
  return x;
}

// Of the packets that lie `stride` bytes apart, with zeros in the padding.
PADDLE_EXT_DEVICE Floats ReceiveMean(Codec codec, uint32_t key, const Span& span, int64_t block,
                                     const Floats& units, Packet from, int64_t stride, int count) {
  const float share = 1.0f / static_cast<float>(count);
  const Signs signs(key, block);
  Floats mean{};
  // Up to two sources are decoded apart, which is exact, and so gives the CPU's bits.
  if (codec == Codec::kDense || from.mask || count <= 2) {
    mean = Receive(codec, signs, span, block, from);
    if (count > 1) {
#pragma unroll 1
      for (int source = 1; source < count; ++source) {
        from = {from.bytes + stride, from.mask ? from.mask + stride : nullptr};
        const Floats x = Receive(codec, signs, span, block, from);
        PADDLE_EXT_FOR_EACH(i, kPerLane) mean[i] += x[i];
      }
      PADDLE_EXT_FOR_EACH(i, kPerLane) mean[i] *= share;
    }
  } else {
    // The sources share D, so one transform serves all.
#pragma unroll 1
    for (int source = 0; source < count; ++source, from.bytes += stride) {
      const Levels levels = Unpack(from.bytes, Planes(codec));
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

}  // namespace paddle_ext::gpu
