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

// The units of a lane's values: all 1 where the tensor has none, and 0 in its padding otherwise.
PADDLE_EXT_DEVICE Floats UnitsOf(const Span& span, int64_t block, bool is_direction) {
  const auto [codes, columns] = span.units;
  Floats units;
  PADDLE_EXT_FOR_EACH(i, kPerLane) units[i] = codes ? 0 : 1;
  if (!codes) return units;
  const uint8_t *of_rows = codes + block * kBlock / columns,
                *of_columns = codes + span.numel / columns;
  const uint32_t width = columns, first_column = block * kBlock % columns;
  PADDLE_EXT_FOR_EACH(i, kPerLane) {
    if (IndexOf(i) >= span.Valid(block)) continue;
    const uint32_t at = first_column + IndexOf(i);
    units[i] = UnitOfCode<float>(uint32_t{of_rows[at / width]}) *
               UnitOfCode<float>(uint32_t{of_columns[at % width]});
    if (is_direction) units[i] = DirectionUnit(units[i]);
  }
  return units;
}

// packet = Q(x + residual), and the residual keeps what the packet lost. A silent row's waits.
PADDLE_EXT_DEVICE void Send(const Floats& x, Floats& residual, Codec codec, uint32_t key,
                            const Span& span, int64_t block, Packet to, bool is_direction) {
  if (codec == Codec::kDense) return WholePacket().Store(reinterpret_cast<float*>(to.bytes), x);
  const uint32_t silent = to.mask ? BlockRows(span, block).Mark(x, to.mask) : 0;
  const Signs signs(key, block);
  const Floats units = UnitsOf(span, block, is_direction);
  Floats owed;
  PADDLE_EXT_FOR_EACH(i, kPerLane) {
    owed[i] = silent >> i & 1 ? 0 : x[i] + residual[i];
    if (span.units.codes) owed[i] = InUnits(owed[i], units[i]);
  }
  const Levels levels = Quantise(Hadamard(signs.Apply(owed)), Planes(codec), to.bytes);
  const Floats sent = levels.Decode(signs);
  PADDLE_EXT_FOR_EACH(i, kPerLane) {
    if (silent >> i & 1) continue;
    const float error = levels.factor == 0 ? 0 : owed[i] - sent[i];
    residual[i] = ResidualFromUnits(error, units[i], x[i] + residual[i], is_direction);
  }
}

// In units.
PADDLE_EXT_DEVICE Floats Receive(Codec codec, uint32_t key, const Span& span, int64_t block,
                                 Packet from) {
  if (codec == Codec::kDense) return WholePacket().Load(reinterpret_cast<float*>(from.bytes));
  Floats x = Unpack(from.bytes, Planes(codec)).Decode(Signs(key, block));
  const uint32_t silent = from.mask ? BlockRows(span, block).Read(from.mask) : 0;
  PADDLE_EXT_FOR_EACH(i, kPerLane) x[i] = silent >> i & 1 ? 0 : x[i];
  return x;
}

// Of the packets that lie `stride` bytes apart, with zeros in the padding.
PADDLE_EXT_DEVICE Floats ReceiveMean(Codec codec, uint32_t key, const Span& span, int64_t block,
                                     Packet from, int64_t stride, int64_t count,
                                     bool is_direction) {
  const float share = 1.0f / static_cast<float>(count);
  Floats mean{};
  // Up to two sources are decoded apart, which is exact, and so gives the CPU's bits.
  if (codec == Codec::kDense || from.mask || count <= 2) {
    for (int64_t source = 0; source < count; ++source) {
      const Packet one{from.bytes + source * stride,
                       from.mask ? from.mask + source * stride : nullptr};
      const Floats x = Receive(codec, key, span, block, one);
      PADDLE_EXT_FOR_EACH(i, kPerLane) mean[i] = source ? mean[i] + x[i] : x[i];
    }
    PADDLE_EXT_FOR_EACH(i, kPerLane) mean[i] *= share;
  } else {
    // The sources share D, so one transform serves all.
    for (int64_t source = 0; source < count; ++source) {
      const Levels levels = Unpack(from.bytes + source * stride, Planes(codec));
      PADDLE_EXT_FOR_EACH(i, kPerLane) mean[i] += levels.sum[i] * (levels.factor * share);
    }
    mean = Signs(key, block).Apply(Hadamard(mean));
  }
  if (codec != Codec::kDense && span.units.codes) {
    const Floats units = UnitsOf(span, block, is_direction);
    PADDLE_EXT_FOR_EACH(i, kPerLane) mean[i] *= units[i];
  }
  PADDLE_EXT_FOR_EACH(i, kPerLane) mean[i] = IndexOf(i) < span.Valid(block) ? mean[i] : 0;
  return mean;
}

}  // namespace paddle_ext::gpu
