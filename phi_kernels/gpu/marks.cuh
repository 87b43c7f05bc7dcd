// Where a lane's values have their marks.
#pragma once

#include "phi_kernels/funcs/marks.h"
#include "phi_kernels/gpu/warp.cuh"

namespace paddle_ext::gpu {

// They all lie in one word of their block.
PADDLE_EXT_DEVICE uint32_t OwnMarks(const uint32_t* marks, int64_t block) {
  return marks[block * kMarkWords + Lane() % kMarkWords];
}

PADDLE_EXT_DEVICE uint32_t MarkOf(int i) { return 1u << (8 * (i % 4) + 4 * (i / 4) + Lane() / 8); }

}  // namespace paddle_ext::gpu
