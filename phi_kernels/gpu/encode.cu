// The stages before the all-to-all: check, count and encode.
#include <cstdio>

#include "phi_kernels/gpu/multi_tensor.cuh"
#include "phi_kernels/gpu/packet.cuh"

namespace paddle_ext {

using namespace gpu;

struct CheckOptions {
  const bool* skip_update;
  float limit;
  bool* found;
};

constexpr int kCheckBlocks = 4;

PADDLE_EXT_INLINE int64_t Units(const GradientView& t, const CheckOptions&) {
  return CeilDiv(t.numel, kCheckBlocks * kBlock);
}

PADDLE_EXT_DEVICE void Process(const GradientView& t, const CheckOptions& options, int64_t unit) {
  Floats grads[kCheckBlocks];
  LoadBlocks(grads, t.grad, unit * kCheckBlocks, t.numel);
  if (!AllWithin(grads, options.limit)) *options.found = true;
}

void LaunchCheck(Gpu gpu, const std::vector<GradientView>& tensors, float limit, bool* found) {
  Launch(gpu, tensors, CheckOptions{nullptr, limit, found});
}

struct Count {
  int64_t* counters;
  const bool* skip_update;
  int64_t warn_every;
};

__global__ void CountOnDevice(Count count) {
  if (const long long run = CountStep(count.counters, *count.skip_update, count.warn_every)) {
    printf(PADDLE_EXT_SKIP_WARNING, run);
  }
}

void LaunchCount(Gpu gpu, int64_t* counters, const bool* skip_update, int64_t warn_every) {
  Count count{counters, skip_update, warn_every};
  Start(gpu, CountOnDevice, 1, 1, count);
}

template <>
inline constexpr int gpu::kResident<EncodeOptions> = 4;

PADDLE_EXT_INLINE int64_t Units(const EncodeTensor& t, const EncodeOptions&) {
  return t.span.Blocks();
}

PADDLE_EXT_DEVICE void Process(const EncodeTensor& t, const EncodeOptions& options, int64_t block) {
  const Window window = WindowOf(block, t.span.numel);
  const Floats grad = window.Load<float>(t.grad);
  Floats residual = t.residual.data ? window.Load<float>(t.residual) : Floats{};
  const SlotCursor slot(t.span.first_slot + block, options.packets.shards);
  Send(grad, residual, options.packets.codec, RotationKey(options.seed, *t.span.step, Leg::kUp),
       t.span, block, UnitsOf(t.span, block), options.packets.At(slot.shard, slot.position), false,
       options.halves);
  if (!t.residual.data || options.halves.omits_residual) return;
  // Finding the window again takes fewer registers than keeping it.
  WindowOf(block, t.span.numel).Store(t.residual, residual);
}

template void Launch(Gpu, const std::vector<EncodeTensor>&, const EncodeOptions&);

}  // namespace paddle_ext
