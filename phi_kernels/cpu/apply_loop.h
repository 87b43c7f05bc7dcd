// The apply stage: decodes a range of one tensor's blocks, and moves its weights.
#pragma once

#include "phi_kernels/cpu/exchange_loop.h"
#include "phi_kernels/funcs/momentum.h"
#include "phi_kernels/funcs/shared_adam.h"

namespace paddle_ext::cpu {
namespace {

// update(decoded, rate, weight, index, count) moves one register of weights.
template <typename T, int kPlanes, typename Update>
void ApplyBlocksWith(const Span span, const Weights weights, const ApplyOptions<T> options,
                     int64_t begin, int64_t end, Update update) {
  using V = Register<T>;
  const uint32_t key = RotationKey(options.seed, *span.step, options.leg);
  const T rate = *options.learning_rate * options.lr_scale;
  const int weight_size = SizeOf(weights.exact.dtype);
  SlotCursor cursor(span.first_slot + begin, options.packets.rows);
  Block decoded;
  alignas(64) T arrived_scratch[kBlock], weight_scratch[kBlock];
  for (int64_t block = begin; block < end; ++block) {
    const int64_t offset = block * kBlock;
    const int valid = span.Valid(block);
    const Parcel from = cursor.Next(options.packets, span.masks, block);
    if constexpr (kPlanes > 0) {
      Decode<kPlanes>(
          from.packet, Signs(key, block), [&](Floats v, int row, int strip) PADDLE_EXT_LAMBDA {
            decoded.rows[row][strip] = v;
            if (row < kLanes)
              PrefetchPart(weights.exact.data, weight_size, offset, strip * kLanes + row);
          });
      BlockRows(span, block).Clear(from.mask, decoded.Data());
    }
    const Array floats{kPlanes > 0 ? static_cast<void*>(&decoded) : from.packet, DType::kFloat32};
    const T* arrived = Widen(floats, 0, valid, arrived_scratch);
    T* weight = Widen(weights.exact, offset, valid, weight_scratch);
    ForEachRegister<T>(valid, [&](int i, int count) PADDLE_EXT_LAMBDA {
      V w = Load<V>(weight + i, count);
      update(Load<V>(arrived + i, count), rate, w, offset + i, count);
      Store(weight + i, w, count);
    });
    WriteBack(weight, valid, weights.param, offset);
  }
}

template <typename T, typename Tensor, typename Update>
void ApplyBlocks(const Tensor& t, const ApplyOptions<T>& options, int64_t begin, int64_t end,
                 Update update) {
  WithPlanes(options.packets.codec, [&](auto planes) {
    ApplyBlocksWith<T, planes()>(t.span, t.weights, options, begin, end, update);
  });
}

template <typename T>
void MomentumBlocks(const MomentumTensor<T>& t, const MomentumOptions<T>& options, int64_t begin,
                    int64_t end) {
  using V = Register<T>;
  ApplyBlocks<T>(t, options, begin, end,
                 [rule = options.rule, velocity = t.velocity](V grad, T rate, V& weight, int64_t i,
                                                              int count) PADDLE_EXT_LAMBDA {
                   Prefetch(velocity + i, kPrefetchAhead * sizeof(T));
                   V v = Load<V>(velocity + i, count);
                   rule.Apply(grad, rate, weight, v);
                   Store(velocity + i, v, count);
                 });
}

template <typename T>
void DescendBlocks(const DescentTensor& t, const DescentOptions<T>& options, int64_t begin,
                   int64_t end) {
  using V = Register<T>;
  ApplyBlocks<T>(
      t, options, begin, end,
      [decay = options.weight_decay](V direction, T rate, V& weight, int64_t, int)
          PADDLE_EXT_LAMBDA { weight = DecayAndDescend(weight, direction, rate, decay); });
}

}  // namespace
}  // namespace paddle_ext::cpu
