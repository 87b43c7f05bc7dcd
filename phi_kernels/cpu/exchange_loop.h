// The check, encode and reduce stages on a range of one tensor's blocks.
#pragma once

#include "phi_kernels/cpu/codec_block.h"
#include "phi_kernels/cpu/convert.h"
#include "phi_kernels/funcs/exchange.h"

namespace paddle_ext::cpu {
namespace {

// The codec computes for long enough to stall the hardware's prefetcher.
constexpr int64_t kPrefetchAhead = 2 * kBlock;

// Prefetches one of the 16 parts of the block that comes kPrefetchAhead after `offset`.
PADDLE_EXT_INLINE void PrefetchPart(const void* data, int element_size, int64_t offset,
                                    int64_t part) {
  Prefetch(data, (offset + kPrefetchAhead + 16 * part) * element_size);
}

template <typename Body>
PADDLE_EXT_INLINE void WithPlanes(Codec codec, Body body) {
  if (codec == Codec::kDense) body(std::integral_constant<int, 0>());
  if (codec == Codec::kBinary) body(std::integral_constant<int, 1>());
  if (codec == Codec::kTernary) body(std::integral_constant<int, 2>());
}

PADDLE_EXT_INLINE void ZeroPadding(float* block, int valid) {
  if (valid < kBlock) __builtin_memset(block + valid, 0, (kBlock - valid) * sizeof(float));
}

PADDLE_EXT_INLINE const float* WholeBlock(Array array, int64_t offset, int valid, Block& scratch) {
  if (valid == kBlock) return Widen(array, offset, kBlock, scratch.Data());
  WidenInto(array, offset, valid, scratch.Data());
  ZeroPadding(scratch.Data(), valid);
  return scratch.Data();
}

bool HasUnfitValue(const GradientView& t, int64_t begin, int64_t end) {
  Block scratch;
  Ints largest{};
  for (int64_t offset = begin * kBlock; offset < end * kBlock; offset += kBlock) {
    const float* grad = WholeBlock(t.grad, offset, Min<int64_t>(t.numel - offset, kBlock), scratch);
    PADDLE_EXT_UNROLL
    for (int row = 0; row < 16; ++row) {
      PrefetchPart(t.grad.data, SizeOf(t.grad.dtype), offset, row);
      PADDLE_EXT_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        largest = LargerMagnitude(largest, Load<Floats>(grad + IndexOf(row, strip)));
      }
    }
  }
  return !(LargestLane(largest) <= kLargestGradient);
}

template <int kPlanes>
void EncodeBlocksWith(const EncodeTensor t, const EncodeOptions options, int64_t begin,
                      int64_t end) {
  const uint32_t key = RotationKey(options.seed, *t.span.step, Leg::kUp);
  const int grad_size = SizeOf(t.grad.dtype);
  SlotCursor cursor(t.span.first_slot + begin, options.packets.rows);
  Block grad_scratch, last_residual;
  for (int64_t block = begin; block < end; ++block) {
    const int64_t offset = block * kBlock;
    const int valid = t.span.Valid(block);
    uint8_t* packet = cursor.Next(options.packets);
    const float* grad = WholeBlock(t.grad, offset, valid, grad_scratch);
    if constexpr (kPlanes == 0) {
      __builtin_memcpy(packet, grad, sizeof(Block));
    } else {
      float* residual = valid == kBlock ? t.residual + offset : last_residual.Data();
      if (valid < kBlock) __builtin_memcpy(residual, t.residual + offset, valid * sizeof(float));
      ZeroPadding(residual, valid);
      EncodeWithFeedback<kPlanes>(grad, residual, Signs(key, block), packet,
                                  [&](int tick) PADDLE_EXT_LAMBDA {
                                    if (tick % 2) {
                                      PrefetchPart(t.residual, sizeof(float), offset, tick / 2);
                                    } else {
                                      PrefetchPart(t.grad.data, grad_size, offset, tick / 2);
                                    }
                                  });
      if (valid < kBlock) __builtin_memcpy(t.residual + offset, residual, valid * sizeof(float));
    }
  }
}

void EncodeBlocks(const EncodeTensor& t, const EncodeOptions& options, int64_t begin, int64_t end) {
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

// A turn is one round of dealing: world_size blocks of the tensor, of which each row gets one.
template <int kPlanes>
void ReduceTurnsWith(const ReduceTensor t, const ReduceOptions options, int64_t begin,
                     int64_t end) {
  const int64_t world = options.world_size, turns = CeilDiv(t.span.Blocks(), world);
  const int64_t stride = options.received.At(options.packets.rows, 0) - options.received.data;
  const uint32_t key_in = RotationKey(options.seed, *t.span.step, Leg::kUp);
  const uint32_t key_out = RotationKey(options.seed, *t.span.step, options.OutgoingLeg());
  Block mean;
  for (int64_t row = 0; row < options.packets.rows; ++row) {
    const int64_t first_block =
        (options.first_row + row + world - t.span.first_slot % world) % world;
    const int64_t first_column = (t.span.first_slot + first_block) / world;
    for (int64_t turn = begin; turn < end; ++turn) {
      const int64_t block = first_block + turn * world;
      if (block >= t.span.Blocks()) break;
      const uint8_t* received = options.received.At(row, first_column + turn);
      uint8_t* packet = options.packets.At(row, first_column + turn);
      if (options.received.codec == Codec::kDense) {
        DenseMean(received, stride, options.sources, mean.Data());
      } else if constexpr (kPlanes > 0) {
        DecodeMean<kPlanes>(received, stride, options.sources, Signs(key_in, block), mean);
      }
      ZeroPadding(mean.Data(), t.span.Valid(block));
      if constexpr (kPlanes == 0) {
        __builtin_memcpy(packet, mean.Data(), sizeof(Block));
      } else {
        float* residual = t.residual + (row * turns + turn) * kBlock;
        EncodeWithFeedback<kPlanes>(mean.Data(), residual, Signs(key_out, block), packet,
                                    [&](int tick) PADDLE_EXT_LAMBDA {
                                      if (tick % 2)
                                        PrefetchPart(residual, sizeof(float), 0, tick / 2);
                                    });
        ZeroPadding(residual, t.span.Valid(block));
      }
    }
  }
}

void ReduceTurns(const ReduceTensor& t, const ReduceOptions& options, int64_t begin, int64_t end) {
  WithPlanes(options.packets.codec,
             [&](auto planes) { ReduceTurnsWith<planes()>(t, options, begin, end); });
}

}  // namespace
}  // namespace paddle_ext::cpu
