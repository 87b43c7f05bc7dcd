#pragma once

#include "phi_kernels/cpu/convert.h"
#include "phi_kernels/cpu/loops.h"
#include "phi_kernels/funcs/momentum.h"

namespace paddle_ext::cpu {
namespace {

template <typename T>
PADDLE_EXT_LOOP void MomentumChunks(const PlainMomentumTensor<T>& t,
                                    const PlainMomentumOptions<T>& options, int64_t begin,
                                    int64_t end) {
  using V = Register<T>;
  constexpr int64_t kBytesAhead = 2048;
  const MomentumRule<T> rule = options.rule;
  const T rate = *options.learning_rate * options.lr_scale;
  alignas(64) T scratch[2][kAdamChunk];
  for (int64_t offset = begin * kAdamChunk; offset < end * kAdamChunk; offset += kAdamChunk) {
    const int size = static_cast<int>(Min(t.numel - offset, kAdamChunk));
    const T* grad = Widen(t.grad, offset, size, scratch[0]);
    T *weight = Widen(t.weights, offset, size, scratch[1]), *velocity = t.velocity + offset;
    ForEachRegister<T>(size, [&](int i, int count) PADDLE_EXT_LAMBDA {
      Prefetch(grad + i, kBytesAhead), Prefetch(weight + i, kBytesAhead);
      Prefetch(velocity + i, kBytesAhead);
      V w = Load<V>(weight + i, count), v = Load<V>(velocity + i, count);
      rule.Apply(Load<V>(grad + i, count), rate, w, v);
      Store(weight + i, w, count);
      Store(velocity + i, v, count);
    });
    WriteBack(weight, size, t.weights.param, offset);
  }
}

}  // namespace
}  // namespace paddle_ext::cpu
