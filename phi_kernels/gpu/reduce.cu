// The owner's stage: the mean of a block's packets, or Adam's direction from it.
#include "phi_kernels/gpu/multi_tensor.cuh"
#include "phi_kernels/gpu/packet.cuh"

namespace paddle_ext {

using namespace gpu;

// A unit is one block of one shard.
PADDLE_EXT_INLINE int64_t Units(const ReduceTensor& t, const ReduceOptions& options) {
  return options.packets.shards * t.span.BlocksPerShard(options.world_size);
}

template <typename Rework>
PADDLE_EXT_DEVICE void ReduceBlock(const ReduceTensor& t, const ReduceOptions& options,
                                   int64_t unit, bool sends_direction, Rework rework) {
  const int64_t world = options.world_size, per_shard = t.span.BlocksPerShard(world);
  const int64_t shard = unit / per_shard,
                block = options.FirstBlock(t.span, shard) + unit % per_shard * world;
  if (block >= t.span.Blocks()) return;
  const Window state{unit * kBlock, t.span.Valid(block)};
  Floats residual = t.residual ? state.Load(t.residual) : Floats{};
  const int64_t position = (t.span.first_slot + block) / world;
  const Floats units = UnitsOf(t.span, block);
  Floats mean = ReceiveMean(
      options.received.codec, RotationKey(options.seed, *t.span.step, Leg::kUp), t.span, block,
      units, options.received.At(shard, position), options.SourceStride(), options.sources);
  rework(mean, block, state);
  Send(mean, residual, options.packets.codec,
       RotationKey(options.seed, *t.span.step, options.OutgoingLeg()), t.span, block, units,
       options.packets.At(shard, position), sends_direction);
  if (t.residual) state.Store(t.residual, residual);
}

PADDLE_EXT_DEVICE void Process(const ReduceTensor& t, const ReduceOptions& options, int64_t unit) {
  ReduceBlock(t, options, unit, false, [](Floats&, int64_t, Window) {});
}

PADDLE_EXT_DEVICE void Process(const MomentsTensor& t, const MomentsOptions& options,
                               int64_t unit) {
  ReduceBlock(t, options, unit, true, [&](Floats& mean, int64_t block, Window state) {
    Floats m = state.Load(t.moment1), v = state.Load(t.moment2);
    const CorrectedAdam<float> step = OwnerStep(t, options);
    const Floats roots = RootsOfRho(t.span, t.corrections, block);
    PADDLE_EXT_FOR_EACH(i, kPerLane) mean[i] = step.Advance(mean[i], roots[i], m[i], v[i]);
    state.Store(t.moment1, m);
    state.Store(t.moment2, v);
  });
}

template void Launch(Gpu, const std::vector<ReduceTensor>&, const ReduceOptions&);
template void Launch(Gpu, const std::vector<MomentsTensor>&, const MomentsOptions&);

}  // namespace paddle_ext
