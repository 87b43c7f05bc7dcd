// The last stage of a compressed optimizer: decodes each block, and moves its weights.
#include "phi_kernels/gpu/multi_tensor.cuh"
#include "phi_kernels/gpu/packet.cuh"

namespace paddle_ext {

using namespace gpu;

template <typename Tensor, typename T>
PADDLE_EXT_INLINE int64_t Units(const Tensor& t, const ApplyOptions<T>&) {
  return t.span.Blocks();
}

template <typename Tensor, typename T>
PADDLE_EXT_DEVICE void Finish(const Tensor& t, const ApplyOptions<T>&) {
  if (Lane() == 0) ++*t.span.step;
}

PADDLE_EXT_DEVICE Floats Arrived(const Span& span, const Arrival& arrival, int64_t block) {
  const SlotCursor slot(span.first_slot + block, arrival.Shards());
  return ArrivedAt(span, arrival, KeyOf(span, arrival), block, UnitsOf(span, block),
                   arrival.At(slot.shard, slot.position));
}

template <typename T>
PADDLE_EXT_DEVICE void Process(const AdamwTensor<T>& t, const AdamwOptions<T>& options,
                               int64_t block) {
  const Window window = WindowOf(block, t.span.numel);
  Values<T> m = window.Load(t.moment1), v = window.Load(t.moment2);
  Values<T> weight = window.Load<T>(t.weights);
  const T rate = *options.learning_rate * options.lr_scale;
  const CorrectedAdam<T> step = options.StepOf(t);
  const Floats grad = Arrived(t.span, options, block);
  const Floats roots = RootsOfRho(t.span, t.corrections, block);
  PADDLE_EXT_FOR_EACH(i, kPerLane) {
    const T direction = step.template Advance<T>(grad[i], roots[i], m[i], v[i]);
    weight[i] = DecayAndDescend(weight[i], direction, rate, options.weight_decay);
  }
  window.Store(t.moment1, m);
  window.Store(t.moment2, v);
  window.Store(t.weights, weight);
}

template <typename T>
PADDLE_EXT_DEVICE void Finish(const AdamwTensor<T>& t, const AdamwOptions<T>& options) {
  if (Lane() != 0) return;
  ++*t.span.step;
  EndAdamw(t, options);
}

template <typename T>
PADDLE_EXT_DEVICE void Process(const MomentumTensor<T>& t, const MomentumOptions<T>& options,
                               int64_t block) {
  const Window window = WindowOf(block, t.span.numel);
  Values<T> velocity = window.Load(t.velocity), weight = window.Load<T>(t.weights);
  const T rate = *options.learning_rate * options.lr_scale;
  const Floats grad = Arrived(t.span, options, block);
  const MomentumRule<T> rule = options.RuleOf(t);
  PADDLE_EXT_FOR_EACH(i, kPerLane) rule.template Apply<T>(grad[i], rate, weight[i], velocity[i]);
  window.Store(t.velocity, velocity);
  window.Store(t.weights, weight);
}

template <>
inline constexpr int gpu::kResident<DescentOptions<float>> = 4;

template <typename T>
PADDLE_EXT_DEVICE void Process(const DescentTensor& t, const DescentOptions<T>& options,
                               int64_t block) {
  const Window window = WindowOf(block, t.span.numel);
  Values<T> weight = window.Load<T>(t.weights);
  const T rate = *options.learning_rate * options.lr_scale;
  const Floats direction = Arrived(t.span, options, block);
  PADDLE_EXT_FOR_EACH(i, kPerLane)
  weight[i] = DecayAndDescend<T>(weight[i], direction[i], rate, options.weight_decay);
  window.Store(t.weights, weight);
}

template void Launch(Gpu, const std::vector<AdamwTensor<float>>&, const AdamwOptions<float>&);
template void Launch(Gpu, const std::vector<AdamwTensor<double>>&, const AdamwOptions<double>&);
template void Launch(Gpu, const std::vector<MomentumTensor<float>>&, const MomentumOptions<float>&);
template void Launch(Gpu, const std::vector<MomentumTensor<double>>&,
                     const MomentumOptions<double>&);
template void Launch(Gpu, const std::vector<DescentTensor>&, const DescentOptions<float>&);
template void Launch(Gpu, const std::vector<DescentTensor>&, const DescentOptions<double>&);

}  // namespace paddle_ext
