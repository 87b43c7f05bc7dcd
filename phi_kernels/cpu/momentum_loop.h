#pragma once

#include "phi_kernels/cpu/exchange_loop.h"
#include "phi_kernels/funcs/momentum.h"

namespace paddle_ext::cpu {
namespace {

template <typename T, int kPlanes>
void MomentumBlocksWith(const MomentumTensor<T> t, const MomentumOptions<T> options, int64_t begin,
                        int64_t end) {
  using V = Register<T>;
  const uint32_t key = RotationKey(options.seed, *t.span.step, options.leg);
  const T rate = *options.learning_rate * options.lr_scale;
  const int weight_size = SizeOf(t.weights.exact.dtype);
  SlotCursor cursor(t.span.first_slot + begin, options.packets.rows);
  Block decoded;
  alignas(64) T grad_scratch[kBlock], weight_scratch[kBlock];
  for (int64_t block = begin; block < end; ++block) {
    const int64_t offset = block * kBlock;
    const int valid = t.span.Valid(block);
    uint8_t* packet = cursor.Next(options.packets);
    if constexpr (kPlanes > 0) {
      Decode<kPlanes>(
          packet, Signs(key, block), [&](Floats v, int row, int strip) PADDLE_EXT_LAMBDA {
            decoded.rows[row][strip] = v;
            if (row < kLanes)
              PrefetchPart(t.weights.exact.data, weight_size, offset, strip * kLanes + row);
          });
    }
    const Array gradient{kPlanes > 0 ? static_cast<void*>(&decoded) : packet, DType::kFloat32};
    const T* grad = Widen(gradient, 0, valid, grad_scratch);
    T* weight = Widen(t.weights.exact, offset, valid, weight_scratch);
    T* velocity = t.velocity + offset;
    ForEachRegister<T>(valid, [&](int i, int count) PADDLE_EXT_LAMBDA {
      Prefetch(velocity + i, kPrefetchAhead * sizeof(T));
      V w = Load<V>(weight + i, count), v = Load<V>(velocity + i, count);
      options.rule.Apply(Load<V>(grad + i, count), rate, w, v);
      Store(weight + i, w, count);
      Store(velocity + i, v, count);
    });
    WriteBack(weight, valid, t.weights, offset);
  }
}

template <typename T>
void MomentumBlocks(const MomentumTensor<T>& t, const MomentumOptions<T>& options, int64_t begin,
                    int64_t end) {
  WithPlanes(options.packets.codec,
             [&](auto planes) { MomentumBlocksWith<T, planes()>(t, options, begin, end); });
}

}  // namespace
}  // namespace paddle_ext::cpu
