#pragma once

#include "phi_kernels/infermeta/checks.h"

namespace paddle_ext {

template <typename Args>
void CheckTile(const Args& a, DataType totals) {
  const phi::DDim dims = a.logits.Is({DataType::FLOAT32, DataType::FLOAT64}).dims();
  PADDLE_EXT_REQUIRE(dims.size() == 2 && dims[1] <= 1 << 30,
                     "%s must be a matrix of up to 2^30 columns, but has the shape [%s].",
                     a.logits.Label(), dims);
  a.row_totals.Is({totals}).Holds(dims[0]);
  a.column_totals.Is({totals}).Holds(dims[1]);
}

template <typename Args>
void FoldTileInferMeta(const Args& a) {
  CheckTile(a, DataType::FLOAT64);
}

template <typename Args>
void WeighTileInferMeta(const Args& a) {
  CheckTile(a, a.logits.dtype());
}

}  // namespace paddle_ext
