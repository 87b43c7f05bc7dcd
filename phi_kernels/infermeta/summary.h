#pragma once

#include "phi_kernels/funcs/summary.h"
#include "phi_kernels/infermeta/checks.h"

namespace paddle_ext {

template <typename Args>
void SummariseInferMeta(const Args& a) {
  a.x.Counts("row", a.row.size());
  const int64_t columns = kAtMost + (a.bounds ? a.bounds.Is({DataType::FLOAT32}).numel() : 0);
  const phi::DDim dims = a.table.Is({DataType::FLOAT64}).dims();
  PADDLE_EXT_REQUIRE(dims.size() == 2 && dims[1] == columns,
                     "%s must have the shape [rows, %d], but has [%s].", a.table.Label(), columns,
                     dims);
  for (size_t i = 0; i < a.x.size(); ++i) {
    a.x[i].IsFloating();
    const int64_t first = i ? a.row[i - 1] + 1 : 0;
    PADDLE_EXT_REQUIRE(a.row[i] >= first && a.row[i] < dims[0],
                       "%s: row[%d] must be in [%d, %d), but is %d.", a.x.op, i, first, dims[0],
                       a.row[i]);
  }
}

}  // namespace paddle_ext
