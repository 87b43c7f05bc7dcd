// The stage after the all-gather: decodes each block, and moves its weights.
#include "phi_kernels/gpu/multi_tensor.cuh"
#include "phi_kernels/gpu/parcel.cuh"

namespace paddle_ext {

using namespace gpu;

template <typename Tensor, typename T>
PADDLE_EXT_INLINE int64_t Units(const Tensor& t, const ApplyOptions<T>&) {
  return t.span.Blocks();
}

template <typename Tensor, typename T>
PADDLE_EXT_DEVICE void Finish(const Tensor& t, const ApplyOptions<T>&) {
  ++*t.span.step;
}

template <typename T>
PADDLE_EXT_DEVICE Floats Arrived(const Span& span, const ApplyOptions<T>& options, int64_t block) {
  return Receive(options.packets.codec, RotationKey(options.seed, *span.step, options.leg), span,
                 block, ParcelOf(options.packets, span, block));
}

template <typename T>
PADDLE_EXT_DEVICE void Process(const MomentumTensor<T>& t, const MomentumOptions<T>& options,
                               int64_t block) {
  const Window window = WindowOf(block, t.span.numel);
  Values<T> velocity = window.Load(t.velocity), weight = window.Load<T>(t.weights.exact);
  const T rate = *options.learning_rate * options.lr_scale;
  const Floats grad = Arrived(t.span, options, block);
  PADDLE_EXT_FOR_EACH(i, kPerLane)
  options.rule.template Apply<T>(grad[i], rate, weight[i], velocity[i]);
  window.Store(t.velocity, velocity);
  window.Store(t.weights, weight);
}

template <typename T>
PADDLE_EXT_DEVICE void Process(const DescentTensor& t, const DescentOptions<T>& options,
                               int64_t block) {
  const Window window = WindowOf(block, t.span.numel);
  Values<T> weight = window.Load<T>(t.weights.exact);
  const T rate = *options.learning_rate * options.lr_scale;
  const Floats direction = Arrived(t.span, options, block);
  PADDLE_EXT_FOR_EACH(i, kPerLane)
  weight[i] = DecayAndDescend<T>(weight[i], direction[i], rate, options.weight_decay);
  window.Store(t.weights, weight);
}

template void Launch(Gpu, const std::vector<MomentumTensor<float>>&, const MomentumOptions<float>&);
template void Launch(Gpu, const std::vector<MomentumTensor<double>>&,
                     const MomentumOptions<double>&);
template void Launch(Gpu, const std::vector<DescentTensor>&, const DescentOptions<float>&);
template void Launch(Gpu, const std::vector<DescentTensor>&, const DescentOptions<double>&);

}  // namespace paddle_ext
