// Rescales a decoded gradient, and takes the codec's noise off another optimizer's moment2.
#pragma once

#include "phi_kernels/cpu/convert.h"
#include "phi_kernels/cpu/loops.h"
#include "phi_kernels/funcs/compressed_adam.h"

namespace paddle_ext::cpu {
namespace {

template <typename T>
void RescaleChunksAs(const RescaleTensor t, int64_t begin, int64_t end) {
  using V = Register<T>;
  const T factor = *t.factor;
  alignas(64) T scratch[2][kAdamChunk];
  for (int64_t offset = begin * kAdamChunk; offset < end * kAdamChunk; offset += kAdamChunk) {
    const int size = static_cast<int>(Min(t.numel - offset, kAdamChunk));
    T* x = Widen(t.x, offset, size, scratch[0]);
    if (factor != 1) {
      ForEachRegister<T>(size, [&](int i, int count) PADDLE_EXT_LAMBDA {
        Store(x + i, Load<V>(x + i, count) * factor, count);
      });
      WriteBack(x, size, t.x, offset);
      // The optimizer will square the value as it is stored.
      x = Widen(t.x, offset, size, scratch[0]);
    }
    if (!t.moment2.data) continue;
    T* second = Widen(t.moment2, offset, size, scratch[1]);
    const int64_t columns = t.columns ? t.columns : t.numel;
    for (int64_t row = offset / columns, at = 0; at < size; ++row) {
      const int length = Min<int64_t>((row + 1) * columns - offset, size) - at;
      if (const T excess = t.excess[row]; excess != 0) {
        ForEachRegister<T>(length, [&](int i, int count) PADDLE_EXT_LAMBDA {
          const V value = Load<V>(x + at + i, count), v = Load<V>(second + at + i, count);
          Store(second + at + i, WithoutExcess(v, value, excess), count);
        });
      }
      at += length;
    }
    WriteBack(second, size, t.moment2, offset);
  }
}

PADDLE_EXT_LOOP void RescaleChunks(const RescaleTensor& t, const RescaleOptions&, int64_t begin,
                                   int64_t end) {
  (t.x.dtype == DType::kFloat64 ? RescaleChunksAs<double> : RescaleChunksAs<float>)(t, begin, end);
}

}  // namespace
}  // namespace paddle_ext::cpu
