// Where a block's packet lies, and what the encode, reduce and decode stages work on.
#pragma once

#include "phi_kernels/funcs/units.h"

namespace paddle_ext {

// A bucket's packets, [shards, length, bytes]. Slots are dealt to the shards in rotation, and each
// shard has one owner, so a block keeps its owner whatever the bucket size. Block b of a tensor has
// the slot first_slot + b, which lies in the shard slot % shards.
struct Packets {
  uint8_t* data;
  int64_t shards;
  int64_t length;
  Codec codec;

  PADDLE_EXT_INLINE int64_t ShardBytes() const { return length * PacketBytes(codec); }
  PADDLE_EXT_INLINE uint8_t* At(int64_t shard, int64_t position) const {
    return data + shard * ShardBytes() + position * PacketBytes(codec);
  }
};

// Walks consecutive slots without dividing for each.
struct SlotCursor {
  int64_t shard;
  int64_t position;
  int64_t world_size;

  PADDLE_EXT_INLINE SlotCursor(int64_t slot, int64_t world)
      : shard(slot % world), position(slot / world), world_size(world) {}

  PADDLE_EXT_INLINE void Advance() {
    if (++shard == world_size) shard = 0, ++position;
  }
};

// A tensor's place in a bucket.
struct Span {
  int64_t numel;
  int64_t first_slot;
  int64_t* step;
  MatrixUnits units;

  PADDLE_EXT_INLINE int64_t Blocks() const { return CeilDiv(numel, kBlock); }
  PADDLE_EXT_INLINE int Valid(int64_t block) const {
    return static_cast<int>(Min<int64_t>(numel - block * kBlock, kBlock));
  }
  PADDLE_EXT_INLINE int64_t BlocksPerShard(int64_t world_size) const {
    return CeilDiv(Blocks(), world_size);
  }
};

// Sums over a tensor are taken in chunks of this many blocks, and the chunks are added in order.
// So every replica gets the same bits, whatever its threads.
inline constexpr int64_t kChunkBlocks = 32;

PADDLE_EXT_INLINE int64_t Chunks(int64_t numel) { return CeilDiv(numel, kChunkBlocks * kBlock); }

struct GradientView {
  Array grad;
  int64_t numel;
};

struct EncodeTensor {
  Span span;
  Array grad;
  Array residual;  // [numel]; null where the error is not kept
};

// An encode can be split in two. The first half changes no state, so it may run before it is known
// that the step will be taken. The second reads the packets, and gives the residual the same bits.
struct EncodeHalves {
  bool omits_packets;
  bool omits_residual;
};

struct EncodeOptions {
  Packets packets;
  const bool* skip_update;
  int64_t seed;
  EncodeHalves halves;
};

struct ReduceTensor {
  Span span;
  float* residual;  // [shards, blocks per shard, 256]; null for the dense codec
};

struct ReduceOptions {
  Packets received;  // `sources` times the shards of `packets`, one source after the other
  Packets packets;   // the shards of the bucket from `first_shard` on
  const bool* skip_update;
  int64_t sources;
  int64_t first_shard;
  int64_t world_size;
  int64_t seed;

  // The mean of dense packets is a node's gradient, which still has to go up to its owner.
  PADDLE_EXT_INLINE Leg OutgoingLeg() const {
    return received.codec == Codec::kDense ? Leg::kUp : Leg::kDown;
  }

  // Of the tensor's blocks that are dealt to one of our shards.
  PADDLE_EXT_INLINE int64_t FirstBlock(const Span& span, int64_t shard) const {
    return (first_shard + shard + world_size - span.first_slot % world_size) % world_size;
  }

  PADDLE_EXT_INLINE int64_t SourceStride() const { return packets.shards * received.ShardBytes(); }
};

// The packets whose mean is to be decoded. Between two nodes nothing is reduced, so there are two
// sources, and the shards arrive in pairs: a pair from each source, then the next pair from each.
struct Arrival {
  Packets packets;
  const bool* skip_update;
  int64_t sources;
  int64_t seed;
  Leg leg;
  bool is_direction;

  PADDLE_EXT_INLINE int64_t Shards() const { return packets.shards / sources; }
  PADDLE_EXT_INLINE int64_t SourceStride() const {
    return (packets.shards == sources ? 1 : 2) * packets.ShardBytes();
  }

  // The first source's.
  PADDLE_EXT_INLINE uint8_t* At(int64_t shard, int64_t position) const {
    return packets.At(shard + (shard & ~1) * (sources - 1), position);
  }
};

struct DecodeTensor {
  Span span;
  Array grad;       // null where only the norm is wanted
  float* norm;      // of the decoded values; may be null
  double* squares;  // a sum for each chunk; null with `norm`
  // Of a vocabulary matrix, or else null: each token's squared norm, and room for its pieces.
  float* token_squares;
  float* token_sums;
  const uint32_t* marks;  // null where all elements are kept; the tokens' norms ignore them

  PADDLE_EXT_INLINE bool HasTokens() const { return token_squares; }
  PADDLE_EXT_INLINE void EndToken(int64_t token, float sum) const { token_squares[token] = sum; }
};

// The packets may be only the shards from `first_shard` on. The other blocks are left out.
struct DecodeOptions : Arrival {
  int64_t first_shard;
  int64_t world_size;
  float keep;  // so many times the gradient's old value is added to the mean
};

// out = x - y, in float.
struct DifferenceTensor {
  Array x;
  Array y;
  Array out;
  int64_t numel;
};

struct DifferenceOptions {
  const bool* skip_update;
};

// The noise can lift a value past the largest float16, and an infinity would stop the step.
template <typename V>
PADDLE_EXT_INLINE V FittedTo(DType dtype, V x) {
  return dtype == DType::kFloat16 ? Clamped(x, -65504.0f, 65504.0f) : x;
}

// `squares` is the sum over the chunks.
PADDLE_EXT_INLINE void EndDecode(const DecodeTensor& t, double squares) {
  if (t.grad.data) ++*t.span.step;
  if (t.norm) *t.norm = static_cast<float>(Sqrt(squares));
}

// What every op that decodes and updates needs.
template <typename T>
struct ApplyOptions : Arrival {
  T lr_scale;
  const T* learning_rate;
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
