#include "phi_kernels/gpu/multi_tensor.cuh"

namespace paddle_ext {

using namespace gpu;

template <typename T>
PADDLE_EXT_INLINE int64_t Units(const AdamTensor<T>& t, const AdamOptions<T>&) {
  return CeilDiv(t.numel, kBlock);
}

template <typename T>
PADDLE_EXT_DEVICE void Process(const AdamTensor<T>& t, const AdamOptions<T>& options,
                               int64_t block) {
  const Window window = WindowOf(block, t.numel);
  Values<T> m = window.Load<T>(t.moment1), v = window.Load<T>(t.moment2);
  // What may need converting comes last, so that all loads are in flight before the first wait.
  Values<T> weight = window.Load<T>(t.weights);
  const Values<T> grad = window.Load<T>(t.grad);
  const AdamStep<T> step(t, options);
  if (t.moment2_max.data) {
    Values<T> largest = window.Load<T>(t.moment2_max);
    PADDLE_EXT_FOR_EACH(i, kPerLane)
    step.template Apply<true>(grad[i], weight[i], m[i], v[i], largest[i]);
    window.Store(t.moment2_max, largest);
  } else {
    T unused = 0;
    PADDLE_EXT_FOR_EACH(i, kPerLane)
    step.template Apply<false>(grad[i], weight[i], m[i], v[i], unused);
  }
  window.Store(t.moment1, m);
  window.Store(t.moment2, v);
  window.Store(t.weights, weight);
}

template <typename T>
PADDLE_EXT_DEVICE void Finish(const AdamTensor<T>& t, const AdamOptions<T>& options) {
  if (Lane() == 0) EndAdamStep(t, options);
}

template void Launch(Gpu, const std::vector<AdamTensor<float>>&, const AdamOptions<float>&);
template void Launch(Gpu, const std::vector<AdamTensor<double>>&, const AdamOptions<double>&);

}  // namespace paddle_ext
