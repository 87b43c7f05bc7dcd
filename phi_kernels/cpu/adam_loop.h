#pragma once

#include "phi_kernels/cpu/convert.h"
#include "phi_kernels/cpu/loops.h"
#include "phi_kernels/funcs/adam.h"

namespace paddle_ext::cpu {
namespace {

template <typename T, bool kAmsgrad>
void AdamChunksWith(const AdamTensor<T> t, const AdamStep<T> step, int64_t begin, int64_t end) {
  using V = Register<T>;
  constexpr int64_t kBytesAhead = 1024;
  alignas(64) T scratch[5][kAdamChunk];
  for (int64_t chunk = begin; chunk < end; ++chunk) {
    const int64_t offset = chunk * kAdamChunk;
    const int size = static_cast<int>(Min(t.numel - offset, kAdamChunk));
    const T* grad = Widen(t.grad, offset, size, scratch[0]);
    T* weight = Widen(t.weights, offset, size, scratch[1]);
    T* first = Widen(t.moment1, offset, size, scratch[2]);
    T* second = Widen(t.moment2, offset, size, scratch[3]);
    T* largest = kAmsgrad ? Widen(t.moment2_max, offset, size, scratch[4]) : second;
    ForEachRegister<T>(size, [&](int i, int count) PADDLE_EXT_LAMBDA {
      Prefetch(grad + i, kBytesAhead), Prefetch(weight + i, kBytesAhead);
      Prefetch(first + i, kBytesAhead), Prefetch(second + i, kBytesAhead);
      V w = Load<V>(weight + i, count), m = Load<V>(first + i, count);
      V v = Load<V>(second + i, count), largest_v = Load<V>(largest + i, count);
      step.template Apply<kAmsgrad>(Load<V>(grad + i, count), w, m, v, largest_v);
      Store(weight + i, w, count);
      Store(first + i, m, count);
      Store(second + i, v, count);
      if (kAmsgrad) Store(largest + i, largest_v, count);
    });
    WriteBack(weight, size, t.weights.param, offset);
    WriteBack(first, size, t.moment1, offset);
    WriteBack(second, size, t.moment2, offset);
    if (kAmsgrad) WriteBack(largest, size, t.moment2_max, offset);
  }
}

template <typename T>
PADDLE_EXT_LOOP void AdamChunks(const AdamTensor<T>& t, const AdamOptions<T>& options,
                                int64_t begin, int64_t end) {
  (t.moment2_max.data ? AdamChunksWith<T, true> : AdamChunksWith<T, false>)(t, {t, options}, begin,
                                                                            end);
}

}  // namespace
}  // namespace paddle_ext::cpu
