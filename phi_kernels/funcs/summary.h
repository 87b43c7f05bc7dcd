// A tensor's statistics, as one row of doubles.
#pragma once

#include "phi_kernels/funcs/types.h"

namespace paddle_ext {

// The extremes leave NaNs out. After kAtMost comes, for each bound, the count of x <= bound.
enum SummaryColumn : int { kMax, kMin, kSquares, kNans, kInfinities, kZeros, kAtMost };

struct SummaryTensor {
  Array x;
  int64_t numel;
  double* row;
};

struct SummaryOptions {
  const float* bounds;
  int64_t bound_count;

  PADDLE_EXT_INLINE int64_t Columns() const { return kAtMost + bound_count; }
};

PADDLE_EXT_INLINE void ResetSummary(double* row, const SummaryOptions& options) {
  for (int64_t column = 0; column < options.Columns(); ++column) row[column] = 0;
  row[kMax] = -INFINITY, row[kMin] = INFINITY;
}

}  // namespace paddle_ext
