// Where a block's packet lies, and what the encode and reduce stages work on.
#pragma once

#include "phi_kernels/funcs/rows.h"

namespace paddle_ext {

// What travels for one block.
struct Parcel {
  uint8_t* packet;
  uint8_t* mask;  // null where the tensor has no masks
};

// A bucket's packets, [rows, columns, bytes]. Slots are dealt to the rows in turn, and each row
// has one owner, so a block keeps its owner whatever the bucket size.
struct Packets {
  uint8_t* data;
  int64_t rows;
  int64_t columns;
  Codec codec;

  PADDLE_EXT_INLINE uint8_t* At(int64_t row, int64_t column) const {
    return data + (row * columns + column) * PacketBytes(codec);
  }

  // The masks lie after a row's last packet. Dense packets keep their zeros, and need none.
  PADDLE_EXT_INLINE Parcel ParcelAt(int64_t row, int64_t column, const RowMasks& masks,
                                    int64_t block, int64_t world_size) const {
    if (masks.row_numel == 0 || codec == Codec::kDense) return {At(row, column), nullptr};
    return {At(row, column),
            At(row, 0) + masks.offset + block / world_size * masks.BytesPerBlock()};
  }
};

// Walks consecutive slots without dividing for each.
struct SlotCursor {
  int64_t row;
  int64_t column;

  PADDLE_EXT_INLINE SlotCursor(int64_t slot, int64_t rows)
      : row(slot % rows), column(slot / rows) {}

  PADDLE_EXT_INLINE Parcel Next(const Packets& packets, const RowMasks& masks, int64_t block) {
    const Parcel parcel = packets.ParcelAt(row, column, masks, block, packets.rows);
    if (++row == packets.rows) row = 0, ++column;
    return parcel;
  }
};

// A tensor's place in a bucket.
struct Span {
  int64_t numel;
  int64_t first_slot;
  int64_t* step;
  RowMasks masks;

  PADDLE_EXT_INLINE int64_t Blocks() const { return CeilDiv(numel, kBlock); }
  PADDLE_EXT_INLINE int Valid(int64_t block) const {
    return static_cast<int>(Min<int64_t>(numel - block * kBlock, kBlock));
  }
};

struct GradientView {
  Array grad;
  int64_t numel;
};

struct EncodeTensor {
  Span span;
  Array grad;
  float* residual;  // [numel]; null for the dense codec
};

struct EncodeOptions {
  Packets packets;
  const bool* skip_update;
  int64_t seed;
};

struct ReduceTensor {
  Span span;
  float* residual;  // [rows, ceil(blocks / world_size), 256]; null for the dense codec
};

struct ReduceOptions {
  Packets received;  // `sources` times the rows of `packets`, one source after the other
  Packets packets;   // the rows of the bucket from `first_row` on
  const bool* skip_update;
  int64_t sources;
  int64_t first_row;
  int64_t world_size;
  int64_t seed;

  // The mean of dense packets is a node's gradient, which still has to go up to its owner.
  PADDLE_EXT_INLINE Leg OutgoingLeg() const {
    return received.codec == Codec::kDense ? Leg::kUp : Leg::kDown;
  }

  // Of the tensor's blocks that are dealt to one of our rows.
  PADDLE_EXT_INLINE int64_t FirstBlock(const Span& span, int64_t row) const {
    return (first_row + row + world_size - span.first_slot % world_size) % world_size;
  }

  PADDLE_EXT_INLINE int64_t SourceStride() const {
    return received.At(packets.rows, 0) - received.data;
  }
};

// What the apply stage of every optimizer needs.
template <typename T>
struct ApplyOptions {
  Packets packets;
  const T* learning_rate;
  const bool* skip_update;
  T lr_scale;
  int64_t seed;
  Leg leg;
};

// Counts a step as taken or skipped. Returns the length of the current run of skips where a warning
// is due, or else 0.
PADDLE_EXT_INLINE int64_t CountStep(int64_t* counters, bool skipped, int64_t warn_every) {
  ++counters[skipped];
  counters[2] = skipped ? counters[2] + 1 : 0;
  return warn_every > 0 && counters[2] % warn_every == 0 ? counters[2] : 0;
}

#define PADDLE_EXT_SKIP_WARNING                                                                  \
  "paddle_ext: the last %lld steps were all skipped: some rank's gradient is not finite, or is " \
  "too large.\n"

}  // namespace paddle_ext
