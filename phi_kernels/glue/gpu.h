// All that PHI's GPU kernels add to the launchers: Paddle's device and stream. The ops allocate
// nothing, since every output is in place.
#pragma once

#include "paddle/phi/backends/gpu/gpu_context.h"
#include "phi_kernels/gpu/launch.h"

namespace paddle_ext {

inline Gpu DeviceOf(const phi::GPUContext& dev_ctx) {
  return {dev_ctx.GetPlace().GetDeviceId(), dev_ctx.stream()};
}

}  // namespace paddle_ext
