// Masks of silent rows, which only the ops of format 1 use. A matrix's packets come with a bit for
// each row that a block overlaps: a row of zeros is left out, and arrives as zeros.
#pragma once

#include "phi_kernels/funcs/codec.h"

namespace paddle_ext {

struct RowMasks {
  int64_t row_numel;  // 0: the tensor has no masks
  int64_t offset;     // in bytes, from the start of each shard of the bucket

  PADDLE_EXT_INLINE int BytesPerBlock() const {
    if (row_numel == 0) return 0;
    return CeilDiv(CeilDiv(kBlock, row_numel) + (kBlock % row_numel != 0), 8);
  }

  // How much of a block's first row lies in the blocks before it.
  PADDLE_EXT_INLINE int64_t Phase(int64_t block) const { return block * kBlock % row_numel; }
};

PADDLE_EXT_INLINE bool IsSilent(const uint8_t* mask, int row) {
  return mask[row / 8] >> row % 8 & 1;
}

}  // namespace paddle_ext
