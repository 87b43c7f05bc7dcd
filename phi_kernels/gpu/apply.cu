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
  if (Lane() == 0) ++*t.span.step;
}

PADDLE_EXT_DEVICE Floats Arrived(const Span& span, const Arrival& arrival, int64_t block) {
  const SlotCursor slot(span.first_slot + block, arrival.Shards());
  return ArrivedAt(span, arrival, KeyOf(span, arrival), block, UnitsOf(span, block),
                   arrival.At(slot.shard, slot.position));
}

template <>
inline constexpr int gpu::kResident<DecodeOptions> = 4;

// A thread block takes a chunk. Decoding moves so few bytes that a warp needs several blocks to pay
// for finding its place.
constexpr int kDecodedBlocks = kChunkBlocks / kWarps;

PADDLE_EXT_INLINE int64_t Units(const DecodeTensor& t, const DecodeOptions&) {
  return Chunks(t.span.numel) * kWarps;
}

PADDLE_EXT_DEVICE void Process(const DecodeTensor& t, const DecodeOptions& options, int64_t unit) {
  const int64_t first = unit * kDecodedBlocks, shards = options.Shards();
  const int64_t last = Min(first + kDecodedBlocks, t.span.Blocks());
  const uint32_t key = KeyOf(t.span, options);
  SlotCursor slot(t.span.first_slot + first, options.world_size);
  UnitCursor units(t.span, first);
  double squares = 0;
#pragma unroll 1
  for (int64_t block = first; block < last; ++block, slot.Advance(), units.Advance()) {
    const int64_t shard = slot.shard - options.first_shard;
    if (shard < 0 || shard >= shards) continue;
    const Window window = WindowOf(block, t.span.numel);
    Floats mean = ArrivedAt(t.span, options, key, block, units.Load(window.valid),
                            options.At(shard, slot.position));
    if (options.keep != 0) {
      const Floats old = window.Load<float>(t.grad);
      PADDLE_EXT_FOR_EACH(i, kPerLane) mean[i] += options.keep * old[i];
    }
    if (t.norm)
      PADDLE_EXT_FOR_EACH(i, kPerLane) squares = fma(double{mean[i]}, double{mean[i]}, squares);
    if (t.grad.dtype == DType::kFloat16) {
      PADDLE_EXT_FOR_EACH(i, kPerLane) mean[i] = FittedTo(DType::kFloat16, mean[i]);
    }
    if (t.grad.data) window.Store(t.grad, mean);
  }
  if (!t.norm) return;
  squares = SumOverThreads(squares, kWarp);
  if (unit % kWarps != 0) return;
  squares = WarpSum(squares);
  if (Lane() == 0) t.squares[unit / kWarps] = squares;
}

PADDLE_EXT_DEVICE void Finish(const DecodeTensor& t, const DecodeOptions&) {
  const int64_t chunks = t.norm ? Chunks(t.span.numel) : 0;
  const double total = WarpSum(StridedSum(t.squares, Lane(), kWarp, chunks));
  if (Lane() == 0) EndDecode(t, total);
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

void LaunchDecode(Gpu gpu, const std::vector<DecodeTensor>& tensors, const DecodeOptions& options) {
  // First, since decoding into the gradients counts the step, and so changes the rotation.
  LaunchTokens(gpu, tensors, options);
  Launch(gpu, tensors, options);
}

template void Launch(Gpu, const std::vector<AdamwTensor<float>>&, const AdamwOptions<float>&);
template void Launch(Gpu, const std::vector<AdamwTensor<double>>&, const AdamwOptions<double>&);
template void Launch(Gpu, const std::vector<MomentumTensor<float>>&, const MomentumOptions<float>&);
template void Launch(Gpu, const std::vector<MomentumTensor<double>>&,
                     const MomentumOptions<double>&);
template void Launch(Gpu, const std::vector<DescentTensor>&, const DescentOptions<float>&);
template void Launch(Gpu, const std::vector<DescentTensor>&, const DescentOptions<double>&);

}  // namespace paddle_ext
