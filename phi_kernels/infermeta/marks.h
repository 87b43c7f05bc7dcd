#pragma once

#include "phi_kernels/funcs/marks.h"
#include "phi_kernels/infermeta/checks.h"

namespace paddle_ext {

template <typename Args>
void KeepMarkedInferMeta(const Args& a) {
  for (size_t i = 0; i < a.x.size(); ++i) {
    const int64_t blocks = CeilDiv(a.x[i].IsFloating().numel(), kBlock);
    if (a.marks) a.marks[i].Is({DataType::INT32}).Holds(blocks * kMarkWords);
  }
}

template <typename Args>
void MarkNonzeroInferMeta(const Args& a) {
  KeepMarkedInferMeta(a);
  a.skip_update.IsScalar(DataType::BOOL);
  a.counts.Is({DataType::INT64}).Holds(2 * a.x.size());
}

}  // namespace paddle_ext
