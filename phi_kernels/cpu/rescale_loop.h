// Passes around another optimizer's update: they rescale a decoded gradient, take the codec's noise
// off moment2, and find how far the weights have moved.
#pragma once

#include "phi_kernels/cpu/convert.h"
#include "phi_kernels/cpu/loops.h"
#include "phi_kernels/cpu/vocabulary.h"

namespace paddle_ext::cpu {
namespace {

template <typename T>
void RescaleChunksAs(const RescaleTensor t, const RescaleOptions options, int64_t begin,
                     int64_t end) {
  using V = Register<T>;
  const T factor = *t.factor, gain = options.gain, decay = options.weight_decay;
  alignas(64) T scratch[3][kAdamChunk], roots[kAdamChunk];
  const bool corrects = t.Corrects();
  if (factor == 1 && !corrects) return;
  for (int i = 0; corrects && i < Min(t.numel, kAdamChunk); ++i) roots[i] = *t.root;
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
    if (!corrects) continue;
    T* second = Widen(t.moment2, offset, size, scratch[1]);
    const T* weight = t.param.data ? Widen(t.param, offset, size, scratch[2]) : nullptr;
    if (t.columns) SpreadTokens(Vocabulary(t.numel, t.columns), t.root, offset, size, roots);
    ForEachRegister<T>(size, [&](int i, int count) PADDLE_EXT_LAMBDA {
      const V term = weight ? decay * Load<V>(weight + i, count) : V{};
      const V value = Load<V>(x + i, count), v = Load<V>(second + i, count);
      Store(second + i, WithoutNoise(v, value, term, Load<V>(roots + i, count), gain), count);
    });
    WriteBack(second, size, t.moment2, offset);
  }
}

PADDLE_EXT_LOOP void RescaleChunks(const RescaleTensor& t, const RescaleOptions& options,
                                   int64_t begin, int64_t end) {
  const bool is_double = t.x.dtype == DType::kFloat64;
  (is_double ? RescaleChunksAs<double> : RescaleChunksAs<float>)(t, options, begin, end);
}

template <typename T>
void DifferenceChunksAs(const DifferenceTensor t, int64_t begin, int64_t end) {
  using V = Register<T>;
  alignas(64) T scratch[2][kAdamChunk];
  for (int64_t offset = begin * kAdamChunk; offset < end * kAdamChunk; offset += kAdamChunk) {
    const int size = static_cast<int>(Min(t.numel - offset, kAdamChunk));
    const T *x = Widen(t.x, offset, size, scratch[0]), *y = Widen(t.y, offset, size, scratch[1]);
    ForEachRegister<T>(size, [&](int i, int count) PADDLE_EXT_LAMBDA {
      Store(scratch[0] + i, Load<V>(x + i, count) - Load<V>(y + i, count));
    });
    NarrowInto(scratch[0], size, t.out, offset);
  }
}

PADDLE_EXT_LOOP void DifferenceChunks(const DifferenceTensor& t, const DifferenceOptions&,
                                      int64_t begin, int64_t end) {
  const bool is_double = t.x.dtype == DType::kFloat64;
  (is_double ? DifferenceChunksAs<double> : DifferenceChunksAs<float>)(t, begin, end);
}

}  // namespace
}  // namespace paddle_ext::cpu
