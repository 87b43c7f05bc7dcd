// Each thread takes a whole block.
#include "phi_kernels/format1/stages.h"
#include "phi_kernels/gpu/multi_tensor.cuh"

namespace paddle_ext {
namespace format1 {

PADDLE_EXT_INLINE int64_t Units(const Tensor& t, const Options&) {
  return CeilDiv(t.numel, gpu::kWarp * kBlock);
}

PADDLE_EXT_DEVICE void Process(const Tensor& t, const Options& options, int64_t unit) {
  const int64_t block = unit * gpu::kWarp + gpu::Lane();
  if (block * kBlock < t.numel) RunBlock(t, options, block);
}

PADDLE_EXT_DEVICE void Finish(const Tensor& t, const Options& options) {
  if (gpu::Lane() == 0) *t.step += options.Updates();
}

}  // namespace format1

template void Launch(Gpu, const std::vector<format1::Tensor>&, const format1::Options&);

}  // namespace paddle_ext
