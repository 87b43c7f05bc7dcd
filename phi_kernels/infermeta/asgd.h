#pragma once

#include "phi_kernels/funcs/asgd.h"
#include "phi_kernels/infermeta/checks.h"

namespace paddle_ext {

template <typename Args>
void AsgdInferMeta(const Args& a) {
  CheckUpdate(a);
  a.batch_index.IsScalar(DataType::INT64);
  PADDLE_EXT_REQUIRE(!a.batch_index || a.filled, "asgd_: batch_index needs filled.");
  const DataType dtype = a.param[0].dtype();
  for (size_t i = 0; i < a.param.size(); ++i) {
    const phi::DDim history = a.y[i].dims();
    const int64_t numel = a.param[i].numel(), batch_num = history.size() > 0 ? history[0] : 0;
    PADDLE_EXT_REQUIRE(batch_num > 0, "%s needs at least one slot, but has the shape [%s].",
                       a.y[i].Label(), history);
    a.grad[i].Is({dtype, MathType(dtype)}).Holds(numel);
    a.d[i].Is({MathType(dtype)}).Holds(numel);
    a.m[i].IsScalar(DataType::INT64);
    a.y[i].Holds(batch_num * numel);
    if (a.y_scale) {
      a.y[i].Is({DataType::INT8});
      a.y_scale[i].Is({DataType::FLOAT32}).Holds(batch_num * CeilDiv(numel, kInt8Block));
    } else {
      a.y[i].IsFloating();
    }
    if (a.filled) a.filled[i].Is({DataType::INT32}).Holds(batch_num + 1);
  }
}

}  // namespace paddle_ext
