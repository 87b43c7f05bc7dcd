// The check, encode and reduce stages on a range of one tensor's blocks.
#pragma once

#include "phi_kernels/cpu/convert.h"
#include "phi_kernels/cpu/loops.h"
#include "phi_kernels/cpu/units.h"

namespace paddle_ext::cpu {
namespace {

// The codec computes for long enough to stall the hardware's prefetcher.
constexpr int64_t kPrefetchAhead = 4 * kBlock;

// The block that comes kPrefetchAhead after `offset`, to prefetch in 16 parts.
class Upcoming {
 public:
  // An array may be absent. Prefetching an unmapped address would walk the page tables each time.
  PADDLE_EXT_INLINE Upcoming(Array array, int64_t offset)
      : start_(array.data ? reinterpret_cast<uintptr_t>(array.data) +
                                (offset + kPrefetchAhead) * SizeOf(array.dtype)
                          : reinterpret_cast<uintptr_t>(&kByteTransforms)) {}

  PADDLE_EXT_INLINE void operator()(int part) const {
    Prefetch(reinterpret_cast<const void*>(start_), 16 * sizeof(float) * part);
  }

  // Prefetches all parts evenly over a ForEachInBlock.
  PADDLE_EXT_INLINE void Spread(int row, int strip) const {
    if (row % kStrips == 0) (*this)((16 * strip + row) / kStrips);
  }

 private:
  uintptr_t start_;
};

template <typename Body>
PADDLE_EXT_INLINE void WithPlanes(Codec codec, Body body) {
  if (codec == Codec::kDense) body(std::integral_constant<int, 0>());
  if (codec == Codec::kBinary) body(std::integral_constant<int, 1>());
  if (codec == Codec::kTernary) body(std::integral_constant<int, 2>());
  if (codec == Codec::kFourBit) body(std::integral_constant<int, 4>());
}

PADDLE_EXT_INLINE float* WholeBlock(Array array, int64_t offset, int valid, Block& scratch) {
  if (valid == kBlock) return Widen(array, offset, kBlock, scratch.Data());
  WidenInto(array, offset, valid, scratch.Data());
  ZeroPadding(scratch.Data(), valid);
  return scratch.Data();
}

PADDLE_EXT_LOOP float LargestMagnitude(const GradientView& t, int64_t begin, int64_t end) {
  Block scratch;
  Ints largest{};
  for (int64_t offset = begin * kBlock; offset < end * kBlock; offset += kBlock) {
    const float* grad = WholeBlock(t.grad, offset, Min<int64_t>(t.numel - offset, kBlock), scratch);
    const Upcoming prefetch(t.grad, offset);
    PADDLE_EXT_UNROLL
    for (int row = 0; row < 16; ++row) {
      prefetch(row);
      PADDLE_EXT_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        largest = LargerMagnitude(largest, Load<Floats>(grad + IndexOf(row, strip)));
      }
    }
  }
  return LargestLane(largest);
}

template <int kPlanes>
void EncodeBlocksWith(const EncodeTensor t, const EncodeOptions options, int64_t begin,
                      int64_t end) {
  const uint32_t key = RotationKey(options.seed, *t.span.step, Leg::kUp);
  SlotCursor slot(t.span.first_slot + begin, options.packets.shards);
  BlockUnits units(t.span);
  Block grad_scratch, residual_scratch{};
  for (int64_t block = begin; block < end; ++block, slot.Advance()) {
    const int64_t offset = block * kBlock;
    const int valid = t.span.Valid(block);
    uint8_t* to = options.packets.At(slot.shard, slot.position);
    const float* grad = WholeBlock(t.grad, offset, valid, grad_scratch);
    if constexpr (kPlanes == 0) {
      __builtin_memcpy(to, grad, sizeof(Block));
    } else {
      float* residual = t.residual.data ? WholeBlock(t.residual, offset, valid, residual_scratch)
                                        : residual_scratch.Data();
      units.MoveTo(block);
      const Upcoming prefetch[] = {{t.grad, offset}, {t.residual, offset}};
      units.Encode<kPlanes, false>(grad, residual, Signs(key, block), to, options.halves,
                                   [&](int tick)
                                       PADDLE_EXT_LAMBDA { prefetch[tick % 2](tick / 2); });
      if (residual == residual_scratch.Data() && !options.halves.omits_residual) {
        NarrowInto(residual, valid, t.residual, offset);
      }
    }
  }
}

PADDLE_EXT_LOOP void EncodeBlocks(const EncodeTensor& t, const EncodeOptions& options,
                                  int64_t begin, int64_t end) {
  WithPlanes(options.packets.codec,
             [&](auto planes) { EncodeBlocksWith<planes()>(t, options, begin, end); });
}

// Sums in the order of the sources, so that the result does not depend on who owns the block.
PADDLE_EXT_INLINE void DenseMean(const uint8_t* packets, int64_t stride, int64_t count,
                                 float* mean) {
  const float share = 1.0f / static_cast<float>(count);
  for (int i = 0; i < kBlock; i += kLanes) {
    Floats sum{};
    for (int64_t source = 0; source < count; ++source) {
      sum += Load<Floats>(packets + source * stride + i * sizeof(float));
    }
    Store(mean + i, sum * share);
  }
}

// The unit of work is one block of each shard. rework(mean, block, offset) may turn a block's mean
// into something else to send, using the state that lies at `offset` in these shards.
template <int kPlanes, bool kSendsDirection, typename Rework>
void ReduceBlocksWith(const ReduceTensor t, const ReduceOptions options, int64_t begin, int64_t end,
                      Rework rework) {
  const int64_t world = options.world_size, per_shard = t.span.BlocksPerShard(world);
  const int64_t stride = options.SourceStride();
  const uint32_t key_in = RotationKey(options.seed, *t.span.step, Leg::kUp);
  const uint32_t key_out = RotationKey(options.seed, *t.span.step, options.OutgoingLeg());
  BlockUnits units(t.span);
  Block mean;
  for (int64_t shard = 0; shard < options.packets.shards; ++shard) {
    const int64_t first_block = options.FirstBlock(t.span, shard);
    const int64_t first_position = (t.span.first_slot + first_block) / world;
    for (int64_t i = begin; i < end; ++i) {
      const int64_t block = first_block + i * world, offset = (shard * per_shard + i) * kBlock;
      if (block >= t.span.Blocks()) break;
      const uint8_t* from = options.received.At(shard, first_position + i);
      uint8_t* to = options.packets.At(shard, first_position + i);
      units.MoveTo(block);
      if (options.received.codec == Codec::kDense) {
        DenseMean(from, stride, options.sources, mean.Data());
      } else if constexpr (kPlanes > 0) {
        units.Decode<kPlanes>(from, stride, options.sources, Signs(key_in, block), false, mean,
                              [](int) {});
      }
      ZeroPadding(mean.Data(), t.span.Valid(block));
      rework(mean.Data(), block, offset);
      if constexpr (kPlanes == 0) {
        __builtin_memcpy(to, mean.Data(), sizeof(Block));
      } else {
        float* residual = t.residual + offset;
        units.Encode<kPlanes, kSendsDirection>(
            mean.Data(), residual, Signs(key_out, block), to, {}, [&](int tick) PADDLE_EXT_LAMBDA {
              if (tick % 2) Upcoming({residual, DType::kFloat32}, 0)(tick / 2);
            });
        ZeroPadding(residual, t.span.Valid(block));
      }
    }
  }
}

PADDLE_EXT_LOOP void ReduceBlocks(const ReduceTensor& t, const ReduceOptions& options,
                                  int64_t begin, int64_t end) {
  WithPlanes(options.packets.codec, [&](auto planes) {
    ReduceBlocksWith<planes(), false>(t, options, begin, end, [](float*, int64_t, int64_t) {});
  });
}

}  // namespace
}  // namespace paddle_ext::cpu
