// The reduce stage of AdamW with sharded moments.
#pragma once

#include "phi_kernels/cpu/exchange_loop.h"
#include "phi_kernels/cpu/loops.h"
#include "phi_kernels/cpu/vocabulary.h"

namespace paddle_ext::cpu {
namespace {

PADDLE_EXT_LOOP void MomentsBlocks(const MomentsTensor& t, const MomentsOptions& options,
                                   int64_t begin, int64_t end) {
  BlockRoots<float> roots(t.span, t.corrections);
  const auto advance = [&roots, step = OwnerStep(t, options), moment1 = t.moment1,
                        moment2 = t.moment2](float* mean, int64_t block,
                                             int64_t offset) PADDLE_EXT_LAMBDA {
    const float* root = roots.Of(block);
    for (int i = 0; i < kBlock; i += kLanes) {
      float *first = moment1 + offset + i, *second = moment2 + offset + i;
      Prefetch(first, kPrefetchAhead * sizeof(float));
      Prefetch(second, kPrefetchAhead * sizeof(float));
      Floats m = Load<Floats>(first), v = Load<Floats>(second);
      Store(mean + i, step.Advance(Load<Floats>(mean + i), Load<Floats>(root + i), m, v));
      Store(first, m);
      Store(second, v);
    }
  };
  WithPlanes(options.packets.codec, [&](auto planes) {
    ReduceBlocksWith<planes(), true>(t, options, begin, end, advance);
  });
}

}  // namespace
}  // namespace paddle_ext::cpu
