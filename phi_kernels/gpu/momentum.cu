#include "phi_kernels/gpu/multi_tensor.cuh"

namespace paddle_ext {

using namespace gpu;

template <typename T>
PADDLE_EXT_INLINE int64_t Units(const PlainMomentumTensor<T>& t, const PlainMomentumOptions<T>&) {
  return CeilDiv(t.numel, kBlock);
}

template <typename T>
PADDLE_EXT_DEVICE void Process(const PlainMomentumTensor<T>& t,
                               const PlainMomentumOptions<T>& options, int64_t block) {
  const Window window = WindowOf(block, t.numel);
  Values<T> velocity = window.Load(t.velocity), weight = window.Load<T>(t.weights);
  const Values<T> grad = window.Load<T>(t.grad);
  const T rate = *options.learning_rate * options.lr_scale;
  const MomentumRule<T> rule = options.rule;
  PADDLE_EXT_FOR_EACH(i, kPerLane) rule.template Apply<T>(grad[i], rate, weight[i], velocity[i]);
  window.Store(t.velocity, velocity);
  window.Store(t.weights, weight);
}

template void Launch(Gpu, const std::vector<PlainMomentumTensor<float>>&,
                     const PlainMomentumOptions<float>&);
template void Launch(Gpu, const std::vector<PlainMomentumTensor<double>>&,
                     const PlainMomentumOptions<double>&);

}  // namespace paddle_ext
