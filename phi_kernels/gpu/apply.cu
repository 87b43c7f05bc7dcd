// The last stage: decodes each block into its gradient, or moves its weights.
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
  ++*t.span.step;
}

PADDLE_EXT_DEVICE Floats ArrivedAt(const Span& span, const Arrival& arrival, int64_t block,
                                   int64_t shard, const SlotCursor& slot) {
  return ReceiveMean(arrival.packets.codec, RotationKey(arrival.seed, *span.step, arrival.leg),
                     span, block, arrival.At(shard, slot, span, block), arrival.SourceStride(),
                     arrival.sources, arrival.is_direction);
}

PADDLE_EXT_DEVICE Floats Arrived(const Span& span, const Arrival& arrival, int64_t block) {
  const SlotCursor slot(span.first_slot + block, arrival.Shards());
  return ArrivedAt(span, arrival, block, slot.shard, slot);
}

PADDLE_EXT_INLINE int64_t Units(const DecodeTensor& t, const DecodeOptions&) {
  return Chunks(t.span.numel);
}

PADDLE_EXT_DEVICE void Process(const DecodeTensor& t, const DecodeOptions& options, int64_t chunk) {
  const int64_t last = Min((chunk + 1) * kChunkBlocks, t.span.Blocks()), shards = options.Shards();
  SlotCursor slot(t.span.first_slot + chunk * kChunkBlocks, options.world_size);
  double squares = 0;
  for (int64_t block = chunk * kChunkBlocks; block < last; ++block, slot.Advance()) {
    const int64_t shard = slot.shard - options.first_shard;
    if (shard < 0 || shard >= shards) continue;
    Floats mean = ArrivedAt(t.span, options, block, shard, slot);
    PADDLE_EXT_FOR_EACH(i, kPerLane) {
      if (t.norm) squares += double{mean[i]} * mean[i];
      mean[i] = FittedTo(t.grad.dtype, mean[i]);
    }
    if (t.grad.data) WindowOf(block, t.span.numel).Store(t.grad, mean);
  }
  squares = WarpSum(squares);
  if (t.norm && Lane() == 0) t.squares[chunk] = squares;
}

PADDLE_EXT_DEVICE void Finish(const DecodeTensor& t, const DecodeOptions&) { EndDecode(t); }

template <typename T>
PADDLE_EXT_DEVICE void Process(const AdamwTensor<T>& t, const AdamwOptions<T>& options,
                               int64_t block) {
  const Window window = WindowOf(block, t.span.numel);
  Values<T> m = window.Load(t.moment1), v = window.Load(t.moment2);
  Values<T> weight = window.Load<T>(t.weights.exact);
  const T rate = *options.learning_rate * options.lr_scale;
  const CorrectedAdam<T> step = options.StepOf(t);
  const Floats grad = Arrived(t.span, options, block);
  PADDLE_EXT_FOR_EACH(i, kPerLane) {
    const T direction = step.template Advance<T>(grad[i], m[i], v[i]);
    weight[i] = DecayAndDescend(weight[i], direction, rate, options.weight_decay);
  }
  window.Store(t.moment1, m);
  window.Store(t.moment2, v);
  window.Store(t.weights, weight);
}

template <typename T>
PADDLE_EXT_DEVICE void Finish(const AdamwTensor<T>& t, const AdamwOptions<T>& options) {
  ++*t.span.step;
  EndAdamw(t, options);
}

template <typename T>
PADDLE_EXT_DEVICE void Process(const MomentumTensor<T>& t, const MomentumOptions<T>& options,
                               int64_t block) {
  const Window window = WindowOf(block, t.span.numel);
  Values<T> velocity = window.Load(t.velocity), weight = window.Load<T>(t.weights.exact);
  const T rate = *options.learning_rate * options.lr_scale;
  const Floats grad = Arrived(t.span, options, block);
  const MomentumRule<T> rule = options.RuleOf(t);
  PADDLE_EXT_FOR_EACH(i, kPerLane) rule.template Apply<T>(grad[i], rate, weight[i], velocity[i]);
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

template void Launch(Gpu, const std::vector<DecodeTensor>&, const DecodeOptions&);
template void Launch(Gpu, const std::vector<AdamwTensor<float>>&, const AdamwOptions<float>&);
template void Launch(Gpu, const std::vector<AdamwTensor<double>>&, const AdamwOptions<double>&);
template void Launch(Gpu, const std::vector<MomentumTensor<float>>&, const MomentumOptions<float>&);
template void Launch(Gpu, const std::vector<MomentumTensor<double>>&,
                     const MomentumOptions<double>&);
template void Launch(Gpu, const std::vector<DescentTensor>&, const DescentOptions<float>&);
template void Launch(Gpu, const std::vector<DescentTensor>&, const DescentOptions<double>&);

}  // namespace paddle_ext
