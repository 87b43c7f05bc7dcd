#include "phi_kernels/gpu/multi_tensor.cuh"
#include "phi_kernels/gpu/packet.cuh"

namespace paddle_ext {

using namespace gpu;

PADDLE_EXT_INLINE int64_t Units(const RescaleTensor& t, const RescaleOptions&) {
  return CeilDiv(t.numel, kBlock);
}

template <typename T>
PADDLE_EXT_DEVICE void RescaleAs(const RescaleTensor& t, const RescaleOptions& options,
                                 Window window) {
  const T factor = *t.factor;
  if (factor == 1 && !t.Corrects()) return;
  Values<T> x = window.Load<T>(t.x);
  if (factor != 1) {
    PADDLE_EXT_FOR_EACH(i, kPerLane) x[i] *= factor;
    window.Store(t.x, x);
    // The optimizer will square the value as it is stored.
    if (t.x.dtype != kDTypeOf<T>) x = window.Load<T>(t.x);
  }
  if (!t.Corrects()) return;
  Values<T> v = window.Load<T>(t.moment2);
  const Floats weight = t.param.data ? window.Load<float>(t.param) : Floats{};
  Floats roots;
  PADDLE_EXT_FOR_EACH(i, kPerLane) roots[i] = *t.root;
  if (t.columns) roots = TokenValues(Vocabulary(t.numel, t.columns), t.root, window);
  const T gain = options.gain, decay = options.weight_decay;
  PADDLE_EXT_FOR_EACH(i, kPerLane) {
    v[i] = WithoutNoise<T>(v[i], x[i], decay * weight[i], roots[i], gain);
  }
  window.Store(t.moment2, v);
}

PADDLE_EXT_DEVICE void Process(const RescaleTensor& t, const RescaleOptions& options,
                               int64_t block) {
  const Window window = WindowOf(block, t.numel);
  t.x.dtype == DType::kFloat64 ? RescaleAs<double>(t, options, window)
                               : RescaleAs<float>(t, options, window);
}

PADDLE_EXT_INLINE int64_t Units(const DifferenceTensor& t, const DifferenceOptions&) {
  return CeilDiv(t.numel, kBlock);
}

template <typename T>
PADDLE_EXT_DEVICE void DifferenceAs(const DifferenceTensor& t, Window window) {
  Values<T> x = window.Load<T>(t.x);
  const Values<T> y = window.Load<T>(t.y);
  PADDLE_EXT_FOR_EACH(i, kPerLane) x[i] -= y[i];
  window.Store(t.out, x);
}

PADDLE_EXT_DEVICE void Process(const DifferenceTensor& t, const DifferenceOptions&, int64_t block) {
  const Window window = WindowOf(block, t.numel);
  t.x.dtype == DType::kFloat64 ? DifferenceAs<double>(t, window) : DifferenceAs<float>(t, window);
}

template void Launch(Gpu, const std::vector<RescaleTensor>&, const RescaleOptions&);
template void Launch(Gpu, const std::vector<DifferenceTensor>&, const DifferenceOptions&);

}  // namespace paddle_ext
