// Marks are a bit for each element, set once it has been seen to differ from zero. A block has 32
// bytes, and bit i of its byte b stands for the element 32 * i + b.
#pragma once

#include "phi_kernels/funcs/codec.h"

namespace paddle_ext {

inline constexpr int kMarkBytes = kBlock / 8, kMarkWords = kMarkBytes / 4;
// Of a tensor that has no marks, only so many blocks are read.
inline constexpr int64_t kSampledBlocks = 8;

struct MarkTensor {
  Array x;
  int64_t numel;
  uint32_t* marks;  // may be null
  // Two sums to add to: of the elements that get their mark now, and of those that still have none.
  unsigned long long* counts;

  PADDLE_EXT_INLINE int64_t Units() const {
    return marks ? CeilDiv(numel, kBlock) : Min(CeilDiv(numel, kBlock), kSampledBlocks);
  }
  PADDLE_EXT_INLINE int64_t BlockOf(int64_t unit) const {
    return marks ? unit : unit * CeilDiv(numel, kBlock) / Units();
  }
};

struct MarkOptions {
  const bool* skip_update;
};

struct KeepOptions {
  const bool* skip_update;
};

}  // namespace paddle_ext
