#pragma once

#include "phi_kernels/cpu/convert.h"
#include "phi_kernels/cpu/loops.h"
#include "phi_kernels/funcs/asgd.h"

namespace paddle_ext::cpu {
namespace {

// One chunk of a tensor's history, in whatever type it is stored.
template <typename T>
class HistoryChunk {
 public:
  HistoryChunk(const AsgdTensor<T>& t, int64_t offset, int size)
      : t_(t), offset_(offset), size_(size) {}

  void Read(int64_t slot, T* to) const {
    WidenInto(t_.y, Offset(slot), size_, to);
    if (!t_.y_scale) return;
    ForEachScale(slot, [&](float scale, int start, int size)
                           PADDLE_EXT_LAMBDA { Multiply(to + start, size, scale); });
  }

  // Leaves `values` as they were stored, which is what d must sum.
  void Write(int64_t slot, T* values) const {
    if (t_.y_scale) {
      ForEachScale(slot, [&](float& scale, int start, int size) PADDLE_EXT_LAMBDA {
        scale = Int8Scale(Largest(values + start, size));
        Multiply(values + start, size, scale == 0 ? 0 : 1 / static_cast<T>(scale));
      });
    }
    NarrowInto(values, size_, t_.y, Offset(slot));
    if (t_.y.dtype != kDTypeOf<T>) Read(slot, values);
  }

  void Sum(T* sum, T* scratch) const {
    using V = Register<T>;
    const int element = SizeOf(t_.y.dtype);
    Read(0, sum);
    for (int64_t slot = 1; slot < t_.batch_num; ++slot) {
      const T* y = scratch;
      if (t_.y.dtype == kDTypeOf<T>) {
        y = As<T>(t_.y, Offset(slot));
      } else {
        Read(slot, scratch);
      }
      ForEachRegister<T>(size_, [&](int i, int count) PADDLE_EXT_LAMBDA {
        // The hardware can't guess the jump to the next slot.
        Prefetch(t_.y.data, (Offset(slot + 1) + i) * element);
        Store(sum + i, Load<V>(sum + i, count) + Load<V>(y + i, count), count);
      });
    }
  }

 private:
  int64_t Offset(int64_t slot) const { return slot * t_.numel + offset_; }

  template <typename Body>
  PADDLE_EXT_INLINE void ForEachScale(int64_t slot, Body body) const {
    float* scale = t_.y_scale + slot * CeilDiv(t_.numel, kInt8Block) + offset_ / kInt8Block;
    for (int start = 0; start < size_; start += kInt8Block) {
      body(*scale++, start, Min<int>(size_ - start, kInt8Block));
    }
  }

  static void Multiply(T* values, int size, T factor) {
    ForEachRegister<T>(size, [&](int i, int count) PADDLE_EXT_LAMBDA {
      Store(values + i, Load<Register<T>>(values + i, count) * factor, count);
    });
  }

  static float Largest(const T* values, int size) {
    Ints largest{};
    ForEachVector<kLanes>(size, [&](int i, int count) PADDLE_EXT_LAMBDA {
      const Floats v = __builtin_convertvector(Load<Vector<T>>(values + i, count), Floats);
      largest = LargerMagnitude(largest, v);
    });
    return LargestLane(largest);
  }

  const AsgdTensor<T>& t_;
  int64_t offset_;
  int size_;
};

constexpr int64_t kBytesAhead = 1024;

// The usual case, in one pass: the history is stored as T, and d is only adjusted.
template <typename T>
PADDLE_EXT_INLINE void StepInOnePass(const AsgdStep<T> step, int size, const T* grad, T* weight,
                                     T* d, T* y) {
  using V = Register<T>;
  ForEachRegister<T>(size, [&](int i, int count) PADDLE_EXT_LAMBDA {
    Prefetch(grad + i, kBytesAhead), Prefetch(weight + i, kBytesAhead);
    Prefetch(d + i, kBytesAhead), Prefetch(y + i, kBytesAhead);
    const V w = Load<V>(weight + i, count);
    const V g = Decayed(Load<V>(grad + i, count), w, step.weight_decay);
    const V sum = ReplaceInSum(Load<V>(d + i, count), Load<V>(y + i, count), g);
    Store(y + i, g, count);
    Store(d + i, sum, count);
    Store(weight + i, AsgdDescend(w, sum, step), count);
  });
}

template <typename T>
void StepInStages(const AsgdStep<T> step, int size, const T* grad, T* weight, T* d,
                  const HistoryChunk<T>& history, bool refresh) {
  using V = Register<T>;
  alignas(64) T entering[kAsgdChunk], leaving[kAsgdChunk];
  ForEachRegister<T>(size, [&](int i, int count) PADDLE_EXT_LAMBDA {
    const V w = Load<V>(weight + i, count);
    Store(entering + i, Decayed(Load<V>(grad + i, count), w, step.weight_decay), count);
  });
  if (!refresh) history.Read(step.slot, leaving);
  history.Write(step.slot, entering);
  if (refresh) history.Sum(d, leaving);
  ForEachRegister<T>(size, [&](int i, int count) PADDLE_EXT_LAMBDA {
    V sum = Load<V>(d + i, count);
    if (!refresh)
      sum = ReplaceInSum(sum, Load<V>(leaving + i, count), Load<V>(entering + i, count));
    Store(d + i, sum, count);
    Store(weight + i, AsgdDescend(Load<V>(weight + i, count), sum, step), count);
  });
}

template <typename T>
PADDLE_EXT_LOOP void AsgdChunks(const AsgdTensor<T>& t, const AsgdStep<T>& step, int64_t begin,
                                int64_t end) {
  alignas(64) T grad_scratch[kAsgdChunk], weight_scratch[kAsgdChunk];
  for (int64_t chunk = begin; chunk < end; ++chunk) {
    const int64_t offset = chunk * kAsgdChunk;
    const int size = static_cast<int>(Min(t.numel - offset, kAsgdChunk));
    const T* grad = Widen(t.grad, offset, size, grad_scratch);
    T* weight = Widen(t.weights, offset, size, weight_scratch);
    const bool refresh = step.Refreshes(chunk, t.batch_num);
    if (t.y.dtype == kDTypeOf<T> && !refresh) {
      StepInOnePass(step, size, grad, weight, t.d + offset,
                    As<T>(t.y, step.slot * t.numel + offset));
    } else {
      StepInStages(step, size, grad, weight, t.d + offset, {t, offset, size}, refresh);
    }
    WriteBack(weight, size, t.weights.param, offset);
  }
}

}  // namespace
}  // namespace paddle_ext::cpu
