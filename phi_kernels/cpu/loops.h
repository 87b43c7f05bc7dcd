// What the vectorised loops and their launchers share.
#pragma once

#include "phi_kernels/funcs/side_info.h"

// Marks a function of a *_loop.h file, which works on units [begin, end) of one tensor. The
// generator puts it into `Loops`, or into `TypedLoops<T>` if it is a template on `typename T`.
#define PADDLE_EXT_LOOP

namespace paddle_ext::cpu {

inline constexpr int64_t kAdamChunk = 1024;
// Columns of a tile that are folded together.
inline constexpr int64_t kTileStrip = 512;

// One unit of work measures a piece of a matrix's rows, and sketches about the same elements.
PADDLE_EXT_INLINE int64_t MeasureUnits(const MeasureTensor& t) {
  return t.span.units.codes ? t.RowPieces().Count() : Chunks(t.span.numel);
}

template <typename Tensor, typename Options>
using Loop = void (*)(const Tensor&, const Options&, int64_t begin, int64_t end);

}  // namespace paddle_ext::cpu
