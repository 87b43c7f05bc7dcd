#include <cstdio>

#include "phi_kernels/gpu/multi_tensor.cuh"

namespace paddle_ext {

using namespace gpu;

static_assert(kInt8Block == kBlock && kAsgdChunk % kBlock == 0);

namespace {

// One block of a tensor's history, in whatever type it is stored.
template <typename T>
struct HistoryBlock {
  const AsgdTensor<T>& t;
  Window window;

  PADDLE_EXT_DEVICE Values<T> Read(int64_t slot) const {
    return Scaled(In(slot).template Load<T>(t.y), t.y_scale ? *Scale(slot) : 1);
  }

  // Returns the values as they were stored, which is what d must sum.
  PADDLE_EXT_DEVICE Values<T> Write(int64_t slot, Values<T> values) const {
    float scale = 1;
    if (t.y_scale) {
      scale = Int8Scale(LargestMagnitude(values));
      // The other lanes may still be reading the old scale.
      __syncwarp();
      if (Lane() == 0) *Scale(slot) = scale;
      values = Scaled(values, scale == 0 ? 0 : 1 / static_cast<T>(scale));
    }
    In(slot).Store(t.y, values);
    return t.y.dtype == kDTypeOf<T> ? values : Scaled(In(slot).template Load<T>(t.y), scale);
  }

  PADDLE_EXT_DEVICE Window In(int64_t slot) const {
    return {slot * t.numel + window.offset, window.valid};
  }

  PADDLE_EXT_DEVICE float* Scale(int64_t slot) const {
    return t.y_scale + slot * CeilDiv(t.numel, kBlock) + window.offset / kBlock;
  }

  PADDLE_EXT_DEVICE Values<T> Scaled(Values<T> values, T factor) const {
    if (t.y_scale) PADDLE_EXT_FOR_EACH(i, kPerLane) values[i] *= factor;
    return values;
  }
};

// On a GPU, a fed index can't be checked before the launch without waiting for it.
template <typename T>
PADDLE_EXT_DEVICE bool IsInRange(const AsgdTensor<T>& t, const AsgdStep<T>& step) {
  return step.slot >= 0 && step.slot < t.batch_num;
}

}  // namespace

template <typename T>
PADDLE_EXT_INLINE int64_t Units(const AsgdTensor<T>& t, const AsgdOptions<T>&) {
  return CeilDiv(t.numel, kBlock);
}

template <typename T>
PADDLE_EXT_DEVICE void Process(const AsgdTensor<T>& t, const AsgdOptions<T>& options,
                               int64_t block) {
  const Window window = WindowOf(block, t.numel);
  Values<T> sum = window.Load(t.d), weight = window.Load<T>(t.weights);
  Values<T> entering = window.Load<T>(t.grad);
  const AsgdStep<T> step = PlanAsgdStep(t, options);
  if (!IsInRange(t, step)) return;
  const HistoryBlock<T> history{t, window};
  const Values<T> leaving = history.Read(step.slot);
  PADDLE_EXT_FOR_EACH(i, kPerLane) entering[i] = Decayed(entering[i], weight[i], step.weight_decay);
  entering = history.Write(step.slot, entering);
  if (step.Refreshes(block / (kAsgdChunk / kBlock), t.batch_num)) {
    sum = {};
    for (int64_t slot = 0; slot < t.batch_num; ++slot) {
      const Values<T> y = slot == step.slot ? entering : history.Read(slot);
      PADDLE_EXT_FOR_EACH(i, kPerLane) sum[i] += y[i];
    }
  } else {
    PADDLE_EXT_FOR_EACH(i, kPerLane) sum[i] = ReplaceInSum(sum[i], leaving[i], entering[i]);
  }
  PADDLE_EXT_FOR_EACH(i, kPerLane) weight[i] = AsgdDescend(weight[i], sum[i], step);
  window.Store(t.d, sum);
  window.Store(t.weights, weight);
}

template <typename T>
PADDLE_EXT_DEVICE void Finish(const AsgdTensor<T>& t, const AsgdOptions<T>& options) {
  if (Lane() != 0) return;
  const AsgdStep<T> step = PlanAsgdStep(t, options);
  if (IsInRange(t, step)) return EndAsgdStep(t, step.slot);
  if (blockIdx.x == 0) {
    printf("paddle_ext: ASGD skipped a step: the batch index must be in [0, %lld), but is %lld.\n",
           static_cast<long long>(t.batch_num), static_cast<long long>(step.slot));
  }
}

template void Launch(Gpu, const std::vector<AsgdTensor<float>>&, const AsgdOptions<float>&);
template void Launch(Gpu, const std::vector<AsgdTensor<double>>&, const AsgdOptions<double>&);

}  // namespace paddle_ext
