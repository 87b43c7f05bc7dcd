#include "phi_kernels/gpu/multi_tensor.cuh"
#include "phi_kernels/gpu/packet.cuh"

namespace paddle_ext {

using namespace gpu;

PADDLE_EXT_INLINE int64_t Units(const RescaleTensor& t, const RescaleOptions&) {
  return CeilDiv(t.numel, kBlock);
}

template <typename T>
PADDLE_EXT_DEVICE void RescaleAs(const RescaleTensor& t, Window window) {
  const T factor = *t.factor;
  if (factor == 1 && !t.moment2.data) return;
  Values<T> x = window.Load<T>(t.x);
  if (factor != 1) {
    PADDLE_EXT_FOR_EACH(i, kPerLane) x[i] *= factor;
    window.Store(t.x, x);
    // The optimizer will square the value as it is stored.
    if (t.x.dtype != kDTypeOf<T>) x = window.Load<T>(t.x);
  }
  if (!t.moment2.data || (!t.columns && *t.excess == 0)) return;
  Values<T> v = window.Load<T>(t.moment2);
  if (!t.columns) {
    const T excess = *t.excess;
    PADDLE_EXT_FOR_EACH(i, kPerLane) v[i] = WithoutExcess(v[i], x[i], excess);
  } else {
    const Floats excess = TokenValues(Vocabulary(t.numel, t.columns), t.excess, window);
    PADDLE_EXT_FOR_EACH(i, kPerLane) v[i] = WithoutExcess<T>(v[i], x[i], excess[i]);
  }
  window.Store(t.moment2, v);
}

PADDLE_EXT_DEVICE void Process(const RescaleTensor& t, const RescaleOptions&, int64_t block) {
  const Window window = WindowOf(block, t.numel);
  t.x.dtype == DType::kFloat64 ? RescaleAs<double>(t, window) : RescaleAs<float>(t, window);
}

PADDLE_EXT_INLINE int64_t Units(const DifferenceTensor& t, const DifferenceOptions&) {
  return CeilDiv(t.numel, kBlock);
}

PADDLE_EXT_DEVICE void Process(const DifferenceTensor& t, const DifferenceOptions&, int64_t block) {
  const Window window = WindowOf(block, t.numel);
  Floats x = window.Load<float>(t.x);
  const Floats y = window.Load<float>(t.y);
  PADDLE_EXT_FOR_EACH(i, kPerLane) x[i] -= y[i];
  window.Store(t.out, x);
}

template void Launch(Gpu, const std::vector<RescaleTensor>&, const RescaleOptions&);
template void Launch(Gpu, const std::vector<DifferenceTensor>&, const DifferenceOptions&);

}  // namespace paddle_ext
